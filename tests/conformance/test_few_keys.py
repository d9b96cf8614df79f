"""Many queries and few keys, as in cross-attention. A backward kernel may divide the queries among its blocks."""

import pytest

from flash_attn import explain
from tests.support.case import Case
from tests.support.checks import check, each_pass

BASE = Case(len_q=1600, len_k=77, heads=1)
CASES = {
    **{f"d{size}": BASE.but(head_dim=size) for size in (32, 40, 128, 256)},
    "two_key_tiles": BASE.but(len_q=1100, len_k=150, deterministic=True),
    "grouped": BASE.but(len_q=2400, heads=2, heads_k=1),
    "causal": BASE.but(len_k=300, causal=True),
    "wide_window": BASE.but(len_k=200, window=(0, 1300)),
    "ragged": BASE.but(len_q=(5000,), len_k=(60,), margins=(3, 5)),
    "unused_queries": BASE.but(len_q=(5000,), len_k=(60,), used_q=(100,)),
}


@pytest.mark.parametrize(("direction", "case"), each_pass(CASES, ["forward", "backward"]))
def test_few_keys(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.parametrize(
    ("keys", "num_splits", "narrow"), [(77, 0, True), (81, 0, False), (4000, 0, False), (77, 1, False)]
)
def test_hopper_has_a_narrow_tile_for_keys_that_fit_it(keys, num_splits, narrow):
    """With num_splits=1 the tile must not depend on the batch's longest sequence."""
    (kernel,) = explain(
        "sm90", batch=8, seqlen_q=4096, seqlen_k=keys, heads=10, head_dim=64, num_splits=num_splits
    ).kernels
    assert kernel.name.endswith("_few_keys") == narrow


@pytest.mark.parametrize(("head_dim", "len_q"), [(32, 1024), (72, 512), (136, 512)])
def test_a_short_last_wave(backend, head_dim, len_q):
    """One item more than four waves, on the emulator's four multiprocessors and on an H100's 132."""
    batch, heads = (23, 23) if backend.is_gpu else (1, 17)
    check(backend, "backward", Case(head_dim=head_dim, len_q=len_q, len_k=40, batch=batch, heads=heads))
