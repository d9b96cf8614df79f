"""Builds a miniature project with the real build code, in a folder whose name a shell would trip over."""

import os
import pickle
import re
import shutil
import subprocess
import sys

import pytest

from flash_attn._kernels.manifest import Instance
from tools.build_support import composable_kernel, hip_toolchain
from tools.build_support.common import ROOT
from tools.build_support.wheel_check import missing_instances, unstable_symbols

LAUNCHER = """\
#pragma once
#include "core/value.h"
#ifdef FA_HIP
#include <hip/hip_runtime.h>
#endif
namespace fa::FAMILY {
template <class Config> __global__ void kernel(int* out) { *out = Config::kHeadDim * Config::kNumWarps + kValue; }
template <class Config> void launch_forward() { kernel<Config><<<1, 1>>>(nullptr); }
}
"""
FILES = {
    "csrc/core/value.h": "#pragma once\nconstexpr int kValue = 1;\n"
    "namespace fa { enum class DType { kBf16 }; enum class Scheme { kExact }; }\n",
    "csrc/core/variant/features.h": "#pragma once\nnamespace fa { using Features = unsigned; }\n",
    "csrc/host/registry.h": "#define FA_REGISTER_KERNEL(name, launcher) void (*name)() = launcher;\n",
    "csrc/host/plain.cpp": "int plain() { return 0; }\n",
    "csrc/cpu/reader.cpp": '#include "core/value.h"\nint reader() { return kValue; }\n',
    "csrc/amd/cdna/forward/kernel.hpp": LAUNCHER.replace("FAMILY", "cdna"),
    "csrc/nvidia/sm80/forward/kernel.cuh": LAUNCHER.replace("FAMILY", "sm80"),
}
NO_HIP = pytest.mark.skipif(not hip_toolchain.installed(), reason="no HIP toolchain; run tools/toolchain")
NO_NVCC = pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "it's a; folder"
    for package in ("tools/build_support", "flash_attn/_kernels"):
        shutil.copytree(ROOT / package, root / package)
    shutil.copytree(ROOT / "third_party", root / "third_party", ignore=shutil.ignore_patterns("include"))
    shutil.copy(ROOT / "tools/__init__.py", root / "tools")
    for module in (root / "flash_attn/_kernels/manifest").glob("*.py"):
        if "\ndef instances(" in module.read_text():
            module.unlink()
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("arch", "family"), [pytest.param("gfx942", "cdna", marks=NO_HIP), pytest.param("sm80", "sm80", marks=NO_NVCC)]
)
def test_only_what_changed_is_compiled(project, arch, family):
    small, large = (
        Instance(arch, family, "forward", "bf16", size, 64, 64, options={"num_warps": 4}) for size in (32, 64)
    )
    (project / "flash_attn/_kernels/manifest/tiny.py").write_text(
        f"import pickle\ndef instances(): return pickle.loads({pickle.dumps([small, large])!r})\n"
    )
    settings = {"GPU_ARCHS": arch, "CCACHE_DISABLE": "1"}
    if family == "cdna":
        settings["CK_DIR"] = str(composable_kernel.include_dir().parent)

    def compiled(pattern):
        environment = os.environ | settings | {"FLASH_ATTN_KERNELS": pattern}
        command = [sys.executable, "-m", "tools.build_support"]
        result = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return set(re.findall(r"^\[\d+/\d+\] (\S+)$", result.stdout, re.MULTILINE))

    library = project / "flash_attn/_ops.so"
    assert compiled("d32") == {"host/plain", "cpu/reader", small.name}
    assert missing_instances(library.read_bytes(), [small, large], [arch]) == [
        f"{large.name} has no machine code for {arch}"
    ]
    assert compiled("d32") == set()
    assert compiled("") == {f"{small.name}_and_1_more" if family == "cdna" else large.name}  # AMD's share a file.
    assert missing_instances(library.read_bytes(), [small, large], [arch]) == []
    header = project / "csrc/core/value.h"
    header.write_text(header.read_text().replace("= 1", "= 2"))
    assert compiled("d64") == {"cpu/reader", large.name}
    assert unstable_symbols(library) == []
