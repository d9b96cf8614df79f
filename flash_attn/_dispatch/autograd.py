"""The backward op, and the two ways in which a forward call reaches it.

torch.ops.flash_attn.fwd has a registered formula, which is what compilers and direct callers see. Eager calls of the
public functions take a shorter way that costs less host time and writes packed gradients in place.
"""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flash_attn._dispatch.arguments import OPTIONS_SCHEMA, Options, autocast, split_options, unpack
from flash_attn._dispatch.fake import empty_alike
from flash_attn._dispatch.library import registry
from flash_attn._dispatch.no_gradient import refuse_gradients, without_gradient

_NO_SECOND_DERIVATIVE = "flash_attn has no double backward: its gradients cannot be differentiated again"
_NO_DESCALED_GRADIENT = "attention with q_descale, k_descale or v_descale is for inference and has no gradient"

# bwd takes an out and an LSE that may cover more keys than k. _bwd_whole is for those of fwd itself.
_BWD_OPS = ("bwd", "_bwd_whole")
for _name in _BWD_OPS:
    registry.define(
        f"{_name}(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {OPTIONS_SCHEMA}, "
        "Tensor? dlse=None, str? quantization=None) -> (Tensor, Tensor, Tensor, Tensor)"
    )
_fwd = torch.ops.flash_attn.fwd.default
_bwd_whole = torch.ops.flash_attn._bwd_whole.default
_bwd_into = torch.ops.flash_attn._bwd_into.default

_TENSOR_OPTIONS = ("alibi_slopes", "sink", "rng_state", "cu_seqlens_q", "cu_seqlens_k", "seqused_k")
_SCALAR_OPTIONS = tuple(name for name in Options._fields if name not in _TENSOR_OPTIONS)
_tensors_of, _scalars_of = attrgetter(*_TENSOR_OPTIONS), attrgetter(*_SCALAR_OPTIONS)
_in_option_order = itemgetter(*map((*_SCALAR_OPTIONS, *_TENSOR_OPTIONS).index, Options._fields))


