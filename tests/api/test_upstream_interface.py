"""Upstream's private ops, positional entry points and autograd classes, and the loose arguments that clients pass."""

import inspect

import numpy as np
import pytest
import torch

import flash_attn
import flash_attn_2_cuda
from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn import flash_attn_interface as interface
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

TAIL = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_varlen_func": f"q k v {RAGGED} {TAIL} block_table",
    "flash_attn_varlen_kvpacked_func": f"q kv {RAGGED} {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits "
    "return_softmax_lse",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_positional_parameters_are_upstreams(name):
    function = getattr(flash_attn, name)
    assert inspect.getfullargspec(function).args == SIGNATURES[name].split()
    assert getattr(interface, name) is function


def test_loose_scalars_mean_what_exact_ones_do(backend):
    require(backend, backward=False, varlen=True)
    q, k, v, cu = ragged(backend, grad=False)
    expected = flash_attn_varlen_func(q, k, v, cu, cu, 40, 40, 0.0, 1.0, False, (5, 2))
    for longest in (torch.tensor(40), cu.diff().max(), np.int64(40)):
        for window in ([5, 2], torch.tensor([5, 2]), (torch.tensor(5), np.int32(2))):
            assert_same([flash_attn_varlen_func(q, k, v, cu, cu, longest, longest, 0, 1, None, window)], [expected])


@pytest.mark.parametrize("window", [None, (None, None), (-1, None)], ids=str)
def test_none_means_the_default(backend, window):
    require(backend, backward=False, varlen=True)
    require(backend, backward=False, seqlen_q=1)
    q, k, v, cu = ragged(backend, grad=False)
    loose = {"window_size": window, "softcap": None, "causal": None, "attention_chunk": None}
    actual = flash_attn_varlen_func(q, k, v, cu, cu, None, None, None, deterministic=None, **loose)
    assert_same([actual], [flash_attn_varlen_func(q, k, v, cu, cu, 0, 0)])
    q, k, v = dense(backend, 1, grad=False)
    actual = flash_attn.flash_attn_with_kvcache(q, k, v, num_splits=None, **loose)
    assert_same([actual], [flash_attn.flash_attn_with_kvcache(q, k, v)])
    assert_same([flash_attn_func(q, k, v, window_size=(5, None))], [flash_attn_func(q, k, v, window_size=(5, -1))])


def test_s_dmask_finds_the_longest_lengths_itself(backend):
    require(backend, backward=False, varlen=True, dropout_p=0.5)
    q, k, v, cu = ragged(backend, (130, 3), grad=False)
    assert flash_attn_varlen_func(q, k, v, cu, cu, None, None, 0.5, return_attn_probs=True)[2].shape == (2, 4, 256, 256)
    with pytest.raises(RuntimeError, match="too small for 130 queries"):
        flash_attn_varlen_func(q, k, v, cu, cu, 128, 128, 0.5, return_attn_probs=True)


def test_s_dmask_follows_every_option_that_changes_a_score(backend):
    require(backend, backward=False, dropout_p=0.25, softcap=5.0, alibi=True, attn_mask=True)
    q, k, v = dense(backend, 37, 131, grad=False)
    visible, slopes = torch.rand(2, 1, 37, 131, device=backend.device) < 0.8, torch.rand(4, device=backend.device) / 9
    options = {"window_size": (70, 9), "softcap": 5.0, "alibi_slopes": slopes, "attn_mask": visible}
    out, _, mask = flash_attn_func(q, k, v, 0.25, return_attn_probs=True, **options)
    mask = mask[:, :, :37, :131].float()
    kept = mask.clamp(min=0) / mask.abs().sum(-1, True) / 0.75
    expected = kept @ v.float().transpose(1, 2).repeat_interleave(2, 1)
    torch.testing.assert_close(out.float().transpose(1, 2), expected, atol=2e-2, rtol=2e-2)


