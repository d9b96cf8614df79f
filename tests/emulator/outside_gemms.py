"""Runs products below 16 bits that others wrote for gfx950: AMD's assembly, and what Triton's compiler makes.

Each takes a and the transpose of b as contiguous bytes, with an E8M0 exponent for every 32 terms where scaled.
"""

import hashlib
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tools.build_support.common import cache_dir, locked
from tools.build_support.composable_kernel import baselines
from tools.build_support.hip_toolchain import TRITON
from tools.emulator.amd import api

needs_triton = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pinned Triton needs Python 3.11")


def by_assembly(a, b, a_exponents, b_exponents):
    """E2M1, for 32 rows of a and 128 of b, with a multiple of 256 terms. The product comes as bf16."""

    def in_tiles(exponents):
        rows, columns = exponents.shape
        return exponents.view(rows // 32, 2, 16, columns // 8, 2, 4).permute(0, 3, 5, 2, 4, 1).contiguous()

    terms = 2 * a.shape[1]
    inputs = a, b.view(-1, 16, terms // 32, 16).transpose(1, 2).contiguous(), *map(in_tiles, (a_exponents, b_exponents))
    c = torch.full((len(a), len(b)), torch.nan, dtype=torch.bfloat16)
    one = int.from_bytes(struct.pack("<f", 1), "little")
    # The fields of `KernelArgs` in asm_gemm_a4w4.cu, each in a slot of 16 bytes.
    fields = [c.data_ptr(), 0, inputs[0].data_ptr(), inputs[1].data_ptr(), one, 0]
    fields += [0, 0, len(b), 0, terms, 0, terms, 0, *c.shape, terms]
    fields += [inputs[2].data_ptr(), inputs[3].data_ptr(), terms // 32, 0, terms // 32, 0, 0]
    code = baselines() / "hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128.co"
    return c, _run(code, b"".join(field.to_bytes(16, "little") for field in fields), inputs, c)


def by_triton(name, a, b, *exponents):
    """For 64 rows of each, with 256 terms."""
    c = torch.zeros(64, 64, dtype=torch.float32 if exponents else torch.int32)
    return c, run_triton("triton_gemms", name, (a, b, c, *exponents), c)


def run_triton(source, name, tensors, output):
    """Runs one block of a kernel that kernels/<source>.py writes."""
    pointers = [tensor.data_ptr() for tensor in tensors] + [0, 0]  # It adds two for scratch memory.
    arguments = struct.pack(f"<{len(pointers)}Q", *pointers)
    return _run(_triton_code(source) / f"{name}.co", arguments, tensors, output, lds_bytes=16384)


def _run(path, arguments, inputs, output, lds_bytes=0):
    code = path.read_bytes()
    (kernel,) = api.kernels(code)
    options = {"reads": inputs, "writes": (output,), "lds_bytes": lds_bytes, "profile": True}
    return api.run(code, kernel.name, (1,), (kernel.max_threads,), arguments, **options)


def _triton_code(name):
    """The compiler fills half a gigabyte, so only what it makes is kept."""
    source = Path(__file__).parent / "kernels" / f"{name}.py"
    digest = hashlib.sha256(TRITON.sha256.encode() + source.read_bytes()).hexdigest()
    folder = cache_dir() / "emulated" / f"{name}-{digest[:12]}"
    with locked(folder):
        if not (folder / "complete").exists():
            with tempfile.TemporaryDirectory(dir=folder) as unpacked:
                TRITON.unpack({"": Path(unpacked)})
                environment = os.environ | {"PYTHONPATH": unpacked, "TRITON_HOME": unpacked}
                subprocess.run([sys.executable, source, folder], env=environment, check=True)
            (folder / "complete").touch()
    return folder
