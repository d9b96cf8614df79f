import pytest
import torch
import torch.nn.functional as F

from flash_attn.ops.triton import layer_norm as module
from flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_fn, layer_norm_linear_fn, rms_norm_fn
from tests.fused.common import DTYPES, assert_both_passes_match, assert_rounded_from, laid_out, normal

EPS = 1e-3
both_norms = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])


def truth(total, weight, bias, rms):
    centered = total if rms else total - total.mean(-1, keepdim=True)
    out = centered / (centered.square().mean(-1, keepdim=True) + EPS).sqrt() * weight
    return out if bias is None else out + bias


def check_plain(inputs, rms):
    return assert_both_passes_match(
        lambda *inputs: layer_norm_fn(*inputs, eps=EPS, is_rms_norm=rms), lambda *inputs: truth(*inputs, rms), inputs
    )


# The rows outnumber an emulated device's teams, or the width passes a limit of the kernels: a wave, a chunk in
# registers, or the sums that shared memory holds.
SHAPES = [
    (5000, 3),
    (70, 64),
    (40, 72),
    (9, 264),
    (300, 100),
    (41, 1000),
    (19, 4099),
    (9, 16384),
    (10, 16400),
    (3, 40001),
]


@both_norms
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_both_passes(backend, shape, dtype, rms):
    check_plain([normal(backend, *size, dtype=dtype) for size in (shape, shape[1:], shape[1:])], rms)


@pytest.mark.parametrize("width", [48, 45])
@pytest.mark.parametrize("layout", ["padded", "skewed", "offset", "transposed"])
def test_any_layout_and_mixed_dtypes(backend, layout, width):
    x = laid_out(normal(backend, 2, 9, width), layout)
    weight, bias = laid_out(normal(backend, 2, width, dtype=torch.float32), layout)
    check_plain([x, weight, bias.half()], rms=False)
    check_plain([x[:, ::2], weight, bias], rms=True)


@both_norms
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize("dtype", DTYPES[::2], ids=str)
@pytest.mark.parametrize("width", [72, 203, 16500])
@pytest.mark.parametrize("extra", ["", "rowscale", "parallel"])
def test_addends_dropout_and_a_second_output(backend, extra, width, dtype, dropout_p, rms):
    rows = 2 if width > 1000 else 20
    x, x1 = normal(backend, 2, 2, rows, width, dtype=dtype)
    residual, rowscale = normal(backend, 2, rows, width, dtype=torch.float32), normal(backend, 2, rows, dtype=dtype)
    weight, bias, weight1, bias1 = normal(backend, 4, width, dtype=dtype)
    masks = []

    def ours(x, weight, bias, residual, *parallel):
        *results, mask, mask1 = (rms_norm_fn if rms else layer_norm_fn)(
            x, weight, bias, residual, *parallel, eps=EPS, dropout_p=dropout_p, prenorm=True, zero_centered_weight=True,
            rowscale=rowscale if extra == "rowscale" else None, return_dropout_mask=True,
        )  # fmt: skip
        assert (mask is None, mask1 is None) == (not dropout_p, not (dropout_p and parallel))
        masks.extend(1 if each is None else each.cpu().double() / (1 - dropout_p) for each in (mask, mask1))
        return results

    def expected(x, weight, bias, residual, x1=0, weight1=None, bias1=None):
        x = x * rowscale.cpu().double()[..., None] if extra == "rowscale" else x
        total = x * masks[0] + x1 * masks[1] + residual
        second = [] if weight1 is None else [truth(total, weight1 + 1, bias1, rms)]
        return truth(total, weight + 1, bias, rms), *second, total

    parallel = (x1, weight1, bias1) if extra == "parallel" else ()
    assert_both_passes_match(ours, expected, (x, weight, bias, residual, *parallel))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_16_bit_residual(backend, dtype):
    x, residual = (normal(backend, 2, 6, 96) * 8).round().to(dtype)  # Their sum is exact.

    def ours(x, residual, weight):
        return rms_norm_fn(x, weight, None, residual, eps=EPS, prenorm=True)

    inputs = x, residual, normal(backend, 96, dtype=torch.float32)
    _, total, *_ = assert_both_passes_match(ours, lambda x, r, w: (truth(x + r, w, None, True), x + r), inputs)
    assert total.dtype == dtype


def test_dropout_follows_the_seed_and_has_its_rate(backend):
    x, weight = normal(backend, 64, 501), normal(backend, 501)

    def masks(dropout_p=0.3):
        return torch.stack(layer_norm_fn(x, weight, None, x1=x, dropout_p=dropout_p, return_dropout_mask=True)[1:])

    torch.manual_seed(1)
    first, second = masks(), masks()
    torch.manual_seed(1)
    assert torch.equal(masks(), first) and not masks(1.0).any()
    assert float(first.float().mean()) == pytest.approx(0.7, abs=0.01)
    neighbours = [(first[..., :-step], first[..., step:]) for step in (1, 2, 8)]
    for a, b in [(first, second), first, (first[:, 1:], first[:, :-1]), *neighbours]:
        assert float((a & b).float().mean()) == pytest.approx(0.49, abs=0.015)


@pytest.mark.parametrize("width", [100, 20000])
def test_a_large_mean_does_not_hide_the_variance(backend, width):
    x, weight = normal(backend, 3, width, dtype=torch.float32) + 1000, normal(backend, width, dtype=torch.float32)
    expected = truth(x.double(), weight.double(), None, rms=False)
    torch.testing.assert_close(layer_norm_fn(x, weight, None, eps=EPS).double(), expected, rtol=0, atol=2e-3)


