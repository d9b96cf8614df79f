"""The schemes, the error that each may make, and how results on ordinary inputs are judged."""

import pytest
import torch

from flash_attn import explain
from tests.support import backends
from tests.support.checks import GRADIENTS, idle_fault, run_backward, run_forward
from tests.support.compare import LSE_AXES, locate, report
from tests.support.inputs import Inputs

SCHEMES = ("fp8", "sage", "sage_mxfp4")
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)

# The largest ||x - exact|| / ||exact||, by the kind of input.
LIMITS = {
    "fp8": {"normal": 0.06, "outliers": 0.05, "real": 0.08},
    "gradients": {"normal": 0.08, "outliers": 0.09, "real": 0.13},
    "sage": {"normal": 0.045, "outliers": 0.04, "real": 0.045},
    "sage_mxfp4": {"normal": 0.20, "outliers": 0.18, "real": 0.20},
}
WORST_ROW = 4  # Times the limit of the whole.

SLOW_IF_EMULATED = [pytest.mark.slow] if backends.present()[-1].emulated else []


def slow_if_emulated(test):
    return pytest.mark.slow(test) if SLOW_IF_EMULATED else test


def in_16_bits(backend, case, backward=False):
    """As Sage is on a card where 8 bits save nothing."""
    return explain(backend.arch, **case.query(backward)).note is not None


def relative_error(actual, exact):
    return ((actual.to(exact.device, torch.float64) - exact).norm() / exact.norm()).item()


def noise_fault(name, actual, exact, limit):
    """None if the error is within `limit`, is not that of a wrong factor, and is spread over the rows."""
    actual = actual.detach().to(exact.device, torch.float64)
    error, fit = relative_error(actual, exact), (actual * exact).sum() / exact.square().sum()
    sizes = exact.norm(dim=-1, keepdim=True)
    typical = sizes[sizes > 0].square().mean().sqrt()
    wrong = ~((actual - exact).norm(dim=-1, keepdim=True) <= WORST_ROW * limit * sizes.clamp(min=typical))
    if error <= limit and abs(fit - 1) <= limit / 3 and not wrong.any():
        return None
    rows = locate(wrong.expand_as(exact), actual, exact) if wrong.any() else "no row stands out"
    return f"{name}: relative error {error:.4f}, allowed {limit}; best fit is {fit:.4f} x expected; {rows}"


def noisy_lse_fault(actual, exact, limit):
    """A score of normal inputs errs by less than `limit` in the RMS, and a row with one key has that error in full."""
    actual = actual.detach().to(exact.device, torch.float64)
    wrong = ~((actual == exact) | ((actual - exact).abs() <= WORST_ROW * limit))
    return wrong.any() and f"lse: {locate(wrong, actual, exact, LSE_AXES[exact.dim()])}"


def run_passes(backend, inputs, backward=None, **overrides):
    """{name: result} of the forward pass and, where the case has one, of the backward that starts from it. Or skips."""
    backward = not inputs.case.forward_only if backward is None else backward
    for direction in {False, backward}:
        backend.require_case(inputs.case, direction)
    out, lse = run_forward(backend, inputs, **overrides)
    gradients = run_backward(backend, inputs, out, lse, **overrides) if backward else ()
    return {"out": out, "lse": lse} | dict(zip(GRADIENTS, gradients, strict=False))


def result_faults(inputs, results, exact):
    for name, actual in results.items():
        limit = LIMITS["gradients" if name in GRADIENTS else inputs.case.quantization or "fp8"]["normal"]
        if name == "lse":
            yield noisy_lse_fault(actual, exact.lse, limit)
        else:
            yield noise_fault(name, actual, getattr(exact, name), limit) or idle_fault(inputs, name, actual, exact)


def check_noisy(backend, direction, case, prepare=None):
    """Checks one pass on normal inputs, or skips. The backward starts from the back end's own forward results."""
    __tracebackhide__ = True
    backward = direction == "backward"
    inputs = Inputs(case, backend.device)
    if prepare:
        prepare(inputs)
    results = run_passes(backend, inputs, backward)
    judged = {name: result for name, result in results.items() if (name in GRADIENTS) == backward}
    report(*result_faults(inputs, judged, inputs.evaluate(None, backward)), context=repr(case))
