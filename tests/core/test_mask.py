"""The mask's intervals against the matrix of visible pairs."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.oracle import visible_keys

lengths = st.integers(0, 24)
bounds = st.integers(-1, 30)
chunks = st.just(0) | st.integers(1, 12)


def members(interval):
    return list(range(interval.begin, interval.end))


def marked(flags):
    return flags.nonzero().flatten().tolist()


def mask_and_matrix(core, len_q, len_k, left, right, chunk):
    sides = [core.MAX_LENGTH if bound < 0 else bound for bound in (left, right)]
    visible = visible_keys(len_q, len_k, window=(left, right))
    if chunk:
        visible &= torch.arange(len_k) // chunk == (torch.arange(len_q)[:, None] + len_k - len_q) // chunk
    return core.Mask(len_q, len_k, *sides, chunk), visible


@settings(max_examples=150)
@given(lengths, lengths, bounds, bounds, chunks)
def test_single_rows_and_columns(core, len_q, len_k, left, right, chunk):
    mask, visible = mask_and_matrix(core, len_q, len_k, left, right, chunk)
    assert [members(mask.keys_of(query)) for query in range(len_q)] == [marked(row) for row in visible]
    assert [members(mask.queries_of(key)) for key in range(len_k)] == [marked(column) for column in visible.T]
    assert not members(mask.queries_of(len_k))


@settings(max_examples=150)
@given(lengths, lengths, bounds, bounds, chunks, st.integers(1, 9))
def test_tiles(core, len_q, len_k, left, right, chunk, block):
    mask, visible = mask_and_matrix(core, len_q, len_k, left, right, chunk)
    for first in range(0, len_q + block, block):
        rows = visible[first : first + block]
        keys = mask.keys_of_any(first, block)
        assert members(keys) == marked(rows.any(0))
        assert members(keys.tiles(4)) == sorted({key // 4 for key in members(keys)})
        if first < len_q:
            assert members(mask.keys_of_all(first, block)) == marked(rows.all(0))
    for first in range(0, len_k + block, block):
        columns = visible[:, first : first + block]
        assert members(mask.queries_of_any(first, block)) == marked(columns.any(1))
        assert members(mask.queries_of_all(first, block)) == (marked(columns.all(1)) if first + block <= len_k else [])


@settings(max_examples=150)
@given(lengths, lengths, bounds, bounds, chunks, st.integers(1, 9))
def test_a_walk_skips_hidden_tiles_and_masks_only_partial_ones(core, len_q, len_k, left, right, chunk, block):
    mask, visible = mask_and_matrix(core, len_q, len_k, left, right, chunk)

    def expected(resident, whole=True):
        tiles = [(row, resident[:, row : row + 4]) for row in range(0, resident.shape[1], 4)]
        return [(row, not (whole and tile.shape[1] == 4 and tile.all())) for row, tile in tiles if tile.any()]

    for first in range(0, len_q, block):
        assert mask.keys_ascending(first, block) == expected(visible[first : first + block])
        assert mask.keys_descending(first, block) == expected(visible[first : first + block])[::-1]
    for first in range(0, len_k, block):
        assert mask.queries_ascending(first, block) == expected(
            visible.T[first : first + block], first + block <= len_k
        )


extremes = st.sampled_from([0, 1, 2**28, 2**29 - 1])


@given(
    extremes.filter(bool), extremes.filter(bool), extremes | st.just(2**29), extremes | st.just(2**29), st.booleans()
)
def test_the_largest_lengths_do_not_overflow(core, len_q, len_k, left, right, last):
    mask, query = core.Mask(len_q, len_k, left, right, 0), last * (len_q - 1)
    keys, centre = mask.keys_of(query), query + len_k - len_q
    assert (keys.begin, keys.end) == (max(centre - left, 0), min(centre + right + 1, len_k))
    if keys.begin < keys.end:
        assert mask.queries_of(keys.end - 1).covers(query, 1)


@given(extremes.filter(bool), extremes.filter(bool), st.sampled_from([1, 3, 2**28 + 1, 2**29 - 1, 2**31 - 1]))
def test_the_largest_chunks_do_not_overflow(core, len_q, len_k, chunk):
    mask = core.Mask(len_q, len_k, core.MAX_LENGTH, core.MAX_LENGTH, chunk)
    keys = mask.keys_of(len_q - 1)
    assert (keys.begin, keys.end) == ((len_k - 1) // chunk * chunk, len_k)
    assert mask.queries_of(len_k - 1).covers(len_q - 1, 1)
    assert len_q <= len_k or mask.keys_of(0).end <= 0
