"""What a forward kernel meets only after many keys."""

import math

import pytest
import torch

from tests.low_precision.lattice import check_exact
from tests.low_precision.schemes import check_noisy, each_scheme, result_faults, run_passes
from tests.support.case import Case
from tests.support.compare import assert_identical, report
from tests.support.inputs import Inputs


@each_scheme
@pytest.mark.parametrize("window", [(-1, -1), (4400, 0)], ids=["all", "window"])
def test_each_of_many_blocks_has_its_own_scale(backend, scheme, window):
    """An AMD wave holds the scales of 4,096 keys at a time."""
    case = Case(head_dim=128, len_q=20, len_k=4700, heads=1, window=window, quantization=scheme)
    check_exact(backend, "forward", case)


@each_scheme
def test_a_late_record_of_any_height_in_a_flat_row(backend, scheme):
    """A flat row may keep a stale maximum, but no weight may then leave E4M3's range. Each wave has its own height."""
    case = Case(len_q=512, len_k=600, heads=1, quantization=scheme)

    def plant(inputs):
        heights = (1.5 + torch.arange(case.len_q) // 32 / 8) * math.log(2)
        inputs.q *= 0.2
        inputs.k[..., :8] = 0
        inputs.k[:, 450] = 0
        inputs.k[:, 450, :, :8] = 4
        inputs.q[..., :8] = heights[:, None, None] * case.head_dim**0.5 / 32

    check_noisy(backend, "forward", case, plant)


@pytest.mark.parametrize("head_dim", [64, 256])
def test_a_rows_bits_do_not_depend_on_how_sharp_its_neighbours_are(backend, head_dim):
    """A warp skips the maximum only while all its rows are flat. Inputs that already are FP8 share no scales."""
    if backend.arch.startswith("gfx"):
        pytest.skip("an AMD wave moves the maxima of all its rows together")
    inputs = Inputs(Case(len_q=1024, len_k=1500, heads=1, head_dim=head_dim, q_dtype="e4m3", kv_dtype="e4m3"))
    inputs.q[:, 2::8] *= 2  # These turn flat and sharp again.
    among_flat = run_passes(backend, inputs)
    inputs.q[:, 1::2] *= 8
    among_sharp = run_passes(backend, inputs)
    assert_identical("out", among_sharp["out"][:, ::2], among_flat["out"][:, ::2])
    assert_identical("lse", among_sharp["lse"][..., ::2], among_flat["lse"][..., ::2])


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_rows_that_turn_flat_and_sharp_again(backend, head_dim):
    """Every two tiles, the scores take another level and spread. The odd rows' bits ignore the even rows."""
    levels, spreads = torch.tensor([[0, 0, 2, -6, -6, 0, 28, 28, 0, 0], [1, 1, 1, 1, 4, 1, 1, 0.25, 4, 1]])
    case = Case(head_dim=head_dim, len_q=32, len_k=256 * len(levels), heads=1, q_dtype="e4m3", kv_dtype="e4m3")
    inputs = Inputs(case)
    inputs.k *= spreads.repeat_interleave(256)[:, None, None]
    inputs.k[..., 0] = levels.repeat_interleave(256)[:, None] * head_dim**0.5 / 8
    inputs.k.copy_(inputs.k.to(torch.float8_e4m3fn))
    inputs.q[..., 0] = 8
    inputs.q.copy_(inputs.q.to(torch.float8_e4m3fn))
    all_rows = run_passes(backend, inputs)
    report(*result_faults(inputs, all_rows, inputs.evaluate(None, backward=False)), context=repr(case))
    inputs.q[:, ::2] = 0
    if not backend.arch.startswith("gfx"):
        assert_identical("out", run_passes(backend, inputs)["out"][:, 1::2], all_rows["out"][:, 1::2])


@pytest.mark.parametrize("sharpness", [0, 0.25, 1, 8])
def test_the_largest_values_overflow_no_partial_sum(backend, sharpness):
    """sm89 sums a tile's P V in fp16."""
    inputs = Inputs(Case(head_dim=64, len_q=128, len_k=256, heads=1, q_dtype="e4m3", kv_dtype="e4m3"))
    inputs.q.copy_((inputs.q.float() * sharpness).to(torch.float8_e4m3fn))
    inputs.v.fill_(448)
    out, exact = run_passes(backend, inputs)["out"], inputs.evaluate(None, backward=False).out
    torch.testing.assert_close(out.to(exact), exact, rtol=2**-4, atol=0)
