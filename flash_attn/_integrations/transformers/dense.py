"""Attention under the masks and position biases that no window or ragged batch amounts to."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_attn._api.calls import run
from flash_attn._dispatch.arguments import Window, draw_seed, read_options
from flash_attn._integrations.transformers.masks import booleans_of

_CELL, _FIRST_PARTIAL = 64, 2  # As in csrc/core/mask/records.h.


def _as_blocks(visible: Tensor) -> dict[str, Tensor]:
    """Each batch entry's mask as one partial block. Unlike attn_mask, that can stand beside a bias."""
    batch, _, queries, keys = visible.shape
    table = torch.arange(_FIRST_PARTIAL, _FIRST_PARTIAL + batch, dtype=torch.int32, device=visible.device)
    blocks = F.pad(visible[:, 0], (0, -keys % _CELL, 0, -queries % _CELL))
    return {"block_mask": table.view(batch, 1, 1, 1), "partial_blocks": blocks}


def attend_densely(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, window: Window, **options: Any
) -> Tensor:
    visible = None if mask is None else booleans_of(mask)
    if visible is not None and bias is not None:
        # Their sum would have a copy of the bias for each batch entry, and could skip no tile.
        options |= _as_blocks(visible[..., : k.shape[1]].expand(-1, -1, q.shape[1], -1))
    elif mask is not None:
        mask = (mask if visible is None else visible)[..., : k.shape[1]]
        if bias is None:
            bias = mask
        else:
            bias = bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    if bias is not None and bias.is_floating_point() and bias.dtype != q.dtype:
        bias = bias.float()
    options["sink"] = options.pop("learnable_sink")
    if options["dropout_p"]:
        options["rng_state"] = draw_seed(q.device)
    return run((q, k, v), read_options(q, window, attn_mask=bias, **options), False)
