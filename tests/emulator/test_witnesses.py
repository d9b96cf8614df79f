"""The emulator reproduces float64 results from kernels that this project did not write."""

import functools
from pathlib import Path

import pytest
import torch

from tests.emulator import outside_gemms
from tests.emulator.witnessed import BY_ASSEMBLY, BY_TRITON, BY_WARP_GEMM, RDNA, layout_instructions
from tools.build_support.composable_kernel import pinned_include_dir
from tools.emulator.amd import api, assembly, main_loop, stock, workloads
from tools.emulator.amd.library import Library

# An instance takes a minute or more to compile.
STOCK = [
    ("gfx942", torch.bfloat16),
    ("gfx1201", torch.bfloat16),
    pytest.param("gfx950", torch.bfloat16, marks=pytest.mark.slow),
    pytest.param("gfx90a", torch.float16, marks=pytest.mark.slow),
]

E4M3 = {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn, "gfx1201": torch.float8_e4m3fn}
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def executed_layouts(profile):
    return layout_instructions(line for line in profile.listing if line.executions)


def attention(q, k, v, causal=False):
    """On (..., length, head size), in float64."""
    scores = q.double() @ k.double().mT / q.shape[-1] ** 0.5
    if causal:
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    return scores.softmax(-1) @ v.double(), scores.logsumexp(-1)


def assert_close(result, expected, dtype):
    """Within what rounding P and the result to `dtype` explains, even by truncation."""
    assert (result - expected).abs().max() < 2 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize(
    ("arch", "queries", "keys", "causal"),
    [(arch, *lengths, False) for arch in assembly.ARCHS for lengths in [(256, 256), (300, 333)]]
    + [("gfx942", 512, 512, True)],
)
def test_assembly_forward(arch, queries, keys, causal):
    q = torch.randn(2, queries, 2, 128).bfloat16()
    k, v = torch.randn(2, 2, keys, 1, 128).bfloat16()
    out, lse, profile = assembly.forward(arch, q, k, v, causal)
    expected_out, expected_lse = attention(*(tensor.transpose(1, 2) for tensor in (q, k, v)), causal)
    assert_close(out.transpose(1, 2), expected_out, torch.bfloat16)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-5)
    assert executed_layouts(profile) == BY_ASSEMBLY[arch]


@pytest.mark.parametrize(("arch", "instructions", "mfmas", "tile"), [("gfx942", 319, 32, 32), ("gfx950", 153, 16, 64)])
def test_assembly_main_loop(arch, instructions, mfmas, tile):
    """A tuned kernel without conflicts vouches for the bank model."""
    loop = main_loop.measure(workloads.assembly_forward(arch), arch)
    assert (round(loop.instructions), loop.by_category["mfma"]) == (instructions, mfmas)
    assert (loop.conflict_cycles, loop.waves_per_simd, loop.lead_rows) == (0, 2, tile)


@pytest.mark.parametrize(("arch", "dtype"), STOCK, ids=str)
def test_stock_forward(arch, dtype):
    q, k, v = (torch.randn(2, length, 128).to(dtype) for length in (128, 384, 384))
    out, lse = stock.forward(arch, q, k, v)
    expected_out, expected_lse = attention(q, k, v)
    assert_close(out, expected_out, dtype)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("arch", "dtype"), STOCK, ids=str)
def test_stock_backward(arch, dtype):
    q, k, v, dout = (torch.randn(2, length, 128).to(dtype) for length in (128, 256, 256, 128))
    leaves = [tensor.double().requires_grad_() for tensor in (q, k, v)]
    out, lse = attention(*leaves)
    gradients = stock.backward(arch, q, k, v, out.detach().to(dtype), lse.detach().float(), dout)
    for gradient, expected in zip(gradients, torch.autograd.grad(out, leaves, dout.double()), strict=True):
        assert_close(gradient, expected, dtype)


