"""Masks as users make them, masks too large for 32 bits, and masks that are wrong."""

import re

import pytest
import torch
import torch.nn.functional as F

from flash_attn import flash_attn_func
from tests.api.common import DTYPE, HEAD_DIM, assert_matches_oracle, assert_same, dense, require, with_gradients
from tests.support import oracle
from tests.support.compare import assert_attention
from tests.support.memory import peak_bytes

ops = torch.ops.flash_attn


def with_bias(q, k, v, bias, **options):
    return oracle.attention(q, k, v, bias=bias, **options)


@pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, torch.finfo(DTYPE).min])
def test_a_row_of_the_most_negative_number_attends_evenly_in_both_passes(backend, fill):
    require(backend, attn_mask=torch.float32, bias_gradient=True)
    inputs = dense(backend, len_q=70, len_k=150)
    bias = torch.zeros(2, 1, 70, 150, dtype=DTYPE if fill == torch.finfo(DTYPE).min else torch.float32)
    bias[0, :, :, :135] = bias[:, :, 3:9] = fill
    bias[1, :, 5, 100:] = -torch.inf
    bias = bias.to(backend.device).requires_grad_()
    actual = with_gradients(lambda *x: flash_attn_func(*x[:3], attn_mask=x[3]), *inputs, bias)
    mean = inputs[2].detach().float().mean(1).repeat_interleave(2, 1)
    torch.testing.assert_close(actual[0][:, 4].float(), mean, atol=4e-3, rtol=1e-2)
    assert_matches_oracle(actual, [*inputs, bias], with_bias)


def test_a_row_of_minus_a_billion_has_the_gradients_of_an_even_row(backend):
    require(backend, attn_mask=torch.float32, deterministic=True)
    inputs = dense(backend)

    def results(fill):
        bias = torch.zeros(40, 56, device=backend.device).index_fill_(0, torch.arange(9, device=backend.device), fill)
        return with_gradients(lambda *x: flash_attn_func(*x, attn_mask=bias, deterministic=True), *inputs)

    assert_same(results(-1e9), results(torch.finfo(torch.float32).min))


def test_the_results_are_those_of_sdpa(backend):
    require(backend, attn_mask=True)
    q, k, v = dense(backend, len_q=133, len_k=391, grad=False)
    mask = (torch.rand(391, 133, device=backend.device) < 0.8).T
    mask[:, 128:256] = mask[7] = False
    out = flash_attn_func(q, k, v, attn_mask=mask.expand(2, 4, -1, -1))
    wide = [x.transpose(1, 2).cpu().double() for x in (q, k, v)]
    expected = F.scaled_dot_product_attention(*wide, mask.cpu(), enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(out.cpu().double(), expected, atol=4e-3, rtol=2e-2)
    assert not out[:, 7].any()


@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.bool, DTYPE])
def test_a_broadcast_mask_and_its_gradient_take_no_memory_of_the_full_size(backend, dtype):
    if backend.reference:
        pytest.skip("the reference stores scores")
    require(backend, attn_mask=dtype, bias_gradient=dtype != torch.bool)
    length, heads = 1024, 32
    q = torch.randn(2, length, heads, 8, device=backend.device, dtype=DTYPE, requires_grad=True)
    mask = torch.ones(length, length, device=backend.device, dtype=dtype, requires_grad=dtype != torch.bool)
    given = mask.expand(2, heads, -1, -1) if dtype == torch.bool else mask
    peak = peak_bytes(backend, lambda: flash_attn_func(q, q, q, attn_mask=given, window_size=(64, 0)).sum().backward())
    assert peak < 2 * heads * length * length * 0.75


@pytest.mark.native
@pytest.mark.parametrize("transposed", [False, True])
def test_late_rows_of_a_mask_past_four_gigabytes_read_their_own_part(backend, transposed):
    if backend.reference:
        pytest.skip("too slow for the reference")
    require(backend, attn_mask=True, backward=False)
    length, late = 65537, 70
    q, k, v = torch.randn(3, 1, length, 1, HEAD_DIM, device=backend.device, dtype=DTYPE)
    # On the CPU, the pages that are never written take no memory.
    mask = torch.empty(length, length, dtype=torch.bool, device=backend.device)
    mask = mask.T if transposed else mask
    corner = mask[-late:, -2 * late :].copy_(torch.rand(late, 2 * late) < 0.5)
    out = flash_attn_func(q, k, v, attn_mask=mask, window_size=(late, 0))
    assert_attention(
        out[:, -late:], None, q[:, -late:], k[:, -2 * late :], v[:, -2 * late :], window=(late, 0), mask=corner
    )


