"""attn_mask and the gradients of biases, through the public functions and PyTorch's services."""

import functools

import pytest
import torch

import flash_attn
from flash_attn import flash_attn_func
from flash_attn.flash_attn_interface import FlashAttnFunc
from tests.api.common import DTYPE, assert_same, cotangent, dense, noise, require, with_gradients


def biases(backend, shape=(4, 40, 56), dtype=DTYPE):
    mask, slopes = torch.randn(shape).to(backend.device, dtype), 0.1 * torch.rand(4, device=backend.device)
    require(backend, attn_mask=dtype, alibi=True, bias_gradient=True, deterministic=True)
    return mask.requires_grad_(), slopes.requires_grad_()


def ours(q, k, v, mask, slopes, function=flash_attn_func):
    return function(q, k, v, attn_mask=mask, alibi_slopes=slopes, deterministic=True)


@pytest.mark.parametrize("shape", [(4, 40, 56), (56,), (), (2, 4, 40, 56)])
def test_a_mask_and_the_slopes_get_gradients_of_their_own_shapes(backend, shape):
    inputs = [*dense(backend), *biases(backend, shape)]
    actual = with_gradients(ours, *inputs)
    q, k, v, mask, slopes = (x.detach() for x in inputs)
    options = {"attn_mask": mask, "alibi_slopes": slopes, "deterministic": True}
    out, lse = torch.ops.flash_attn.fwd(q, k, v, **options)
    dq, dk, dv, dmask, dslopes = map(torch.empty_like, inputs)
    torch.ops.flash_attn._bwd_into(
        cotangent(out), None, q, k, v, out, lse, dq, dk, dv, **options, dmask=dmask, dslopes=dslopes
    )
    assert_same(actual, (out, dq, dk, dv, dmask, dslopes))


def test_a_mask_alone_may_need_the_gradient(backend):
    inputs = [*dense(backend), *biases(backend)]
    alone = [x if place == 3 else x.detach() for place, x in enumerate(inputs)]
    assert_same(with_gradients(ours, *alone)[1:], with_gradients(ours, *inputs)[4:5])


def test_the_packed_functions_take_a_mask(backend):
    qkv, (mask, slopes) = noise(backend, 2, 40, 3, 4), biases(backend, (40, 40))
    options = {"alibi_slopes": slopes.detach(), "deterministic": True}
    packed = (
        lambda x, m: flash_attn.flash_attn_qkvpacked_func(x, attn_mask=m, **options),
        lambda x, m: flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], attn_mask=m, **options),
    )
    apart = with_gradients(lambda x, m: flash_attn_func(*x.unbind(2), attn_mask=m, **options), qkv, mask)
    for function in packed:
        assert_same(with_gradients(function, qkv, mask), apart)


def test_upstreams_function_gives_the_slopes_their_gradient(backend):
    require(backend, alibi=True)
    inputs = [*dense(backend), biases(backend)[1]]
    upstream = with_gradients(
        lambda *x: FlashAttnFunc.apply(*x[:3], 0.0, None, False, (-1, -1), 0.0, x[3], True, False, True), *inputs
    )
    assert_same(upstream, with_gradients(lambda *x: ours(*x[:3], None, x[3]), *inputs))


def test_the_fp8_and_sage_calls_run_a_mask_in_16_bits(backend):
    inputs = [*dense(backend), *biases(backend)]
    exact = with_gradients(ours, *inputs)
    assert_same(with_gradients(functools.partial(ours, function=flash_attn.flash_attn_fp8_func), *inputs), exact)
    q, k, v, mask, _ = (x.detach() for x in inputs)
    assert_same([flash_attn.sageattn(q, k, v, "NHD", attn_mask=mask)], [flash_attn_func(q, k, v, attn_mask=mask)])


def test_autocast_takes_a_mask_of_any_float_type(backend):
    q, k, v = dense(backend, grad=False)
    mask = biases(backend, dtype=torch.float32)[0].detach().half()
    with torch.autocast(backend.device, DTYPE):
        results = [flash_attn_func(q.float(), k, v, attn_mask=x) for x in (mask, mask.float())]
    assert_same(results, [flash_attn_func(q, k, v, attn_mask=mask.float())] * 2)


@pytest.mark.native
def test_compiled_calls_give_the_same_gradients(backend):
    inputs = [*dense(backend), *biases(backend)]
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(with_gradients(compiled, *inputs), with_gradients(ours, *inputs))


@pytest.mark.native
def test_opcheck(backend):
    inputs, (mask, slopes) = dense(backend, grad=False), (x.detach() for x in biases(backend))
    options = {"attn_mask": mask, "alibi_slopes": slopes, "deterministic": True}
    out, lse = torch.ops.flash_attn.fwd(*inputs, **options)
    torch.library.opcheck(
        torch.ops.flash_attn._bwd_with_bias.default, (out, None, *inputs, out, lse, [True, False]), options
    )


@pytest.mark.parametrize("mapped_mask", [None, 0])
def test_vmap_gives_each_sample_its_gradient_of_the_mask(backend, mapped_mask):
    (_, k, v), (mask, _) = dense(backend, grad=False), biases(backend, (3, 40, 56))
    queries, masks = noise(backend, 3, 2, 40, 4, grad=False), mask.detach()

    def loss(q, mask):
        return flash_attn_func(q, k, v, attn_mask=mask, deterministic=True).float().square().sum()

    gradient = torch.func.grad(loss, (0, 1))
    actual = torch.vmap(gradient, (0, mapped_mask))(queries, masks[0] if mapped_mask is None else masks)
    samples = [gradient(q, masks[0 if mapped_mask is None else index]) for index, q in enumerate(queries)]
    assert_same(actual, list(map(torch.stack, zip(*samples, strict=True))))


@pytest.mark.gpu
def test_a_graph_replays_with_the_masks_new_values(backend):
    require(backend, attn_mask=True, backward=False)
    inputs, mask = dense(backend, 300, 400, grad=False), torch.ones(300, 400, dtype=torch.bool, device=backend.device)
    flash_attn_func(*inputs, attn_mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_func(*inputs, attn_mask=mask)
    mask.tril_()
    graph.replay()
    assert_same([out], [flash_attn_func(*inputs, attn_mask=mask)])
