"""Joins the results of attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) == 0 or len(outs) != len(lses):
        raise RuntimeError(f"outs and lses must have the same length, at least 1, but have {len(outs)} and {len(lses)}")
    first = outs[0]
    if first.dim() not in (3, 4) or not first.is_floating_point():
        raise RuntimeError(
            "outs must be floating-point (batch, length, heads, size) or (tokens, heads, size), but outs[0] is "
            f"{first.dtype} {tuple(first.shape)}"
        )
    lse_shape = (*first.shape[:-3], first.shape[-2], first.shape[-3])
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if out.shape != first.shape:
            raise RuntimeError(f"outs[{index}] must have shape {tuple(first.shape)}, but has {tuple(out.shape)}")
        if lse.shape != lse_shape:
            raise RuntimeError(f"lses[{index}] must have shape {lse_shape}, but has {tuple(lse.shape)}")


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over the union of several disjoint key sets, from those of each. Differentiable.

    Args:
        outs: each (batch, length, heads, size), or (tokens, heads, size). The result has the first one's dtype.
        lses: each (batch, heads, length), or (heads, tokens). Either infinity marks a row that saw no key.
    """
    _check(outs, lses)
    parts = torch.stack(list(lses))
    parts = parts.to(torch.promote_types(parts.dtype, torch.float32))
    absent = parts.isinf()
    unseen = absent.all(0)
    # Rows that saw no key anywhere get finite stand-ins, or their gradients would be NaN.
    parts = parts.masked_fill(absent, -torch.inf).masked_fill(unseen, 0.0)
    weights = parts.softmax(0).mT[..., None]
    out = outs[0].masked_fill(absent[0].mT[..., None], 0.0) * weights[0]
    for index in range(1, len(outs)):
        out = torch.addcmul(out, outs[index].masked_fill(absent[index].mT[..., None], 0.0), weights[index])
    return out.to(outs[0].dtype), parts.logsumexp(0).masked_fill(unseen, -torch.inf)
