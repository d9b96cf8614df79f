"""The emulator gives right answers for right kernels, and wrong answers or errors for their mistakes."""

import pytest
import torch

NONE, NO_WAIT_FOR_LOAD, EARLY_RELEASE, NO_WAIT_FOR_GEMM, NO_PROXY_FENCE, NO_RELEASE, NO_BARRIER = range(7)
E4M3 = torch.float8_e4m3fn


def pipeline_is_right(kernels, mistake, tiles=32):
    x, out = torch.randint(-4, 5, (tiles, 64, 64)).bfloat16(), torch.zeros(64, 64)
    kernels("run_pipeline", x, out, tiles, mistake)
    x[:, 0] = 0
    return torch.equal(out, (x.float() @ x.float().mT).sum(0))


def reversal_is_right(kernels, mistake):
    values, out = torch.randn(256, 4), torch.zeros(256, 4)
    kernels("run_reverse", values, out, mistake)
    return torch.equal(out, values.flip(0))


@pytest.mark.parametrize("is_right", [pipeline_is_right, reversal_is_right])
def test_right_kernels_are_right_in_any_order(kernels, is_right):
    assert all(is_right(kernels, NONE) for _ in range(10))


@pytest.mark.parametrize("mistake", [EARLY_RELEASE, NO_PROXY_FENCE])
def test_a_gemm_of_unsettled_operands_is_wrong(kernels, mistake):
    assert not pipeline_is_right(kernels, mistake)


def test_a_dropped_wait_for_a_tile_is_wrong(kernels):
    # A load now and then lands early.
    assert not all(pipeline_is_right(kernels, NO_WAIT_FOR_LOAD, tiles=1) for _ in range(20))


@pytest.mark.parametrize("mistake", [NO_WAIT_FOR_LOAD, NO_BARRIER])
def test_a_dropped_wait_for_a_copy_is_wrong(kernels, mistake):
    assert not reversal_is_right(kernels, mistake)


def test_a_dropped_wait_for_a_gemm_stops(kernels):
    with pytest.raises(RuntimeError, match="missing wait: a wgmma"):
        pipeline_is_right(kernels, NO_WAIT_FOR_GEMM)


def test_a_deadlock_says_who_waits_for_what(kernels):
    with pytest.raises(RuntimeError, match="deadlock") as stop:
        pipeline_is_right(kernels, NO_RELEASE)
    stop.match(r"warp 0 .* waits for the mbarrier .* lacks 1 of 1 arrivals")
    stop.match(r"warp 4 .* lanes 0x1 waits for the mbarrier .* lacks 4 of 4 arrivals")


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("offset", "message"), [(64, "out of bounds"), (-4, "out of bounds"), (2, "misaligned")])
def test_a_stray_store_stops(kernels, shared, offset, message):
    out = torch.zeros(16)
    kernels("run_store", out, 60, shared)
    with pytest.raises(RuntimeError, match=message):
        kernels("run_store", out, offset, shared)


def test_inputs_are_read_only(kernels):
    with pytest.raises(RuntimeError, match="out of bounds: a write .* read-only"):
        kernels("run_store", torch.zeros(16), 0, False, writable=False)


def test_an_unknown_instruction_stops(kernels):
    with pytest.raises(RuntimeError, match="unknown instruction: brkpt"):
        kernels("run_unknown")


def test_tensor_maps_get_the_drivers_checks(kernels):
    def accepts(offset=0, row_stride=64, rows=8, box_rows=256):
        return kernels("accepts_map", torch.zeros(1), offset, row_stride, rows, box_rows)

    assert accepts()
    assert not any([accepts(offset=8), accepts(row_stride=68), accepts(rows=0), accepts(box_rows=257)])


def test_lanes_meet_again_after_a_loop(kernels):
    counts, out = torch.randperm(32).int(), torch.zeros(32, dtype=torch.int32)
    kernels("run_diverge", counts, out)
    assert (out == counts.sum()).all()


@pytest.mark.parametrize(
    ("start", "terms", "expected"),
    [
        (8192, [1] * 32, 8192 + 32),
        (8192, [0.875] * 32, 8192),  # Each term is cut on its own,
        (8192, [-0.875] * 32, 8192),  # towards zero,
        (16383, [1, 1], 16384),  # and so is the sum.
        (0, [256, 2**-5, 2**-6], 256 + 2**-5),
        (0, [torch.nan], torch.nan),
    ],
)
def test_fp8_sums_keep_13_bits(kernels, start, terms, expected):
    a, total = torch.tensor(terms + [0] * (32 - len(terms))).float().to(E4M3), torch.tensor(float(start))
    kernels("run_fp8_dot", a, torch.ones(32).to(E4M3), total)
    torch.testing.assert_close(total, torch.tensor(float(expected)), rtol=0, atol=0, equal_nan=True)


def test_rounding_to_e4m3_matches_torch(kernels):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    out = torch.zeros(len(values), dtype=E4M3)
    kernels("run_to_e4m3", values, out, len(values) // 2)
    torch.testing.assert_close(out.float(), values.clamp(-448, 448).to(E4M3).float(), rtol=0, atol=0, equal_nan=True)
