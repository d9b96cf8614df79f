"""The four FP8 training functions and sageattn from end to end, and what they refuse."""

import inspect

import pytest
import torch

import flash_attn
from tests.conformance.test_functions import run_function
from tests.low_precision.calls import unified, unified_arguments
from tests.low_precision.lattice import Lattice, forward_faults
from tests.low_precision.schemes import LIMITS, each_scheme, relative_error, result_faults, run_passes
from tests.support.case import Case
from tests.support.checks import run_backward, run_forward
from tests.support.compare import assert_identical, report
from tests.support.inputs import Inputs

QK_FORMATS = {"sage": "int8", "sage_mxfp4": "mxfp4"}
each_sage = pytest.mark.parametrize("scheme", QK_FORMATS)
OPTIONS = {
    "plain": {"causal": True},
    "fp32": {"dtype": "fp32", "head_dim": 99, "window": (30, 10), "scale": 0.08, "dlse": True},
    "general": {"dtype": "fp16", "dropout": 0.17, "softcap": 2.0, "alibi": "batch", "sink": True},
}


@pytest.mark.parametrize("name", ["", "qkvpacked_", "varlen_", "varlen_qkvpacked_"])
def test_fp8_functions_have_their_namesakes_signatures(name):
    ours, namesake = (getattr(flash_attn, f"flash_attn_{name}{suffix}") for suffix in ("fp8_func", "func"))
    assert inspect.signature(ours) == inspect.signature(namesake)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("packing", ["", "qkvpacked_"], ids=["separate", "qkvpacked"])
