"""Prefill over an FP8 cache, for which NVIDIA cards widen the live keys first.

The planner sees only the capacity and the hints, so large ones give these short requests the path of long ones.
"""

import pytest
import torch

from flash_attn import explain
from tests.serving.step import Server, Step, check

STEP = Step(cached=(330, 140), len_q=130, capacity=16384, heads=8, heads_k=2, head_dim=64, kv_dtype="e4m3", causal=True)
MIXED = STEP.but(cached=(90, 300, 0, 280, 20), len_q=(1, 260, 0, 270, 9), page_size=16)


def require_a_forward_kernel(backend, step, **query):
    masks = {"causal": step.causal, "window_left": step.window[0], "attention_chunk": step.chunk}
    first, *_ = backend.require(**step.query(False) | masks | query)
    if "decode" in first and not (backend.arch == "sm90" and backend.must_be_built):
        pytest.skip("on this card, or in this build, the call goes to the decode kernel")
    assert "forward" in first


@pytest.mark.parametrize(
    "step",
    [
        STEP.but(descales=True, sink=True),
        STEP.but(page_size=5, leftpad=(7, 140), kv_dtype="e4m3fnuz"),
        STEP.but(indexed=True, head_dim=48, head_dim_v=32, head_major=True),
        STEP.but(page_size=16, new=130, rotary_dim=32, descales=True, alibi=True),
    ],
    ids=["contiguous", "paged", "narrow", "appending"],
)
def test_dense_queries(backend, step):
    require_a_forward_kernel(backend, step)
    check(backend, step)


@pytest.mark.parametrize("chunk", [0, 2048])
def test_keys_before_a_window_are_not_read(backend, chunk):
    step = STEP.but(cached=(3900,) + (0,) * 15, capacity=4096, head_dim=16, chunk=chunk, window=(1600, 0))
    require_a_forward_kernel(backend, step)
    server = Server(backend, step)
    first_seen = 3900 - 130 - 1600
    caches = {name: server.arguments[name].float() for name in ("k_cache", "v_cache")}
    for cache in caches.values():
        cache[:, :first_seen] = torch.nan
    server.verify(*server.with_kvcache(**{name: cache.to(server.stored) for name, cache in caches.items()}))


def test_a_mixed_batch(backend):
    require_a_forward_kernel(backend, MIXED, seqlen_k=MIXED.capacity, batch=2)
    server = Server(backend, MIXED)
    server.verify(server.unified(max_seqlen_k=MIXED.capacity))


def test_requests_past_the_hint_find_no_room_and_are_still_served(backend):
    step = MIXED.but(
        cached=(40, 7000, 50), len_q=(2000, 70, 70), capacity=7000, causal=False, heads=8, heads_k=1, head_dim=16
    )
    require_a_forward_kernel(backend, step, seqlen_k=2200, batch=1)
    server = Server(backend, step)
    server.verify(server.unified(max_seqlen_k=2200))


@pytest.mark.parametrize("arch", ["sm80", "sm90"])
@pytest.mark.parametrize(
    ("query", "roles"),
    [
        ({"seqlen_q": 2048}, ["forward", "decode"]),
        ({"seqlen_q": 2048, "num_splits": 1}, ["decode"]),
        ({"seqlen_q": 17, "heads": 8}, ["decode"]),
    ],
    ids=str,
)
def test_only_many_queries_repay_a_copy(arch, query, roles):
    cache = {"batch": 2, "seqlen_k": 16384, "heads": 32, "heads_k": 8, "page_size": 16}
    kernels = explain(arch, **cache | query, head_dim=128, kv_dtype=torch.float8_e4m3fn).kernels
    assert [kernel.name.split("_")[1] for kernel in kernels] == roles
