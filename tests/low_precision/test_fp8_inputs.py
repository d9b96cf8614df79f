"""q, k and v that are already FP8, in either encoding, whichever the card multiplies."""

import pytest
import torch

import flash_attn
from tests.low_precision.calls import attend, kvcache_arguments, unified, unified_arguments
from tests.low_precision.lattice import Lattice, check_exact, exactness_fault, forward_faults
from tests.low_precision.schemes import LIMITS, each_scheme, noise_fault
from tests.support.case import FP8_DTYPES, Case
from tests.support.checks import run_forward
from tests.support.compare import assert_identical, lse_fault, report
from tests.support.inputs import Inputs

GQA = Case(heads=4, heads_k=2, descales=True, causal=True)
CALLS = {
    "dense": GQA.but(len_q=70, len_k=140, batch=2),
    "dense_one_token": GQA.but(len_q=1, len_k=140, batch=2),
    "dense_without_descales": Case(window=(70, 9), sink=True),
    "dense_narrow": GQA.but(len_q=70, len_k=140, head_dim=72, head_dim_v=104),
    "dense_odd_size": GQA.but(len_q=70, len_k=140, head_dim=99),
    # With 1,024 queries for each key, Hopper's kernel transposes V itself.
    "dense_many_queries": GQA.but(len_q=260, len_k=300, heads=8, batch=2),
    "dense_many_queries_narrow": GQA.but(len_q=128, len_k=400, heads=8, heads_k=1, head_dim=48, window=(90, 0)),
    "dense_many_queries_wide": GQA.but(len_q=128, len_k=140, heads=8, heads_k=1, head_dim=208),
    "dense_many_queries_no_keys": GQA.but(len_q=128, len_k=0, heads=8, heads_k=1),
    "dense_many_queries_chunk": GQA.but(len_q=128, len_k=400, heads=8, heads_k=1, chunk=150),
    "varlen": GQA.but(len_q=(130, 1, 0, 47), len_k=(101, 150, 9, 47), margins=(3, 5)),
    "varlen_general": GQA.but(len_q=(40, 20), len_k=(70, 9), softcap=1.0, alibi="batch"),
    "varlen_paged": GQA.but(len_q=(70, 1, 20), len_k=(101, 150, 47), page_size=16),
}


@pytest.fixture(params=FP8_DTYPES)
def encoding(request):
    return request.param


def in_fp8(case, encoding):
    return case.but(q_dtype=encoding, kv_dtype=encoding)


def verify(inputs, out, lse=None):
    __tracebackhide__ = True
    assert out.dtype == torch.bfloat16
    report(*forward_faults(inputs, inputs.evaluate(None, backward=False), out, lse), context=repr(inputs.case))


@pytest.mark.parametrize("case", CALLS.values(), ids=CALLS)
def test_training_functions(backend, encoding, case):
    inputs = Lattice(in_fp8(case, encoding))
    verify(inputs, *attend(backend, inputs))


@pytest.mark.parametrize(
    "changes",
    [{"dropout": 0.5}, {"layouts": ("head_major",)}, {"layouts": ("gaps",)}, {"layouts": ("unaligned",)}],
    ids=["dropout", "head_major", "gaps", "unaligned"],
)
def test_op(backend, encoding, changes):
    check_exact(backend, "forward", in_fp8(GQA.but(len_q=40, len_k=70, batch=2, **changes), encoding))


@pytest.mark.parametrize("appended", [0, 3])
@pytest.mark.parametrize("len_q", [3, 70])
def test_cache_call(backend, encoding, len_q, appended):
    inputs = Lattice(in_fp8(GQA.but(len_q=len_q, len_k=160, batch=2, used_k=(141, 75)), encoding))
    arguments = kvcache_arguments(backend, inputs)
    if appended:
        arguments["cache_seqlens"] -= appended
        places = torch.arange(2)[:, None], arguments["cache_seqlens"].cpu()[:, None] + torch.arange(appended)
        for name in "kv":
            cache = arguments[f"{name}_cache"].view(torch.uint8)
            arguments[name] = cache[places].view(FP8_DTYPES[encoding])
            cache[places] = 0
    verify(inputs, *flash_attn.flash_attn_with_kvcache(**arguments))


