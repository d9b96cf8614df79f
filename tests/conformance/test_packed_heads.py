"""Few queries and a GQA group, whose heads a forward kernel may pack into one tile."""

import pytest
import torch

import flash_attn
from tests.support.case import Case
from tests.support.checks import check, each_pass
from tests.support.compare import assert_identical

BASE = Case(len_q=29, len_k=170, heads=8, heads_k=2, causal=True)
RAGGED = BASE.but(len_q=(70, 17, 0, 33), len_k=(200, 17, 9, 20), margins=(3, 40))
CASES = {
    **{f"group_of_{size}": BASE.but(heads=2 * size, sink=True, batch=2) for size in (2, 3, 6, 7)},
    **{f"mqa_{size}": BASE.but(heads=24, heads_k=1, head_dim=size, len_q=47) for size in (64, 128, 256)},
    "head_terms": BASE.but(alibi="batch", dropout=0.2, sink=True, softcap=4.0, descales=True, batch=2),
    "window": BASE.but(len_q=150, window=(20, 7), causal=False),
    "head_major": BASE.but(layouts=("head_major",)),
    "ragged": RAGGED,
    "low_max_seqlen": RAGGED.but(max_seqlen=17),
    "pages": RAGGED.but(page_size=16, margins=(0, 0), sink=True),
}


@pytest.mark.parametrize(("direction", "case"), each_pass(CASES, ["forward"]))
def test_packed_heads(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.gpu
@pytest.mark.parametrize("len_q", [17, 40, 150])
def test_packing_changes_no_bit(backend, len_q):
    backend.require_case(BASE)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(2, length, heads, 128, generator=generator).to(backend.device, torch.bfloat16)
        for length, heads in ((len_q, 8), (900, 2), (900, 2))
    )
    apart = flash_attn.flash_attn_func(q, k.repeat_interleave(4, 2), v.repeat_interleave(4, 2), causal=True)
    assert_identical("out", flash_attn.flash_attn_func(q, k, v, causal=True), apart)
