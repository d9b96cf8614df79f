import pytest
import torch
import torch.nn.functional as F

from flash_attn.ops import activations
from tests.fused.common import DTYPES, assert_both_passes_match, assert_rounded_from, both_passes, laid_out, normal


def swiglu(x, y):
    return F.silu(x) * y


def gelu(x):
    return F.gelu(x, approximate="tanh")


def sqrelu(x):
    return x.relu() ** 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 7, 64, 171, 2730])
def test_swiglu_of_the_halves_of_one_tensor(backend, dtype, width):
    halves = normal(backend, 3, 3, 2 * width, dtype=dtype).chunk(2, -1)
    assert_both_passes_match(activations.swiglu, swiglu, halves)


@pytest.mark.parametrize("layout", ["contiguous", "padded", "skewed", "offset", "transposed"])
@pytest.mark.parametrize("dtypes", [DTYPES[:2], DTYPES[1:], DTYPES[:1] * 2], ids=str)
def test_swiglu_takes_any_layout_and_two_dtypes(backend, layout, dtypes):
    x, y = (laid_out(normal(backend, 9, 43, dtype=dtype), layout) for dtype in dtypes)
    out, *_ = assert_both_passes_match(activations.swiglu, swiglu, (x, y))
    assert out.dtype == torch.result_type(x, y)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("ours", "truth"), [(activations.fast_gelu_impl, gelu), (activations.sqrelu_fwd, sqrelu)])
@pytest.mark.parametrize("shape", [(), (0, 4), (5, 999)], ids=str)
def test_functions_of_one_tensor(backend, dtype, ours, truth, shape):
    assert_both_passes_match(ours, truth, [normal(backend, shape, dtype=dtype) * 3])


def test_large_inputs_saturate_and_nan_stays_nan(backend):
    x = torch.tensor([-6e4, -200, -20, -1e-5, 0, 20, 200, 6e4], device=backend.device)
    for value in x.split(1):
        assert_both_passes_match(activations.swiglu, swiglu, (value, torch.ones_like(value)))
    assert_both_passes_match(activations.gelu_fwd, gelu, [x])
    nan = x * torch.nan
    assert all(f(nan).isnan().all() for f in (activations.gelu_fwd, activations.sqrelu_fwd))


@pytest.mark.parametrize("width", [16, 21])
def test_arguments_broadcast(backend, width):
    y, bias = normal(backend, 2, 5, width, dtype=torch.float32), normal(backend, width, dtype=torch.float32)
    assert_both_passes_match(activations.bias_gelu_impl, lambda y, bias: gelu(y + bias), (y, bias))
    assert_both_passes_match(activations.swiglu, swiglu, (y[..., :1], bias))
    assert activations.bias_gelu(y.half(), bias).dtype == torch.float16


def test_the_explicit_derivatives(backend):
    g, x, y = normal(backend, 3, 6, 24, dtype=torch.float32)
    for actual, truth, inputs in [
        (activations.swiglu_bwd(x, y, g), swiglu, (x, y)),
        (activations.bias_gelu_back(g, x, y[0]), lambda x, bias: gelu(x + bias), (x, y[0])),
        ([activations.gelu_bwd(g, x)], gelu, [x]),
        ([activations.relu_bwd(g, x)], F.relu, [x]),
        ([activations.sqrelu_bwd(g, x)], sqrelu, [x]),
    ]:
        (_, *expected), _ = both_passes(truth, [each.double() for each in inputs], [g])
        for pair in zip(actual, expected, strict=True):
            assert_rounded_from(*pair)


def test_bad_input_is_named(backend):
    x = normal(backend, 4, 6)
    with pytest.raises(RuntimeError, match=r"x has shape \(4, 6\), y has shape \(4, 5\)"):
        activations.swiglu(x, x[:, 1:])
    with pytest.raises(RuntimeError, match="y has dtype int32"):
        activations.swiglu(x, x.int())
