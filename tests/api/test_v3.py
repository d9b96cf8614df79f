"""FlashAttention-3's functions. Those over a cache are in tests/serving/test_v3.py."""

import functools
import inspect
import json
import math

import pytest
import torch

from flash_attn import v3
from tests.api.common import (
    assert_matches_oracle,
    assert_same,
    cotangent,
    dense,
    indices,
    noise,
    ragged,
    require,
    with_gradients,
)
from tests.support import oracle

DESCALES = "q_descale k_descale v_descale"
OPTIONS = (
    f"softmax_scale causal qv {DESCALES} window_size attention_chunk softcap num_splits pack_gqa deterministic "
    "sm_margin return_attn_probs"
)
SIGNATURES = {
    "flash_attn_func": f"q k v {OPTIONS}",
    "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q seqused_k "
    + OPTIONS,
    "flash_attn_qkvpacked_func": f"qkv softmax_scale causal {DESCALES} window_size attention_chunk softcap "
    "deterministic num_heads_q sm_margin return_attn_probs",
    "flash_attn_with_kvcache": "q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    f"cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens {DESCALES} softmax_scale "
    "causal window_size attention_chunk softcap rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin "
    "return_softmax_lse",
    "flash_attn_combine": "out_partial lse_partial out out_dtype",
    "get_scheduler_metadata": "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens "
    "qkv_dtype headdim_v cu_seqlens_q cu_seqlens_k_new cache_leftpad page_size max_seqlen_k_new causal window_size "
    "attention_chunk has_softcap num_splits pack_gqa sm_margin",
}


def test_parameters_are_upstreams():
    assert {name: " ".join(inspect.signature(getattr(v3, name)).parameters) for name in v3.__all__} == SIGNATURES
    assert [len(inspect.signature(op).parameters) for op in (v3._fwd, v3._bwd)] == [34, 22]


@pytest.mark.parametrize(
    "hints", [{}, {"num_splits": 0, "pack_gqa": True, "sm_margin": 1}, {"num_splits": 256}], ids=str
)
def test_dense_options_in_both_passes(backend, hints):
    require(backend, softcap=3.0, num_splits=min(hints.get("num_splits", 1), 128), sm_margin=hints.get("sm_margin", 0))
    inputs, options = dense(backend), {"causal": True, "softcap": 3.0}

    def attend(q, k, v):
        return v3.flash_attn_func(q, k, v, 0.2, window_size=(11, 0), attention_chunk=24, **options, **hints)

    assert_matches_oracle(with_gradients(attend, *inputs), inputs, scale=0.2, window=(11, 0), chunk=24, **options)


def test_fp8_inputs_with_descales_give_bf16(backend):
    fp8 = torch.float8_e4m3fn
    backend.require(dtype=fp8, head_dim=64, seqlen_q=40, num_splits=1)
    stored, descales = [x.to(fp8) for x in dense(backend, grad=False)], 0.5 + torch.rand(3, 2, 2).to(backend.device)
    out, lse = v3.flash_attn_func(*stored, None, False, None, *descales, return_attn_probs=True)
    pairs = zip(stored, descales, strict=True)
    expected = oracle.attention(
        *[x.float() * f.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None] for x, f in pairs]
    )
    assert out.dtype == torch.bfloat16
    assert (out - expected[0]).norm() < 0.05 * expected[0].norm()
    torch.testing.assert_close(lse.double(), expected[1], atol=2e-2, rtol=0)


def test_both_packed_forms(backend):
    require(backend, deterministic=True)
    qkv, heads = noise(backend, 2, 30, 3, 2), noise(backend, 2, 30, 8)
    options = {"causal": True, "attention_chunk": 8, "deterministic": True}
    for packed, count, split in ((qkv, None, lambda x: x.unbind(2)), (heads, 4, lambda x: x.split([4, 2, 2], 2))):
        actual = with_gradients(lambda x, n=count: v3.flash_attn_qkvpacked_func(x, num_heads_q=n, **options), packed)
        assert_same(actual, with_gradients(lambda x, f=split: v3.flash_attn_func(*f(x), **options), packed))


