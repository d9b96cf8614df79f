"""The reference's masks: attn_mask, qq_bias, and block_mask with its partial_blocks."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from flash_attn._reference.attention import Attention


def patch_of(mask: Tensor, sequence: int, rows: slice, columns: slice) -> Tensor:
    """A view (heads, rows, columns) of a tensor that broadcasts to the scores. An axis of size 1 stays so."""
    mask = mask[(None,) * (4 - mask.dim())]
    batch, _, queries, keys = mask.shape
    return mask[sequence if batch > 1 else 0, :, rows if queries > 1 else slice(1), columns if keys > 1 else slice(1)]


def _block_mask(table: Tensor, partial: Tensor, sequence: int, rows: slice, len_k: int) -> Tensor:
    queries, keys = torch.arange(rows.start, rows.stop)[:, None], torch.arange(len_k)
    count, down, across = partial.shape
    entries = table[min(sequence, len(table) - 1)][:, queries // down, keys // across].long()
    blocks = torch.cat((partial.new_zeros(1, down, across), partial.new_ones(1, down, across), partial))
    return blocks[entries.where((entries >= 0) & (entries < count + 2), 0), queries % down, keys % across]


def apply_masks(call: "Attention", scores: Tensor, sequence: int, rows: slice, padding: int, context: int) -> None:
    """Changes scores (heads, rows, keys) in place. `padding` precedes the keys, and `context` keys the queries' own."""
    len_k = scores.shape[-1]
    if call.attn_mask is not None:
        patch = patch_of(call.attn_mask, sequence, rows, slice(padding, padding + len_k))
        if patch.dtype == torch.bool:
            scores.masked_fill_(~patch, -torch.inf)
        else:
            scores += patch
    if call.qq_bias is not None:
        patch = call.qq_bias[rows, max(-context, 0) : len_k - context]
        scores[:, : len(patch), max(context, 0) :][..., : patch.shape[1]] += patch
    if call.block_mask is not None and call.partial_blocks is not None:
        scores.masked_fill_(~_block_mask(call.block_mask, call.partial_blocks, sequence, rows, len_k), -torch.inf)