@pytest.mark.parametrize(
    "changes", [{"window": (40, 0)}, {"chunk": 90}, {"chunk": 90, "used_q": (50, 0)}], ids=["window", "chunk", "used_q"]
)
def test_many_queries_over_a_cache_with_nan_in_its_unseen_keys(backend, encoding, changes):
    case = GQA.but(len_q=128, len_k=400, heads=8, heads_k=1, batch=2, used_k=(333, 0), **changes)
    inputs = Lattice(in_fp8(case, encoding))
    exact = inputs.evaluate(None, backward=False)
    inputs.spoil_unseen_keys()
    backend.require_case(inputs.case)
    backend.require_case(inputs.case.but(len_q=1))  # The decode kernel reads a cache in the other encoding.
    report(*forward_faults(inputs, exact, *run_forward(backend, inputs)))


@pytest.mark.parametrize("sm_margin", [1, 3])
def test_sm_margin_changes_no_bit(backend, encoding, sm_margin):
    """On Hopper, fewer blocks must still transpose all of V, and wait for it."""
    inputs = Inputs(in_fp8(CALLS["dense_many_queries"], encoding))
    backend.require(**inputs.case.query(False), sm_margin=sm_margin)
    assert_identical("out", run_forward(backend, inputs, sm_margin=sm_margin)[0], run_forward(backend, inputs)[0])


def test_unified_call(backend, encoding):
    inputs = Lattice(in_fp8(CALLS["varlen_paged"].but(window=(40, 0), sink=True), encoding))
    verify(inputs, unified(unified_arguments(backend, inputs)))


@each_scheme
def test_quantization_of_inputs_that_are_already_fp8(backend, encoding, scheme):
    check_exact(backend, "forward", in_fp8(CALLS["dense"].but(quantization=scheme), encoding))


def test_a_descale_of_zero(backend, encoding):
    def clear(inputs):
        inputs.descales[0, :, 0] = 0

    check_exact(backend, "forward", in_fp8(CALLS["dense"].but(causal=True), encoding), clear)


def test_descales_that_are_not_powers_of_two(backend, encoding):
    """Only the weights are rounded, so the LSE is as exact as the products' accumulator."""
    inputs = Inputs(in_fp8(CALLS["dense"], encoding))
    for x in (inputs.q, inputs.k, inputs.v):
        x.copy_((x * 40).to(FP8_DTYPES[encoding]))
    inputs.descales = torch.linspace(0.015, 0.03, inputs.descales.numel()).view_as(inputs.descales)
    (out, lse), exact = attend(backend, inputs), inputs.evaluate(None, backward=False)
    report(noise_fault("out", out, exact.out, LIMITS["sage"]["normal"]))
    torch.testing.assert_close(lse.cpu().double(), exact.lse, rtol=0, atol=2e-3)


@pytest.mark.parametrize("len_q", [2, 40])
def test_every_finite_code_has_its_value(backend, encoding, len_q):
    """Each query sees one key. FNUZ's largest code is NaN in the other encoding, and its NaN is the other's -0."""
    codes = torch.arange(256, dtype=torch.uint8).view(FP8_DTYPES[encoding]).float().nan_to_num(0)
    inputs = Inputs(in_fp8(Case(len_q=len_q, len_k=len_q, heads=1, window=(0, 0), scale=1.0), encoding))
    inputs.q.zero_(), inputs.k.zero_()
    inputs.v.copy_(codes.repeat(len_q // 2).view_as(inputs.v))
    extremes = codes[torch.tensor([0x7F, 0xFE, 0x7E, 0xFF, 0x01, 0x87, 0x80, 0x08])].repeat(5)[:len_q]
    inputs.q[0, :, 0, 77], inputs.k[0, :, 0, 77] = 1, extremes
    inputs.q[0, 1, 0, 77], inputs.k[0, 1, 0, 77] = codes.max(), 0.25
    (out, lse), exact = attend(backend, inputs), inputs.evaluate(None, backward=False)
    report(exactness_fault("out", out, exact.out), lse_fault(lse, exact.lse))
    assert_identical("out", out, inputs.v)


@pytest.mark.parametrize("poisoned", ["q", "k", "v"])
def test_the_nan_code_reaches_the_output(backend, encoding, poisoned):
    inputs = Lattice(in_fp8(Case(len_q=40, len_k=70, heads=1), encoding))
    getattr(inputs, poisoned)[0, 33, 0, 5] = torch.nan
    assert_identical("NaN", attend(backend, inputs)[0].isnan(), inputs.evaluate(None, backward=False).out.isnan())
