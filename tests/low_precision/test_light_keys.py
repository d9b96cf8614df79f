"""Keys whose probability lies far below a dominant key's, as beside an attention sink, must still count.

The dominant key's score is large, and so is its rounding error, which changes its whole row by one factor. The tests
divide that factor out with the LSE, which leaves the error of the light keys alone.
"""

import math

import pytest
import torch

from tests.low_precision.schemes import LIMITS, SCHEMES, relative_error, run_passes, slow_if_emulated
from tests.support.case import Case
from tests.support.inputs import Inputs

FEW_QUERIES = Case(head_dim=64, len_q=32, heads=1)
QUERY_ENTRY = 4.0
PATHS = {scheme: FEW_QUERIES.but(quantization=scheme) for scheme in SCHEMES} | {
    "fp8_wide": FEW_QUERIES.but(head_dim=128, quantization="fp8"),
    "fp8_general": FEW_QUERIES.but(quantization="fp8", softcap=200.0),
    "e4m3_inputs": FEW_QUERIES.but(q_dtype="e4m3", kv_dtype="e4m3"),
    "e4m3fnuz_inputs": FEW_QUERIES.but(q_dtype="e4m3fnuz", kv_dtype="e4m3fnuz"),
    "e4m3_cache": FEW_QUERIES.but(len_q=4, head_dim=128, kv_dtype="e4m3"),
    "e4m3_cache_fp16": FEW_QUERIES.but(len_q=4, head_dim=128, kv_dtype="e4m3", dtype="fp16"),
}
each_path = pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)
each_place = pytest.mark.parametrize("place", [0.0, 0.5, 1.0], ids=["first", "middle", "last"])


def with_dominant_key(backend, case, place, odds):
    """(inputs, the dominant key). That key has `odds` times the probability of an average other one, and a V of 0."""
    inputs, key = Inputs(case, backend.device), round(place * (case.len_k - 1))
    inputs.q.copy_(Inputs(case.but(len_k=1)).q)
    inputs.q[..., 0], inputs.k[..., 0], inputs.k[:, key] = QUERY_ENTRY, 0, 0
    inputs.k[:, key, :, 0] = (math.log(odds) + 0.5) * case.head_dim**0.5 / QUERY_ENTRY
    inputs.v += 0.5
    inputs.v[:, key] = 0
    for x, dtype in zip((inputs.q, inputs.k, inputs.v), case.stored_dtypes, strict=True):
        x.copy_(x.to(dtype))
    return inputs, key


def light_error(backend, inputs, name="out", channels=slice(None)):
    results = run_passes(backend, inputs, backward=name != "out")
    exact = inputs.evaluate(None, backward=name != "out")
    factor = (results["lse"].to(exact.lse) - exact.lse).exp().mT[..., None]
    return relative_error((results[name].to(factor) * factor)[..., channels], getattr(exact, name)[..., channels])


def limit_of(case):
    return LIMITS[case.quantization or "sage"]["normal"]


@slow_if_emulated
@each_path
@each_place
def test_131072_keys_have_the_error_of_2048(backend, case, place):
    """The dominant key takes 90% of each row."""
    backend.require_case(case)
    errors = [
        light_error(backend, with_dominant_key(backend, case.but(len_k=length), place, 9 * length)[0])
        for length in (2048, 131072)
    ]
    print(*(f"{error:.4f}" for error in errors))
    assert errors[0] <= limit_of(case)
    assert errors[1] <= 1.2 * errors[0], errors


@each_path
@each_place
def test_keys_far_below_the_range_of_e4m3(backend, case, place):
    """The dominant key's own tile and the next may lose their light keys, so those have a V of 0 too."""
    inputs, key = with_dominant_key(backend, case.but(len_k=1024), place, 2.0**20)
    inputs.v[:, max(key - 256, 0) : key + 256] = 0
    assert light_error(backend, inputs) <= limit_of(case)


@pytest.mark.parametrize("scheme", ["fp8", "sage"])
@pytest.mark.parametrize("width", [64, 128])
def test_a_dominant_score_that_comes_from_one_channel(backend, scheme, width):
    """Rotated, such a row has one magnitude in all channels, so their rounding errors would add up."""
    inputs = Inputs(FEW_QUERIES.but(head_dim=width, len_k=50, heads=8, quantization=scheme))
    inputs.q.zero_(), inputs.k.zero_()
    inputs.q[..., 0], inputs.k[:, 0, :, 0] = 4.3, torch.linspace(20, 40, 8)
    lse = run_passes(backend, inputs, backward=False)["lse"]
    torch.testing.assert_close(lse.cpu().double(), inputs.evaluate(None, backward=False).lse, rtol=0, atol=0.01)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("step", [-9, -3, 3, 9])
def test_scores_that_drift_past_the_range_of_fp32(backend, scheme, step):
    """Each block of 64 keys is 2^step times as heavy as the one before. The sums must not overflow on the way."""
    case = FEW_QUERIES.but(len_k=64 * 180 // abs(step), quantization=scheme)
    inputs = Inputs(case)
    heights = step * math.log(2) * (torch.arange(case.len_k) // 64)
    inputs.q[..., 0], inputs.k[..., 0] = 32, (heights - heights.mean())[:, None] / 4
    inputs.v.fill_(3)
    torch.testing.assert_close(run_passes(backend, inputs, False)["out"].cpu(), inputs.v[:, :32], rtol=0.05, atol=0)


@each_place
@pytest.mark.parametrize("length", [1024, pytest.param(131072, marks=pytest.mark.slow)])
def test_light_keys_reach_dq(backend, place, length):
    """V follows K, so that their terms add up. The dominant key has a large dS, but shows in channel 0 alone."""
    case = FEW_QUERIES.but(len_k=length, dlse=True, quantization="fp8")
    inputs, key = with_dominant_key(backend, case, place, 2.0**20)
    inputs.v.copy_(inputs.k)
    inputs.v[..., 0] = 0
    inputs.k[:, max(key - 64, 0) : key + 64, :, 1:] = 0
    assert light_error(backend, inputs, "dq", slice(1, None)) <= LIMITS["gradients"]["normal"]


@pytest.mark.parametrize("block", [0, 2, 4], ids=["first", "middle", "last"])
def test_light_queries_reach_dk_and_dv(backend, block):
    """One block of queries has a huge dout. It has the first half of the channels to itself, in q too."""
    inputs = Inputs(FEW_QUERIES.but(len_q=320, len_k=70, quantization="fp8"))
    heavy = slice(64 * block, 64 * block + 64)
    inputs.dout[:, heavy] *= 2.0**22
    inputs.dout[:, heavy, :, 32:] = inputs.q[:, heavy, :, 32:] = 0
    results, exact = run_passes(backend, inputs), inputs.evaluate(None, backward=True)
    for name in ("dk", "dv"):
        assert relative_error(results[name][..., 32:], getattr(exact, name)[..., 32:]) <= LIMITS["gradients"]["normal"]