@pytest.mark.parametrize("lengths", [97, (17, 130)], ids=["dense", "ragged"])
def test_fp8_function(backend, lengths, packing, options):
    case = Case(len_q=lengths, len_k=lengths, heads_k=2 if packing else 1, quantization="fp8", **options)
    inputs, out, lse, (dq, dk, dv, *dsink) = run_function(backend, case, packing)
    results, exact = {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, inputs.evaluate(None, backward=True)
    assert {x.dtype for x in (out, dq, dk, dv)} == {case.torch_dtype}
    report(*result_faults(inputs, results, exact), context=repr(case))
    if case.sink:
        # A sum of terms of either sign, each as noisy as a row of the output.
        terms = (inputs.sink[:, None] - exact.lse).exp().mT * (inputs.dout * exact.out).sum(-1)
        spread = terms.reshape(-1, case.heads).norm(dim=0)
        assert ((dsink[0].cpu() - exact.dsink).abs() < 4 * LIMITS["gradients"]["normal"] * spread).all()
    if not case.dropout:
        for name, expected in run_passes(backend, inputs).items():
            assert_identical(f"{name}, beside the op's", results[name], expected)


def test_the_backward_is_quantized_and_repeats_its_bits(backend):
    inputs = Inputs(Case(heads=4, heads_k=1, len_q=70, quantization="fp8"))
    backend.require_case(inputs.case, backward=True)
    exact = inputs.evaluate(None, backward=True)
    first, second = (run_backward(backend, inputs, exact.out, exact.lse) for _ in range(2))
    for name, one, other in zip(("dq", "dk", "dv"), first, second, strict=False):
        assert_identical(name, one, other)
        assert relative_error(one, getattr(exact, name)) > LIMITS["gradients"]["normal"] / 4


@each_sage
@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("causal", [False, True])
def test_sageattn(backend, scheme, layout, causal):
    inputs = Lattice(Case(len_q=40, len_k=90, batch=2, heads=4, heads_k=2, causal=causal, quantization=scheme))
    backend.require_case(inputs.case)
    axes = (0, 2, 1, 3) if layout == "HND" else (0, 1, 2, 3)
    q, k, v = (x.permute(axes).contiguous().to(backend.device) for x in (inputs.q, inputs.k, inputs.v))
    out, lse = flash_attn.sageattn(q, k, v, layout, causal, inputs.case.scale, True, qk_format=QK_FORMATS[scheme])
    report(*forward_faults(inputs, inputs.evaluate(None, backward=False), out.permute(axes), lse))


@each_sage
def test_sageattn_defaults(backend, scheme):
    inputs = Inputs(Case(len_q=40, len_k=90, quantization=scheme))
    expected = run_passes(backend, inputs)["out"]
    q, k, v = (x.to(backend.device).transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    out = flash_attn.sageattn(q, k, v, **({} if scheme == "sage" else {"qk_format": "mxfp4"}))
    assert_identical("out", out.transpose(1, 2), expected)


@each_sage
def test_a_gradient_through_sage_raises(backend, scheme):
    inputs = Inputs(Case(len_q=20, len_k=20, quantization=scheme))
    results = run_passes(backend, inputs)
    q, k, v = (x.to(backend.device, copy=True).requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
    out = flash_attn.sageattn(q, k, v, "NHD", qk_format=QK_FORMATS[scheme])
    assert_identical("out", out, results["out"])
    with pytest.raises(RuntimeError, match=r"Sage.*no gradient"):
        out.sum().backward()
    with pytest.raises(RuntimeError, match=r"Sage.*no gradient"):
        run_backward(backend, inputs, results["out"], results["lse"])


@each_scheme
@pytest.mark.parametrize("call", ["op", "unified"])
def test_a_call_raises_the_planners_refusal(backend, scheme, call):
    """A call runs, or it raises the reason that `explain` gives; it never falls back in silence."""
    case = Case(len_q=(20,), len_k=(20,), page_size=16 * (call == "unified"), quantization=scheme)
    answer, inputs = flash_attn.explain(backend.arch, **case.query(backward=False)), Inputs(case)
    if answer.supported:
        assert run_passes(backend, inputs, backward=False)["out"].isfinite().all()
        return
    with pytest.raises(RuntimeError) as refusal:
        if call == "op":
            run_forward(backend, inputs)
        else:
            unified(unified_arguments(backend, Inputs(case.but(quantization=None))), quantization=scheme)
    assert answer.reason in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_layout": "BHSD"}, "tensor_layout.*BHSD"),
        ({"qk_format": "int4"}, "qk_format.*int4"),
        ({"attn_mask": torch.ones(3, 3)}, "it must broadcast"),
        ({"dropout_p": 1.5}, "dropout_p"),
        ({"scale": 0.1, "sm_scale": 0.2}, "scale and sm_scale"),
        ({"enable_gqa": False}, "enable_gqa is False, but q has 2 heads and k has 1"),
    ],
)
def test_sageattn_names_a_bad_option(options, message):
    x = torch.zeros(1, 2, 4, 64)
    with pytest.raises(RuntimeError, match=message):
        flash_attn.sageattn(x, x[:, :1], x[:, :1], **options)


def test_sageattn_takes_the_keywords_of_sdpa(backend):
    inputs = Inputs(Case(len_q=40, len_k=40, heads=4, heads_k=2, quantization="sage"))
    backend.require_case(inputs.case)
    q, k, v = (x.to(backend.device).transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
    keywords = {"attn_mask": None, "dropout_p": 0.0, "is_causal": True, "scale": 0.05, "enable_gqa": True}
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), **keywords)
    assert relative_error(flash_attn.sageattn(q, k, v, **keywords), exact) <= LIMITS["sage"]["normal"]
    with pytest.raises(RuntimeError, match="top left"):
        flash_attn.sageattn(q[:, :, :9], k, v, attn_mask=None, is_causal=True)
    with pytest.raises(TypeError, match="window"):
        flash_attn.sageattn(q, k, v, window=3)


def test_sageattn_drops_what_flash_attn_func_drops(backend):
    inputs = Inputs(Case(len_q=40, len_k=90, dropout=0.3, quantization="sage"))
    backend.require_case(inputs.case)
    backend.require_case(inputs.case.but(quantization=None))
    q, k, v = (x.to(backend.device) for x in (inputs.q, inputs.k, inputs.v))
    torch.manual_seed(0)
    exact = flash_attn.flash_attn_func(q, k, v, 0.3).double()
    torch.manual_seed(0)
    assert relative_error(flash_attn.sageattn(q, k, v, "NHD", dropout_p=0.3), exact) <= LIMITS["sage"]["normal"]


@pytest.mark.parametrize("name", ["int8", "FP8", ""])
def test_an_unknown_scheme_is_named_and_changes_nothing(backend, name):
    arguments = unified_arguments(backend, Inputs(Case(len_q=(20,), len_k=(20,), page_size=16)))
    with pytest.raises(RuntimeError, match=f"quantization is '{name}'.*sage_mxfp4"):
        unified(arguments, quantization=name)
    assert arguments["out"].isnan().all()
