"""Quantized calls under opcheck, torch.compile, checkpointing and CUDA graphs, and the memory that they take."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash_attn
from tests.api.common import assert_same, with_gradients
from tests.api.test_compile import captured, fresh_compiler  # noqa: F401  (a fixture)
from tests.conformance.test_functions import leaves_of
from tests.low_precision.calls import unified, unified_arguments
from tests.low_precision.schemes import each_scheme, run_passes
from tests.serving.test_capture import overwrite
from tests.support.case import FP8_DTYPES, Case
from tests.support.inputs import Inputs
from tests.support.memory import peak_bytes

SMALL = Case(len_q=40, len_k=70, batch=2, heads=4, heads_k=2, quantization="fp8")
PAGED = Case(len_q=(1, 50, 20), len_k=(300, 60, 40), page_size=16, causal=True)
ops = torch.ops.flash_attn


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.native
@pytest.mark.parametrize("name", ["fwd", "bwd", "_fwd_into", "_bwd_into"])
def test_opcheck(backend, name):
    leaves = leaves_of(backend, SMALL)
    inputs = [x.detach() for x in leaves]
    out, lse = ops.fwd(*inputs, quantization="fp8")
    arguments = {
        "fwd": leaves,
        "bwd": [out, *inputs, out, lse],
        "_fwd_into": [*inputs, torch.zeros_like(out)],
        "_bwd_into": [out, None, *inputs, out, lse, *map(torch.zeros_like, inputs)],
    }
    torch.library.opcheck(getattr(ops, name).default, tuple(arguments[name]), {"quantization": "fp8"})


@pytest.mark.native
def test_one_graph_trains_at_every_length(backend):
    def attend(q, k, v):
        return flash_attn.flash_attn_fp8_func(q, k, v, causal=True, window_size=(20, 0))

    graph = compiled(attend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for len_q, len_k in ((40, 56), (33, 70)):
            leaves = leaves_of(backend, SMALL.but(len_q=len_q, len_k=len_k))
            assert_same(with_gradients(graph, *leaves), with_gradients(attend, *leaves))


@pytest.mark.native
def test_sageattn_compiles_and_refuses_a_gradient_only_when_asked(backend):
    inputs = Inputs(SMALL.but(quantization="sage"))
    expected = run_passes(backend, inputs)["out"]
    leaves = [x.to(backend.device).requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
    out = compiled(flash_attn.sageattn)(*leaves, "NHD")
    assert_same([out], [expected])
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


@pytest.mark.native
@pytest.mark.parametrize("encoding", FP8_DTYPES)
def test_fp8_inputs_compile(backend, encoding):
    inputs = Inputs(SMALL.but(quantization=None, q_dtype=encoding, kv_dtype=encoding))
    backend.require_case(inputs.case)
    tensors = [x.to(backend.device) for x in inputs.stored()[:3]]

    def attend(q, k, v):
        return flash_attn.flash_attn_func(q, k, v, q_descale=0.5, k_descale=0.7, v_descale=3.0) + 1

    assert_same([compiled(attend)(*tensors)], [attend(*tensors)])


@pytest.mark.native
def test_unified_attention_compiles(backend):
    arguments = unified_arguments(backend, Inputs(PAGED.but(quantization="sage")))
    expected = unified(arguments)
    arguments["out"].zero_()
    compiled(flash_attn.unified_attention)(**arguments)
    assert_same([arguments["out"]], [expected])


@pytest.mark.native
def test_checkpointing_repeats_the_scales_and_the_dropout_mask(backend):
    leaves = leaves_of(backend, SMALL.but(dropout=0.3))

    def attend(*tensors):
        return flash_attn.flash_attn_fp8_func(*tensors, 0.3)

    results = []
    for function in (attend, lambda *tensors: checkpoint(attend, *tensors, use_reentrant=False)):
        torch.manual_seed(0)
        results.append(with_gradients(function, *leaves))
    assert_same(*results)


@pytest.mark.gpu
def test_a_graph_replays_both_passes_with_new_scales(backend):
    tensors = [x.detach() for x in leaves_of(backend, SMALL)]

    def step():
        leaves = [x.detach().requires_grad_() for x in tensors]
        out = flash_attn.flash_attn_fp8_func(*leaves, causal=True)
        return out.detach(), *torch.autograd.grad(out, leaves, tensors[0])

    graph, results = captured(step)
    for x, size in zip(tensors, (0.01, 100, 7), strict=True):
        x.normal_(size, size)
    graph.replay()
    assert_same(results, step())


@pytest.mark.gpu
@each_scheme
def test_a_graph_replays_with_another_mix_of_requests(backend, scheme):
    case = PAGED.but(quantization=scheme)
    arguments = unified_arguments(backend, Inputs(case))
    graph, out = captured(lambda: flash_attn.unified_attention(**arguments))
    fresh = unified_arguments(backend, Inputs(case.but(len_q=(35, 1, 35), len_k=(40, 290, 300), seed=1)))
    overwrite(arguments, fresh)
    graph.replay()
    assert_same([out], [unified(fresh)])


@pytest.mark.native
@each_scheme
def test_memory_is_linear_in_the_length(backend, scheme):
    """At 131,072 tokens, one float for each key and block of 128 queries would take 32 times the bytes of q."""
    training = scheme == "fp8"
    for backward in {False, training}:
        backend.require_case(Case(head_dim=64, quantization=scheme), backward)
    shape, window = (1, 131072, 1, 64), -1 if backend.is_gpu else 16
    leaves = [torch.ones(shape, dtype=torch.bfloat16, device=backend.device).requires_grad_(training) for _ in "qkv"]

    def work():
        out, _ = ops.fwd(*leaves, causal=True, window_left=window, quantization=scheme)
        if training:
            torch.autograd.grad(out.sum(), leaves)

    assert peak_bytes(backend, work) < 24 * leaves[0].nbytes


@pytest.mark.gpu
@each_scheme
def test_the_workspace_does_not_grow_with_the_cache(backend, scheme):
    arguments = unified_arguments(backend, Inputs(PAGED.but(quantization=scheme)))
    arguments |= {name: arguments[name].repeat(200, 1, 1, 1) for name in "kv"}
    assert peak_bytes(backend, lambda: flash_attn.unified_attention(**arguments)) < arguments["k"].nbytes / 20
