"""Masks, broadcasting and any number of dimensions under the SDPA switch. Also upstream's module with a bias."""

import pytest
import torch
import torch.nn.functional as F

from flash_attn import flash_attn_triton
from tests.api.common import DTYPE, assert_matches_oracle, assert_same, noise, require, with_gradients
from tests.api.test_sdpa import active, recording, restore  # noqa: F401

pytestmark = pytest.mark.native


def by_definition(q, k, v, mask=None, is_causal=False, scale=0.125, rounding=None):
    q, k, v = (x.to(rounding or x.dtype) for x in (q, k, v))
    if min(q.dim(), k.dim()) > 2 and q.shape[-3] > k.shape[-3] > 1:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return (scores.softmax(-1) @ v).double()


def case(backend, outer, mask_shape, kind):
    require(backend, attn_mask=True)
    outer_k = (*outer[:-1], outer[-1] // 2) if outer else ()
    inputs = [noise(backend, *outer, 40), noise(backend, *outer_k, 56), noise(backend, *outer_k, 56)]
    if mask_shape is None:
        return inputs, []
    if kind == torch.bool:
        return inputs, [(torch.rand(mask_shape) < 0.7).index_fill(-1, torch.tensor(0), True).to(backend.device)]
    return [*inputs, torch.randn(mask_shape).to(backend.device, kind).requires_grad_()], []


SHAPES = [
    ((2, 4), (2, 1, 40, 56), torch.bool),
    ((2, 4), (2, 1, 1, 56), torch.bool),
    ((2, 4), (40, 56), DTYPE),
    ((2, 4), (4, 40, 56), torch.float32),
    ((), (40, 56), torch.bool),
    ((4,), None, None),
    ((4,), (4, 1, 56), DTYPE),
    ((2, 3, 2), None, None),
    ((2, 3, 2), (2, 40, 56), DTYPE),
    ((2, 3, 2), (3, 1, 40, 56), torch.bool),
    ((2, 3, 2), (2, 1, 2, 40, 56), DTYPE),
]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("outer", "mask_shape", "kind"), SHAPES)
def test_these_kernels_serve_it(backend, outer, mask_shape, kind, is_causal):
    inputs, fixed = case(backend, outer, mask_shape, kind)
    options = {"is_causal": is_causal, "enable_gqa": bool(outer)}
    with recording() as ran:
        actual = with_gradients(lambda *xs: F.scaled_dot_product_attention(*xs, *fixed, **options), *inputs)
    assert "flash_attn::fwd" in ran and "aten::_softmax" not in ran
    assert_matches_oracle(actual, inputs, lambda *xs, **named: by_definition(*xs, *fixed, **named), is_causal=is_causal)


def test_a_large_mask_is_not_copied_along_an_outer_axis(backend):
    require(backend, attn_mask=True)
    q = noise(backend, 2, 3, 1, 300)
    bias = torch.randn(2, 1, 1, 300, 300).to(backend.device, DTYPE).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.untyped_storage().nbytes()) or x, lambda x: x
    ):
        actual = with_gradients(lambda q, bias: F.scaled_dot_product_attention(q, q, q, bias), q, bias)
    assert max(saved) == bias.nbytes
    assert_matches_oracle(actual, [q, bias], lambda q, bias, **named: by_definition(q, q, q, bias, **named))


@pytest.mark.parametrize(("outer", "mask_shape", "kind"), [SHAPES[0], SHAPES[3], SHAPES[6], SHAPES[10]])
def test_compiled_calls_too(backend, outer, mask_shape, kind):
    inputs, fixed = case(backend, outer, mask_shape, kind)

    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, *fixed, enable_gqa=True)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    actual = with_gradients(compiled, *inputs)
    with recording() as ran:
        with_gradients(compiled, *inputs)
    assert "flash_attn::fwd" in ran and "aten::_softmax" not in ran
    assert_same(actual[:1], [attend(*inputs)])
    assert_matches_oracle(actual, inputs, lambda *xs, **named: by_definition(*xs, *fixed, **named))


