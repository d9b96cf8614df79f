"""The ops _norm and _norm_backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn._dispatch.fused.register import new_result, register, register_backward
from flash_attn._dispatch.ops import redispatch_in_function, register_autograd

norm = torch.ops.flash_attn._norm.default
_backward = torch.ops.flash_attn._norm_backward.default


class Arguments(NamedTuple):
    """Those of _norm. The total is dropout(x * rowscale) + dropout(x1) + residual."""

    x: Tensor
    x1: Tensor | None
    residual: Tensor | None
    weight: Tensor
    bias: Tensor | None
    weight1: Tensor | None
    bias1: Tensor | None
    rowscale: Tensor | None
    seed: Tensor | None
    dropout_p: float
    zero_centered_weight: bool
    rms: bool
    eps: float
    out_dtype: torch.dtype
    total_dtype: torch.dtype | None
    keep_masks: bool

    def total_is_x(self) -> bool:
        return self.x1 is None and self.residual is None and self.rowscale is None and self.seed is None


def _fake(*arguments: Any) -> tuple[Tensor | None, ...]:
    call = Arguments(*arguments)
    x, mask_dtype = call.x, torch.bool if call.keep_masks and call.seed is not None else None
    return (
        new_result(x, call.out_dtype),
        new_result(x, None if call.weight1 is None else call.out_dtype),
        new_result(x, call.total_dtype),
        x.new_empty((x.numel() // x.shape[-1], 2), dtype=torch.float32),
        new_result(x, mask_dtype),
        new_result(x, None if call.x1 is None else mask_dtype),
    )


def _fake_backward(
    dout: Tensor, dout1: Tensor | None, dtotal: Tensor | None, total: Tensor, statistics: Tensor, *others: Any
) -> tuple[Tensor | None, ...]:
    parameters, (*dtypes, wanted) = others[:4], others[-4:]
    dparameters = [new_result(each, each.dtype) if wanted and each is not None else None for each in parameters]
    return *[new_result(total, dtype) for dtype in dtypes], *dparameters


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: torch.DispatchKeySet, *arguments: Any) -> tuple[Tensor | None, ...]:
        call = Arguments(*arguments)
        if ctx.needs_input_grad[1 + Arguments._fields.index("rowscale")]:
            raise RuntimeError("this op has no gradient for rowscale; layer_norm_fn has")
        if call.total_dtype is None and not call.total_is_x():
            raise RuntimeError("the gradient needs the total, so total_dtype must be given")
        results = redispatch_in_function(norm, keyset, *arguments)
        total, statistics = results[2:4]
        weights = call.weight, call.bias, call.weight1, call.bias1
        ctx.save_for_backward(call.x if call.total_is_x() else total, statistics, *weights, call.rowscale, call.seed)
        ctx.settings = call.dropout_p, call.zero_centered_weight, call.rms
        ctx.dtypes = [None if addend is None else addend.dtype for addend in (call.x, call.x1, call.residual)]
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dout1: Tensor | None, dtotal: Tensor | None, *_: Any) -> tuple:
        saved = total, _, _, _, weight1, _, rowscale, seed = ctx.saved_tensors
        dout = torch.zeros_like(total) if dout is None else dout
        dout1 = torch.zeros_like(dout) if dout1 is None and weight1 is not None else dout1
        # An addend's gradient is not written again where it equals x's.
        x_dtype, needed = ctx.dtypes[0], ctx.needs_input_grad[2:4]
        as_x = x_dtype if rowscale is None and seed is None else None
        dtypes = [
            dtype if needs and dtype != as_x else None for dtype, needs in zip(ctx.dtypes[1:], needed, strict=True)
        ]
        parameters = any(ctx.needs_input_grad[4:8])
        dx, *gradients = _backward(dout, dout1, dtotal, *saved, *ctx.settings, x_dtype, *dtypes, parameters)
        addends = [dx if needs and own is None else own for own, needs in zip(gradients[:2], needed, strict=True)]
        return None, dx, *addends, *gradients[2:], *[None] * 9


register(norm, _fake)
register_autograd(norm, Norm, lambda *arguments: arguments)
register_backward(_backward, _fake_backward)
