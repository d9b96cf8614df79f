"""FlashAttention-3's cache function: ragged queries, ragged appends and rotary positions of their own."""

import pytest
import torch

from flash_attn import v3
from tests.serving.step import Server, Step, as_stored, rotate
from tests.support import compare, oracle
from tests.support.memory import poisoned_allocations

LAYOUTS = {"contiguous": {}, "indexed": {"indexed": True}, "paged": {"page_size": 16}}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def arguments_of(server):
    step, given = server.step, dict(server.arguments)
    given["page_table"] = given.pop("block_table")
    if step.ragged:
        given |= {"cu_seqlens_q": server.boundaries(step.len_q), "max_seqlen_q": max(step.len_q)}
    return {name: value for name, value in given.items() if name not in ("alibi_slopes", "learnable_sink")}


def call(server, **changes):
    with poisoned_allocations():
        out, lse, *accumulators = v3.flash_attn_with_kvcache(**arguments_of(server) | changes, return_softmax_lse=True)
    assert len(accumulators) == 2
    return out, lse


def new_server(backend, step):
    if step.ragged:  # Ragged queries reach every cache through pages.
        backend.require_case(step.but(page_size=step.page_size or step.slots))
    return Server(backend, step)


@each_layout
@pytest.mark.parametrize("len_q", [2, (1, 0, 3), (40, 1, 2)], ids=str)
def test_dense_appends(backend, layout, len_q):
    step = Step((70, 3, 130), len_q, new=2, rotary_dim=32, causal=True, chunk=48, leftpad=(9, 0, 0), **layout)
    server = new_server(backend, step)
    metadata = v3.get_scheduler_metadata(3, 2, step.slots, 4, 2, 128, server.arguments["cache_seqlens"], causal=True)
    results = call(server, scheduler_metadata=metadata, pack_gqa=True, sm_margin=int(len_q != (40, 1, 2)))
    server.model_append()
    server.verify(*results)


@each_layout
@pytest.mark.parametrize("positions", [None, (5, 0, 77, 1)], ids=["at_the_length", "rotary_seqlens"])
@pytest.mark.parametrize("counts", [(20, 0, 1, 3), (0, 0, 0, 0)], ids=["some", "none"])
def test_ragged_appends(backend, layout, positions, counts):
    step = Step((30, 8, 99, 0), (20, 1, 1, 3), new=20, rotary_dim=64, causal=True, **layout)
    server = new_server(backend, step)
    given = {name: value.cpu() for name, value in server.arguments.items() if torch.is_tensor(value)}
    # The new tokens are followed by rows of no sequence.
    new = {x: torch.cat([*(given[x][b, :count] for b, count in enumerate(counts)), given[x][0, :2]]) for x in "kv"}
    out, lse = call(
        server,
        **{name: rows.to(backend.device) for name, rows in new.items()},
        cu_seqlens_k_new=server.boundaries(counts),
        rotary_seqlens=positions and torch.tensor(positions, dtype=torch.int32, device=backend.device),
    )

    def rotated(x, first):
        turned = rotate(x, given["rotary_cos"], given["rotary_sin"], first + torch.arange(len(x)), True)
        return as_stored(turned, server.dtype)

    expected = []
    for b, (cached, count, q) in enumerate(zip(step.cached, counts, given["q"].split(step.len_q), strict=True)):
        first, appended = (positions or step.cached)[b], server.place(b, cached, cached + count)
        server.keys[appended], server.values[appended] = (
            rotated(given["k"][b, :count], first),
            given["v"][b, :count].float(),
        )
        live = server.place(b, 0, cached + count)
        operands = rotated(q, first)[None], server.keys[live][None], server.values[live][None]
        expected.append([oracle.attention(*operands, causal=True, rounding=x) for x in (None, server.dtype)])
    exact, plain = (torch.cat([each[which][0][0] for each in expected]) for which in (0, 1))
    compare.report(
        *server.cache_faults(),
        compare.accuracy_fault("out", out, exact, plain, compare.OUTPUT_FACTOR),
        compare.lse_fault(lse, torch.cat([each[0][1][0] for each in expected], 1), 0.0),
    )


def test_cache_batch_idx_picks_rows_of_the_page_table(backend):
    server = Server(backend, Step((70, 3), new=1, page_size=16))
    table = server.arguments["block_table"]
    rows = torch.tensor([2, 0], dtype=torch.int32, device=backend.device)
    results = call(server, page_table=torch.stack([table[1], table[1] * 0, table[0]]), cache_batch_idx=rows)
    server.model_append()
    server.verify(*results)
    call(server, k=server.arguments["k"] + 1, cache_batch_idx=rows + 2)  # Rows that the table lacks store nothing.
    assert not any(server.cache_faults())


def test_fp8_queries_take_rotary_tables_of_their_own_dtype(backend):
    server = Server(backend, Step(new=1, rotary_dim=32, kv_dtype="e4m3"))
    narrow = {name: server.arguments[name].to(server.stored) for name in ("q", "rotary_cos", "rotary_sin")}
    for actual, expected in zip(
        call(server, **narrow), call(server, **{n: x.bfloat16() for n, x in narrow.items()}), strict=True
    ):
        compare.assert_identical("a result", actual, expected)


@pytest.mark.parametrize("lengths", [None, 40])
def test_ragged_queries_without_a_tensor_of_lengths(backend, lengths):
    server = new_server(backend, Step((40, 40), (3, 1), capacity=40))
    server.verify(*call(server, cache_seqlens=lengths))


FAULTS = {
    "cu_seqlens_k_new has shape": lambda a: {"cu_seqlens_k_new": a["cu_seqlens_q"][1:], "k": a["k"][0], "v": a["v"][0]},
    "3 dimensions with cu_seqlens_k_new": lambda a: {"cu_seqlens_k_new": a["cu_seqlens_q"]},
    "rotary_seqlens has dtype": lambda a: {"rotary_seqlens": a["cache_seqlens"].long()},
    "needs cache_seqlens": lambda a: {"cache_seqlens": None},
    "cache_batch_idx is": lambda a: {"cache_batch_idx": a["cu_seqlens_q"]},
    "qv has shape": lambda a: {"qv": a["q"][..., :8]},
}


@pytest.mark.parametrize("message", FAULTS)
def test_refused_before_the_cache_is_touched(backend, message):
    server = new_server(backend, Step((20, 9), (2, 1), new=2, rotary_dim=32))
    with pytest.raises(RuntimeError, match=message):
        call(server, **FAULTS[message](arguments_of(server)))
    assert not any(server.cache_faults())
