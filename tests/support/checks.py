"""Runs a case through one pass of the ops and judges every result.

The backward pass is fed the oracle's output and LSE, so either kernel can be tested without the other.
"""

import pytest
import torch

import flash_attn  # noqa: F401  (registers the ops)
from tests.support.compare import (
    GRADIENT_FACTOR,
    LSE_AXES,
    OUTPUT_FACTOR,
    accuracy_fault,
    equality_fault,
    locate,
    lse_fault,
    report,
)
from tests.support.inputs import Inputs
from tests.support.memory import Guarded, guarded_copy, poisoned_allocations

PASSES = ("forward", "backward")
GRADIENTS = ("dq", "dk", "dv")
_TENSORS = ("q", "k", "v", "out", "dout", *GRADIENTS)


def each_pass(cases, passes=PASSES, marks=()):
    """Parameters `direction, case` from {name: case}, with ids such as `forward-bf16-d128-plain-NAME`."""
    return [
        pytest.param(direction, case, id=f"{direction}-{case.label}-{name}", marks=marks)
        for name, case in (cases.items() if isinstance(cases, dict) else cases)
        for direction in passes
        if direction == "forward" or not case.forward_only
    ]


def _layout(case, name):
    return case.layouts[_TENSORS.index(name) % len(case.layouts)]


def _operands(backend, case, **tensors):
    return [guarded_copy(values, backend.device, _layout(case, name)) for name, values in tensors.items()]


def _target(backend, case, name, like):
    return Guarded(like.shape, like.dtype, backend.device, _layout(case, name))


def run_forward(backend, inputs, **overrides):
    """(out, lse). Fails on a write outside `out`."""
    case, options = inputs.case, inputs.op_options(backend.device) | overrides
    q, k, v, table = inputs.stored()
    if case.page_size:
        options["block_table"] = table.to(backend.device)
    operands = _operands(backend, case, q=q, k=k, v=v)
    out = _target(backend, case, "out", inputs.dout)
    with poisoned_allocations():
        lse = torch.ops.flash_attn._fwd_into(*operands, out.tensor, **options)
    report(out.stray_write_fault("out"), context=repr(case))
    return out.tensor, lse


def run_backward(backend, inputs, out, lse, **overrides):
    """(dq, dk, dv, delta). Fails on a write outside the gradients."""
    case, options = inputs.case, inputs.op_options(backend.device) | overrides
    dout, *operands = _operands(
        backend, case, dout=inputs.dout, q=inputs.q, k=inputs.k, v=inputs.v, out=out.to(case.torch_dtype)
    )
    lse = lse.to(backend.device, torch.float32).contiguous()
    dlse = None if inputs.dlse is None else inputs.dlse.to(backend.device)
    targets = {name: _target(backend, case, name, getattr(inputs, name[1])) for name in GRADIENTS}
    gradients = [target.tensor for target in targets.values()]
    with poisoned_allocations():
        delta = torch.ops.flash_attn._bwd_into(dout, dlse, *operands, lse, *gradients, **options)
    report(*(target.stray_write_fault(name) for name, target in targets.items()), context=repr(case))
    return *gradients, delta


def bias_targets(backend, inputs):
    """{dmask or dslopes: NaN}, for the gradients that a case wants."""
    biases = {"dmask": inputs.bias, "dslopes": inputs.slopes} if inputs.case.learned else {}
    return {name: torch.full_like(x, torch.nan, device=backend.device) for name, x in biases.items() if x is not None}


def bias_faults(found, exact, plain):
    return [
        accuracy_fault(name, actual, getattr(exact, name), getattr(plain, name), GRADIENT_FACTOR)
        for name, actual in found.items()
    ]


def _zero_fault(name, actual, rows):
    """None if the marked (..., row) or (..., row, head) entries are exactly zero."""
    rows = rows.to(actual.device).reshape(*rows.shape, *[1] * (actual.dim() - rows.dim()))
    return equality_fault(f"{name} where it must be zero", actual.where(rows, 0), torch.zeros_like(actual))


def idle_fault(inputs, name, actual, exact):
    """None if a result is exactly zero for the queries that see no key, and for the keys of no sequence."""
    idle = ~inputs.live_k if name in ("dk", "dv") else (exact.lse == -torch.inf).transpose(-1, -2)
    return _zero_fault(name, actual, idle)


def forward_faults(inputs, out, lse, exact, plain):
    return [
        accuracy_fault("out", out, exact.out, plain.out, OUTPUT_FACTOR) or idle_fault(inputs, "out", out, exact),
        lse_fault(lse, exact.lse, inputs.case.softcap),
    ]


def gradient_faults(inputs, gradients, exact, plain):
    """`gradients` holds dq, dk, dv and perhaps the sink's."""
    return [
        accuracy_fault(name, actual, getattr(exact, name), getattr(plain, name), GRADIENT_FACTOR)
        or (name in GRADIENTS and idle_fault(inputs, name, actual, exact))
        for name, actual in zip((*GRADIENTS, "dsink"), gradients, strict=False)
    ]


def delta_fault(inputs, delta, out):
    terms = inputs.live_dout.double() * out.to(inputs.case.torch_dtype)
    exact = terms.sum(-1).transpose(-1, -2) - (0 if inputs.dlse is None else inputs.dlse)
    delta = delta.to(exact.device)
    wrong = ~((delta - exact).abs() <= 1e-5 * (1 + terms.abs().sum(-1).transpose(-1, -2)))
    return wrong.any() and f"delta: {locate(wrong, delta, exact, LSE_AXES[exact.dim()])}"


def check(backend, direction, case, prepare=None):
    """Checks one pass, or skips if this back end lacks its kernel. `prepare(inputs)` may change the values first."""
    __tracebackhide__ = True
    backward = direction == "backward"
    kernels = backend.require_case(case, backward)
    inputs = Inputs(case, backend.device)
    if prepare:
        prepare(inputs)
    exact, plain = inputs.expected(backward)
    if backward:
        biases = bias_targets(backend, inputs)
        *results, delta = run_backward(backend, inputs, exact.out, exact.lse, **biases)
        faults = [*gradient_faults(inputs, results, exact, plain), delta_fault(inputs, delta, exact.out)]
        faults += bias_faults(biases, exact, plain)
        results += biases.values()
    else:
        results = run_forward(backend, inputs)
        faults = forward_faults(inputs, *results, exact, plain)
    report(*faults, context=f"{case!r} on {', '.join(kernels)}")
    return results
