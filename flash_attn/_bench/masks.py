"""Masks and biases as benchmark cases, against the peers that take them: SDPA's back ends and FlexAttention."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import flash_attn
from flash_attn import v3
from flash_attn._bench.contest import Contender, Contenders, ContestRow

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # Of (batch, head, query, key), as in FlexAttention.
Attend = Callable[[], Tensor]  # Returns (batch, heads, length, head_dim).
BLOCK = 128
CHECKED_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class MaskCase:
    kind: str  # A key of TENSORS or of RULES.
    batch: int
    length: int
    heads: int
    head_dim: int

    has_backward: ClassVar[bool] = True

    def label(self) -> str:
        return f"{self.kind} {self.batch}x{self.length}x{self.heads}x{self.head_dim}"

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders:
        inputs = MaskInputs(self, dtype, device, backward)
        race = inputs.contender
        if self.kind in RULES:
            return {"ours": lambda: race(inputs.our_blocks()), "flex": lambda: race(inputs.flex())}
        if self.kind in ("causal", "padding"):
            return {"ours": lambda: race(inputs.our_tensor()), "ours/named": lambda: race(inputs.our_named())}
        return {
            "ours": lambda: race(inputs.our_tensor()),
            "cudnn": lambda: race(inputs.sdpa(), partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)),
            "efficient": lambda: race(inputs.sdpa(), partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION)),
            "flex": lambda: race(inputs.flex()),
        }


def _bias(case: MaskCase) -> Tensor:
    return torch.randn(1, case.heads, case.length, case.length)


def _padding(case: MaskCase) -> Tensor:
    lengths = torch.linspace(case.length / 2, case.length, case.batch).int()
    return (torch.arange(case.length) < lengths.view(-1, 1, 1, 1)).expand(-1, -1, case.length, -1).contiguous()


def _documents(case: MaskCase) -> Rule:
    ends = (torch.rand(8) + 0.5).cumsum(0)
    document = torch.bucketize(torch.arange(case.length) * (ends[-1] / case.length), ends)
    return lambda b, h, q, k: (document[q] == document[k]) & (k <= q)


def _prefix(case: MaskCase) -> Rule:
    prefix = case.length * 3000 // 16384
    return lambda b, h, q, k: (k < prefix) | (k <= q)


def _neighbourhood(case: MaskCase) -> Rule:
    side = math.isqrt(case.length)
    reach = side // 8
    return lambda b, h, q, k: ((q // side - k // side).abs() <= reach) & ((q % side - k % side).abs() <= reach)


def _random_blocks(case: MaskCase) -> Rule:
    blocks = case.length // BLOCK
    chosen = (torch.rand(case.heads, blocks, blocks) < 0.2) | torch.eye(blocks, dtype=torch.bool)
    return lambda b, h, q, k: chosen[h, q // BLOCK, k // BLOCK]


TENSORS: dict[str, Callable[[MaskCase], Tensor]] = {
    "bias": _bias,
    "learned bias": _bias,
    "random scores": lambda case: torch.rand(case.batch, 1, case.length, case.length) < 0.9,
    "random keys": lambda case: torch.rand(case.batch, 1, 1, case.length) < 0.9,
    "causal": lambda case: torch.ones(case.batch, 1, case.length, case.length, dtype=torch.bool).tril(),
    "padding": _padding,
}
RULES: dict[str, Callable[[MaskCase], Rule]] = {
    "documents": _documents,
    "prefix": _prefix,
    "neighbourhood": _neighbourhood,
    "random blocks": _random_blocks,
    "triangle": lambda case: lambda b, h, q, k: k <= q,  # For the score functions.
}


class MaskInputs:
    def __init__(self, case: MaskCase, dtype: torch.dtype, device: torch.device, backward: bool) -> None:
        self.case, self.device, self.backward = case, device, backward
        torch.manual_seed(0)
        with device:
            shape = (case.batch, case.length, case.heads, case.head_dim)
            self.q, self.k, self.v, self.dout = (torch.randn(shape, dtype=dtype).transpose(1, 2) for _ in range(4))
            self.leaves = [self.q, self.k, self.v]
            self.additive = "bias" in case.kind
            if case.kind in RULES:
                self.rule = RULES[case.kind](case)
            else:
                mask = self.mask = TENSORS[case.kind](case).to(dtype if self.additive else torch.bool)
                batches, heads, queries, _ = (size > 1 for size in mask.shape)
                self.rule = lambda b, h, q, k: mask[b if batches else 0, h if heads else 0, q if queries else 0, k]
        if case.kind == "learned bias":
            self.leaves.append(self.mask)
        for leaf in self.leaves:
            leaf.requires_grad_(backward)

    @cached_property
    def block_mask(self) -> BlockMask:
        case = self.case
        if case.kind != "random blocks":
            return create_block_mask(self.rule, case.batch, None, case.length, case.length, self.device, BLOCK)
        # create_block_mask would index with every score of every head, in 100 GB.
        heads, starts = (torch.arange(*span, device=self.device) for span in ((case.heads,), (0, case.length, BLOCK)))
        chosen = self.rule(heads, heads[:, None, None], starts[:, None], starts)[None]
        counts, indices = chosen.sum(-1).int(), chosen.int().argsort(dim=-1, descending=True, stable=True).int()
        return BlockMask.from_kv_blocks(torch.zeros_like(counts), indices.clone(), counts, indices, BLOCK, self.rule)

    def our_tensor(self) -> Attend:
        return self._tokens_first(partial(flash_attn.flash_attn_func, attn_mask=self.mask))

    def our_blocks(self) -> Attend:
        return partial(flash_attn.flex_attention, self.q, self.k, self.v, block_mask=self.block_mask)

    def our_named(self) -> Attend:
        case = self.case
        if case.kind == "causal":
            return self._tokens_first(partial(flash_attn.flash_attn_func, causal=True))
        lengths = self.mask[:, 0, 0].sum(-1, dtype=torch.int32)
        starts = torch.arange(case.batch + 1, dtype=torch.int32, device=self.device) * case.length

        def attend(*inputs: Tensor) -> Tensor:
            q, k, v = (x.flatten(0, 1) for x in inputs)
            out = v3.flash_attn_varlen_func(q, k, v, starts, starts, case.length, case.length, seqused_k=lengths)
            return out.view_as(inputs[0])

        return self._tokens_first(attend)

    def sdpa(self) -> Attend:
        return partial(torch.nn.functional.scaled_dot_product_attention, self.q, self.k, self.v, self.mask)

    def flex(self) -> Attend:
        torch.compiler.reset()  # Past its limit on recompilations, torch would fall back to eager code.
        attend = partial(torch.compile(flex_attention, dynamic=False), self.q, self.k, self.v)
        if self.additive:
            return partial(attend, lambda score, b, h, q, k: score + self.rule(b, h, q, k))
        return partial(attend, block_mask=self.block_mask)

    def contender(self, attend: Attend, context: Callable[[], Any] = nullcontext) -> Contender:
        """A block mask counts for its blocks that are not empty, and a tensor for all its scores unless causal."""
        case = self.case
        share = 1 - self.block_mask.sparsity() / 100 if case.kind in RULES else 0.5 if case.kind == "causal" else 1
        flops = 4 * case.batch * case.heads * case.length**2 * case.head_dim * share
        if not self.backward:
            return Contender(lambda: [attend()], flops, self.error, context=context)
        with context():
            work = partial(torch.autograd.grad, attend(), self.leaves, self.dout, retain_graph=True)
        return Contender(work, 2.5 * flops, self.error, context=context)

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest relative error in the last head; infinite if any element is not finite."""
        if not all(result.isfinite().all() for result in results):
            return math.inf
        pairs = zip(results, self._last_head, strict=True)
        return max(float((result.detach()[:, -1] - exact).norm() / exact.norm()) for result, exact in pairs)

    @cached_property
    def _last_head(self) -> list[Tensor]:
        """Its results in fp32."""
        case = self.case
        leaves = [leaf.detach()[:, -1].float().requires_grad_(self.backward) for leaf in self.leaves]
        q, k, v, *learned = leaves
        batches, positions = (torch.arange(size, device=self.device) for size in (case.batch, case.length))
        head, outs = batches.new_tensor(case.heads - 1), []
        for rows in positions.split(max(CHECKED_AT_ONCE // (case.batch * case.length), 1)):
            scores = q[:, rows] @ k.mT * case.head_dim**-0.5
            place = batches[:, None, None], head, rows[:, None], positions
            out = self.final_scores(scores, place, learned).softmax(-1) @ v
            if self.backward:
                out.backward(self.dout[:, -1, rows].float())
            outs.append(out.detach())
        return [leaf.grad for leaf in leaves if leaf.grad is not None] or [torch.cat(outs, 1)]

    def final_scores(self, scores: Tensor, place: Sequence[Tensor], learned: Sequence[Tensor]) -> Tensor:
        """Of the last head. `place` is a rule's arguments, and `learned` that head's part of any other leaf."""
        mask = learned[0][:, place[2][:, 0]] if learned else self.rule(*place)
        return scores + mask if self.additive else scores.masked_fill(~mask, -math.inf)

    def _tokens_first(self, attend: Callable[..., Tensor]) -> Attend:
        return lambda: attend(*(x.transpose(1, 2) for x in (self.q, self.k, self.v))).transpose(1, 2)


def rows(gpu: bool) -> list[ContestRow]:
    groups = {
        "tensors": [
            MaskCase("bias", 8, 4096, 16, 128),
            MaskCase("learned bias", 16, 1024, 16, 64),
            MaskCase("learned bias", 384, 384, 4, 32),
            MaskCase("random scores", 4, 4096, 24, 128),
            MaskCase("random keys", 32, 1024, 16, 64),
        ],
        "blocks": [MaskCase(kind, 1, 16384, 16, 128) for kind in RULES if kind != "triangle"],
        "named": [MaskCase(kind, 8, 4096, 16, 128) for kind in ("causal", "padding")],
    }
    return [ContestRow(case if gpu else _smaller(case), note) for note, cases in groups.items() for case in cases]


def _smaller(case: MaskCase) -> MaskCase:
    return replace(case, batch=min(case.batch, 2), length=min(case.length, 1024), heads=2)