def test_a_mask_that_changes_in_place_is_read_afresh_and_caught_before_the_backward_pass(backend):
    require(backend, attn_mask=True)
    inputs, mask = dense(backend), torch.ones(40, 56, dtype=torch.bool, device=backend.device)
    stale = flash_attn_func(*inputs, attn_mask=mask)
    mask[:, 20:] = False
    assert_attention(flash_attn_func(*inputs, attn_mask=mask), None, *inputs, mask=mask)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.sum().backward()


def test_entries_of_a_block_table_that_name_no_block_hide_theirs(backend):
    require(backend, block_mask=True, deterministic=True)
    inputs = dense(backend, len_q=130, len_k=200)
    partial = torch.rand(1, 64, 64, device=backend.device) < 0.5

    def results(*bad):
        table = torch.tensor([[2, bad[0], 1, bad[1]], [*bad], [1, 2, bad[2], 2]], dtype=torch.int32)
        options = {"block_mask": table[None, None].to(backend.device), "partial_blocks": partial}
        return with_gradients(lambda *x: ops.fwd(*x, **options, deterministic=True), *inputs)

    expected = results(0, 0, 0, 0)
    assert_same(results(3, -1, 2**31 - 1, -(2**31)), expected)
    assert not expected[0][:, 64:128].any() and not expected[1][:, 64:128].any()


def bad_masks():
    ones, table = torch.ones, torch.ones(1, 1, 1, 1, dtype=torch.int32)
    partial, cu = ones(0, 64, 64, dtype=torch.bool), torch.tensor([0, 40, 80], dtype=torch.int32)
    yield {"attn_mask": ones(56, 40)}, "shape (56, 40) on {device}, and the scores are (2, 4, 40, 56)"
    yield {"attn_mask": ones(2, 2, 40, 56)}, "it must broadcast to (batch, heads, queries, keys)"
    yield {"attn_mask": ones(1, 2, 4, 40, 56)}, "shape (1, 2, 4, 40, 56)"
    for dtype in (torch.int64, torch.uint8, torch.float16, torch.float64):
        yield {"attn_mask": ones(56, dtype=dtype)}, f"attn_mask is {str(dtype)[6:]} of shape (56,)"
    yield {"attn_mask": ones(56), "qq_bias": ones(4, 4)}, "attn_mask and qq_bias cannot be used together"
    yield {"attn_mask": ones(56), "cu_seqlens_q": cu, "cu_seqlens_k": cu}, "attn_mask needs a dense batch"
    yield {"qq_bias": ones(4, 5)}, "qq_bias has shape (4, 5); it must be a square matrix"
    yield {"qq_bias": ones(4, 4, dtype=torch.bool)}, "qq_bias has dtype bool"
    yield {"block_mask": table}, "block_mask and partial_blocks must be given together"
    yield {"block_mask": table.long(), "partial_blocks": partial}, "block_mask has dtype int64"
    yield {"block_mask": table[:, :, :0], "partial_blocks": partial}, "it must be (2, 4, 1, 1)"
    yield {"block_mask": table, "partial_blocks": partial[:, :32]}, "sides that are multiples of 64"
    yield {"block_mask": table, "partial_blocks": partial, "attn_mask": ones(56) > 0}, "with a boolean attn_mask"


@pytest.mark.parametrize(("options", "message"), list(bad_masks()))
def test_a_bad_mask_is_named(backend, options, message):
    inputs = [x.flatten(0, 1) if "cu_seqlens_q" in options else x for x in dense(backend, grad=False)]
    with pytest.raises(RuntimeError, match=re.escape(message.format(device=inputs[0].device))):
        ops.fwd(*inputs, **{name: x.to(backend.device) for name, x in options.items()})


@pytest.mark.gpu
def test_a_mask_on_another_device_is_named_with_both_shapes(backend):
    with pytest.raises(RuntimeError, match=re.escape("shape (56,) on cpu, and the scores are (2, 4, 40, 56) on cuda")):
        flash_attn_func(*dense(backend), attn_mask=torch.ones(56))
