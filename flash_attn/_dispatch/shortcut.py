"""The commonest call, with as little Python as will do: q, k and v, no tensor among the options, and no LSE.

A small call's time is all on the host, and each layer of Python there costs about as much as a kernel launch.
"""

from collections.abc import Sequence
from itertools import repeat
from operator import is_not, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _AutoDispatchBelowAutograd, is_grad_enabled
from torch._C._functorch import unwrap_if_dead
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from flash_attn._dispatch.autograd import attend, backward_is_watched
from flash_attn._dispatch.backward import private_bwd
from flash_attn._dispatch.fake import empty_alike
from flash_attn._dispatch.ops import guarded
from flash_attn._dispatch.options import DEFAULTS, TENSOR_PLACES, Options

_fwd = torch.ops.flash_attn.fwd.default
_bwd_into = torch.ops.flash_attn._bwd_into.default
_tensor_options = itemgetter(*TENSOR_PLACES)
# The dispatcher takes time to parse each argument, so those after softmax_scale and causal are left out if they can be.
_LEADING = 2
_TRAILING_DEFAULTS = DEFAULTS[_LEADING:]


class PlainAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, values: tuple) -> Tensor:
        with _AutoDispatchBelowAutograd():
            out, lse = guarded(_fwd, q, k, v, *values)
        # In the order of forward_pass: a checkpoint may record by one way and recompute by the other.
        ctx.save_for_backward(out, lse, q, k, v)
        ctx.values = values
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v = ctx.saved_tensors
        if backward_is_watched(dout):
            return *private_bwd(dout, None, q, k, v, out, lse, *ctx.values)[:3], None
        dq, dk, dv = empty_alike(q), empty_alike(k), empty_alike(v)
        guarded(_bwd_into, dout, None, q, k, v, out, lse, dq, dk, dv, *ctx.values)
        return dq, dk, dv, None


# Outside torch.func, Function.apply adds to this only unwrap_if_dead.
_apply = super(torch.autograd.Function, PlainAttention).apply  # type: ignore[misc]


def attend_for_out(inputs: Sequence[Tensor], options: Options) -> Tensor:
    """attend(inputs, options)[0]."""
    if (
        is_compiling()
        or len(inputs) < 3
        or any(map(is_not, _tensor_options(options), repeat(None)))
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
    ):
        return attend(inputs, options)[0]
    q, k, v = inputs
    values = options[:_LEADING] if options[_LEADING:] == _TRAILING_DEFAULTS else options
    if is_grad_enabled() and torch._C._any_requires_grad(q, k, v):
        return _apply(unwrap_if_dead(q), unwrap_if_dead(k), unwrap_if_dead(v), values)
    with _AutoDispatchBelowAutograd():
        return guarded(_fwd, q, k, v, *values)[0]
