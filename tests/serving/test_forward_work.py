"""The forward kernel's ways of dividing its work: packed heads, split keys and the work list."""

import pytest

from flash_attn import explain
from tests.serving.step import Server, Step, check
from tests.support.compare import assert_identical

SPLIT = Step(cached=(700, 130), len_q=20, causal=True, num_splits=3)


@pytest.mark.parametrize(
    "step",
    [
        SPLIT,
        SPLIT.but(page_size=16, sink=True, descales=True),
        SPLIT.but(page_size=5, leftpad=(3, 0), head_dim=64, window=(400, 0)),
        SPLIT.but(cached=(0, 600), len_q=150, heads=1, heads_k=1, head_dim=40),
        SPLIT.but(softcap=20.0, alibi=True, chunk=300),
        SPLIT.but(gain=1e6),
        SPLIT.but(cached=(2200,), num_splits=128, heads=2, heads_k=1, head_dim=64),
        SPLIT.but(cached=(500, 0, 40, 300), len_q=(33, 0, 1, 18), page_size=16),
        # The planner's own choice: one request outlasts the others.
        Step(cached=(60, 4000, 90, 30), len_q=64, heads=2, heads_k=1, head_dim=64, capacity=4096, causal=True),
    ],
    ids=["plain", "paged", "gathered", "empty", "general", "huge", "many", "ragged", "uneven"],
)
def test_split_keys(backend, step):
    check(backend, step)


@pytest.mark.parametrize(
    ("len_q", "heads", "options"),
    [(17, 32, {"sink": True}), (18, 24, {"num_splits": 2}), (19, 7, {}), (17, 16, {"alibi": True})],
    ids=str,
)
def test_large_groups_share_a_tile(backend, len_q, heads, options):
    check(
        backend,
        Step(cached=(140,), len_q=len_q, heads=heads, heads_k=1, head_dim=64, page_size=16, causal=True, **options),
    )


def test_many_empty_requests(backend):
    """More requests than the threads that list them."""
    len_q = (0,) * 700 + (40, 0, 3) + (0,) * 400 + (130,)
    cached = tuple(length + 10 * (length > 0) for length in len_q)
    server = Server(backend, Step(cached=cached, len_q=len_q, heads=2, heads_k=1, head_dim=16, page_size=16))
    server.verify(server.unified(), sequences=[index for index, length in enumerate(len_q) if length])


def test_a_split_call_repeats_its_bits(backend):
    server = Server(backend, SPLIT.but(cached=(300, 300, 300), heads=10, heads_k=5, head_dim=64))
    for name, first, second in zip(("out", "lse"), server.with_kvcache(), server.with_kvcache(), strict=True):
        assert_identical(name, second, first)


@pytest.mark.parametrize(
    ("batch", "seqlen_q", "seqlen_k", "heads", "heads_k", "role"),
    [
        (32, 1, 8192, 32, 8, "decode"),
        (256, 1, 1024, 32, 8, "decode"),
        (256, 1, 512, 32, 32, "decode"),
        (32, 4, 8192, 32, 8, "decode"),
        (32, 8, 8192, 64, 8, "forward"),
        (32, 32, 8192, 32, 8, "forward"),
        (1, 64, 262144, 8, 1, "forward"),
        (2048, 16, 16, 16, 16, "forward"),
    ],
)
def test_hoppers_choice_of_kernel(batch, seqlen_q, seqlen_k, heads, heads_k, role):
    shape = {"batch": batch, "seqlen_q": seqlen_q, "seqlen_k": seqlen_k, "heads": heads, "heads_k": heads_k}
    (kernel,) = explain("sm90", **shape, head_dim=128).kernels
    assert kernel.name.split("_")[1] == role


def test_hopper_packs_a_whole_group_over_pages():
    (kernel,) = explain("sm90", batch=64, seqlen_q=1, seqlen_k=4096, heads=64, heads_k=1, page_size=16).kernels
    assert kernel.name == "sm90_forward_bf16_d128_paged"


@pytest.mark.parametrize(("causal", "block_q"), [(True, 128), (False, 192)])
def test_hoppers_choice_of_tile(causal, block_q):
    (kernel,) = explain("sm90", batch=32, seqlen_q=1024, heads=32, head_dim=64, causal=causal).kernels
    assert kernel.block_q == block_q
