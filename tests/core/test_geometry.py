"""Sequences and work items: exact on well-formed index arrays, and inside the tensors on any others."""

import itertools
from collections import Counter

from hypothesis import example, given, settings
from hypothesis import strategies as st

any_index = st.integers(-3, 40) | st.sampled_from([-(2**31), 2**31 - 1, 2**30])
small = st.integers(0, 20)


def new_batch(core, **fields):
    batch = core.Batch()
    for name, value in fields.items():
        setattr(batch, name, value)
    return batch


@st.composite
def malformed_fields(draw):
    batch, page_size = draw(st.integers(1, 4)), draw(st.integers(0, 5))

    def indices(count):
        return st.lists(any_index, min_size=count, max_size=count)

    fields = {"batch": batch, "rows_q": draw(st.integers(1, 30)), "rows_k": draw(small), "entries_k": batch}
    fields |= {name: draw(st.none() | indices(batch)) for name in ("seqused_q", "seqused_k", "leftpad_k")}
    fields["appended_k"] = draw(small)
    if draw(st.booleans()):
        fields |= {"cu_seqlens_q": draw(indices(batch + 1)), "cu_seqlens_k": draw(indices(batch + 1)), "entries_k": 1}
    elif not page_size:
        fields["cache_batch_idx"] = draw(st.none() | indices(batch))
    if page_size:
        width = draw(st.integers(1, 4))
        fields |= {"page_size": page_size, "rows_k": width * page_size, "entries_k": 7}
        fields["block_table"] = draw(indices(batch * width))
    return fields


def assert_inside(batch, sequence):
    assert 0 <= sequence.index < batch.batch
    assert 0 <= sequence.batch_q < (1 if batch.cu_seqlens_q else batch.batch)
    assert 0 <= sequence.begin_q <= sequence.begin_q + sequence.len_q <= batch.rows_q
    assert 0 <= sequence.len_k <= sequence.owned_k
    assert 0 <= sequence.begin_k <= batch.rows_k - sequence.owned_k
    for key in range(sequence.len_k):
        entry, row = batch.key(sequence, key)
        assert 0 <= entry < batch.entries_k and 0 <= row < (batch.page_size or batch.rows_k)


@settings(max_examples=200)
@given(malformed_fields(), st.integers(1, 8), st.integers(1, 5), st.booleans())
def test_any_index_arrays_stay_inside_the_tensors(core, fields, block, together, tiles_keys):
    batch = new_batch(core, heads=2, **fields)
    tiles_keys = tiles_keys and batch.rows_k > 0 and not batch.page_size
    for item in batch.work_items(block, together, tiles_keys, 8):
        assert_inside(batch, item.sequence)
        assert 0 <= item.head < 2
        if item.live:
            assert 0 <= item.tile * block < (item.sequence.owned_k if tiles_keys else item.sequence.len_q)


@st.composite
def well_formed_fields(draw):
    batch = draw(st.integers(1, 5))
    if draw(st.booleans()):
        return {"batch": batch, "entries_k": batch, "rows_q": draw(small) + 1, "rows_k": draw(small) + 1}
    fields = {"batch": batch}
    for side in "qk":
        *bounds, rows = itertools.accumulate(draw(st.lists(small, min_size=batch + 2, max_size=batch + 2)))
        fields |= {f"cu_seqlens_{side}": bounds, f"rows_{side}": max(rows, 1)}
    return fields


def rows_of(item, block, tiles_keys):
    sequence = item.sequence
    entry, begin, length = (
        (sequence.batch_k, sequence.begin_k, sequence.owned_k)
        if tiles_keys
        else (sequence.batch_q, sequence.begin_q, sequence.len_q)
    )
    return [(entry, item.head, begin + row) for row in range(item.tile * block, min((item.tile + 1) * block, length))]


@settings(max_examples=200)
@given(well_formed_fields(), st.integers(1, 8), st.integers(1, 4), st.integers(1, 9), st.booleans(), st.integers(0, 40))
@example({"batch": 3, "entries_k": 3, "rows_q": 1, "rows_k": 37}, 2, 3, 2, True, 33)
def test_work_items_cover_every_row_once(core, fields, block, heads, together, tiles_keys, blocks):
    batch = new_batch(core, heads=heads, **fields)
    items = [item for item in batch.work_items(block, together, tiles_keys, blocks) if item.live]
    covered = Counter(row for item in items for row in rows_of(item, block, tiles_keys))
    entries, rows = 1 if batch.cu_seqlens_q else batch.batch, batch.rows_k if tiles_keys else batch.rows_q
    assert covered == Counter(itertools.product(range(entries), range(heads), range(rows)))

    # A backward pass that sums dQ in order relies on one head's key tiles starting in order.
    tiles = {}
    for item in items:
        first_row = item.sequence.begin_k if tiles_keys else item.sequence.begin_q
        tiles.setdefault((item.sequence.index, first_row, item.head), []).append(item.tile)
    assert all(order == sorted(order, reverse=not tiles_keys) for order in tiles.values())


@given(well_formed_fields().filter(lambda fields: "cu_seqlens_q" in fields))
def test_ragged_sequences_and_their_margins(core, fields):
    batch = new_batch(core, **fields)
    for number in range(batch.batch):
        sequence = batch.sequence(number)
        assert [sequence.begin_q, sequence.begin_q + sequence.len_q] == batch.cu_seqlens_q[number : number + 2]
        assert [sequence.begin_k, sequence.begin_k + sequence.len_k] == batch.cu_seqlens_k[number : number + 2]
    assert batch.sequence(-1).len_k == batch.sequence(batch.batch).len_k == 0


@given(st.integers(1, 5), st.permutations(range(8)), st.data())
def test_paged_keys_with_left_padding(core, page_size, pages, data):
    used = data.draw(st.integers(0, 4 * page_size))
    padding, appended = data.draw(st.integers(0, used)), data.draw(st.integers(0, used))
    batch = new_batch(core, batch=2, rows_q=1, rows_k=4 * page_size, entries_k=8, page_size=page_size)
    batch.block_table, batch.leftpad_k = pages, [0, padding]
    batch.seqused_k, batch.appended_k = [0, used - appended], appended
    sequence = batch.sequence(1)
    slots = [(page, row) for page in pages[4:] for row in range(page_size)]
    assert [batch.key(sequence, key) for key in range(sequence.len_k)] == slots[padding:used]
