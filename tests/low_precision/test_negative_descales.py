"""The host cannot see the sign of a descale tensor. Each head is then right, or NaN throughout: never wrong."""

import pytest
import torch

from tests.low_precision.lattice import Lattice, exactness_fault
from tests.low_precision.schemes import SCHEMES, run_passes
from tests.support.case import Case
from tests.support.compare import lse_fault, report

# The signs of q_descale, k_descale and v_descale for each KV head. The last two heads' scores change sign.
SIGNS = torch.tensor([[1, 1, 1], [1, 1, -1], [-1, -1, 1], [-1, 1, 1], [1, -1, -1]])
BASE = Case(len_q=40, len_k=300, heads=len(SIGNS), descales=True)
PAGED = BASE.but(len_q=(40, 2), len_k=(300, 150), page_size=16)
PATHS = {
    "16_bits": BASE,
    "decode": BASE.but(len_q=2, len_k=700),
    "pages": PAGED,
    "e4m3_cache": PAGED.but(kv_dtype="e4m3"),
    "e4m3_inputs": BASE.but(q_dtype="e4m3", kv_dtype="e4m3"),
    "e4m3fnuz_inputs": BASE.but(q_dtype="e4m3fnuz", kv_dtype="e4m3fnuz"),
    **{scheme: BASE.but(quantization=scheme) for scheme in SCHEMES},
}
OPTIONS = {
    "plain": {},
    "causal_sink": {"causal": True, "sink": True},
    "cap": {"softcap": 1.0},
    "alibi": {"alibi": "head"},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)
def test_each_head_is_right_or_nan(backend, case, options):
    inputs = Lattice(case.but(**options))
    inputs.descales *= SIGNS.T[:, None]
    exact = inputs.evaluate(None, backward=False)
    out, lse = (x.cpu() for x in run_passes(backend, inputs).values())
    lost = out.isnan().all(-1) & lse.isnan().mT & (SIGNS[:, 0] != SIGNS[:, 1])
    out, lse = out.where(~lost[..., None], exact.out.to(out)), lse.where(~lost.mT, exact.lse.to(lse))
    report(exactness_fault("out", out, exact.out), lse_fault(lse, exact.lse, inputs.case.softcap))
