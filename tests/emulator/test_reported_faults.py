"""The kernels avoid the faults that AMD has reported in its cards and its compiler, which no emulator shows."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tools.build_support import hip_toolchain
from tools.build_support.common import CSRC
from tools.build_support.composable_kernel import pinned_include_dir
from tools.emulator.amd import api
from tools.emulator.amd.faulty_forms import faulty_instructions

ARCH = os.environ.get("FLASH_ATTN_EMULATED_ARCH")


@pytest.mark.skipif(not ARCH, reason="needs tools/emulate")
def test_no_code_object_has_a_faulty_form():
    codes = api.code_objects(Path(os.environ["FLASH_ATTN_LIBRARY"]), ARCH)
    assert any("portable" in kernel.name for code in codes for kernel in api.kernels(code))
    found = {api.kernels(code)[0].name: faulty_instructions(code, ARCH) for code in codes}
    assert {name: forms for name, forms in found.items() if forms} == {}


def test_faulty_forms_are_told_from_their_twins(library):
    (code,) = api.code_objects(library("faulty_forms", "gfx950").path, "gfx950")
    found = faulty_instructions(code, "gfx950")
    assert [re.search(r"op_sel:|\], s4|v32, s4", text)[0] for text in found] == ["], s4", "v32, s4", "op_sel:"]


def test_only_one_function_issues_barriers():
    barrier = re.compile(r"block_sync_lds|s_waitcnt_barrier|amdgcn_s_barrier")
    files = [path.name for path in (CSRC / "amd").rglob("*.hpp") for _ in barrier.findall(path.read_text())]
    assert files == ["wave.hpp"]


def test_a_barrier_orders_memory_for_the_compiler():
    """Composable Kernel's does not, and newer compilers move LDS stores past it."""
    source = '#include "amd/cdna/arch.hpp"\n__global__ void kernel() { fa::cdna::lds_barrier(); }'
    command = [hip_toolchain.install() / "bin" / "hipcc", "-std=c++20", "-O1", "--offload-arch=gfx942", "-DFA_HIP"]
    command += [f"-I{CSRC}", f"-I{pinned_include_dir()}", "--cuda-device-only", "-S", "-emit-llvm", "-o", "-", "-"]
    ir = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    steps = re.findall(r"call .*(~\{memory\}|s\.waitcnt|s\.barrier)", ir)
    assert steps == ["~{memory}", "s.waitcnt", "s.barrier", "~{memory}"]
