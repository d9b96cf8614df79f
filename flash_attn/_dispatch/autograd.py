"""Attention's derivative, and the ways in which a forward call reaches it.

torch.ops.flash_attn.fwd has a registered formula, which is what compilers, torch.func and direct callers see. Other
calls of the public functions take a shorter way that costs less host time and writes packed gradients in place.
shortcut.py has a shorter one still, for the commonest call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flash_attn._dispatch.arguments import autocast, autocast_mask, unpack
from flash_attn._dispatch.backward import BIASES, OPTION_GRADIENTS, bwd_with_bias, packed_gradients, private_bwd
from flash_attn._dispatch.checkpointing import honour_aliases
from flash_attn._dispatch.library import registry
from flash_attn._dispatch.no_gradient import refuse_gradients
from flash_attn._dispatch.ops import below_autograd, redispatch_in_function, register_autograd
from flash_attn._dispatch.options import TABLE, Options, given_tensors, replaced, trimmed

_fwd = torch.ops.flash_attn.fwd.default


def _is_watched(gradient: Tensor) -> bool:
    """Whether a compiler, a transform or autograd itself must see the backward pass, as one functional op."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(gradient)  # From autograd.grad(is_grads_batched=True).
        or forward_ad._current_level >= 0
    )


def forward_pass(
    ctx: Any, inputs: Sequence[Tensor], options: Options, keyset: torch.DispatchKeySet | None = None
) -> tuple[Tensor, Tensor]:
    """The forward half of a Function over (q, k, v), (q, kv) or (qkv,). Inside the op fwd, it has a `keyset`."""
    if torch._C._len_torch_dispatch_stack():
        honour_aliases()
    if keyset is None:
        out, lse = below_autograd(_fwd, *unpack(inputs), *trimmed(options))
    else:
        out, lse = redispatch_in_function(_fwd, keyset, *inputs, *options)
    places = given_tensors(options)
    ctx.call = options, places, keyset is None
    ctx.wanted = [getattr(options, name) is not None and getattr(options, name).requires_grad for name in BIASES]
    # Every tensor goes through save_for_backward, so that in-place changes are caught and saving hooks see it.
    ctx.save_for_backward(out, lse, *inputs, *[options[place] for place in places])
    ctx.set_materialize_grads(False)
    return out, lse


def _refusal(places: list[int]) -> str | None:
    for place in places:
        option = TABLE[place]
        if option.gradient == "inference":
            return f"attention with {option.name} is for inference and has no gradient"
    return None


def _gradients_by_op(
    dout: Tensor, dlse: Tensor | None, inputs: Sequence[Tensor], out: Tensor, lse: Tensor, options: Options
) -> tuple[Tensor, ...]:
    """What packed_gradients gives, from the functional op."""
    *gradients, delta = private_bwd(dout, dlse, *unpack(inputs), out, lse, *options)
    return *_packed(gradients, len(inputs)), delta


def _packed(gradients: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    """dq, dk and dv as the gradients of `count` inputs."""
    return gradients if count == 3 else (*gradients[: count - 1], torch.stack(list(gradients[count - 1 :]), -3))


def backward_pass(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> list[Tensor | None]:
    """The other half: a gradient for each input, and then one or None for each tensor among the options."""
    options, places, direct = ctx.call
    out, lse, *inputs = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    if places:
        tensors, inputs = inputs, inputs[: -len(places)]
        options = replaced(options, zip(places, tensors[len(inputs) :], strict=True))
        if reason := _refusal(places):
            stand_ins = refuse_gradients(dout, [tensor.shape for tensor in tensors], reason)
            return [x if tensor.is_floating_point() else None for x, tensor in zip(stand_ins, tensors, strict=True)]
    found: dict[str, Tensor] = {}
    if any(ctx.wanted):
        dq, dk, dv, delta, *biases = bwd_with_bias(dout, dlse, *unpack(inputs), out, lse, ctx.wanted, *options)
        gradients = _packed((dq, dk, dv), len(inputs))
        found = {name: x for name, x, want in zip(BIASES, biases, ctx.wanted, strict=True) if want}
    else:
        watched = not direct or _is_watched(dout) or (dlse is not None and _is_watched(dlse))
        compute = _gradients_by_op if watched else packed_gradients
        *gradients, delta = compute(dout, dlse, inputs, out, lse, options)
    for name, formula in OPTION_GRADIENTS.items():
        if getattr(options, name) is not None:
            found[name] = formula(getattr(options, name), lse, delta)
    return [*gradients, *[found.get(TABLE[place].name) for place in places]]


class FlashAttention(torch.autograd.Function):
    """`tensors` are the `count` inputs, and then the tensors among the options: autograd sees none inside a tuple."""

    @staticmethod
    def forward(
        ctx: Any, options: Options, keyset: torch.DispatchKeySet | None, count: int, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        return forward_pass(ctx, tensors[:count], options, keyset)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *backward_pass(ctx, dout, dlse)


def _function_arguments(keyset: torch.DispatchKeySet, q: Tensor, k: Tensor, v: Tensor, *values: Any) -> tuple:
    options = Options(*values)
    return options, keyset, 3, q, k, v, *[options[place] for place in given_tensors(options)]


register_autograd(_fwd, FlashAttention, _function_arguments)

_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


def _fwd_autocast(q: Tensor, k: Tensor, v: Tensor, *values: Any) -> tuple[Tensor, Tensor]:
    inputs = autocast(q, k, v)
    options = autocast_mask(Options(*values), inputs[0])
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
        return _fwd(*inputs, *options)


registry.impl("fwd", _fwd_autocast, "AutocastCPU")
registry.impl("fwd", _fwd_autocast, "AutocastCUDA")


def attend(inputs: Sequence[Tensor], options: Options) -> tuple[Tensor, Tensor]:
    """Differentiable (out, lse) of (q, k, v), (q, kv) or (qkv,), by the cheapest way that the situation allows."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _fwd(*unpack(inputs), *options)
    if torch.is_grad_enabled():
        tensors = *inputs, *[options[place] for place in given_tensors(options)]
        if torch._C._any_requires_grad(*tensors):
            return FlashAttention.apply(options, None, len(inputs), *tensors)
    return below_autograd(_fwd, *unpack(inputs), *trimmed(options))
