"""The AVX-512 and AMX kernels on a processor without them: a library of its own is built on tests/cpu/software."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2"),
]

REFUSED = """
import os, torch, flash_attn
def chosen():
    return flash_attn.explain("cpu", head_dim=64).kernels[0].name
q = torch.randn(1, 50, 1, 64)
flash_attn.flash_attn_func(q, q, q)
assert chosen() == "cpu_forward_amx"  # Only a call that would use it asks.
q = q.bfloat16()
out = flash_attn.flash_attn_func(q, q, q)
assert chosen() == "cpu_forward_avx512"
os.environ["FLASH_ATTN_CPU_ISA"] = "avx512"
assert torch.equal(out, flash_attn.flash_attn_func(q, q, q))
"""


def python(*arguments, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLASH_ATTN_")}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=inherited | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder, compiler = tmp_path_factory.mktemp("software"), Path(__file__).with_name("software") / "compiler"
    python("-m", "tools.build_support", GPU_ARCHS="cpu", CXX=str(compiler), FLASH_ATTN_BUILD_DIR=str(folder))
    return str(folder / "_ops.so")


def test_the_kernels(library):
    tests = ("tests/cpu/test_cpu_kernels.py", "-k", "avx512 or amx")
    assert "skipped" not in python("-m", "pytest", "-q", *tests, FLASH_ATTN_LIBRARY=library)


def test_a_refusal_of_amx_leaves_avx512(library):
    python("-c", REFUSED, FLASH_ATTN_LIBRARY=library, SOFTWARE_AMX_REFUSED="1")