def test_s_dmask_is_empty_without_dropout(backend):
    require(backend, backward=False)
    assert flash_attn_func(*dense(backend), return_attn_probs=True)[2].shape == (0,)


def test_s_dmask_holds_the_signed_probabilities_that_both_passes_used(backend):
    require(backend, dropout_p=0.25)
    inputs = dense(backend, 40, 131)
    results = []

    def attend(*tensors):
        results.extend(flash_attn_func(*tensors, 0.25, causal=True, return_attn_probs=True))
        return results[0]

    actual = with_gradients(attend, *inputs)
    assert results[2].shape == (2, 4, 128, 256) and interface._get_block_size_n(backend.device, 64, True, True) >= 131
    mask = results[2][:, :, :40, :131]
    assert_matches_oracle(actual, inputs, causal=True, keep=mask >= 0, dropout_p=0.25)
    one_hot = torch.eye(131, device=backend.device)[None, :, None].expand(2, -1, 2, -1)
    probabilities = oracle.attention(*inputs[:2], one_hot, causal=True)[0].transpose(1, 2)
    torch.testing.assert_close(mask.abs().double(), probabilities / probabilities.amax(-1, True), atol=4e-3, rtol=0)


@pytest.mark.parametrize("wrapped", ["", "_wrapped"])
@pytest.mark.parametrize("varlen", [False, True])
def test_private_ops_match_the_functions(backend, varlen, wrapped):
    require(backend, dropout_p=0.2, softcap=9.0, deterministic=True)
    *inputs, cu = ragged(backend) if varlen else (*dense(backend), None)
    batch, slopes = (cu, cu, 40, 40) if varlen else (), torch.rand(4, device=backend.device)
    function, kind = (flash_attn_varlen_func, "varlen_") if varlen else (flash_attn_func, "")
    torch.manual_seed(1)
    expected = with_gradients(lambda *xs: function(*xs, *batch, 0.2, 0.1, False, (9, 3), 9.0, slopes, True), *inputs)

    inputs, scores = [x.detach() for x in inputs], (*batch, 0.2, 0.1, False, 9, 3, 9.0, slopes)
    torch.manual_seed(1)
    out, lse, mask, rng_state = getattr(interface, f"{wrapped}_flash_attn_{kind}forward")(*inputs, *scores, True)
    dq, dkv = torch.empty_like(out), inputs[1].new_empty((*inputs[1].shape[:-2], 2, 2, 64))
    backward = getattr(interface, f"{wrapped}_flash_attn_{kind}backward")
    softmax_d = backward(cotangent(out), *inputs, out, lse, dq, *dkv.unbind(-3), *scores, True, rng_state)
    assert_same([out, dq, *dkv.unbind(-3)], expected)
    assert mask.shape == (3 if varlen else 2, 4, 128, 128)
    torch.testing.assert_close(softmax_d, (cotangent(out).float() * out).sum(-1).mT, atol=1e-4, rtol=1e-4)


def test_the_extension_fills_the_tensors_that_it_is_given_or_makes_its_own(backend):
    require(backend, deterministic=True)
    inputs = dense(backend)
    expected = with_gradients(lambda *xs: flash_attn_func(*xs, 0.0, 0.1, True, deterministic=True), *inputs)
    given, scores = torch.empty_like(inputs[0]), (None, 0.0, 0.1, True, -1, -1, 0.0)
    out, lse, _, _ = flash_attn_2_cuda.fwd(*inputs, given, *scores, False, None)
    *gradients, _ = flash_attn_2_cuda.bwd(
        cotangent(out), *inputs, out, lse, None, None, None, *scores, True, None, None
    )
    assert out is given and interface.flash_attn_gpu.fwd is flash_attn_2_cuda.fwd
    assert_same([out, *gradients], expected)
    with pytest.raises(RuntimeError, match="generator` argument is no longer supported"):
        flash_attn_2_cuda.fwd(*inputs, None, *scores, False, torch.Generator())


