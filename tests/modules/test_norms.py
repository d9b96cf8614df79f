"""ops.layer_norm and ops.rms_norm, against their formulas under the dropout masks that they return."""

import pytest
import torch
import torch.nn.functional as F

from flash_attn.ops import layer_norm, rms_norm
from tests.modules.common import assert_close, both_passes, randomised

pytestmark = pytest.mark.native
both_kinds = pytest.mark.parametrize("rms", [False, True], ids=["layer", "rms"])
WIDTH, EPS = 40, 1e-3


def normalised(rms, x, weight, bias):
    return (F.rms_norm if rms else F.layer_norm)(x, (WIDTH,), eps=EPS) * weight + bias


def pick(rms, suffix=""):
    return getattr(rms_norm if rms else layer_norm, f"dropout_add_{'rms' if rms else 'layer'}_norm{suffix}")


def compare(function, formula, inputs, masks):
    """The last `masks` results of the function are dropout masks, which the formula takes after the inputs."""
    drawn = []

    def ours(*leaves):
        results = function(*leaves)
        drawn.extend(results[-masks:])
        return results[:-masks]

    actual = both_passes(ours, inputs)
    assert all(mask.dtype == torch.uint8 and 0.6 < mask.float().mean() < 0.9 for mask in drawn)
    assert_close(actual, both_passes(lambda *leaves: formula(*leaves, *drawn), inputs))


@both_kinds
def test_scales_dropout_and_residual(backend, rms):
    inputs = [*torch.randn(2, 3, 5, WIDTH, device=backend.device), *torch.randn(3, WIDTH, device=backend.device)]
    rowscale = torch.rand(3, 5, device=backend.device)

    def formula(x0, residual, weight, bias, layerscale, mask):
        total = x0 * rowscale[..., None] * layerscale * mask / 0.75 + residual
        return normalised(rms, total, weight, bias), total

    compare(lambda *xs: pick(rms)(*xs[:4], 0.25, EPS, rowscale, xs[4], True, False, True), formula, inputs, 1)
    by_class = layer_norm.DropoutAddLayerNormFn.apply
    compare(lambda *xs: by_class(*xs[:4], rowscale, xs[4], 0.25, EPS, False, True, rms, True), formula, inputs, 1)


@both_kinds
def test_subsets_of_the_rows(backend, rms):
    present, wanted = torch.tensor([[True, False, True, False], [False, True, True, True]], device=backend.device)
    subsets = [(rows.cumsum(0) * rows).int() for rows in torch.stack((present, wanted)).repeat_interleave(5, 1)]
    inputs = [torch.randn(*shape, WIDTH, device=backend.device) for shape in ((2, 5), (4, 5), (), (), ())]

    def formula(x0, residual, weight, bias, layerscale, mask):
        total = residual.index_put((present,), 1.5 * x0 * layerscale * mask / 0.75, accumulate=True)
        return normalised(rms, total, weight, bias)[wanted], total

    function, by_class = pick(rms, "_subset"), layer_norm.DropoutAddLayerNormSubsetFn.apply
    compare(lambda *xs: function(*xs[:4], 0.25, EPS, xs[4], *subsets, 1.5, 15, True, False, True), formula, inputs, 1)
    compare(lambda *xs: by_class(*xs, *subsets, 0.25, EPS, 1.5, 15, False, True, rms, True), formula, inputs, 1)


def test_subsets_may_be_empty():
    residual, weight, nothing = torch.randn(4, 5, WIDTH), torch.randn(WIDTH), torch.zeros(4, 5, dtype=torch.int32)
    out, total = layer_norm.dropout_add_layer_norm_subset(
        residual[:0], residual, weight, None, 0.0, EPS, x0_subset=nothing, out_subset=nothing, prenorm=True
    )
    assert out.shape == (0, 5, WIDTH) and torch.equal(total, residual)


@both_kinds
def test_two_branches_and_two_weights(backend, rms):
    inputs = [*torch.randn(3, 3, 5, WIDTH, device=backend.device), *torch.randn(4, WIDTH, device=backend.device)]

    def formula(x0, x1, residual, weight0, bias0, weight1, bias1, mask0, mask1):
        total = (x0 * mask0 + x1 * mask1) / 0.75 + residual
        return normalised(rms, total, weight0, bias0), normalised(rms, total, weight1, bias1), total

    function, by_class = pick(rms, "_parallel_residual"), layer_norm.DropoutAddLayerNormParallelResidualFn.apply
    compare(lambda *xs: function(*xs, 0.25, EPS, True, False, True), formula, inputs, 2)
    compare(lambda *xs: by_class(*xs, 0.25, EPS, False, True, rms, True), formula, inputs, 2)
    _, absent, *masks = function(inputs[0], None, None, inputs[3], None, None, None, 0.0, EPS, False, False, True)
    assert absent is None and [mask.sum() for mask in masks] == [15 * WIDTH] * 2


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("in_fp32", [False, True])
@pytest.mark.parametrize("residual_dtype", [None, torch.half, torch.float])
def test_the_dtype_of_the_residual(backend, residual_dtype, in_fp32, scaled):
    expected = residual_dtype or (torch.float if in_fp32 else torch.half)
    x0, weight = torch.randn(3, WIDTH, device=backend.device).half(), torch.randn(WIDTH, device=backend.device)
    residual = residual_dtype and x0.to(residual_dtype)
    out, total = pick(False)(x0, residual, weight, None, 0.0, EPS, None, weight if scaled else None, True, in_fp32)
    assert (out.dtype, total.dtype) == (torch.half, expected)


def test_the_modules():
    x, residual = torch.randn(2, 6, WIDTH)
    layer = randomised(layer_norm.DropoutAddLayerNorm(WIDTH, True, 0.5, EPS))
    assert (layer(x)[1] == 0).any()
    assert_close(layer.eval()(x, residual), (normalised(False, x + residual, layer.weight, layer.bias), x + residual))
    assert_close(layer_norm.layer_norm(x, layer.weight, layer.bias, EPS), layer(x)[0])
    for kind in (rms_norm.DropoutAddRMSNorm, rms_norm.RMSNorm):
        layer = randomised(kind(WIDTH, eps=EPS))
        assert list(layer.state_dict()) == ["weight"]
        assert_close([layer(x), rms_norm.rms_norm(x, layer.weight, EPS)], [normalised(True, x, layer.weight, 0)] * 2)
