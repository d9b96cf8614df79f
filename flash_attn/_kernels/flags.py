"""The compilers' flags, for the build and for the kernels that are compiled on demand."""

import functools
import os
import subprocess
from pathlib import Path

from .manifest import Instance
from .toolkits import Toolkit

# Sources and headers are reached through links in the build folder. ccache then sees the same command from every folder
# and checkout, and odd characters in a path reach neither nvcc's shell nor ninja's reader of dependency files.
SOURCES = Path("csrc")
HIPIFIED = Path("hipified")
CK = Path("ck")
# By this name a library that is compiled on demand finds the loaded op library, wherever that lies.
SONAME = "libflash_attn_ops.so"

COMMON_FLAGS = ["-O3", "-DNDEBUG"]
HOST_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wno-psabi", f"-I{SOURCES}"]
# ROCm has a ck_tile of its own among its system headers: -I puts ours ahead of it.
HIP_FLAGS = [f"-I{CK}", "--system-header-prefix=ck_tile/", "-Rpass-analysis=kernel-resource-usage", f"-I{HIPIFIED}"]
# The kernels are tuned for accumulators in VGPRs, where clang 22 puts them. Unless told so, ROCm 7.2 keeps them in
# AGPRs, copies them at every use, and spills at head size 256. ROCm 7.0 does not have the option.
MFMA_IN_VGPRS = ("-mllvm", "-amdgpu-mfma-vgpr-form")
# gfx950 executes one form of v_pk_fma_f32 wrongly. The portable kernels are bound by memory, and need no packed fp32.
NO_PACKED_FP32 = ["-Xclang", "-target-feature", "-Xclang", "-packed-fp32-ops"]


def instance_flags(toolkit: Toolkit, instance: Instance) -> list[str]:
    in_vgprs = instance.family == "cdna" and _hipcc_accepts(toolkit.compiler, *MFMA_IN_VGPRS)
    return [*_device_flags(toolkit), *(MFMA_IN_VGPRS if in_vgprs else ()), *instance.compiler_flags]


def portable_flags(toolkit: Toolkit) -> list[str]:
    return [*_device_flags(toolkit), *(NO_PACKED_FP32 if toolkit.vendor == "hip" else [])]


def _device_flags(toolkit: Toolkit) -> list[str]:
    return [*COMMON_FLAGS, *toolkit.device_flags, *(HIP_FLAGS if toolkit.vendor == "hip" else []), f"-I{SOURCES}"]


@functools.cache
def _hipcc_accepts(hipcc: Path, *flags: str) -> bool:
    empty_file = ["--offload-arch=gfx942", "--cuda-device-only", "-nogpuinc", "-nogpulib", "-x", "hip", os.devnull]
    return subprocess.run([hipcc, *flags, *empty_file, "-S", "-o", os.devnull], capture_output=True).returncode == 0
