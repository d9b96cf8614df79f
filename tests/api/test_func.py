"""torch.func and forward mode: a derivative is right, or the call raises."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacrev, jvp, vjp, vmap

import flash_attn
import flash_attn_2_cuda
from flash_attn import flash_attn_func, flash_attn_varlen_func, v3
from tests.api.common import assert_same, dense, indices, noise, require

ops = torch.ops.flash_attn
pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("error:.*performance drop")]
SAMPLES = 3


def assert_close(actual, expected):
    """A fold may choose other kernels, which round differently."""
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)


def looped(function, dims):
    def loop(*arguments):
        def sample(index):
            return [x if dim is None else x.select(dim, index) for x, dim in zip(arguments, dims, strict=True)]

        results = [function(*sample(index)) for index in range(SAMPLES)]
        return tuple(map(torch.stack, zip(*results, strict=True)))

    return loop


def op_calls(function, *arguments):
    """The function's results, and how often the backward kernels were entered."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = function(*arguments)
    return results, sum(event.name == "flash_attn::_bwd_into" for event in profile.events())


def calls(backend):
    """name: (function, its arguments, their mapped dimensions)"""

    def mapped(*shape):
        return noise(backend, SAMPLES, *shape, grad=False)

    def floats(*shape):
        return torch.rand(*shape, device=backend.device)

    q, k, v = mapped(2, 20, 4), mapped(2, 28, 2), mapped(2, 28, 2)
    tokens, cu = [mapped(30, heads) for heads in (4, 2, 2)], indices(backend, [2, 9, 9, 27])
    used = indices(backend, [[28, 3], [0, 9], [11, 12]])

    def varlen(q, k, v, sink):
        slopes = torch.full((3, 4), 0.1, device=backend.device).cumsum(0)
        return flash_attn_varlen_func(q, k, v, cu, cu, 18, 18, causal=True, alibi_slopes=slopes, learnable_sink=sink)

    def own_boundaries(q, k, v, cu_q, cu_k):
        return flash_attn_varlen_func(q, k, v, cu_q, cu_k, None, None, alibi_slopes=slopes)

    def dropped(q, k, v, seed, sink=None, cu=None):
        return ops.fwd(q, k, v, dropout_p=0.5, rng_state=seed, sink=sink, cu_seqlens_q=cu, cu_seqlens_k=cu)[0]

    def masked(q, k, v, mask, slopes=None):
        return flash_attn_func(q, k, v, attn_mask=mask, alibi_slopes=slopes)

    def learned_slopes(q, k, v, slopes):
        return flash_attn_varlen_func(q, k, v, cu, cu, 18, 18, alibi_slopes=slopes / 8)

    slopes, seeds = floats(3, 4), torch.arange(2 * SAMPLES, device=backend.device).view(-1, 2)
    boundaries = indices(backend, [[2, 9, 9, 27], [0, 12, 30, 0], [5, 4, 20, 99]])
    return {
        "own_boundaries": (own_boundaries, (*tokens, boundaries, boundaries.flip(0)), (0, 0, 0, 0, 0)),
        "own_padding": (masked, (q, k, v, floats(SAMPLES, 2, 1, 1, 28) < 0.7), (0, 0, 0, 0)),
        "shared_biases": (masked, (q, k, v, floats(4, 20, 28), floats(4) / 8), (0, 0, 0, None, None)),
        "own_biases": (masked, (q, k, v, floats(SAMPLES, 28), floats(SAMPLES, 2, 4) / 8), (0, 0, 0, 0, 0)),
        "ragged_slopes": (learned_slopes, (*tokens, floats(4)), (0, 0, 0, None)),
        "one_seed": (dropped, (q, k, v, seeds[0]), (0, 0, 0, None)),
        "own_seeds_and_sinks": (dropped, (q, k, v[0], seeds, floats(SAMPLES, 4)), (0, 0, None, 0, 0)),
        "ragged_dropout": (dropped, (*tokens, seeds, floats(SAMPLES, 4), cu), (0, 0, 0, 0, 0, None)),
        "dense": (lambda *x: flash_attn_func(*x, causal=True), (q, k, v), (0, 0, 0)),
        "shared_keys": (flash_attn_func, (q.movedim(0, 2), k[0], v[0]), (2, None, None)),
        "packed": (flash_attn.flash_attn_qkvpacked_func, (mapped(2, 20, 3, 2),), (0,)),
        "op_lse": (lambda *x: ops.fwd(*x, attention_chunk=8)[1], (q[0], k, v[0]), (None, 0, None)),
        "shared_sink": (lambda *x: ops.fwd(*x[:3], sink=x[3])[0], (q, k, v, floats(4)), (0, 0, 0, None)),
        "own_sinks": (lambda *x: ops.fwd(*x[:3], sink=x[3])[0], (q, k[0], v, floats(SAMPLES, 4)), (0, None, 0, 0)),
        "own_lengths": (lambda *x: flash_attn_func(*x[:3], seqused_k=x[3]), (q, k, v, used), (0, 0, 0, 0)),
        "ragged": (varlen, (*tokens, floats(SAMPLES, 4)), (0, 0, 0, 0)),
    }


