"""RDNA's matrix and lane instructions give the right results in code that this project did not write.

Composable Kernel's warp GEMMs and stock kernels are in test_witnesses.py, beside CDNA's.
"""

import functools
import re
from pathlib import Path

import pytest
import torch

from tests.emulator.outside_gemms import needs_triton, run_triton
from tests.emulator.test_witnesses import assert_close, attention, executed_layouts
from tests.emulator.witnessed import BY_CLASSIC_CK, BY_TRITON_ON_RDNA, RDNA, WMMA
from tools.build_support.common import cache_dir, locked
from tools.build_support.composable_kernel import IN_WHEEL, WHEEL
from tools.emulator.amd import api
from tools.emulator.amd.library import Library

TRITON_TYPES = {"fp16": ("f16", torch.float16), "bf16": ("bf16", torch.bfloat16), "int8": ("i8", torch.int8)}


def exchanges(profile):
    """The DPP patterns and the instructions by which lanes have traded values."""
    text = "\n".join(line.text for line in profile.listing if line.executions)
    return set(re.findall(r"v_permlane\w+|ds_swizzle|ds_bpermute|\brow_(?!mask)\w+|quad_perm|dpp8", text))


@needs_triton
@pytest.mark.parametrize(
    ("arch", "name", "wmma", "dtype"),
    [(arch, name, *types) for arch in RDNA for name, types in TRITON_TYPES.items()]
    + [("gfx1201", "e4m3", "fp8", torch.float8_e4m3fn)],
    ids=str,
)
def test_triton_gemm(arch, name, wmma, dtype):
    a, b = torch.randint(-128, 128, (2, 64, 64)).to(dtype)  # Their products sum exactly in fp32.
    c = torch.zeros(64, 64, dtype=torch.int32 if name == "int8" else torch.float32)
    profile = run_triton("triton_rdna", f"{arch}-{name}", (a, b, c), c)
    assert torch.equal(c.double(), a.double() @ b.double().T)
    assert WMMA[wmma] in executed_layouts(profile)


@needs_triton
@pytest.mark.parametrize("arch", RDNA)
def test_triton_attention(arch):
    """One product's result is the next one's factor."""
    q, k, v = torch.randn(3, 64, 64).bfloat16()
    out = torch.zeros(64, 64)
    profile = run_triton("triton_rdna", f"{arch}-attention", (q, k, v, out), out)
    assert_close(out, attention(q, k, v)[0], torch.bfloat16)
    assert executed_layouts(profile) == {WMMA["bf16"], *BY_TRITON_ON_RDNA}


@needs_triton
@pytest.mark.parametrize(
    ("arch", "expected"),
    [(arch, {"ds_bpermute", "row_shr", "row_xmask", "v_permlanex16_b32"}) for arch in RDNA]
    + [("gfx942", {"ds_bpermute", "quad_perm", "row_bcast", "row_half_mirror", "row_ror", "row_shr"})],
)
def test_triton_reductions(arch, expected):
    """Triton uses some DPP patterns only on CDNA. Those that RDNA has too mean the same there."""
    values, out = torch.randint(-(2**20), 2**20, (2, 64, 64), dtype=torch.int32)
    groups = sum(values.view(64, -1, size).sum(2).repeat_interleave(size, 1) for size in (4, 16, 32))
    profile = run_triton("triton_rdna", f"{arch}-sums", (values, out), out)
    assert torch.equal(out.long(), values.sum(1, keepdim=True) + values.amax(0) + values.cumsum(1) + groups)
    assert exchanges(profile) == expected


@pytest.mark.parametrize("arch", RDNA)
def test_device_library_reductions(library, arch):
    values, out = torch.randint(-(2**20), 2**20, (32,), dtype=torch.int32), torch.zeros(3, 32, dtype=torch.int32)
    with api.recording() as profiles:
        library("rdna", arch).call("library_sums", values, out, 0)
    assert out.tolist() == [[values.sum()] * 32, values.cumsum(0).tolist(), (values.cumsum(0) - values).tolist()]
    assert exchanges(profiles[0]) == {"row_share", "row_shl", "row_shr", "v_permlanex16_b32"}


@functools.cache
def classic_ck(arch):
    headers = cache_dir() / f"classic-ck-{WHEEL.sha256[:12]}" / "ck"
    with locked(headers.parent):
        if not (headers / "config.h").exists():
            WHEEL.unpack({f"{IN_WHEEL}/include/ck/": headers})
            (headers / "config.h").touch()  # Its own build writes this, to choose among its library's instances.
    source = Path(__file__).parent / "kernels" / "classic_ck.hip"
    return Library(arch, [source], [f"-I{headers.parent}", "-DNDEBUG", "-w"])


@pytest.mark.parametrize(("width", "dtype"), [("b128", torch.int16), ("b64", torch.uint8)])
def test_transposing_load(width, dtype):
    matrix, transposed = torch.arange(256).view(16, 16).to(dtype), torch.zeros(16, 16, dtype=dtype)
    with api.recording() as profiles:
        classic_ck("gfx1201").call(f"transpose_{width}", matrix, transposed)
    assert torch.equal(transposed, matrix.T)
    assert executed_layouts(profiles[0]) == {f"global_load_tr_{width}"} <= BY_CLASSIC_CK


def test_dpp8_products():
    a, b = torch.randint(-100, 100, (2, 4, 8, 2)).half()
    c = torch.zeros(4, 8, 8)
    with api.recording() as profiles:
        classic_ck("gfx1201").call("products", a, b, c)
    assert torch.equal(c, b.float() @ a.float().mT)
    assert exchanges(profiles[0]) == {"dpp8"}


def test_rows_reordered_for_wmma():
    a, b = torch.randint(-100, 100, (2, 16, 16)).half()
    c = torch.zeros(16, 16)
    with api.recording() as profiles:
        classic_ck("gfx1100").call("reordered", a, b, c)
    assert torch.equal(c, a.float() @ b.float().T)
    assert exchanges(profiles[0]) == {"v_permlane16_b32", "v_permlanex16_b32"}