@pytest.mark.parametrize("ragged_sides", ["qk", "q", "k", ""])
def test_either_side_may_be_ragged_and_partly_used(backend, ragged_sides):
    require(backend, varlen=bool(ragged_sides), deterministic=True, num_splits=1)
    inputs, used = dense(backend), {"q": (33, 7), "k": (50, 56)}
    lengths = {f"seqused_{side}": indices(backend, counts) for side, counts in used.items()}
    boundaries = [
        indices(backend, [0, rows, 2 * rows]) if side in ragged_sides else None for side, rows in (("q", 40), ("k", 56))
    ]

    def laid_out(q, k, v):
        return [x.flatten(0, 1) if side in ragged_sides else x for x, side in zip((q, k, v), "qkk", strict=True)]

    def attend(*tensors, **options):
        arguments = *laid_out(*tensors), *boundaries, 40, 56
        return v3.flash_attn_varlen_func(*arguments, **lengths, causal=True, deterministic=True, **options)

    def truth(q, k, v, rounding=None):
        out = torch.zeros_like(q)
        for b, (len_q, len_k) in enumerate(zip(used["q"], used["k"], strict=True)):
            operands = q[None, b, :len_q], k[None, b, :len_k], v[None, b, :len_k]
            out[b, :len_q] = oracle.attention(*operands, causal=True, rounding=rounding)[0][0]
        return out

    actual = with_gradients(lambda *tensors: attend(*tensors).view_as(inputs[0]), *inputs)
    assert_matches_oracle(actual, inputs, truth)

    # The positional entry points give the same, though _fwd reads dense keys as a cache, with other kernels.
    names = {"cu_seqlens_q": boundaries[0], "cu_seqlens_k": boundaries[1], "is_causal": True} | lengths
    out, lse, *_ = v3._fwd(*laid_out(*inputs), **names, max_seqlen_q=40, max_seqlen_k=56, num_splits=1)
    expected = attend(*inputs, return_attn_probs=True)
    torch.testing.assert_close((out, lse), expected)
    assert lse.shape == ((4, 80) if "q" in ragged_sides else (2, 4, 40))
    dq, dout = torch.empty_like(out), cotangent(inputs[0]).view_as(out)
    *gradients, delta = v3._bwd(dout, *laid_out(*inputs), *expected, dq, **names, deterministic=True)
    assert gradients[0] is dq and delta.shape == lse.shape
    assert_same(gradients, laid_out(*actual[1:]))


@pytest.mark.parametrize("out_dtype", [None, torch.bfloat16])
def test_combine(backend, out_dtype):
    parts, lses = (torch.randn(5, 2, 7, 3, *size, device=backend.device) for size in ((24,), ()))
    lses[3:, 1] = -torch.inf
    out, lse = v3.flash_attn_combine(parts, lses, out_dtype=out_dtype)
    torch.testing.assert_close(lse, lses.logsumexp(0))
    torch.testing.assert_close(out, (parts * lses.softmax(0)[..., None]).sum(0).to(out_dtype))
    given = torch.empty_like(out)
    assert v3.flash_attn_combine(parts, lses, given)[0] is given
    assert_same([given], [out])


@pytest.mark.native
def test_the_functions_compile(backend):
    require(backend, varlen=True, deterministic=True, num_splits=1)

    def attend(q, k, v, cu):
        return v3.flash_attn_varlen_func(q, k, v, cu, cu, 40, 40, attention_chunk=9, deterministic=True)

    inputs = ragged(backend)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(compiled, *inputs), with_gradients(attend, *inputs))


def test_bad_arguments_are_named(backend):
    q, k, v = dense(backend, grad=False)
    parts = torch.zeros(2, *q.shape, device=backend.device)
    calls = {
        "qv": lambda: v3.flash_attn_func(q, k, v, qv=k),
        "num_splits": lambda: v3.flash_attn_func(q, k, v, num_splits=257),
        "sm_margin": lambda: v3.flash_attn_func(q, k, v, sm_margin=-1),
        "num_heads_q": lambda: v3.flash_attn_qkvpacked_func(q, num_heads_q=1),
        "cu_seqlens_k": lambda: v3.flash_attn_varlen_func(q[0], k[0], v[0], indices(backend, [0, 40]), None, 40, 56),
        "lse_partial": lambda: v3.flash_attn_combine(parts, parts[0]),
        "out is": lambda: v3.flash_attn_combine(parts, parts[..., 0], q[0]),
    }
    for name, call in calls.items():
        with pytest.raises(RuntimeError, match=name):
            call()


@pytest.mark.gpu
def test_sm_margin_shrinks_persistent_grids(backend, tmp_path):
    if backend.arch != "sm90":
        pytest.skip("the persistent kernels are Hopper's")
    require(backend)
    count = torch.cuda.get_device_properties(0).multi_processor_count
    inputs = dense(backend, 4096, 4096, 16, 8)

    def blocks(call, kernels):
        """Of the longest kernels that a call runs."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            call()
            torch.cuda.synchronize()
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        ours = [event for event in events if event.get("cat") == "kernel" and "instances" in event["name"]]
        return [math.prod(event["args"]["grid"]) for event in sorted(ours, key=lambda event: event["dur"])[-kernels:]]

    train = functools.partial(v3.flash_attn_func, causal=True, sm_margin=30)
    assert blocks(lambda: with_gradients(train, *inputs), 2) == [count - 30] * 2
    q, k, v = (x.detach().repeat(32, 1, 1, 1) for x in (inputs[0][:, :1], *inputs[1:]))
    for num_splits in (0, 1):
        decode = functools.partial(v3.flash_attn_with_kvcache, q, k, v, num_splits=num_splits, sm_margin=30)
        assert count - 38 < blocks(decode, 1)[0] <= count - 30
    with pytest.raises(RuntimeError, match=f"sm_margin is {count}"):
        v3.flash_attn_func(*inputs, sm_margin=count)