CALLS = ["dense", "shared_keys", "packed", "op_lse", "shared_sink", "own_sinks", "own_lengths", "ragged"]
CALLS += ["own_boundaries", "one_seed", "own_seeds_and_sinks", "ragged_dropout"]
CALLS += ["own_padding", "shared_biases", "own_biases", "ragged_slopes"]


def with_autograd(function):
    def gradients(*arguments):
        leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in arguments]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out.float().sin().sum(), [x for x in leaves if x.requires_grad])

    return gradients


@pytest.mark.parametrize("name", CALLS)
def test_per_sample_gradients_take_one_call(backend, name):
    require(backend, alibi=True)
    require(backend, dropout_p=0.5)
    require(backend, attn_mask=torch.float32, bias_gradient=True)
    function, arguments, dims = calls(backend)[name]
    numbers = tuple(index for index, x in enumerate(arguments) if x.is_floating_point())

    def gradients(*sample):
        results, out = grad(lambda *x: ((y := function(*x)).float().sin().sum(), y), numbers, has_aux=True)(*sample)
        return out, *results

    actual, count = op_calls(vmap(gradients, dims), *arguments)
    assert_close(actual, looped(with_autograd(function), dims)(*arguments))
    assert count == 1


@pytest.mark.parametrize("name", CALLS)
def test_autograd_reaches_through_vmap(backend, name):
    require(backend, alibi=True)
    require(backend, dropout_p=0.5)
    require(backend, attn_mask=torch.float32, bias_gradient=True)
    function, arguments, dims = calls(backend)[name]
    loop = looped(lambda *sample: (function(*sample),), dims)
    actual = with_autograd(vmap(function, dims))(*arguments)
    torch.testing.assert_close(actual, with_autograd(lambda *x: loop(*x)[0])(*arguments), atol=4e-2, rtol=4e-2)


def test_nested_maps_and_boundaries_of_each_samples_own(backend):
    require(backend, varlen=True)
    x, cu = noise(backend, 2, SAMPLES, 30, 2), indices(backend, [[0, 9, 30], [0, 30, 30], [4, 5, 6]])

    def attend(x, cu):
        return (flash_attn_varlen_func(x, x, x, cu, cu, None, None),)

    (actual,) = vmap(vmap(attend), (0, None))(x, cu)
    assert_close(actual, torch.stack([looped(attend, (0, 0))(each, cu)[0] for each in x]))


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_jacobians_agree_with_one_backward_pass_for_each_row(backend, dropout_p):
    require(backend, dropout_p=dropout_p)
    q, k, v = dense(backend, 5, 7, grad=False)

    def attend(q):
        torch.manual_seed(2)
        return flash_attn_func(q, k, v, dropout_p)[1, :, 2, :2]

    expected = torch.autograd.functional.jacobian(attend, q)
    assert expected.any()
    assert_close(jacrev(attend)(q), expected)
    assert_close(torch.autograd.functional.jacobian(attend, q, vectorize=True), expected)
    out, pull_back = vjp(attend, q)
    assert_close(pull_back(torch.ones_like(out))[0], expected.sum((0, 1)))


