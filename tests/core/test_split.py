"""The decode kernels' ranges: every visible key tile exactly once, in slots that the merge finds."""

from collections import defaultdict
from itertools import accumulate

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.oracle import visible_keys

OPEN = 2**29
BLOCK_Q, BLOCK_K = 4, 8


def divide(core, lengths, workers, group=1, window=(-1, -1), least_steps=1, cut=True, decode_len_q=0):
    """`lengths` holds each sequence's (queries, keys)."""
    batch = core.Batch()
    batch.batch, batch.decode_len_q = len(lengths), decode_len_q
    batch.cu_seqlens_q, batch.cu_seqlens_k = ([0, *accumulate(side)] for side in zip(*lengths, strict=True))
    batch.rows_q, batch.rows_k = batch.cu_seqlens_q[-1], batch.cu_seqlens_k[-1]
    left, right = (OPEN if side < 0 else side for side in window)
    return batch.ranges(group, left, right, BLOCK_Q, BLOCK_K, workers, least_steps, cut)


def visible_tiles(lengths, group, window, decode_len_q):
    """By (sequence, first packed row)."""
    tiles = {}
    for index, (len_q, len_k) in enumerate(lengths):
        rows = visible_keys(len_q, len_k, window=window).repeat_interleave(group, 0)
        for first in range(0, len(rows) if decode_len_q == 0 or len_q <= decode_len_q else 0, BLOCK_Q):
            tiles[index, first] = (rows[first : first + BLOCK_Q].nonzero()[:, 1] // BLOCK_K).unique().tolist()
    return tiles


@settings(max_examples=300)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 7), st.integers(0, 90)), min_size=1, max_size=5),
    workers=st.integers(1, 12),
    group=st.integers(1, 3),
    window=st.tuples(st.integers(-1, 30), st.integers(-1, 3)),
    least_steps=st.integers(1, 3),
    cut=st.booleans(),
    decode_len_q=st.integers(0, 3),
)
def test_ranges_cover_every_tile_once(core, lengths, workers, group, window, least_steps, cut, decode_len_q):
    ranges = divide(core, lengths, workers, group, window, least_steps, cut, decode_len_q)
    parts, fixups = defaultdict(list), defaultdict(list)
    for worker, (segments, fixup) in enumerate(ranges):
        for segment in segments:
            parts[segment.sequence.index, segment.first_row].append((worker, segment))
        if fixup:
            fixups[fixup.segment.sequence.index, fixup.segment.first_row].append(
                (worker, fixup.first_worker, fixup.parts)
            )
    covered = {
        unit: [tile for _, segment in found for tile in range(*segment.tiles())] for unit, found in parts.items()
    }
    assert covered == visible_tiles(lengths, group, window, decode_len_q)

    for unit, found in parts.items():
        first, count = found[0][0], len(found)
        slots = [-1] if count == 1 else [2 * first + 1, *(2 * (first + part) for part in range(1, count))]
        assert [segment.slot for _, segment in found] == slots and (cut or count == 1)
        assert fixups[unit] == [(first + part, first, count) for part in range(1, count)]
    assert fixups.keys() == parts.keys()


def test_one_long_request_is_spread_over_every_worker(core):
    ranges = divide(core, [(1, 5)] * 10 + [(1, 80_000)] + [(1, 5)] * 10, workers=33)
    loads = [sum(len(range(*segment.tiles())) for segment in segments) for segments, _ in ranges]
    assert max(loads) <= 1.01 * sum(loads) / len(loads)


@settings(max_examples=300)
@given(number=st.integers(0, 2**31 - 1), divisor=st.integers(1, 2**31 - 1) | st.integers(1, 300))
@example(number=2**31 - 1, divisor=1)
@example(number=2**31 - 1, divisor=7)
@example(number=2**31 - 2, divisor=2**31 - 1)
def test_quick_division(core, number, divisor):
    for near in (number, number // divisor * divisor, max(number // divisor * divisor - 1, 0)):
        assert core.quotient(near, divisor) == near // divisor