def test_the_extension_and_the_op_order_their_key_arguments_differently(backend):
    require(backend, backward=False, varlen=True, page_size=8, seqlen_q=5)
    q, pages = noise(backend, 5, 4, grad=False), noise(backend, 3, 8, 2, grad=False)
    cu_q, cu_k = indices(backend, [0, 5]), indices(backend, [0, 16])
    used, leftpad, table = indices(backend, [13]), indices(backend, [2]), indices(backend, [[2, 0]])
    keys = torch.cat((pages[2], pages[0]))[None, 2:13]
    by_extension = flash_attn_2_cuda.varlen_fwd(
        q, pages, pages, None, cu_q, cu_k, used, leftpad, table, None, 5, 16, 0.0, 0.125, True, True, -1, -1, 0.0,
        False, None,
    )  # fmt: skip
    by_op = interface._flash_attn_varlen_forward(
        q, pages, pages, cu_q, cu_k, 5, 16, 0.0, 0.125, True, -1, -1, 0.0, None, False, table, leftpad, used
    )
    assert_same(by_op[:2], by_extension[:2])
    torch.testing.assert_close(
        by_op[0].double(), oracle.attention(q[None], keys, keys, causal=True)[0][0], atol=2e-2, rtol=0
    )


def test_the_extensions_cache_call_checks_out_before_it_appends(backend):
    require(backend, backward=False, seqlen_q=1)
    q, k, v = dense(backend, 1, 1, grad=False)
    before, lengths = noise(backend, 2, 2, 32, 2, grad=False), indices(backend, [3, 20])
    cache, expected_cache = before.clone(), before.clone()

    def decode(out):
        return flash_attn_2_cuda.fwd_kvcache(q, *cache, k, v, lengths, *[None] * 6, out, 0.1, True, 9, 0, 0.0, True, 1)

    with pytest.raises(RuntimeError, match="out is .* it must be"):
        decode(torch.empty_like(k))
    assert_same([cache], [before])
    options = {"softmax_scale": 0.1, "window_size": (9, 0), "num_splits": 1, "return_softmax_lse": True}
    expected = flash_attn.flash_attn_with_kvcache(q, *expected_cache, k, v, cache_seqlens=lengths, **options)
    out = torch.empty_like(q)
    assert_same([out, decode(out)[1], cache], [*expected, expected_cache])


@pytest.mark.parametrize("packing", ["", "KVPacked", "QKVPacked"])
@pytest.mark.parametrize("varlen", ["", "Varlen"])
def test_autograd_classes_match_the_functions(backend, varlen, packing):
    require(backend, deterministic=True)
    rows, cu = (40,) if varlen else (2, 40), indices(backend, [0, 9, 40])
    shapes = {"": [(2,)] * 3, "KVPacked": [(2,), (2, 2)], "QKVPacked": [(3, 2)]}[packing]
    inputs = [noise(backend, *rows, *shape) for shape in shapes]
    batch = () if not varlen else (cu, 31) if packing == "QKVPacked" else (cu, cu, 31, 31)
    rest = [*batch, 0.0, 0.1, True, (9, 0), 0.0, None, True, True, *([None] if varlen and not packing else [])]
    function = getattr(interface, "_".join(filter(None, ("flash_attn", varlen, packing, "func"))).lower())
    cls = getattr(interface, f"FlashAttn{varlen}{packing}Func")
    actual = with_gradients(lambda *xs: cls.apply(*xs, *rest, True), *inputs)
    assert_same(actual, with_gradients(lambda *xs: function(*xs, *rest), *inputs))


@pytest.mark.parametrize("name", ["q_scales", "output_scale"])
def test_unified_attention_refuses_what_it_cannot_honour(name):
    x, one = torch.zeros(1, 1, 8), torch.ones(1, dtype=torch.int32)
    arguments = x, x[None], x[None], x, one, 1, one, 1, None, True, (-1, -1), one[None], 0.0, None, None, None
    with pytest.raises(NotImplementedError, match=name):
        flash_attn.unified_attention(*arguments, **{name: x})