def _sink_gradient(sink: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    share = torch.exp(sink.float()[:, None] - lse).masked_fill_(lse.isinf(), 0.0)
    return (share * -delta).sum((0, 2) if lse.dim() == 3 else 1).to(sink.dtype)


def _gradients(
    inputs: Sequence[Tensor],
    options: Options,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None = None,
    quantization: str | None = None,
) -> tuple[Tensor, ...]:
    """A gradient for each of `inputs`, packed as they are, and then one for the sink if there is a sink."""
    gradients = [empty_alike(tensor) for tensor in inputs]
    delta = _bwd_into(dout, dlse, *unpack(inputs), out, lse, *unpack(gradients), *options, quantization)
    if options.sink is not None:
        gradients.append(_sink_gradient(options.sink, lse, delta))
    return tuple(gradients)


def _bwd_whole_kernel(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> tuple:
    options, trailing = split_options(rest)
    gradients = _gradients((q, k, v), options, out, lse, dout, *trailing)
    return gradients if options.sink is not None else (*gradients, q.new_empty(0))


def _bwd_kernel(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> tuple:
    options, trailing = split_options(rest)
    dlse, quantization = (*trailing, None, None)[:2]
    # Without a dlse, the FP8 backward centres K for dq, which is right only if each row of dS sums to zero over k.
    if quantization is not None and dlse is None:
        dlse = torch.zeros_like(lse)
    return _bwd_whole_kernel(dout, q, k, v, out, lse, *options, dlse, quantization)


def _bwd_fake(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> tuple:
    sink = split_options(rest)[0].sink
    return (
        empty_alike(q),
        empty_alike(k),
        empty_alike(v),
        q.new_empty(0) if sink is None else sink.new_empty(sink.shape),
    )


def _bwd_backward(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError(_NO_SECOND_DERIVATIVE)


for _name, _kernel in zip(_BWD_OPS, (_bwd_kernel, _bwd_whole_kernel), strict=True):
    registry.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"flash_attn::{_name}", _bwd_fake, lib=registry)
    torch.library.register_autograd(f"flash_attn::{_name}", _bwd_backward, lib=registry)


def _save(ctx: Any, inputs: Sequence[Tensor], options: Options, out: Tensor, lse: Tensor) -> None:
    # Every tensor goes through save_for_backward, so that in-place changes are caught and saving hooks see it.
    ctx.scalars = _scalars_of(options)
    ctx.save_for_backward(*_tensors_of(options), out, lse, *inputs)
    ctx.set_materialize_grads(False)


def _restore(ctx: Any) -> tuple[Sequence[Tensor], Options, Tensor, Tensor]:
    saved, count = ctx.saved_tensors, len(_TENSOR_OPTIONS)
    out, lse, *inputs = saved[count:]
    return inputs, Options(*_in_option_order((*ctx.scalars, *saved[:count]))), out, lse


def _fwd_setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    options, (*descales, ctx.quantization) = split_options(inputs[3:])
    ctx.descaled = any(descale is not None for descale in descales)
    _save(ctx, inputs[:3], options, *output)


def _fwd_backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    inputs, options, out, lse = _restore(ctx)
    dout = torch.zeros_like(out) if dout is None else dout
    if ctx.descaled:
        shapes = [tensor.shape for tensor in (*inputs, lse if options.sink is None else options.sink)]
        dq, dk, dv, dsink = refuse_gradients(dout, shapes, _NO_DESCALED_GRADIENT)
    else:
        dq, dk, dv, dsink = _bwd_whole(dout, *inputs, out, lse, *options, dlse, ctx.quantization)
    by_option = [dsink if name == "sink" and options.sink is not None else None for name in Options._fields]
    return (dq, dk, dv, *by_option, None, None, None, None)[: len(ctx.needs_input_grad)]


torch.library.register_autograd("flash_attn::fwd", _fwd_backward, setup_context=_fwd_setup_context, lib=registry)

_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


def _fwd_autocast(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    inputs = autocast(q, k, v)
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        return _fwd(*inputs, *options)


registry.impl("fwd", _fwd_autocast, "AutocastCPU")
registry.impl("fwd", _fwd_autocast, "AutocastCUDA")


def _call_fwd(inputs: Sequence[Tensor], options: Options, quantization: str | None) -> tuple[Tensor, Tensor]:
    return _fwd(*unpack(inputs), *options, None, None, None, quantization)


def _direct_forward(inputs: Sequence[Tensor], options: Options, quantization: str | None) -> tuple[Tensor, Tensor]:
    # Each argument takes the dispatcher time to parse, so the commonest calls leave out the ones at their defaults.
    scale, causal, left, right, softcap, slopes, sink, dropout_p, _, _, cu_q, cu_k, _, _, seqused_k = options
    plain = slopes is sink is cu_q is cu_k is seqused_k is None and softcap == dropout_p == 0 and left == right == -1
    with torch._C._AutoDispatchBelowAutograd():
        if plain and quantization is None:
            return _fwd(*unpack(inputs), scale, causal)
        return _call_fwd(inputs, options, quantization)


def eager_forward(
    ctx: Any, inputs: Sequence[Tensor], options: Options, quantization: str | None = None
) -> tuple[Tensor, Tensor]:
    """The forward half of an autograd.Function over (q, k, v), (q, kv) or (qkv,)."""
    out, lse = _direct_forward(inputs, options, quantization)
    ctx.quantization = quantization
    _save(ctx, inputs, options, out, lse)
    return out, lse


def eager_backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor, ...]:
    """The other half: gradients for the inputs, and then for the sink if there is one."""
    inputs, options, out, lse = _restore(ctx)
    dout = torch.zeros_like(out) if dout is None else dout
    return without_gradient(_NO_SECOND_DERIVATIVE, _gradients, inputs, options, out, lse, dout, dlse, ctx.quantization)


class FlashAttention(torch.autograd.Function):
    """`tensors` are the inputs, and then the sink if there is one: autograd sees no tensor inside `options`."""

    @staticmethod
    def forward(ctx: Any, options: Options, quantization: str | None, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return eager_forward(ctx, tensors if options.sink is None else tensors[:-1], options, quantization)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *eager_backward(ctx, dout, dlse)


def attend(inputs: Sequence[Tensor], options: Options, quantization: str | None = None) -> tuple[Tensor, Tensor]:
    """Differentiable (out, lse) of (q, k, v), (q, kv) or (qkv,), by the cheapest way that the situation allows."""
    if torch.compiler.is_compiling():
        return _call_fwd(inputs, options, quantization)
    tensors = inputs if options.sink is None else (*inputs, options.sink)
    # Forward-mode tangents would be lost on the direct way; the Function refuses them.
    if (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)) or forward_ad._current_level >= 0:
        return FlashAttention.apply(options, quantization, *tensors)
    return _direct_forward(inputs, options, quantization)
