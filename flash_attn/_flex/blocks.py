"""From a BlockMask's lists and its mask_mod to the op's options block_mask and partial_blocks.

The lists are read on the device at every call. The host remembers only which blocks have been partial, since it must
know their number to allocate their values, and the values themselves if nothing can have changed them.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flash_attn._flex.mask import MaskFunction

CELL = 64  # The kernels take blocks whose sides are multiples of this.
FIRST_PARTIAL = 2  # As in csrc/core/mask/records.h.
_FEW_SCORES = 1 << 22  # Up to so many, evaluating every block costs less than finding the partial ones.
_SCORES_AT_ONCE = 1 << 24  # Bounds the temporaries of a mask_mod.
_MOST_LAYOUTS = 8  # For one BlockMask.


class Grid(NamedTuple):
    """A table's shape, and the scores that it covers."""

    batch: int
    heads: int
    seqlen_q: int
    seqlen_k: int
    block_q: int
    block_k: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, -(-self.seqlen_q // self.block_q), -(-self.seqlen_k // self.block_k)

    @property
    def rows(self) -> int:
        """Those of a block that must be evaluated."""
        return 1 if self.seqlen_q == 1 else self.block_q


@dataclasses.dataclass
class _Layout:
    """The blocks that may be partial."""

    slots: Tensor  # Each block's entry in the table if it is partial, and 0 if it cannot be.
    indices: Sequence[Tensor]  # As MaskFunction.evaluate takes them.
    complete: Tensor | None = None  # The device clears it on meeting a partial block without a slot.
    stamp: Hashable = None
    stream: Any = None
    identity: Hashable = None
    values: Tensor | None = None


_layouts: WeakIdKeyDictionary = WeakIdKeyDictionary()  # By kv_indices, and then by Grid.
_in_graphs: WeakIdKeyDictionary = WeakIdKeyDictionary()  # What CUDA graphs read, kept for as long as their lists.


def block_options(
    lists: Sequence[Tensor], block_size: Sequence[int], mask: MaskFunction | None, q: Tensor, k: Tensor
) -> tuple[Tensor, Tensor]:
    """`lists` are the counts and indices of the partial blocks, and then perhaps of the full ones."""
    batch, seqlen_q, heads, _ = q.shape
    by_batch = any(x.dim() == 4 and x.shape[0] > 1 for x in lists[1::2]) or (mask and mask.reads_batch)
    by_head = any(x.dim() >= 3 and x.shape[-3] > 1 for x in lists[1::2]) or (mask and mask.reads_head)
    grid = Grid(batch if by_batch else 1, heads if by_head else 1, seqlen_q, k.shape[1], *block_size)
    if grid.block_q % CELL or grid.block_k % CELL:
        return _in_cells(lists, grid, mask)
    if mask is None or 0 in grid.shape:
        return _table(lists, grid), q.new_empty((0, *block_size), dtype=torch.bool)
    capturing = q.is_cuda and torch.cuda.is_current_stream_capturing()
    layout, table = _layout_and_table(lists, grid, capturing)
    values = layout.values if mask.identity is not None and mask.identity == layout.identity else None
    if values is None:
        values = _values(mask, layout.indices, grid)
        if mask.identity is not None and not capturing:
            layout.identity, layout.values = mask.identity, values
    if capturing:
        _in_graphs.setdefault(lists[1], []).append(dataclasses.replace(layout))
    return table, values


def _table(lists: Sequence[Tensor], grid: Grid, layout: _Layout | None = None) -> Tensor:
    batch, heads, rows, _ = grid.shape
    operands = []
    for place, tensor in enumerate(lists):
        tensor = tensor.int() if place % 2 else tensor.int()[..., None]
        tensor = tensor if tensor.shape[-2] == rows else tensor[..., :rows, :]
        operands.append(tensor.expand(batch, heads, rows, -1))
    table = operands[0].new_empty(grid.shape)
    torch.ops.flash_attn._block_table.default(table, operands, layout and layout.slots, layout and layout.complete)
    return table


def _layout_and_table(lists: Sequence[Tensor], grid: Grid, capturing: bool) -> tuple[_Layout, Tensor]:
    counts, indices = lists[:2]
    known = _layouts.setdefault(indices, {})
    layout: _Layout | None = known.get(grid)
    stream = torch.cuda.current_stream(indices.device) if indices.is_cuda else None
    versioned = not (counts.is_inference() or indices.is_inference())
    stamp = (counts._version, indices._version, id(counts)) if versioned else None
    few = math.prod(grid.shape) * grid.rows * grid.block_k <= _FEW_SCORES

    if layout is not None and (capturing or (layout.stream == stream and (few or layout.stamp == stamp))):
        table = _table(lists, grid, layout)
        if few:
            return layout, table
        if indices.is_cuda and (versioned or capturing):
            message = "flash_attn: a BlockMask has new partial blocks that the host did not see; make a new BlockMask"
            torch._assert_async(layout.complete, message)  # type: ignore[arg-type]
            return layout, table
        if layout.complete:
            return layout, table

    if capturing and not few:
        raise RuntimeError("flex_attention must be called once with this block_mask before a CUDA graph captures it")
    layout = _layout_of(None if few else _table(lists[:2], grid), grid, indices.device)
    layout.stamp, layout.stream = stamp, stream
    if not capturing:
        if len(known) >= _MOST_LAYOUTS:
            known.clear()
        known[grid] = layout
    return layout, _table(lists, grid, layout)


def _layout_of(partial: Tensor | None, grid: Grid, device: torch.device) -> _Layout:
    """For the blocks where `partial` is not zero, which waits for the device, or else for all."""
    with torch.inference_mode(False):  # A later call may save these for its backward pass.
        blocks = math.prod(grid.shape)
        places = torch.arange(blocks, device=device) if partial is None else partial.flatten().nonzero()[:, 0]
        slots = torch.zeros(blocks, dtype=torch.int32, device=device)
        slots[places] = torch.arange(FIRST_PARTIAL, FIRST_PARTIAL + len(places), dtype=torch.int32, device=device)
        _, heads, rows, columns = grid.shape
        place = places[:, None, None]
        queries = place // columns % rows * grid.block_q + torch.arange(grid.rows, device=device)[:, None]
        keys = place % columns * grid.block_k + torch.arange(grid.block_k, device=device)
        head = place // (rows * columns)
        indices = head // heads, head % heads, queries.clamp_max(grid.seqlen_q - 1), keys.clamp_max(grid.seqlen_k - 1)
        return _Layout(slots.view(grid.shape), indices, slots.new_ones(()))


def _values(mask: MaskFunction, indices: Sequence[Tensor], grid: Grid) -> Tensor:
    count, step = len(indices[0]), max(_SCORES_AT_ONCE // (grid.rows * grid.block_k), 1)
    with torch.inference_mode(False), torch.no_grad():
        if 0 < count <= step:
            values = mask.evaluate(indices)
        else:
            values = indices[0].new_empty((count, grid.rows, grid.block_k), dtype=torch.bool)
            for first in range(0, count, step):
                values[first : first + step] = mask.evaluate([index[first : first + step] for index in indices])
        return values.expand(count, grid.block_q, grid.block_k)


def _in_cells(lists: Sequence[Tensor], grid: Grid, mask: MaskFunction | None) -> tuple[Tensor, Tensor]:
    """For blocks of another size: every cell that a listed block touches is partial, and looks its blocks up."""
    partial = _table(lists[:2], grid) != 0
    full = _table(lists[2:], grid) != 0 if len(lists) > 2 else torch.zeros_like(partial)
    cells = grid._replace(block_q=CELL, block_k=CELL)
    touched = partial | full
    for axis, block, length in ((2, grid.block_q, grid.seqlen_q), (3, grid.block_k, grid.seqlen_k)):
        first = torch.arange(0, length, CELL, device=touched.device)
        last = (first + CELL - 1).clamp_max(length - 1)
        so_far = touched.cumsum(axis, dtype=torch.int32)
        later = so_far.index_select(axis, last // block) > so_far.index_select(axis, first // block)
        touched = touched.index_select(axis, first // block) | later

    def evaluate(indices: Sequence[Tensor]) -> Tensor:
        block = indices[0], indices[1], indices[2] // grid.block_q, indices[3] // grid.block_k
        return full[block] | (partial[block] & mask.evaluate(indices) if mask else partial[block])

    layout = _layout_of(touched, cells, touched.device)
    return layout.slots, _values(MaskFunction(evaluate, True, True), layout.indices, cells)
