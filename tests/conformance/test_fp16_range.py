"""Small fp16 values survive on the MI200, whose matrix cores read subnormal inputs as zero."""

import math

import pytest
import torch

from tests.support.case import Case
from tests.support.checks import GRADIENTS, run_backward, run_forward
from tests.support.inputs import Inputs

TINY = 2.0**-14  # Two thirds of such noise is subnormal.
SCALES = {
    "q": {"q": TINY, "k": 2.0**13},
    "k": {"q": 2.0**13, "k": TINY},
    "v": {"v": TINY, "dout": 2.0**12},
}
BACKWARD = {
    "atomic": {},
    "deterministic": {"deterministic": True},
    "general": {"softcap": 20.0, "dropout": 0.2},
}
each_backward = pytest.mark.parametrize("options", BACKWARD.values(), ids=BACKWARD)
each_size = pytest.mark.parametrize("size", [64, 128, 256, 512])


@pytest.fixture(autouse=True)
def only_mi200(backend):
    if backend.arch != "gfx90a":
        pytest.skip("elsewhere subnormals are read as they are, and the usual tolerances hold")


def scaled(case, **factors):
    inputs = Inputs(case)
    for name, factor in factors.items():
        getattr(inputs, name).mul_(factor)
    return inputs


def assert_accurate(name, actual, exact):
    """Within 0.001, beside what rounding the exact result to fp16 costs."""
    error, rounding = ((x.cpu().double() - exact).norm() / exact.norm() for x in (actual, exact.half()))
    assert error <= 0.001 + rounding, f"{name} is off by {error:.2g}"


def check_forward(backend, inputs):
    backend.require_case(inputs.case)
    assert_accurate("out", run_forward(backend, inputs)[0], inputs.evaluate(None, backward=False).out)


def check_backward(backend, inputs, rows=slice(None)):
    backend.require_case(inputs.case, backward=True)
    exact = inputs.evaluate(None, backward=True)
    for name, actual in zip(GRADIENTS, run_backward(backend, inputs, exact.out, exact.lse), strict=False):
        chosen = rows if name == "dq" else slice(None)
        assert_accurate(name, actual[:, chosen], getattr(exact, name)[:, chosen])


@each_size
@each_backward
@pytest.mark.parametrize("loss_scale", [2.0**-16, 0.01, 1.0, 2.0**13])
def test_gradients_under_any_loss_scale(backend, size, options, loss_scale):
    case = Case("fp16", size, len_q=32, len_k=4096 if size == 64 else 512, heads=1, **options)
    check_backward(backend, scaled(case, dout=loss_scale))


@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_over_many_keys(backend, deterministic):
    case = Case("fp16", 64, len_q=32, len_k=131072, heads=1, deterministic=deterministic)
    check_backward(backend, Inputs(case))


@each_backward
@pytest.mark.parametrize("trend", [1, -1], ids=["rising", "falling"])
def test_gradients_whose_size_changes_by_row_and_head(backend, options, trend):
    """The scale of dS has to follow them, and the waves of a block disagree on it under a causal mask."""
    inputs = Inputs(Case("fp16", 64, len_q=200, len_k=200, heads=2, heads_k=1, causal=True, **options))
    inputs.dout *= torch.logspace(-8 - 6 * trend, -8 + 6 * trend, 200, base=2)[:, None, None]
    inputs.dout[:, :, 1] *= 16
    check_backward(backend, inputs, rows=slice(0, 32) if trend > 0 else slice(-32, None))


@each_backward
@pytest.mark.parametrize("factors", SCALES.values(), ids=SCALES)
def test_gradients_of_tiny_inputs(backend, options, factors):
    case = Case("fp16", 64, len_q=150, len_k=300, heads=2, heads_k=1, **options)
    check_backward(backend, scaled(case, **factors))


def test_an_infinite_gradient_spoils_no_other_query(backend):
    inputs = Inputs(Case("fp16", 64, len_q=64, len_k=128, heads=1))
    backend.require_case(inputs.case, backward=True)
    exact = inputs.evaluate(None, backward=True)
    inputs.dout[0, 0, 0, 0] = torch.inf
    dq = run_backward(backend, inputs, exact.out, exact.lse)[0]
    assert not dq[:, 0].isfinite().any()
    assert_accurate("dq", dq[:, 1:], exact.dq[:, 1:])


FORWARD = {
    "prefill": {"len_q": 150, "len_k": 300},
    "decode": {"len_q": 1, "len_k": 700, "heads": 8},
    "paged": {"len_q": (150,), "len_k": (300,), "page_size": 16},
    "window": {"len_q": 150, "len_k": 700, "window": (100, 0), "alibi": "head"},
}


@each_size
@pytest.mark.parametrize("options", FORWARD.values(), ids=FORWARD)
@pytest.mark.parametrize("factors", SCALES.values(), ids=SCALES)
def test_output_of_tiny_inputs(backend, size, options, factors):
    check_forward(backend, scaled(Case("fp16", size, heads=1, heads_k=1).but(**options), **factors))


@pytest.mark.parametrize("len_q", [1, 150])
def test_tiny_inputs_before_huge_ones_do_not_overflow(backend, len_q):
    inputs = scaled(Case("fp16", 64, len_q=len_q, len_k=700, heads=1), v=TINY)
    inputs.v[:, 650] = 60000
    check_forward(backend, inputs)


@pytest.mark.parametrize("len_q", [1, 40])
def test_output_keeps_many_light_keys(backend, len_q):
    """The first key outweighs each other one by 2^24, and holds the only value of zero."""
    inputs = Inputs(Case("fp16", 64, len_q=len_q, len_k=2048, heads=1))
    inputs.q.fill_(1.0), inputs.k.fill_(-24 * math.log(2) / 8), inputs.v.fill_(1024.0)
    inputs.k[:, 0], inputs.v[:, 0] = 0.0, 0.0
    check_forward(backend, inputs)
