"""Instructions against answers from elsewhere: the host processor, torch's FP8 types and the ISA manual's diagrams."""

import pytest
import torch

# One of each instruction set. gfx1151 adds scalar floating point to gfx1100's.
ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]
FLOAT8 = {
    "gfx942": (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    "gfx950": (torch.float8_e4m3fn, torch.float8_e5m2),
    "gfx1201": (torch.float8_e4m3fn, torch.float8_e5m2),
}


@pytest.mark.parametrize("uniform", [False, True], ids=["vector", "scalar"])
@pytest.mark.parametrize("arch", ARCHS)
def test_compiled_arithmetic_matches_the_host(library, arch, uniform):
    edges = torch.tensor([0, 1, -1, 2**15, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, -(2**63)])
    inputs = torch.cat([torch.cartesian_prod(edges, edges, edges[:3]), torch.randint(-(2**63), 2**63 - 1, (300, 3))])
    expected, results = torch.zeros(2, len(inputs), 160, dtype=torch.int64)
    library("arithmetic", arch).call("on_host", inputs, expected, len(inputs))
    library("arithmetic", arch).call("on_device", inputs, results, len(inputs), uniform)
    assert expected.any(0).sum() > 100
    assert (results != expected).nonzero().tolist() == []


def value(lane):
    return 100 + lane


@pytest.mark.parametrize(("arch", "lanes"), [("gfx942", 64), ("gfx1100", 32), ("gfx1201", 32)])
def test_values_move_between_lanes(library, arch, lanes):
    expected = [
        lambda i: value(i ^ 3),
        lambda i: value(i + 3) if i % 16 < 13 else -1,
        lambda i: value(i - 3) if i % 16 >= 3 else 0,
        lambda i: value(i // 16 * 16 + (i - 5) % 16),
        lambda i: value(i // 16 * 16 + 15 - i % 16) if i // 16 in (0, 2) and i % 16 < 8 else -1,
        lambda i: value(i // 8 * 8 + 7 - i % 8),
        lambda i: value((5 * i + 3) % lanes),
        lambda i: value((i - 1) % lanes),
        lambda i: value(i ^ 16),
        lambda i: value((i & ~2 | 1) ^ 4),
        lambda i: value(27),
        lambda i: value(i) + sum(lane % 3 == 0 for lane in range(i, lanes)),
    ]
    on_cdna = [
        lambda i: {1: value(15), 3: value(47)}.get(i // 16, -1),
        lambda i: value(31) if i >= 32 else -1,
        lambda i: value(i - 1) if i else -1,
    ]
    on_rdna = [
        lambda i: value(i // 16 * 16 + 3),
        lambda i: value(i ^ 5),
        lambda i: value(i // 8 * 8 + (i + 1) % 8),
        lambda i: value(i // 16 * 16 + (i + 2) % 16),
        lambda i: value((i ^ 16) // 16 * 16 + (i + 2) % 16),
        # Only lanes 0 to 23 are active. The first keeps, the second zeroes and the third reads an inactive lane.
        lambda i: 0 if i >= 24 else -1 if 8 <= i < 16 else value(i ^ 16),
        lambda i: 0 if i >= 24 or 8 <= i < 16 else value(i ^ 16),
        lambda i: 0 if i >= 24 else value(i ^ 16),
    ]
    expected += on_cdna if lanes == 64 else on_rdna
    output = torch.zeros(len(expected), lanes, dtype=torch.int32)
    library("lanes", arch).call("move", value(torch.arange(lanes, dtype=torch.int32)), output, lanes)
    assert output.tolist() == [[rule(lane) for lane in range(lanes)] for rule in expected]


@pytest.mark.parametrize(("input_bytes", "scalar_offset", "words"), [(40, 0, 10), (42, 0, 10), (40, 12, 7), (8, 16, 0)])
@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])
def test_buffer_bounds_hold_for_each_word(library, arch, input_bytes, scalar_offset, words):
    source, output = torch.arange(1, 12, dtype=torch.int32), torch.full((16,), -1, dtype=torch.int32)
    library("lanes", arch).call("buffer_copy", source, output, input_bytes, 13 * 4, scalar_offset)
    assert output.tolist() == source[scalar_offset // 4 :][:words].tolist() + [0] * (13 - words) + [-1] * 3


@pytest.mark.parametrize("arch", FLOAT8)
def test_float8_conversions_match_torch(library, arch):
    codes = torch.arange(256, dtype=torch.uint8)
    # Every bf16 value: these hold every tie of both formats, and the values on either side of it.
    reals = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    widened, narrowed = torch.zeros(2, 256), torch.zeros(2, len(reals), dtype=torch.uint8)
    library("lanes", arch).call("float8", codes, widened, reals, narrowed, len(reals) // 4)
    for dtype, wide, narrow in zip(FLOAT8[arch], widened, narrowed, strict=True):
        torch.testing.assert_close(wide, codes.view(dtype).float(), rtol=0, atol=0, equal_nan=True)
        in_range = reals.abs() <= torch.finfo(dtype).max
        assert torch.equal(narrow[in_range], reals[in_range].to(dtype).view(torch.uint8))
        assert not narrow.view(dtype).float()[reals.abs() > 2 * torch.finfo(dtype).max].isfinite().any()
