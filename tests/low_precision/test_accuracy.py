"""The promised errors. `pytest -rP` prints the measured ones."""

import functools
from pydoc_data.topics import topics

import pytest
import torch

from tests.low_precision.schemes import (
    LIMITS,
    SCHEMES,
    SLOW_IF_EMULATED,
    each_scheme,
    in_16_bits,
    relative_error,
    run_passes,
    slow_if_emulated,
)
from tests.support import backends
from tests.support.case import Case
from tests.support.checks import GRADIENTS
from tests.support.inputs import Inputs

SYNTHETIC = Case(len_q=2048, len_k=2048)
LAYERS = (5, 15, 25)
TINY = 1e-6


def with_exact_results(inputs):
    return inputs, inputs.evaluate(None, backward=True)


@functools.cache
def synthetic(kind):
    """N(0, 1), to which "outliers" adds N(0, 100) on 0.1% of the entries."""
    inputs, generator = Inputs(SYNTHETIC), torch.Generator().manual_seed(1)
    for x in (inputs.q, inputs.k, inputs.v) if kind == "outliers" else ():
        x += 10 * torch.randn(x.shape, generator=generator) * (torch.rand(x.shape, generator=generator) < 0.001)
    return with_exact_results(inputs)


@pytest.fixture(scope="module")
def activations(pretrained):
    """{layer: (inputs, exact results)} on 1,024 tokens of Python's language reference."""
    from transformers import AttentionInterface

    model, tokenizer = pretrained
    found = {}

    def record(module, q, k, v, *others, **options):
        if module.layer_idx in LAYERS:
            _, heads, length, size = q.shape
            inputs = Inputs(
                Case("bf16", size, len_q=length, len_k=length, heads=heads, heads_k=k.shape[1], causal=True)
            )
            inputs.q, inputs.k, inputs.v = (x.transpose(1, 2).bfloat16() for x in (q, k, v))
            found[module.layer_idx] = inputs
        return AttentionInterface()["sdpa"](module, q, k, v, *others, **options)

    AttentionInterface.register("recording", record)
    model.set_attn_implementation("recording")
    with torch.no_grad():
        model.model(tokenizer(topics["specialnames"], return_tensors="pt", truncation=True, max_length=1024).input_ids)
    model.set_attn_implementation("sdpa")
    return {layer: with_exact_results(inputs) for layer, inputs in found.items()}


def assert_within_limits(backend, row, kind, problem):
    """`row` is a key of LIMITS, or "tiny_gradients"."""
    given, exact = problem
    gradients, factor = row not in SCHEMES, TINY if row == "tiny_gradients" else 1
    inputs = Inputs(given.case.but(quantization="fp8" if gradients else row))
    inputs.q, inputs.k, inputs.v, inputs.dout = given.q, given.k, given.v, given.dout * factor
    results = run_passes(backend, inputs, gradients)
    names, limit = (GRADIENTS, LIMITS["gradients"][kind]) if gradients else (["out"], LIMITS[row][kind])
    errors = {name: relative_error(results[name], getattr(exact, name) * factor) for name in names}
    print(*(f"{name} {error:.4f}" for name, error in errors.items()))
    assert all(error <= limit for error in errors.values()), errors
    nearly_exact = min(errors.values()) < limit / 4
    assert nearly_exact == in_16_bits(backend, inputs.case, gradients), (
        f"these errors do not come from these products: {errors}"
    )


GRADIENT_ROWS = [pytest.param(row, marks=SLOW_IF_EMULATED) for row in ("gradients", "tiny_gradients")]
each_row = pytest.mark.parametrize("row", [*SCHEMES, *GRADIENT_ROWS])


@each_row
@pytest.mark.parametrize("kind", [pytest.param("normal", marks=SLOW_IF_EMULATED), "outliers"])
def test_synthetic_inputs(backend, kind, row):
    assert_within_limits(backend, row, kind, synthetic(kind))


@slow_if_emulated
@each_row
@pytest.mark.parametrize("layer", LAYERS)
def test_real_activations(backend, activations, layer, row):
    assert_within_limits(backend, row, "real", activations[layer])


def assert_no_growth(backend, case, long_side, positive, name):
    """Sums of positive terms show an accumulator that drops low bits. The terms are E4M3 values from 1 to 2."""
    errors, backward = [], name in GRADIENTS
    backend.require_case(case, backward)
    # The rounding of the short side's 32 rows sets the error, which other rows would move by half.
    short_side = {"len_q": "k", "len_k": "q"}[long_side]
    short_rows = getattr(Inputs(case.but(**{long_side: 4096}), backend.device), short_side)
    for length in (4096, 131072):
        inputs = Inputs(case.but(**{long_side: length}), backend.device)
        getattr(inputs, short_side).copy_(short_rows)
        terms = getattr(inputs, positive)
        terms.copy_(1 + (terms * 64).floor() % 8 / 8)
        actual = run_passes(backend, inputs, backward)[name]
        errors.append(relative_error(actual, getattr(inputs.evaluate(None, backward), name)))
    print(name, *(f"{error:.5f}" for error in errors))
    assert errors[1] <= 1.1 * errors[0], errors


SHORT = Case("fp32", len_q=32, len_k=32, heads=1, quantization="fp8")
SLOW_WITHOUT_GPU = [] if backends.present()[-1].is_gpu else [pytest.mark.slow]
each_width = pytest.mark.parametrize("width", [64, *(pytest.param(n, marks=SLOW_WITHOUT_GPU) for n in (128, 256))])


@slow_if_emulated
@each_scheme
@each_width
def test_error_does_not_grow_with_the_keys(backend, width, scheme):
    assert_no_growth(backend, SHORT.but(head_dim=width, quantization=scheme), "len_k", "v", "out")


@slow_if_emulated
@each_width
def test_error_of_dv_does_not_grow_with_the_queries(backend, width):
    assert_no_growth(backend, SHORT.but(head_dim=width), "len_q", "dout", "dv")
