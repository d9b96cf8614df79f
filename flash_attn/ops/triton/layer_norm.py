"""Dropout, residual addition and normalisation in one pass. The module keeps upstream's name; it needs no Triton."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flash_attn._dispatch.fused.norm import norm
from flash_attn._dispatch.ops import launch
from flash_attn._reference.norm import layer_norm_ref, rms_norm_ref

__all__ = [
    "LayerNormFn",
    "LayerNormLinearFn",
    "RMSNorm",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "layer_norm_ref",
    "rms_norm_fn",
    "rms_norm_ref",
]


def _require_destination(name: str, destination: Tensor, x: Tensor) -> None:
    if destination.numel() != x.numel() or destination.shape[-1:] != x.shape[-1:] or destination.device != x.device:
        raise RuntimeError(
            f"{name} has shape {tuple(destination.shape)} on {destination.device}; it must be {tuple(x.shape)} on "
            f"{x.device}, like x"
        )
    if any(size > 1 and stride == 0 for size, stride in zip(destination.shape, destination.stride(), strict=True)):
        raise RuntimeError(f"{name} is expanded; a tensor that is written must have memory for every element")
    if not destination.is_floating_point():
        raise RuntimeError(f"{name} has dtype {destination.dtype}; it must be float16, bfloat16 or float32")


def _scaled(x: Tensor, rowscale: Tensor) -> Tensor:
    """In PyTorch, because rowscale's gradient needs x, which the kernel does not keep."""
    if rowscale.numel() * x.shape[-1] != x.numel():
        raise RuntimeError(f"rowscale has shape {tuple(rowscale.shape)}; it must have one element for each row of x")
    return x * rowscale.reshape(*x.shape[:-1], 1).float()


def _deliver(result: Tensor, destination: Tensor | None) -> Tensor:
    return result if destination is None else destination.copy_(result.view(destination.shape)).reshape(result.shape)


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalises total = dropout(x * rowscale) + dropout(x1) + residual over its last dimension.

    Returns:
        The result under `weight` and `bias`, alone or followed by: the result under `weight1` and `bias1`, if given;
        `total`, with prenorm; and the keep masks of x and x1, with return_dropout_mask.
    """
    out_dtype = out_dtype or x.dtype
    total_dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    if out is not None:
        _require_destination("out", out, x)
        out_dtype = out.dtype
    if residual_out is not None:
        _require_destination("residual_out", residual_out, x)
        total_dtype = residual_out.dtype
    differentiating = torch.is_grad_enabled()
    if rowscale is not None and not rowscale.is_floating_point():  # A mask of the rows to keep.
        rowscale = rowscale.float()
    if rowscale is not None and rowscale.requires_grad and differentiating:
        x, rowscale = _scaled(x, rowscale), None

    seed = torch.randint(1 << 62, (), device=x.device) if dropout_p > 0 else None
    total_is_x = x1 is None and residual is None and rowscale is None and seed is None
    if total_is_x:
        writes_total = residual_out is not None or (prenorm and total_dtype != x.dtype)
    else:
        writes_total = residual_out is not None or prenorm or differentiating
    y, y1, total, _, mask, mask1 = launch(
        norm, x, x1, residual, weight, bias, weight1, bias1, rowscale, seed, dropout_p, zero_centered_weight,
        is_rms_norm, eps, out_dtype, total_dtype if writes_total else None, return_dropout_mask,
    )  # fmt: skip

    results = [_deliver(y, out)] if y1 is None else [_deliver(y, out), y1]
    total = _deliver(total, residual_out) if writes_total else x
    if prenorm:
        results.append(total)
    if return_dropout_mask:
        results += [mask, mask1]
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """layer_norm_fn with is_rms_norm=True."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        zero_centered_weight, True, return_dropout_mask, out_dtype, out, residual_out,
    )  # fmt: skip


class _LinearOfNormalised(torch.autograd.Function):
    """F.linear(y, weight, bias), which does not keep y: the backward pass normalises the total again."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool, *again: Any) -> Tensor:
        ctx.eps, ctx.rms = eps, rms
        ctx.save_for_backward(weight, *again)
        return F.linear(y, weight, bias)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        weight, total, norm_weight, norm_bias = ctx.saved_tensors
        douts, dweight = dout.reshape(-1, dout.shape[-1]), None
        if ctx.needs_input_grad[1]:
            y = layer_norm_fn(total, norm_weight, norm_bias, eps=ctx.eps, is_rms_norm=ctx.rms, out_dtype=dout.dtype)
            dweight = douts.T @ y.view(-1, y.shape[-1])
        return dout @ weight, dweight, douts.sum(0) if ctx.needs_input_grad[2] else None, *[None] * 5


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """A norm and then a linear layer, in x's dtype or autocast's. The norm's result is recomputed, not saved."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    y, total = layer_norm_fn(
        x, norm_weight, norm_bias, residual, eps=eps, prenorm=True, residual_in_fp32=residual_in_fp32 and prenorm,
        is_rms_norm=is_rms_norm, out_dtype=dtype,
    )  # fmt: skip
    weight, bias = linear_weight.to(dtype), None if linear_bias is None else linear_bias.to(dtype)
    kept = x if residual is None else total
    out = _LinearOfNormalised.apply(y, weight, bias, eps, is_rms_norm, kept, norm_weight, norm_bias)
    return (out, total) if prenorm else out


# Upstream's autograd Functions, for the programs that call them directly.
class LayerNormFn:
    apply = staticmethod(layer_norm_fn)


class LayerNormLinearFn:
    apply = staticmethod(layer_norm_linear_fn)


class RMSNorm(nn.Module):
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout_p = self.drop.p if self.training and self.drop is not None else 0.0
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, dropout_p=dropout_p, prenorm=prenorm,
            residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
        )  # fmt: skip
