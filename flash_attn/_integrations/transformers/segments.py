"""Turns a boolean attention mask into kernel calls that show each query exactly the keys that the mask does.

Reading a mask costs the kernels time, and memory for every score. They also take a ragged batch of segments, each a run
of queries with a run of keys, and one window that is aligned at every segment's bottom right. Once the keys that no
query sees are left out, that describes most padding, packing, sliding windows, chunks and the unused slots of a cache.
Padding tokens that see earlier keys lose that alignment, and take a window with one boolean for each key. A prefix
whose tokens all see each other, as an image's do, takes a second call. Every call is checked against the mask, and one
that does not fit is read after all.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Each segment gets a copy of its keys, so segments that share keys cost memory.
_MOST_COPIES_OF_A_KEY = 32


class Segments(NamedTuple):
    queries: Tensor  # their indices among all of the batch's queries
    keys: Tensor  # the same for the keys
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Call(NamedTuple):
    window: tuple[int, int]
    segments: Segments | None = None
    key_span: Tensor | None = None  # (2, batch): the first key and the end of those that all of an entry's queries use
    live_keys: Tensor | None = None  # (batch, 1, 1, keys)

    @property
    def has_whole_rows(self) -> bool:
        """Each batch entry is one segment, with all of its queries and keys."""
        return self.segments is None and self.key_span is None and self.live_keys is None


class _Rows(NamedTuple):
    """The queries that see a key, in order. Query n sees the keys from first[n] up to end[n] of those that are seen."""

    queries: Tensor
    first: Tensor
    end: Tensor


def _summarise(blocks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """On the host: each query's first key, last key and number of keys, (3, batch, queries), and the keys seen."""
    summaries, seen = [], []
    for block in blocks:
        ones = block.view(torch.uint8)
        last = block.shape[2] - 1 - ones.flip(2).argmax(2)
        summaries.append(torch.stack((ones.argmax(2), last, block.sum(2, dtype=torch.int32))))
        seen.append(ones.amax(1).view(torch.bool))
    return torch.cat(summaries, 2).cpu(), reduce(torch.logical_or, seen).cpu()


def _boundaries(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def _fit(rows: _Rows, breaks: Tensor, keys: Tensor) -> tuple[tuple[int, int], Segments] | None:
    """The window under which the segments give these rows, if there is one. breaks[n] parts row n from row n + 1."""
    cu_seqlens_q = F.pad(breaks, (1, 1), value=True).nonzero()[:, 0]
    lengths_q = cu_seqlens_q.diff()
    starts, ends = rows.first[cu_seqlens_q[:-1]], rows.end[cu_seqlens_q[1:] - 1]
    start, end, end_q = torch.stack((starts, ends, cu_seqlens_q[1:])).repeat_interleave(lengths_q, 1)
    diagonal = torch.arange(len(rows.first)) + end - end_q
    left, right = int((diagonal - rows.first).max()), int((rows.end - 1 - diagonal).max())
    if not (rows.first.equal(start.maximum(diagonal - left)) and rows.end.equal(end.minimum(diagonal + right + 1))):
        return None
    lengths_k = ends - starts
    cu_seqlens_k = _boundaries(lengths_k)
    if cu_seqlens_k[-1] > _MOST_COPIES_OF_A_KEY * len(keys):
        return None
    chosen = torch.arange(int(cu_seqlens_k[-1])) + (starts - cu_seqlens_k[:-1]).repeat_interleave(lengths_k)
    window = -1 if rows.first.equal(start) else left, -1 if rows.end.equal(end) else right
    sizes = cu_seqlens_q.int(), cu_seqlens_k.int(), int(lengths_q.max()), int(lengths_k.max())
    return window, Segments(rows.queries, keys[chosen], *sizes)


def _disjoint(rows: _Rows) -> Tensor:
    return rows.first[1:] >= rows.end[:-1]


def _fit_blocks_and_diagonal(rows: _Rows, keys: Tensor) -> list[tuple[tuple[int, int], Segments] | None]:
    """One call for the runs of queries whose keys end at the same place, and one for the others."""
    level = rows.end.diff() == 0
    in_block = F.pad(level, (1, 0)) | F.pad(level, (0, 1))
    fits = []
    for chosen, step in ((in_block, 0), (~in_block, 1)):
        if chosen.any():
            part = _Rows(*(field[chosen] for field in rows))
            fits.append(_fit(part, (part.end.diff() != step) | _disjoint(part), keys))
    return fits


def _window_over_seen_keys(first: Tensor, last: Tensor, count: Tensor, seen: Tensor) -> tuple[int, int] | None:
    """The narrowest window that holds each query's keys, if it holds no other key that is seen."""
    queries, keys = count.shape[1], seen.shape[1]
    diagonal = torch.arange(keys - queries, keys)
    left, right = (max(int(reach[count > 0].max()), 0) for reach in (diagonal - first, last - diagonal))
    before = F.pad(seen.cumsum(1), (1, 0))
    inside = before[:, (diagonal + right + 1).clamp(0, keys)] - before[:, (diagonal - left).clamp(0, keys)]
    if not inside.equal(count):
        return None
    return -1 if left >= keys - 1 else left, -1 if right >= queries - 1 else right


def _key_span(segments: Segments, batch: int, queries: int, keys: int) -> Tensor | None:
    if len(segments.cu_seqlens_q) != batch + 1 or len(segments.queries) != batch * queries:
        return None
    positions, cu_seqlens = segments.keys % keys, segments.cu_seqlens_k
    first, end = positions[cu_seqlens[:-1]], positions[cu_seqlens[1:] - 1] + 1
    return torch.stack((first, end)).int() if (end - first == cu_seqlens.diff()).all() else None


def calls_for(blocks: Iterable[Tensor], device: torch.device, forward_only: bool) -> tuple[Call, ...] | None:
    """None if no calls amount to the mask. `blocks` are its consecutive rows, each (batch, rows, keys).

    A call with a span of keys reads them in place, but has neither a gradient nor dropout, so it needs `forward_only`.
    """
    (first, last, count), seen = _summarise(blocks)
    if forward_only and count.shape[1] == 1 and count.equal(last - first + 1):  # A step of decoding.
        return (Call((-1, -1), None, torch.stack((first, last + 1))[:, :, 0].to(device, torch.int32)),)
    live = count > 0
    if not live.any():
        return ()
    rank = seen.flatten().cumsum(0).view_as(seen)  # 1 for the first key that is seen
    rows = _Rows(live.flatten().nonzero()[:, 0], rank.gather(1, first)[live] - 1, rank.gather(1, last)[live])
    if not (rows.end - rows.first).equal(count[live]):
        return None
    keys = seen.flatten().nonzero()[:, 0]
    whole = _fit(rows, _disjoint(rows), keys)
    if whole is None and (over_seen_keys := _window_over_seen_keys(first, last, count, seen)):
        return (Call(over_seen_keys, live_keys=seen[:, None, None].to(device)),)
    calls = []
    for fit in [whole] if whole else _fit_blocks_and_diagonal(rows, keys):
        if fit is None:
            return None
        window, segments = fit
        span = _key_span(segments, live.shape[0], live.shape[1], seen.shape[1])
        if span is not None and seen.all():
            return (Call(window),)
        if span is not None and forward_only:
            return (Call(window, None, span.to(device)),)
        on_device = Segments(*(x.to(device) if isinstance(x, Tensor) else x for x in segments))  # type: ignore[arg-type]
        calls.append(Call(window, on_device))
    return tuple(calls)
