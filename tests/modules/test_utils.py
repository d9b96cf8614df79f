"""Checkpoints, timers and the helpers for clients' tests."""

import json

import pytest
import torch

from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_varlen_kvpacked_func
from flash_attn.utils import benchmark, testing
from flash_attn.utils.library import triton_op
from flash_attn.utils.pretrained import state_dict_from_pretrained
from flash_attn.utils.torch import custom_bwd, custom_fwd
from tests.modules.common import assert_close, both_passes

pytestmark = pytest.mark.native


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("filename", ["pytorch_model.bin", "model.safetensors"])
def test_reading_a_checkpoint(tmp_path, filename, sharded):
    save = torch.save if filename.endswith(".bin") else pytest.importorskip("safetensors.torch").save_file
    tensors = {"weight": torch.randn(3), "position_ids": torch.arange(3000)}
    if sharded:
        for name, tensor in tensors.items():
            save({name: tensor}, tmp_path / f"{name}-{filename}")
        index = {"weight_map": {name: f"{name}-{filename}" for name in tensors}}
        (tmp_path / f"{filename}.index.json").write_text(json.dumps(index))
    else:
        save(tensors, tmp_path / filename)
    loaded = state_dict_from_pretrained(str(tmp_path), "cpu", torch.float16)
    assert_close(loaded, tensors | {"weight": tensors["weight"].half()})


def test_a_folder_without_weights_is_named(tmp_path):
    with pytest.raises(OSError, match=r"model_name is .* none of pytorch_model\.bin"):
        state_dict_from_pretrained(tmp_path)


def test_timers_run_the_passes_that_they_name(backend, capsys):
    x, dtypes = torch.ones(4, 4, device=backend.device, requires_grad=True), []

    def product(x, scale):
        dtypes.append((out := x @ x * scale).dtype)
        return out, None

    options = {"repeats": 3, "desc": "GEMM", "amp": True, "amp_dtype": torch.bfloat16, "scale": 2}
    timings = benchmark.benchmark_all(product, x, grad=torch.ones_like(x), **options)
    assert [measurement.number_per_run for _, measurement in timings] == [3, 3, 3]
    assert set(dtypes) == {torch.bfloat16} and (x.grad == 16).all()
    assert capsys.readouterr().out.count("GEMM - ") == 3


def test_the_profiler_and_the_memory_meter(backend, tmp_path):
    x = torch.ones(1 << 20, device=backend.device, requires_grad=True)
    benchmark.pytorch_profiler(torch.sin, x, trace_filename=str(tmp_path / "trace.json"), backward=True, cpu=True)
    assert "SinBackward" in (tmp_path / "trace.json").read_text()
    before = torch.cuda.memory_allocated() if backend.is_gpu else 0
    peak = benchmark.benchmark_memory(lambda x: x.detach().repeat(8).neg(), x, verbose=False)
    assert peak * 1000 - before / 2**20 == pytest.approx(64, abs=2)


@pytest.mark.parametrize("options", [{"causal": True, "softcap": 2.0}, {"window_size": (3, 1)}])
def test_the_reference_attention_agrees_with_the_kernels(options):
    inputs = [torch.randn(2, length, heads, 16) for length, heads in ((12, 4), (9, 2), (9, 2))] + [torch.randn(4)]
    expected = both_passes(lambda q, k, v, sink: flash_attn_func(q, k, v, learnable_sink=sink, **options), inputs)
    actual = both_passes(lambda *xs: testing.attention_ref(*xs[:3], learnable_sink=xs[3], **options)[0], inputs)
    assert_close(actual, expected)


def test_the_padding_helpers_feed_the_varlen_functions():
    q, k, v = (torch.randn(6, length, 2, 16) for length in (9, 12, 12))
    masks = [testing.generate_random_padding_mask(x.shape[1], 6, "cpu", "third", zero_lengths=True) for x in (q, k)]
    assert masks[0].any(1).tolist() == [False, True, True, True, True, False]
    expected, _ = testing.attention_ref(q, k, v, *masks, causal=True)
    parts = testing.generate_qkv(q, k, v, *masks)
    assert_close(parts[14](flash_attn_varlen_func(*parts[:3], *parts[4:6], *parts[8:10], causal=True)), expected)
    parts = testing.generate_qkv(q, k, v, *masks, kvpacked=True)
    assert_close(parts[8](flash_attn_varlen_kvpacked_func(*parts[:6], causal=True)), expected)


def test_a_chunk_mask_is_aligned_to_the_last_key():
    assert (~testing.construct_chunk_mask(2, 5, 2)).tolist() == [[0, 0, 1, 1, 0], [0, 0, 0, 0, 1]]


def test_an_op_takes_its_schema():
    @triton_op("modules_test::pair", mutates_args=(), schema="(Tensor x) -> (Tensor, Tensor?)")
    def pair(x):
        return 2 * x, None

    assert torch.ops.modules_test.pair(torch.ones(1)) == (2, None)
    assert pair(torch.ones(3, device="meta"))[0].shape == (3,)


def test_the_amp_decorators_need_no_device_type():
    class Double(torch.autograd.Function):
        forward = staticmethod(custom_fwd(cast_inputs=torch.float32)(lambda ctx, x: 2 * x))
        backward = staticmethod(custom_bwd(lambda ctx, gradient: 2 * gradient))

    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(Double.apply(x), x) == (2,)
