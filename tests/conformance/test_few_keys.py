"""Many queries and few keys, as in cross-attention. A backward kernel may divide the queries among its blocks."""

import pytest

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


@pytest.mark.parametrize(("direction", "case"), each_pass(CASES, ["backward"]))
def test_few_keys(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.parametrize(("head_dim", "len_q"), [(32, 1024), (72, 512), (136, 512)])
def test_a_short_last_wave(backend, head_dim, len_q):
    """One item more than four waves, on the emulator's four multiprocessors and on an H100's 132."""
    batch, heads = (23, 23) if backend.is_gpu else (1, 17)
    check(backend, "backward", Case(head_dim=head_dim, len_q=len_q, len_k=40, batch=batch, heads=heads))