def test_dropout_follows_vmaps_randomness(backend):
    require(backend, backward=False, dropout_p=0.5)
    x = noise(backend, 1, 1, 20, 2).expand(2, -1, -1, -1, -1)

    def attend(x):
        return flash_attn_func(x, x, x, 0.5)

    assert torch.equal(*vmap(attend, randomness="same")(x))
    assert not torch.equal(*vmap(attend, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(attend)(x)


def test_the_backward_op_and_pages_can_be_mapped(backend):
    require(backend)
    require(backend, backward=False, page_size=56)
    q, k, v = dense(backend, grad=False)
    out, lse = ops.fwd(q, k, v)
    douts, tables = (
        noise(backend, SAMPLES, 2, 40, 4, grad=False),
        indices(backend, [[[0], [1]], [[1], [1]], [[1], [0]]]),
    )
    for function, argument in (
        (lambda dout: ops.bwd(dout, q, k, v, out, lse)[:3], douts),
        (lambda table: ops.fwd(q, k, v, block_table=table), tables),
    ):
        assert_close(vmap(function)(argument), looped(function, (0,))(argument))

    def own_pool(pool, table):
        cu = indices(backend, [3, 30, 70])
        return ops.fwd(q.flatten(0, 1), pool, v, cu_seqlens_q=cu, cu_seqlens_k=cu, block_table=table)

    pools = noise(backend, SAMPLES, *k.shape[:-1], grad=False)
    assert_close(vmap(own_pool)(pools, tables), looped(own_pool, (0, 0))(pools, tables))


def test_transforms_compile(backend):
    require(backend, deterministic=True)
    x = noise(backend, SAMPLES, 2, 20, 2, grad=False)
    gradients = vmap(grad(lambda x: flash_attn_func(x, x, x, deterministic=True).float().sum()))
    assert_same([torch.compile(gradients, fullgraph=True, backend="aot_eager")(x)], [gradients(x)])


def test_a_second_derivative_raises(backend):
    require(backend)
    q, k, v = dense(backend, grad=False)
    with pytest.raises(RuntimeError, match="no double backward"):
        grad(lambda q: grad(lambda x: flash_attn_func(x, k, v).sum())(q).sum())(q)


def entry_points(backend, k, v):
    cu, table, scores = indices(backend, [0, 40]), indices(backend, [[0]]), (0.0, 0.1, False, -1, -1, 0.0)
    unified = cu, 40, cu[1:], 40, None, False, None, table, 0.0, None, None, None
    return {
        "function": lambda q: flash_attn_func(q, k, v),
        "op": lambda q: ops.fwd(q, k, v)[0],
        "descales": lambda q: flash_attn_func(q, k, v, v_descale=2.0),
        "pages": lambda q: flash_attn_varlen_func(q[0], k, v, cu, cu, 40, 40, block_table=table),
        "cache": lambda q: flash_attn.flash_attn_with_kvcache(q, k, v),
        "unified": lambda q: flash_attn.unified_attention(q[0], k, v, torch.empty_like(q[0]), *unified),
        "sage": lambda q: flash_attn.sageattn(q, k, v, "NHD"),
        "v3": lambda q: v3.flash_attn_func(q, k, v),
        "backward_op": lambda q: ops.bwd(q, q, k, v, q, q.float()[..., 0].mT)[0],
        "upstreams_op": lambda q: ops._flash_attn_forward(q, k, v, *scores, None, False)[0],
        "extension": lambda q: flash_attn_2_cuda.fwd(q, k, v, None, None, *scores, False, None)[0],
    }


def test_forward_mode_raises_on_every_entry_point(backend):
    q, k, v = dense(backend, grad=False)
    for function in entry_points(backend, k, v).values():
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            jvp(function, (q,), (q,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
            function(forward_ad.make_dual(q, q))


def test_forward_mode_raises_under_other_transforms_and_passes_constants(backend):
    require(backend)
    q, k, v = dense(backend, grad=False)
    for function in (
        grad(lambda q: flash_attn_func(q, k, v).sum()),
        lambda q: vmap(flash_attn_func)(q[None], k[None], v[None]),
    ):
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            jvp(function, (q,), (q,))
    assert_same([jvp(lambda x: x * flash_attn_func(q, k, v), (q,), (q,))[1]], [q * flash_attn_func(q, k, v)])


@pytest.mark.parametrize("name", ["descales", "pages", "cache", "upstreams_op"])
def test_grad_of_an_inference_call_raises(backend, name):
    require(backend, backward=False, page_size=56)
    q, k, v = dense(backend, grad=False)
    with pytest.raises(RuntimeError, match="has no gradient"):
        grad(lambda q: entry_points(backend, k, v)[name](q).sum())(q)


def test_options_that_get_no_gradient_say_so(backend):
    inputs, learned = dense(backend), torch.full((4,), 0.1, device=backend.device, requires_grad=True)
    with pytest.raises(RuntimeError, match="softmax_scale is a tensor that requires a gradient"):
        flash_attn_func(*inputs, softmax_scale=learned[0])
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="softcap is a tensor"):
        flash_attn_func(*inputs, softcap=forward_ad.make_dual(torch.tensor(5.0), torch.tensor(1.0)))
