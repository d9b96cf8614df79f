"""A server gives the pages before a window or a chunk to other requests, so they may hold anything."""

import pytest
import torch

from tests.serving.step import Server, Step
from tests.support.compare import assert_identical

REPORTED = Step(cached=(64,), len_q=17, page_size=16, causal=True, window=(15, 0))
LONG = REPORTED.but(cached=(700, 333), len_q=40, window=(100, 0))
STEPS = {
    "prefill": REPORTED,
    "decode": REPORTED.but(len_q=3),
    "split_decode": LONG.but(len_q=1, window=(300, 0), num_splits=3),
    "fp8_cache": LONG.but(kv_dtype="e4m3"),
    "soft_cap": LONG.but(softcap=5.0),
    "alibi": LONG.but(alibi=True),
    "both_sides": LONG.but(causal=False, window=(70, 9)),
    "two_query_tiles": LONG.but(len_q=150, heads=1, heads_k=1),
    "left_padding": LONG.but(leftpad=(5, 18)),
    **{f"pages_of_{size}": LONG.but(page_size=size) for size in (1, 5, 24, 64, 256)},
    **{f"head_size_{size}": LONG.but(head_dim=size) for size in (64, 192, 256)},
}


def assert_ignores_pages_before(server, first_keys, garbage, **options):
    """Spoils the pages that lie wholly before each request's first visible key. Returns the clean results."""
    spoiled = {name: server.arguments[name].float() for name in ("k_cache", "v_cache")}
    freed = torch.cat([server.table[row, : key // server.page] for row, key in enumerate(first_keys)]).long()
    assert len(freed) > 0
    for cache in spoiled.values():
        cache[freed] = garbage
    clean = server.with_kvcache(**options)
    dirty = server.with_kvcache(**options, **{name: cache.to(server.stored) for name, cache in spoiled.items()})
    for name, actual, expected in zip(("out", "lse"), dirty, clean, strict=True):
        assert expected.isfinite().all()
        assert_identical(name, actual, expected)
    return clean


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_pages_before_the_window_change_no_bit(backend, step):
    server = Server(backend, step)
    first_keys = [cached - step.len_q - step.window[0] for cached in step.cached]
    server.verify(*assert_ignores_pages_before(server, first_keys, torch.nan))


@pytest.mark.parametrize("len_q", [1, 40])
@pytest.mark.parametrize("page_size", [5, 16])
def test_pages_before_the_chunk_change_no_bit(backend, page_size, len_q):
    chunk, step = 90, LONG.but(len_q=len_q, page_size=page_size, window=(-1, -1))
    first_keys = [(cached - len_q) // chunk * chunk for cached in step.cached]
    assert_ignores_pages_before(Server(backend, step), first_keys, torch.inf, attention_chunk=chunk)