@pytest.mark.parametrize(("workload", "wmmas"), [(workloads.stock_forward, 64), (workloads.stock_backward, 160)])
def test_stock_main_loop_on_gfx12(workload, wmmas):
    """A product of 32 x 32 x 128 takes 32 WMMAs. The forward has two, and the backward five."""
    loop = main_loop.measure(workload("gfx1201")._replace(length=256), "gfx1201")
    assert loop.by_category["mfma"] == wmmas
    assert loop.shortest_lead and 0 < loop.overlap.busy < 1


@functools.cache
def warp_gemms(arch):
    source = Path(__file__).parent / "kernels" / "warp_gemm.hip"
    flags = [f"-I{pinned_include_dir()}", "-DNDEBUG", "-w"]
    return Library(arch, [source], flags + ["-DWITHOUT_FP8"] * (arch not in E4M3) + ["-DWMMA"] * (arch in RDNA))


@pytest.mark.parametrize(("arch", "name", "size", "depth"), BY_WARP_GEMM)
def test_warp_gemm(arch, name, size, depth):
    if name == "i8":  # The addend is too large for fp32 to hold.
        a, b = torch.randint(-128, 128, (2, size, depth), dtype=torch.int8)
        c = torch.randint(-(2**30), 2**30, (size, size), dtype=torch.int32)
    else:
        dtypes = {"f16": torch.float16, "bf16": torch.bfloat16, "fp8": E4M3.get(arch), "bf8": torch.float8_e5m2}
        a, b = (torch.randn(size, depth).to(dtypes[name.split("_")[side]]) for side in (0, -1))
        c = torch.randn(size, size)
    expected = c + a.double() @ b.double().T
    with api.recording() as profiles:
        warp_gemms(arch).call(f"{name}_{size}x{depth}", a, b, c)
    torch.testing.assert_close(c.double(), expected, rtol=0, atol=1e-5)
    assert executed_layouts(profiles[0]) == {BY_WARP_GEMM[arch, name, size, depth]}


def scaled_factor(encoding, rows, terms):
    """Its bytes, its exponents and its values. These are coarse enough for fp32 to sum their products exactly."""
    codes = torch.randint(16, (rows, terms), dtype=torch.uint8)
    exponents = torch.randint(126, 130, (rows, terms // 32), dtype=torch.uint8)
    values = E2M1_VALUES[codes.long()]
    stored = codes[:, ::2] | codes[:, 1::2] << 4 if encoding == "e2m1" else values.to(E4M3["gfx950"])
    return stored, exponents, values * torch.exp2(exponents.double() - 127).repeat_interleave(32, 1)


def test_assembly_mxfp4_gemm():
    (a, a_exponents, a_values), (b, b_exponents, b_values) = (scaled_factor("e2m1", rows, 1024) for rows in (32, 128))
    c, profile = outside_gemms.by_assembly(a, b, a_exponents, b_exponents)
    assert torch.equal(c, (a_values @ b_values.T).bfloat16())
    assert "v_mfma_scale_f32_16x16x128_f8f6f4 cbsz:4 blgp:4" in executed_layouts(profile)


@outside_gemms.needs_triton
@pytest.mark.parametrize("name", BY_TRITON)
def test_triton_gemm(name):
    if name == "int8":
        a, b = a_values, b_values = torch.randint(-128, 128, (2, 64, 256), dtype=torch.int8)
        exponents = ()
    else:
        (a, b), exponents, (a_values, b_values) = zip(*(scaled_factor(name, 64, 256) for _ in "ab"), strict=True)
    c, profile = outside_gemms.by_triton(name, a, b, *exponents)
    assert torch.equal(c.double(), a_values.double() @ b_values.double().T)
    assert BY_TRITON[name] in executed_layouts(profile)


@pytest.mark.parametrize(("arch", "expected"), [("gfx90a", 0), ("gfx942", 8 * 2**-20)])
def test_only_gfx90a_flushes_subnormal_factors(arch, expected):
    a, b, c = torch.full((32, 8), 2**-20).half(), torch.ones(32, 8).half(), torch.zeros(32, 32)
    warp_gemms(arch).call("f16_32x8", a, b, c)
    assert c.unique().tolist() == [expected]
