"""The ops that carry traced functions through autograd and through torch.compile, in the layout (B, S, H, D)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import alert_not_deterministic

from flash_attn._dispatch.backward import private_bwd
from flash_attn._dispatch.fake import empty_alike, empty_lse, empty_out
from flash_attn._dispatch.library import registry
from flash_attn._dispatch.no_gradient import without_gradient
from flash_attn._dispatch.ops import below_autograd, launch
from flash_attn._dispatch.options import Options
from flash_attn._flex.blocks import block_options
from flash_attn._flex.library import kernels_for
from flash_attn._flex.mask import from_closure
from flash_attn._flex.program import Closure

_SUMS_IN_COPIES = 1 << 18  # A learned tensor's gradient is summed in as many copies as fit in so many floats.
_MOST_COPIES = 256


class Flex(NamedTuple):
    """The ops' arguments, beside the tensors of attention itself."""

    scale: float | None
    # A BlockMask's lists. With no block size, they are the options block_mask and partial_blocks, or there are none.
    blocks: list[Tensor]
    block_size: list[int]
    mask_text: str
    mask_tensors: list[Tensor]
    mask_numbers: list[int]
    score_text: str
    score_tensors: list[Tensor]
    score_numbers: list[int]

    @property
    def score(self) -> Closure:
        return Closure(*self[6:])

    def options(self, q: Tensor, k: Tensor) -> Options:
        blocks: Sequence[Tensor] = self.blocks
        if self.block_size:
            blocks = block_options(blocks, self.block_size, from_closure(Closure(*self[3:6])), q, k)
        table, partial_blocks = blocks or (None, None)
        return Options(
            softmax_scale=self.scale,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            block_mask=table,
            partial_blocks=partial_blocks,
        )

    def learned(self) -> list[int]:
        return self.score.program.learned_tensors() if self.score_text else []


_SCHEMA = (
    "float? scale, Tensor[] blocks, int[] block_size, str mask, Tensor[] mask_tensors, int[] mask_numbers, "
    "str score, Tensor[] score_tensors, int[] score_numbers"
)
# They keep tensors from one call to the next, which Inductor's own CUDA graphs do not allow.
_TAGS = (torch.Tag.cudagraph_unsafe,)
registry.define(f"_flex_fwd(Tensor q, Tensor k, Tensor v, {_SCHEMA}) -> (Tensor, Tensor)", tags=_TAGS)
# Returns dq, dk, dv, and the gradients of the score function's learned tensors.
registry.define(
    f"_flex_bwd(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_SCHEMA})"
    " -> Tensor[]",
    tags=_TAGS,
)
_ops = torch.ops.flash_attn


@torch.library.impl("flash_attn::_flex_fwd", "CompositeExplicitAutograd", lib=registry)
def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    flex = Flex(*rest)
    options, score = flex.options(q, k), flex.score
    if not score.text:
        return launch(_ops.fwd.default, q, k, v, *options)
    kernels = kernels_for(score, q, k, v, options, False)
    return launch(_ops._score_fwd.default, q, k, v, kernels, score.tensors, score.numbers, [], *options)


@torch.library.impl("flash_attn::_flex_bwd", "CompositeExplicitAutograd", lib=registry)
def _backward(dout: Tensor, dlse: Tensor | None, *rest: Any) -> list[Tensor]:
    q, k, v, out, lse = rest[:5]
    flex = Flex(*rest[5:])
    options, score, learned = flex.options(q, k), flex.score, flex.learned()
    if not score.text:
        return list(private_bwd(dout, dlse, q, k, v, out, lse, *options)[:3])
    if learned:
        alert_not_deterministic("the gradient of a tensor that a score_mod captures")
    sums = [_new_sums(tensor, place in learned) for place, tensor in enumerate(score.tensors)]
    gradients = [empty_alike(tensor) for tensor in (q, k, v)]
    function = kernels_for(score, q, k, v, options, True), score.tensors, score.numbers, sums
    launch(_ops._score_bwd_into.default, q, k, v, dout, dlse, out, lse, *gradients, *function, *options)
    for place in learned:
        total = sums[place][0] if len(sums[place]) == 1 else sums[place].sum(0)
        gradients.append(total.view(score.tensors[place].shape).to(score.tensors[place].dtype))
    return gradients


def _new_sums(tensor: Tensor, learned: bool) -> Tensor:
    copies = min(max(_SUMS_IN_COPIES // tensor.numel(), 1), _MOST_COPIES)
    return tensor.new_zeros((1 << copies.bit_length() - 1 if learned else 0, tensor.numel()), dtype=torch.float32)


@torch.library.register_fake("flash_attn::_flex_fwd", lib=registry)
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_out(q, v), empty_lse(q)


@torch.library.register_fake("flash_attn::_flex_bwd", lib=registry)
def _fake_backward(dout: Tensor, dlse: Tensor | None, *rest: Any) -> list[Tensor]:
    flex = Flex(*rest[5:])
    learned = [flex.score_tensors[place] for place in flex.learned()]
    return [*map(empty_alike, rest[:3]), *(tensor.new_empty(tensor.shape) for tensor in learned)]


class _FlexAttention(torch.autograd.Function):
    """`captured` repeats the score function's tensors, since autograd sees none inside a tuple."""

    @staticmethod
    def forward(ctx: Any, flex: Flex, q: Tensor, k: Tensor, v: Tensor, *captured: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = below_autograd(_ops._flex_fwd.default, q, k, v, *flex)
        ctx.flex = flex._replace(blocks=[], mask_tensors=[], score_tensors=[])
        ctx.counts = len(flex.blocks), len(flex.mask_tensors), len(captured)
        ctx.save_for_backward(q, k, v, out, lse, *flex.blocks, *flex.mask_tensors, *captured)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *others = ctx.saved_tensors
        saved = iter(others)
        blocks, mask_tensors, captured = ([next(saved) for _ in range(count)] for count in ctx.counts)
        flex = ctx.flex._replace(blocks=blocks, mask_tensors=mask_tensors, score_tensors=captured)
        dout = torch.zeros_like(out) if dout is None else dout
        dq, dk, dv, *learned = without_gradient(
            "flash_attn has no double backward: its gradients cannot be differentiated again",
            lambda *_: below_autograd(_ops._flex_bwd.default, dout, dlse, q, k, v, out, lse, *flex),
            *(dout, dlse, q, k, v, *captured),
        )
        by_place = dict(zip(flex.learned(), learned, strict=True))
        return None, dq, dk, dv, *map(by_place.get, range(len(captured)))


def attend_with_functions(q: Tensor, k: Tensor, v: Tensor, flex: Flex) -> tuple[Tensor, Tensor]:
    return _FlexAttention.apply(flex, q, k, v, *flex.score_tensors)
