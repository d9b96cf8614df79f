"""The ops _activation and _activation_backward."""

from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.fused.register import new_result, register, register_backward
from flash_attn._dispatch.ops import redispatch_in_function, register_autograd

activation = torch.ops.flash_attn._activation.default
activation_backward = torch.ops.flash_attn._activation_backward.default


def _fake(kind: str, x: Tensor, y: Tensor | None) -> Tensor | None:
    return new_result(x, torch.promote_types(x.dtype, y.dtype) if kind == "swiglu" and y is not None else x.dtype)


def _fake_backward(kind: str, gradient: Tensor, x: Tensor, y: Tensor | None) -> tuple[Tensor | None, ...]:
    return new_result(x, x.dtype), new_result(x, y.dtype if kind == "swiglu" and y is not None else None)


class Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: torch.DispatchKeySet, kind: str, x: Tensor, y: Tensor | None) -> Tensor:
        ctx.kind = kind
        ctx.save_for_backward(x, y)
        return redispatch_in_function(activation, keyset, kind, x, y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dx, dy = activation_backward(ctx.kind, gradient, *ctx.saved_tensors)
        # GELU's y is an addend, which shares x's gradient.
        return None, None, dx, dx if dy is None and ctx.needs_input_grad[3] else dy


register(activation, _fake)
register_autograd(activation, Activation, lambda *arguments: arguments)
register_backward(activation_backward, _fake_backward)
