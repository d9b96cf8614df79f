"""Gradients through every route, and the refusals where there are none."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import flash_attn
from flash_attn import flash_attn_func, merge_attention
from tests.api.common import (
    DTYPE,
    assert_matches_oracle,
    assert_same,
    dense,
    indices,
    noise,
    ragged,
    require,
    with_gradients,
)
from tests.support import oracle

fwd, bwd = torch.ops.flash_attn.fwd, torch.ops.flash_attn.bwd


def joined(out, lse, *_):
    """One tensor that depends on both results."""
    return (out + lse.mT[..., None]).to(out.dtype)


@pytest.mark.parametrize("route", ["function", "op"])
def test_both_results_carry_gradient_to_the_inputs_and_the_sink(backend, route):
    require(backend)
    inputs = [*dense(backend), torch.randn(4, device=backend.device, requires_grad=True)]

    def attend(q, k, v, sink):
        if route == "op":
            return joined(*fwd(q, k, v, causal=True, sink=sink))
        return joined(*flash_attn_func(q, k, v, causal=True, return_attn_probs=True, learnable_sink=sink))

    def truth(q, k, v, sink, rounding=None):
        result = joined(*oracle.attention(q, k, v, causal=True, sink=sink, rounding=rounding))
        return result if rounding is None else result.to(rounding).double()

    *results, dsink = with_gradients(attend, *inputs)
    assert_matches_oracle([*results, dsink.to(DTYPE)], inputs, truth)


def test_the_lse_alone_has_a_gradient(backend):
    require(backend)
    q, k, v = dense(backend)
    dq, dv = torch.autograd.grad(flash_attn_func(q, k, v, return_attn_probs=True)[1].sum(), (q, v))
    (expected,) = torch.autograd.grad(oracle.attention(q, k, v)[1].sum(), q)
    torch.testing.assert_close(dq, expected, atol=4e-3, rtol=2e-2)
    assert not dv.any()


def test_a_sink_at_minus_infinity_has_no_gradient_even_in_rows_without_keys(backend):
    require(backend)
    sink = torch.full((4,), -torch.inf, device=backend.device, requires_grad=True)
    flash_attn_func(*dense(backend, 56, 40), causal=True, learnable_sink=sink).sum().backward()
    assert not sink.grad.any()


def test_the_backward_op_gives_autograds_gradients(backend):
    require(backend, deterministic=True)
    q, k, v = dense(backend)
    out, lse = fwd(q, k, v, causal=True, deterministic=True)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    *gradients, dsink = bwd(dout, q, k, v, out, lse, causal=True, deterministic=True, dlse=dlse)
    assert_same(gradients, torch.autograd.grad((out, lse), (q, k, v), (dout, dlse)))
    assert dsink.shape == (0,)


def test_a_packed_gradient_is_written_in_place(backend):
    require(backend, deterministic=True)
    qkv = noise(backend, 2, 40, 3, 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        packed = with_gradients(lambda x: flash_attn.flash_attn_qkvpacked_func(x, deterministic=True), qkv)
    assert_same(packed, with_gradients(lambda x: flash_attn_func(*x.unbind(2), deterministic=True), qkv))
    ran = {event.name for event in profile.events()}
    assert "flash_attn::_bwd_into" in ran and not ran & {"aten::cat", "aten::stack"}


def test_a_wrongly_packed_tensor_is_named(backend):
    with pytest.raises(RuntimeError, match=r"qkv must be \(batch, length, 3, .* \(2, 8, 2, 4, 64\)"):
        flash_attn.flash_attn_qkvpacked_func(noise(backend, 2, 8, 2, 4))


@pytest.mark.parametrize("attend", [flash_attn_func, lambda *inputs: fwd(*inputs)[0]], ids=["function", "op"])
def test_double_backward_raises(backend, attend):
    require(backend)
    q, k, v = dense(backend)
    (dq,) = torch.autograd.grad(attend(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        (dq.sum() + q.sum()).backward()


def test_forward_mode_raises(backend):
    require(backend)
    q, k, v = dense(backend, grad=False)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        flash_attn_func(forward_ad.make_dual(q, q), k, v)


@pytest.mark.parametrize("call", ["descale", "block_table", "kvcache", "unified"])
def test_inference_calls_run_with_gradients_enabled_and_refuse_a_backward_pass(backend, call):
    require(backend, backward=False, seqlen_q=8, page_size=16)
    q, pages = noise(backend, 8, 4), noise(backend, 2, 16, 2, grad=False)
    cu_q, cu_k, table = indices(backend, [0, 8]), indices(backend, [0, 16]), indices(backend, [[1]])
    if call == "descale":
        out = flash_attn_func(q[None], pages[1:], pages[1:], v_descale=1.0)[0]
    elif call == "block_table":
        out = flash_attn.flash_attn_varlen_func(q, pages, pages, cu_q, cu_k, 8, 16, block_table=table)
    elif call == "kvcache":
        out = flash_attn.flash_attn_with_kvcache(q[None], pages, pages, block_table=table)[0]
    else:
        out, lengths, absent = torch.empty_like(q), (cu_q, 8, cu_k[1:], 16), (None, None, None)
        flash_attn.unified_attention(q, pages, pages, out, *lengths, None, False, (-1, -1), table, 0.0, *absent)
    torch.testing.assert_close(out.double(), oracle.attention(q[None], pages[1:], pages[1:])[0][0], atol=2e-2, rtol=0)
    with pytest.raises(RuntimeError, match="has no gradient"):
        out.sum().backward()


def test_changing_cu_seqlens_before_the_backward_pass_is_caught(backend):
    require(backend, varlen=True)
    q, k, v, cu_seqlens = ragged(backend)
    out = flash_attn.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, 40, 40)
    cu_seqlens.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_its_own_dropout_mask(backend, reentrant):
    require(backend, dropout_p=0.3, deterministic=True)
    inputs = dense(backend)

    def attend(*tensors):
        return flash_attn_func(*tensors, dropout_p=0.3, deterministic=True)

    def step(function):
        torch.manual_seed(3)
        leaves = [x.detach().requires_grad_() for x in inputs]
        outs = [function(*leaves) for _ in range(2)]
        assert not torch.equal(*outs)
        outs[0].square().sum().backward()
        return outs[0], *(x.grad for x in leaves)

    assert_same(step(lambda *tensors: checkpoint(attend, *tensors, use_reentrant=reentrant)), step(attend))


@pytest.mark.parametrize("attend", [flash_attn_func, lambda *inputs: fwd(*inputs)[0]], ids=["function", "op"])
def test_autocast_narrows_fp32_inputs(backend, attend):
    require(backend)
    q, k, v = dense(backend)
    wide_q = q.detach().float().requires_grad_()
    with torch.autocast(backend.device, DTYPE):
        out = attend(wide_q, k.float(), v)
    assert_same([out], [attend(q, k, v)])
    out.sum().backward()
    assert out.dtype == DTYPE and wide_q.grad.dtype == torch.float32
    with torch.autocast(backend.device, torch.float16):
        assert attend(q, k, v).dtype == DTYPE


def test_merged_parts_equal_the_whole_in_both_passes(backend):
    require(backend)
    inputs = dense(backend, 56, 40)  # The first 16 queries see no key, and the next 24 none of the second part.

    def in_parts(q, k, v):
        early = fwd(q, k[:, :24], v[:, :24], window_right=16)
        late = fwd(q, k[:, 24:], v[:, 24:], causal=True)
        out, lse = merge_attention(*zip(early, late, strict=True))
        torch.testing.assert_close(lse, fwd(q, k, v, causal=True)[1], atol=1e-3, rtol=0)
        return out

    assert_matches_oracle(with_gradients(in_parts, *inputs), inputs, causal=True)
