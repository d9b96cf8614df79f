"""Tests that need the flash-attn-3 distribution. test_later_generations.py installs it and runs them."""

import copy
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import flash_attn_3.flash_attn_interface
import flash_attn_config
import flash_attn_interface as fa3
from flash_attn import v3
from tests.api.common import (
    assert_matches_oracle,
    assert_same,
    cotangent,
    dense,
    indices,
    ragged,
    require,
    with_gradients,
)
from tests.api.test_sdpa import recording, restore, sdpa

ops = torch.ops.flash_attn_3


def test_every_name_leads_to_the_same_functions():
    for name in v3.__all__:
        assert getattr(fa3, name) is getattr(flash_attn_3.flash_attn_interface, name) is getattr(v3, name)
    assert not flash_attn_config.CONFIG["build_flags"]["FLASHATTENTION_DISABLE_BACKWARD"]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_private_forward_op_has_a_gradient(backend, compiled):
    require(backend)

    def attend(*tensors):
        return ops._flash_attn_forward(*tensors, causal=True, window_size_left=9)

    inputs = dense(backend)
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    assert_matches_oracle(with_gradients(attend, *inputs), inputs, causal=True, window=(9, -1))


def test_the_private_functions_make_both_passes_of_a_ragged_batch(backend):
    require(backend, varlen=True)
    *inputs, cu = ragged(backend)
    options = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, "max_seqlen_q": 40, "max_seqlen_k": 40, "softmax_scale": 0.1}
    expected = with_gradients(functools.partial(v3.flash_attn_varlen_func, causal=True, **options), *inputs)
    out = torch.empty_like(inputs[0])
    gradients = {f"d{name}": torch.empty_like(x) for name, x in zip("qkv", inputs, strict=True)}
    with torch.no_grad():
        result, lse, *_ = fa3._flash_attn_forward(*inputs, out_=out, causal=True, **options)
        softmax_d = ops._flash_attn_backward(cotangent(out), *inputs, out, lse, is_causal=True, **gradients, **options)
    assert result.data_ptr() == out.data_ptr()
    torch.testing.assert_close((out, *gradients.values()), expected)
    torch.testing.assert_close(softmax_d, (cotangent(out).float() * out).sum(-1).T, atol=1e-3, rtol=1e-3)


def test_the_extensions_op_appends_to_a_cache_and_refuses_a_gradient(backend):
    require(backend, backward=False)
    (q, k, v), (_, new_k, new_v) = dense(backend, 3, 56), dense(backend, 3, 3, grad=False)
    caches, lengths = [k.detach(), v.detach()], indices(backend, [7, 40])
    copies = copy.deepcopy(caches)
    metadata = ops.get_scheduler_metadata(2, 3, 56, 4, 2, 64, 64, q.dtype, lengths)
    out = ops.fwd(q, *caches, new_k, new_v, seqused_k=lengths, is_causal=True, scheduler_metadata=metadata)[0]
    expected = v3.flash_attn_with_kvcache(q, *copies, new_k, new_v, cache_seqlens=lengths, causal=True)
    assert_same([out.detach(), *caches], [expected.detach(), *copies])
    with pytest.raises(RuntimeError, match="flash_attn_3::fwd has no gradient"):
        out.sum().backward()


def test_the_combining_op_merges_parts():
    parts, lse = torch.randn(3, 2, 5, 4, 8), torch.randn(3, 2, 5, 4)
    torch.testing.assert_close(
        ops.fwd_combine(parts, lse), ((lse.softmax(0)[..., None] * parts).sum(0), lse.logsumexp(0))
    )


def test_a_checkpointing_policy_that_names_the_private_op_saves_attention():
    q = torch.randn(1, 9, 2, 8, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, [ops._flash_attn_forward.default])
    loss = checkpoint(lambda q: fa3.flash_attn_func(q, q, q).sin(), q, use_reentrant=False, context_fn=contexts).sum()
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        loss.backward()
    assert counter.get_total_flops() == 5 * 2 * 9 * 9 * 2 * 8  # The five GEMMs of the backward pass alone.


@pytest.mark.gpu
def test_pytorchs_switch(backend):
    if "FA3" not in torch.nn.attention.list_flash_attention_impls() or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("PyTorch offers FA3 from release 2.11 on, and only on Hopper")
    inputs = dense(backend, 56, 56)
    torch.nn.attention.activate_flash_attention_impl("FA3")
    try:
        with recording() as ran, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            actual = with_gradients(functools.partial(sdpa, is_causal=True), *inputs)
    finally:
        restore()
    assert {"flash_attn_3::fwd", "flash_attn::_fwd_into", "flash_attn_3::bwd", "flash_attn::_bwd_into"} <= ran
    assert_matches_oracle(actual, inputs, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["left", "packed"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_transformers(backend, family, layout):
    from tests.clients.test_transformers import assert_errs_no_more_than_eager

    assert_errs_no_more_than_eager(backend, family, layout, "flash_attention_3")


@pytest.mark.parametrize("name", ["_flash_3", "_flash_varlen_3"])
def test_diffusers(backend, name):
    from tests.clients.test_diffusers import assert_errs_no_more_than_natively

    if name == "_flash_3" and not backend.is_gpu:
        pytest.skip("diffusers wraps it in an op for CUDA alone")
    assert_errs_no_more_than_natively(backend, name, backward=name != "_flash_3")  # Nor has that op a gradient.
