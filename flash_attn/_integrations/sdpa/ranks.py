"""Brings a call of scaled_dot_product_attention, whose outer axes may be any and may broadcast, to calls with four."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> list[Tensor] | None:
    """Views that agree on their outer axes, or None if they do already, or cannot. K and V keep a single head."""
    own = 3 if enable_gqa else 2
    if min(q.dim(), k.dim(), v.dim()) < own or q.shape[:-own] == k.shape[:-own] == v.shape[:-own]:
        return None
    if q.dim() > 2 and k.shape[-3:-2] == v.shape[-3:-2] == (1,):
        own = 3
    try:
        outer = torch.broadcast_shapes(*(x.shape[:-own] for x in (q, k, v)))
    except RuntimeError:
        return None
    return [x.expand(*outer, *x.shape[-own:]) for x in (q, k, v)]


def in_four_dimensions(attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """The axes before the heads become one batch. q, k and v agree on them, and the mask broadcasts."""
    outer = q.shape[:-3]
    if mask is not None:
        mask = mask[(None,) * (max(q.dim(), 4) - mask.dim())]
    if q.dim() < 4:
        lifted = (None,) * (4 - q.dim())
        return attend(q[lifted], k[lifted], v[lifted], mask)[(0,) * len(lifted)]
    if mask is not None and math.prod(mask.shape[:-3]) > 1:
        spread = mask.expand(*outer, *mask.shape[-3:])
        # One stride cannot follow a mask along some of the batch's axes alone. Where a copy would be large, as for a
        # pair bias that all rows of an alignment share, each index of the shortest axis gets a call of its own.
        if spread.numel() > max(mask.numel(), q.numel() + k.numel() + v.numel()):
            axis = min(range(len(outer)), key=lambda axis: outer[axis])
            masks = mask.unbind(axis) if mask.shape[axis] > 1 else [mask.squeeze(axis)] * outer[axis]
            parts = zip(q.unbind(axis), k.unbind(axis), v.unbind(axis), masks, strict=True)
            return torch.stack([in_four_dimensions(attend, *part) for part in parts], axis)
        mask = spread
    q, k, v = (x.flatten(0, -4) for x in (q, k, v))
    return attend(q, k, v, None if mask is None else mask.flatten(0, -4)).unflatten(0, outer)
