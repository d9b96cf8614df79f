"""Rows that the GPU kernels take in tiles, whole or in chunks."""

import pytest
import torch

from flash_attn.ops import activations
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.ops.triton.layer_norm import layer_norm_fn
from tests.fused import test_activations, test_cross_entropy, test_merge, test_norm
from tests.fused.common import DTYPES, assert_both_passes_match, assert_rounded_from, both_passes, normal

# Every period of phases; rows with a spare lane; and more rows than a tile has, which end inside a pass and a pack.
NARROW = [(1203, 9), (701, 20), (333, 65), (203, 70), (205, 100), (301, 72), (70, 255), (37, 315)]
# Blocks take several tiles of these. The last chunked one is too wide for an emulated device, and goes to teams.
WHOLE = [(9000, 10), (4100, 33), (150, 1003), (70, 2051), (40, 4096)]
CHUNKED = [(200, 4099), (37, 8198), (43, 8200), (6, 32776)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
each_narrow_shape = pytest.mark.parametrize("shape", NARROW, ids=str)


@each_dtype
@test_norm.both_norms
@pytest.mark.parametrize("shape", [*NARROW, *WHOLE, *CHUNKED], ids=str)
def test_norms(backend, shape, rms, dtype):
    weight, bias = normal(backend, 2, shape[1], dtype=torch.float32 if rms else dtype)
    test_norm.check_plain([normal(backend, *shape, dtype=dtype), weight, bias], rms)


@each_dtype
@each_narrow_shape
@pytest.mark.parametrize("inplace", [False, True])
def test_the_loss(backend, shape, dtype, inplace):
    scales = test_cross_entropy.EVERYTHING if inplace else test_cross_entropy.PLAIN
    test_cross_entropy.check(*test_cross_entropy.problem(backend, *shape, dtype), scales, inplace_backward=inplace)


@each_dtype
@each_narrow_shape
def test_swiglu(backend, shape, dtype):
    halves = normal(backend, shape[0], 2 * shape[1], dtype=dtype).chunk(2, -1)
    assert_both_passes_match(activations.swiglu, test_activations.swiglu, halves)


@each_dtype
@pytest.mark.parametrize("shape", [*NARROW, (50, 515), (20, 2550)], ids=str)
def test_merging(backend, shape, dtype):
    outs, lses = test_merge.problem(backend, (2, shape[0] // 6, 3, shape[1]), [dtype] * 2)
    assert_both_passes_match(test_merge.ours, test_merge.truth, [*outs, *lses])


@pytest.mark.parametrize("width", [65, 315, 4099])
def test_a_large_mean_does_not_hide_the_variance(backend, width):
    x, weight = normal(backend, 9, width, dtype=torch.float16) + 500, normal(backend, width, dtype=torch.float32)
    expected = test_norm.truth(x.double(), weight.double(), None, rms=False)
    out = layer_norm_fn(x, weight, None, eps=test_norm.EPS)
    torch.testing.assert_close(out.double(), expected, rtol=2**-11, atol=5e-4)


def test_masked_classes_and_garbage_stay_in_their_rows(backend):
    logits, labels = test_cross_entropy.problem(backend, 9, 45)
    logits[0, 1:], logits[1, :-1], logits[2], logits[7] = -torch.inf, -torch.inf, torch.nan, torch.inf
    (losses, gradient), douts = both_passes(lambda x: cross_entropy_loss(x, labels)[0], [logits])
    exact = logits.double().cpu().nan_to_num(0, 0, -1e300)
    expected, _ = both_passes(lambda x: test_cross_entropy.truth(x, labels)[0], [exact], douts)
    assert_rounded_from(losses, expected[0])
    assert_rounded_from(gradient, expected[1])


def test_a_part_without_keys_stays_out_of_every_row(backend):
    (out, other), (lse, other_lse) = test_merge.problem(backend, (9, 2, 21), DTYPES[:1] * 2)
    other_lse[:, ::2] = -torch.inf
    expected, douts = both_passes(test_merge.ours, [out, other, lse, other_lse])
    other[::2] = torch.nan
    actual, _ = both_passes(test_merge.ours, [out, other, lse, other_lse], douts)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(37, 4099), (19, 8200)], ids=str)
def test_blocks_that_share_a_row_give_the_same_bits_whoever_waits(backend, shape):
    inputs = [normal(backend, *size) for size in (shape, shape[1:], shape[1:])]
    first, douts = both_passes(layer_norm_fn, inputs)
    for _ in range(3):
        torch.testing.assert_close(both_passes(layer_norm_fn, inputs, douts)[0], first, rtol=0, atol=0)


@pytest.mark.parametrize("width", [65, 1003, 4099])
def test_an_outlier_in_any_column_leaves_the_variance_exact(backend, width):
    x, weight = normal(backend, 20, width), normal(backend, width, dtype=torch.float32)
    x[range(20), range(20)] = 3000
    out = layer_norm_fn(x, weight, torch.zeros_like(weight), eps=test_norm.EPS)
    assert_rounded_from(out, test_norm.truth(x.double(), weight.double(), None, rms=False))


@pytest.mark.parametrize("width", [21, 1003, 4099])
def test_a_norms_row_depends_neither_on_its_batch_nor_on_garbage_beside_it(backend, width):
    x, weight, bias = (normal(backend, *size) for size in ((41, width), (width,), (width,)))
    (out, dx, *_), [dout] = both_passes(layer_norm_fn, [x, weight, bias])
    x, dout = x[8:20].clone(), dout[8:20].clone()
    x[::2], dout[::2] = torch.nan, torch.inf
    (fewer_out, fewer_dx, *_), _ = both_passes(layer_norm_fn, [x, weight, bias], [dout])
    torch.testing.assert_close((fewer_out[1::2], fewer_dx[1::2]), (out[9:20:2], dx[9:20:2]), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [50257, 200_000])
def test_chunks_give_the_same_bits_while_other_streams_hold_multiprocessors(backend, width):
    inputs = [normal(backend, *size) for size in ((300, width), (width,), (width,))]
    alone, douts = both_passes(layer_norm_fn, inputs)
    assert_rounded_from(
        alone[0], torch.layer_norm(inputs[0].double(), [width], *(x.double() for x in inputs[1:]), 1e-6)
    )
    torch.cuda.synchronize()
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
    torch.testing.assert_close(both_passes(layer_norm_fn, inputs, douts)[0], alone, rtol=0, atol=0)
