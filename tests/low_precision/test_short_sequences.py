"""Batches whose quantized operands would be mostly padding, and which a GPU therefore runs in 16 bits."""

import pytest
import torch

import flash_attn
from flash_attn import explain
from tests.low_precision.schemes import LIMITS, relative_error, run_passes
from tests.support.case import Case
from tests.support.inputs import Inputs

MANY_SHORT = {"batch": 100_000, "seqlen_q": 8, "seqlen_k": 8, "heads": 4, "heads_k": 4, "head_dim": 128}


def is_quantized(arch, **query):
    answer = explain(arch, **MANY_SHORT | query)
    assert answer.supported, answer.reason
    return any("quantised" in kernel.name for kernel in answer.kernels)


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "sm90"])
@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("quantization", "backward"), [("fp8", False), ("fp8", True), ("sage", False)])
def test_only_many_short_sequences_leave_the_quantized_kernels(arch, varlen, dtype, quantization, backward):
    query = {"varlen": varlen, "dtype": dtype, "quantization": quantization, "backward": backward}
    assert not is_quantized(arch, **query)
    assert is_quantized(arch, **query, batch=20)
    assert is_quantized(arch, **query, seqlen_q=130, seqlen_k=130)


def test_fp8_inputs_leave_them_too():
    query = {"dtype": torch.float8_e4m3fn, "kv_dtype": torch.float8_e4m3fn, "seqlen_q": 20, "seqlen_k": 20}
    assert not is_quantized("sm90", **query)
    assert is_quantized("sm90", **query, batch=20)


def test_a_card_without_fp8_refuses_at_every_shape():
    assert "no FP8" in explain("gfx90a", **MANY_SHORT, quantization="fp8").reason


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_results(backend, dtype):
    inputs = Inputs(Case(dtype, len_q=(5,) * 140, len_k=(7,) * 140, causal=True, dlse=True, quantization="fp8"))
    results, exact = run_passes(backend, inputs), inputs.evaluate(None, backward=True)
    limit = LIMITS["gradients"]["normal"] if backend.arch == "cpu" else 0.01
    errors = {name: relative_error(result, getattr(exact, name)) for name, result in results.items()}
    assert max(errors.values()) <= limit, errors


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize(("batch", "length"), [(20_000, 8), (3_000, 64), (1_500, 128), (1_200, 129)])
def test_training_takes_at_most_twice_the_memory_of_bf16(backend, varlen, batch, length):
    """The middle lengths are the shortest that stay in FP8, for a dense batch and for a ragged one."""
    if not backend.is_gpu:
        pytest.skip("only a GPU pads its operands")
    for quantization in (None, "fp8"):
        query = MANY_SHORT | {"seqlen_q": length, "seqlen_k": length, "quantization": quantization}
        for backward in (False, True):
            backend.require(**query, backward=backward)
    bounds = torch.arange(batch + 1, dtype=torch.int32, device=backend.device) * length
    shape, ragged = ((batch * length,), (bounds, bounds, length, length)) if varlen else ((batch, length), ())

    def peak_bytes(suffix):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        *inputs, dout = (torch.randn(*shape, 4, 128, dtype=torch.bfloat16, device=backend.device) for _ in range(4))
        function = getattr(flash_attn, f"flash_attn_{'varlen_' * varlen}{suffix}")
        function(*(x.requires_grad_() for x in inputs), *ragged).backward(dout)
        return torch.cuda.max_memory_allocated() - before

    assert peak_bytes("fp8_func") <= 2 * peak_bytes("func")