def test_a_row_of_nan_leaves_its_neighbours_alone(backend):
    x, weight = normal(backend, 5, 13), normal(backend, 13)
    x[2] = torch.nan
    x.requires_grad_()
    out = layer_norm_fn(x, weight, None)
    out.backward(out.detach())
    assert out.isnan().any(1).tolist() == x.grad.isnan().any(1).tolist() == [False, False, True, False, False]


def test_rowscale_may_be_a_mask(backend):
    x, weight = normal(backend, 3, 8, dtype=torch.float32), normal(backend, 8, dtype=torch.float32)
    keep = torch.tensor([True, False, True], device=backend.device)
    assert rms_norm_fn(x, weight, None, rowscale=keep, prenorm=True)[1].equal(x * keep[:, None])


def test_rowscale_has_a_gradient_and_results_may_go_unused(backend):
    x, (weight, weight1) = normal(backend, 4, 32), normal(backend, 2, 32)
    assert_both_passes_match(
        lambda x, scale, w1: rms_norm_fn(x, weight, None, weight1=w1, eps=EPS, rowscale=scale, prenorm=True)[1],
        lambda x, scale, w1: truth(x * scale[:, None], w1, None, rms=True),
        (x, x[:, 0] / 30, weight1),
    )


def test_no_rows(backend):
    *_, dweight, dbias = check_plain([normal(backend, 0, 8), *normal(backend, 2, 8)], rms=False)
    assert not dweight.any() and not dbias.any()


@pytest.mark.parametrize("in_place", [False, True])
def test_given_destinations_are_written(backend, in_place):
    (x, residual), weight = normal(backend, 2, 3, 4, 40, dtype=torch.float32), normal(backend, 40)
    total = x.double() + residual.double()
    out, residual_out = (x, residual) if in_place else (laid_out(x, "skewed").half(), laid_out(x, "transposed"))
    version = out._version
    results = rms_norm_fn(x, weight, None, residual, eps=EPS, prenorm=True, out=out, residual_out=residual_out)
    assert [each.data_ptr() for each in results] == [out.data_ptr(), residual_out.data_ptr()] and out._version > version
    assert_rounded_from(out, truth(total, weight.double(), None, rms=True))
    assert_rounded_from(residual_out, total)


def test_the_module_keeps_its_residual_in_fp32(backend):
    norm, x = RMSNorm(32, EPS, dropout_p=0.5, device=backend.device).eval(), normal(backend, 4, 32)
    out, residual = norm(x, prenorm=True, residual_in_fp32=True)
    assert_rounded_from(out, truth(x.double(), 1, None, rms=True))
    assert torch.equal(residual, x.float()) and list(norm.state_dict()) == ["weight"]
    assert not torch.equal(norm.train()(x), out)


@both_norms
def test_a_norm_and_a_linear_layer(backend, rms):
    shapes = (2, 5, 24), (24,), (24,), (7, 24), (7,), (2, 5, 24)
    inputs = [normal(backend, *shape, dtype=torch.float32) for shape in shapes]

    def expected(x, norm_weight, norm_bias, weight, bias, residual):
        return F.linear(truth(x + residual, norm_weight, norm_bias, rms), weight, bias), x + residual

    assert_both_passes_match(lambda *inputs: layer_norm_linear_fn(*inputs, EPS, True, False, rms), expected, inputs)
    with torch.autocast(backend.device, torch.bfloat16):
        out = layer_norm_linear_fn(inputs[0], *[each.requires_grad_() for each in inputs[1:5]])
    out.sum().backward()
    assert (out.dtype, inputs[3].grad.dtype) == (torch.bfloat16, torch.float32)


@both_norms
def test_the_references_agree_with_float64(rms):
    x, x1, residual = torch.randn(3, 5, 16)
    (weight, bias), (mask, mask1) = torch.randn(2, 16), torch.rand(2, 5, 16) > 0.5
    out, _, total = (module.rms_norm_ref if rms else module.layer_norm_ref)(
        x, weight, bias, residual, x1, bias, None, EPS, 0.5, None, True, True, mask, mask1
    )
    assert_rounded_from(total, 2 * (x * mask + x1 * mask1).double() + residual)
    assert_rounded_from(out, truth(total.double(), weight + 1, bias, rms))


def test_bad_input_is_named_and_nothing_is_written(backend):
    x, weight, out = normal(backend, 4, 6), normal(backend, 6), torch.zeros(4, 6, device=backend.device)
    for change, message in [
        ({"x": x.int()}, "x has dtype int32"),
        ({"weight": weight[1:]}, r"weight has shape \(5,\)"),
        ({"bias": weight.long()}, "bias has dtype int64"),
        ({"residual": x[1:]}, r"residual has shape \(3, 6\)"),
        ({"x1": x.T}, r"x1 has shape \(6, 4\)"),
        ({"bias1": weight}, "bias1 needs weight1"),
        ({"rowscale": weight}, r"rowscale has shape \(6,\)"),
        ({"rowscale": weight.clone().requires_grad_()}, r"rowscale has shape \(6,\)"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5"),
        ({"dropout_p": -0.5}, "dropout_p is -0.5"),
        ({"eps": -1.0}, "eps is -1"),
        ({"out": None, "out_dtype": torch.int8}, "out_dtype must be"),
        ({"residual_out": x[1:]}, r"residual_out has shape \(3, 6\)"),
        ({"residual_out": weight.expand(4, 6)}, "residual_out is expanded"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer_norm_fn(**{"x": x, "weight": weight, "bias": None, "out": out} | change)
    assert not out.any()
