"""The older interface to dropout, residual addition and normalisation, over layer_norm_fn.

ops.layer_norm and ops.rms_norm bind the first argument, `rms`. Each function returns the normalised tensor; then, with
prenorm, the sum that was normalised; then, with return_dropout_mask, uint8 masks that are 1 for the kept elements.
The sum has the residual's dtype. Without a residual it has x0's, or fp32 with residual_in_fp32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flash_attn.ops.triton.layer_norm import layer_norm_fn


def _byte_mask(mask: Tensor | None, x0: Tensor) -> Tensor:
    return x0.new_ones(x0.shape, dtype=torch.uint8) if mask is None else mask.view(torch.uint8)


def dropout_add_norm(
    rms: bool,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Normalises dropout(x0 * rowscale * layerscale) + residual, with a scale for each row and for each column."""
    if layerscale is not None and layerscale.shape != x0.shape[-1:]:
        raise RuntimeError(f"layerscale has shape {tuple(layerscale.shape)}; it must be {tuple(x0.shape[-1:])}")
    results = layer_norm_fn(
        x0 if layerscale is None else x0 * layerscale.float(), weight, bias, residual, eps=epsilon, dropout_p=dropout_p,
        rowscale=rowscale, prenorm=prenorm, residual_in_fp32=residual_in_fp32, is_rms_norm=rms,
        return_dropout_mask=return_dropout_mask, out_dtype=x0.dtype,
    )  # fmt: skip
    if isinstance(results, Tensor):
        return results
    totals = [results[1].to(x0.dtype) if residual is None and not residual_in_fp32 else results[1]] if prenorm else []
    masks = [_byte_mask(results[-2], x0)] if return_dropout_mask else []
    return results[0], *totals, *masks


def _select_rows(x: Tensor, subset: Tensor, count: int, like: Tensor) -> Tensor:
    """The rows that `subset` numbers from 1 to count. Unlike a boolean index, this does not wait for the device."""
    numbers = subset.flatten().long()
    sources = numbers.new_zeros(count + 1).scatter_(0, numbers, torch.arange(len(numbers), device=x.device))
    return x.reshape(-1, x.shape[-1]).index_select(0, sources[1:]).view(-1, *like.shape[1:])


def dropout_add_norm_subset(
    rms: bool,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    layerscale: Tensor | None = None,
    x0_subset: Tensor | None = None,
    out_subset: Tensor | None = None,
    rowscale_const: float = 1.0,
    out_numrows: int = 0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """For stochastic depth that skips the work of dropped samples: x0 and the output hold only some of the sum's rows.

    Args:
        x0_subset, out_subset: for each row of the sum, its row in x0 or in the output counted from 1, or 0 for none.
        rowscale_const: multiplies x0.
        out_numrows: the number of rows that out_subset selects.
    """
    x, rows = x0, x0.shape[:-1].numel()
    if x0_subset is not None:
        rows = x0_subset.numel()
        x = F.embedding(x0_subset.flatten(), F.pad(x0.reshape(-1, x0.shape[-1]), (0, 0, 1, 0)), padding_idx=0)
        x = x.view(-1, *x0.shape[1:])
    if out_subset is not None and (out_subset.numel() != rows or not 0 <= out_numrows <= rows):
        raise RuntimeError(
            f"out_subset has {out_subset.numel()} entries and out_numrows is {out_numrows}, but the sum has {rows} rows"
        )
    rowscale = None if rowscale_const == 1 else x.new_full(x.shape[:-1], rowscale_const, dtype=torch.float32)
    flags = prenorm, residual_in_fp32, return_dropout_mask
    found = dropout_add_norm(rms, x, residual, weight, bias, dropout_p, epsilon, rowscale, layerscale, *flags)
    results = [found] if isinstance(found, Tensor) else list(found)
    if out_subset is not None:
        results[0] = _select_rows(results[0], out_subset, out_numrows, x0)
    if return_dropout_mask and x0_subset is not None:
        results[-1] = _select_rows(results[-1], x0_subset, x0.shape[:-1].numel(), x0)
    return results[0] if len(results) == 1 else tuple(results)


def dropout_add_norm_parallel_residual(
    rms: bool,
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> tuple[Any, ...]:
    """Normalises dropout(x0) + dropout(x1) + residual under two weights. Without weight1 the second result is None."""
    found = layer_norm_fn(
        x0, weight0, bias0, residual, x1, weight1, bias1, epsilon, dropout_p, None, prenorm, residual_in_fp32,
        is_rms_norm=rms, return_dropout_mask=return_dropout_mask,
    )  # fmt: skip
    results: list[Any] = [found] if isinstance(found, Tensor) else list(found)
    if weight1 is None:
        results.insert(1, None)
    if return_dropout_mask:
        results[-2:] = [_byte_mask(mask, x0) for mask in results[-2:]]
    return tuple(results)


class DropoutAddNorm(nn.Module):
    """dropout_add_norm with its parameters. `p` is the dropout rate while training."""

    _rms: bool
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise RuntimeError(f"p is {p}; it must be from 0 to 1")
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None if self._rms else nn.Parameter(torch.zeros_like(self.weight)))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        operands = x0, residual, self.weight, self.bias, self.p if self.training else 0.0, self.eps
        return dropout_add_norm(self._rms, *operands, prenorm=self.prenorm, residual_in_fp32=self.residual_in_fp32)