@pytest.mark.parametrize(("outer", "mask_shape", "kind"), SHAPES)
def test_results_allow_the_views_that_pytorchs_do(backend, outer, mask_shape, kind):
    if backend.is_gpu and kind == torch.float32:
        kind = DTYPE  # PyTorch's memory-efficient kernel raises on a bias of another dtype than q's.
    (q, _, _, *bias), fixed = case(backend, outer, mask_shape, kind)
    q = q.transpose(-2, -3).contiguous().transpose(-2, -3) if outer else q
    arguments = q, *[noise(backend, *outer, 56)] * 2, *bias, *fixed
    actual = F.scaled_dot_product_attention(*arguments)
    restore()
    assert actual.stride() == F.scaled_dot_product_attention(*arguments).stride()


@pytest.mark.parametrize("how", ["eager", "masked", "compiled"])
@pytest.mark.parametrize(
    ("outers", "enable_gqa"),
    [
        (((2, 4), (2, 1), (2, 1)), False),
        (((1, 4), (2, 4), (2, 4)), False),
        (((2, 1), (2, 4), (2, 4)), False),
        (((2, 4), (2, 1), (1, 4)), False),
        (((2, 4), (1, 2), (1, 2)), True),
        (((2, 4), (), ()), False),
        (((), (2, 1), (2, 1)), False),
        (((2, 1, 4), (3, 1), (3, 1)), False),
    ],
)
def test_outer_axes_broadcast(backend, outers, enable_gqa, how):
    require(backend, attn_mask=True)
    inputs = [noise(backend, *outer, length) for outer, length in zip(outers, (40, 56, 56), strict=True)]
    mask = torch.randn(40, 56).to(backend.device, DTYPE) if how == "masked" else None

    def attend(*tensors):
        return F.scaled_dot_product_attention(*tensors, mask, enable_gqa=enable_gqa)

    function = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager") if how == "compiled" else attend
    actual = with_gradients(function, *inputs)
    with recording() as ran:
        with_gradients(function, *inputs)
    assert "flash_attn::fwd" in ran and "aten::_softmax" not in ran
    assert_matches_oracle(actual, inputs, lambda *xs, **named: by_definition(*xs, mask, **named))
    restore()
    assert actual[0].stride() == attend(*inputs).stride()


@pytest.mark.parametrize("outer_k", [(3, 4), (2, 2)])
def test_outer_axes_that_clash_get_pytorchs_error(backend, outer_k):
    with pytest.raises(RuntimeError, match="must match the size"):
        F.scaled_dot_product_attention(noise(backend, 2, 4, 40), *[noise(backend, *outer_k, 56)] * 2)


def test_a_bad_mask_gets_pytorchs_error(backend):
    q = noise(backend, 2, 4, 40)
    for mask, message in (
        (torch.ones(3, 40, dtype=torch.bool), "size"),
        (torch.ones(40, 40, dtype=torch.int32), "dtype"),
    ):
        with pytest.raises(RuntimeError, match=message):
            F.scaled_dot_product_attention(q, q, q, mask.to(backend.device))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("len_q", "len_k", "rows"), [(40, 40, 40), (40, 56, 1), (56, 40, 56)])
def test_the_triton_module_adds_a_bias_and_aligns_at_the_top_left(backend, len_q, len_k, rows, causal):
    require(backend, attn_mask=True)
    q, k, v = (noise(backend, 2, length, 4) for length in (len_q, len_k, len_k))
    bias = torch.randn(1, 4, rows, len_k, device=backend.device, requires_grad=True)

    def truth(*tensors, rounding=None):
        q, k, v = (x.transpose(1, 2) for x in tensors[:3])
        return by_definition(q, k, v, tensors[3], causal, 0.2, rounding).transpose(1, 2)

    actual = with_gradients(lambda *xs: flash_attn_triton.flash_attn_func(*xs, causal, 0.2), q, k, v, bias)
    assert_matches_oracle(actual, [q, k, v, bias], truth)
    packed = [flash_attn_triton.flash_attn_kvpacked_func(q, torch.stack((k, v), 2), bias, causal, 0.2)]
    if len_q == len_k:
        packed.append(flash_attn_triton.flash_attn_qkvpacked_func(torch.stack((q, k, v), 2), bias, causal, 0.2))
    assert_same(packed, actual[:1] * len(packed))
