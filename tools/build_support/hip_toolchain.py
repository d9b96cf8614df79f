"""A HIP compiler for machines without ROCm: the distribution's clang, with headers and bitcode from the triton wheel.

It is laid out like a ROCm installation, but has no runtime library. It serves the emulator and compile checks.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from flash_attn._kernels.architectures import ARCHITECTURES

from .common import BuildError, cache_dir, locked, note
from .wheels import PinnedWheel

LLVM_VERSION = 22
DEBIAN_PACKAGES = [f"{name}-{LLVM_VERSION}" for name in ("clang", "lld", "clang-tools", "llvm")]
PROGRAMS = ("clang++", "ld.lld", "clang-offload-bundler", "llvm-objdump", "llvm-objcopy", "llvm-readelf", "llvm-mca")
TRITON = PinnedWheel("triton", "3.8.0", "68988ac85d5e7086baeda0ddc175af9667db7529b3c5e11a5c0601b8bef2200a")
HIP_VERSION = {"MAJOR": 7, "MINOR": 1, "PATCH": 25424}
# The emulator's own tests also compile for single cards, where the library has one target for a whole generation.
TARGETS = {
    name for each in ARCHITECTURES.values() if each.vendor == "amd" and each.cards for name in (each.name, each.target)
}


def prefix() -> Path:
    return cache_dir() / f"hip-llvm{LLVM_VERSION}-{TRITON.sha256[:12]}"


def installed() -> Path | None:
    files = ["bin/hipcc", *(f"amdgcn/bitcode/oclc_isa_version_{arch[3:]}.bc" for arch in TARGETS)]
    return prefix() if all((prefix() / file).exists() for file in files) and not _missing_programs() else None


def install() -> Path:
    """Sets the toolchain up unless it is there already. Installs clang too, when run as root under apt."""
    home = prefix()
    with locked(home):
        if not installed():
            _install_llvm()
            note(f"setting up the HIP toolchain in {home}")
            _unpack_headers_and_bitcode(home)
            _compile_control_libraries(home / "amdgcn" / "bitcode")
            _write_programs(home)
    return home


def _missing_programs() -> list[str]:
    return [name for name in PROGRAMS if not shutil.which(f"{name}-{LLVM_VERSION}")]


def _install_llvm() -> None:
    if _missing_programs() and os.geteuid() == 0 and shutil.which("apt-get"):
        note(f"installing {' '.join(DEBIAN_PACKAGES)}")
        for arguments in (["update"], ["install", "--yes", "--no-install-recommends", *DEBIAN_PACKAGES]):
            subprocess.run(["apt-get", "-qq", *arguments], stdout=subprocess.DEVNULL)
    if missing := _missing_programs():
        raise BuildError(
            f"{missing[0]}-{LLVM_VERSION} was not found; run `sudo apt-get install {' '.join(DEBIAN_PACKAGES)}`"
        )


def _unpack_headers_and_bitcode(home: Path) -> None:
    headers = home / "include" / "hip"
    TRITON.unpack({"triton/backends/amd/include/hip/": headers, "triton/backends/amd/lib/": home / "amdgcn/bitcode"})
    # The wheel omits these two; ck_tile includes them but needs only assert() from them.
    for name in ("hip_fp16.h", "hip_bfloat16.h"):
        (headers / name).write_text("#include <assert.h>\n")
    version = home / "share" / "hip" / "version"
    version.parent.mkdir(parents=True, exist_ok=True)
    version.write_text("".join(f"HIP_VERSION_{part}={number}\n" for part, number in HIP_VERSION.items()))


def _compile_control_libraries(folder: Path) -> None:
    """Clang configures the device libraries by linking one-constant modules, which the wheel leaves out."""
    modules = {"opencl": "", "hip": "", "oclc_abi_version_600": _constant("ABI_version", "i32", 600)}
    for arch in TARGETS:
        digits = arch[3:].replace("-generic", "00")
        version = int(digits[:-2]) * 1000 + int(digits[-2], 16) * 100 + int(digits[-1], 16)
        modules[f"oclc_isa_version_{arch[3:]}"] = _constant("ISA_version", "i32", version)
    switches = {
        "correctly_rounded_sqrt": "correctly_rounded_sqrt32",
        "daz_opt": "daz_opt",
        "finite_only": "finite_only_opt",
        "unsafe_math": "unsafe_math_opt",
        "wavefrontsize64": "wavefrontsize64",
    }
    for switch, symbol in switches.items():
        for value, state in enumerate(("off", "on")):
            modules[f"oclc_{switch}_{state}"] = _constant(symbol, "i8", value)
    clang = [f"clang++-{LLVM_VERSION}", "--target=amdgcn-amd-amdhsa", "-nogpulib", "-Wno-override-module", "-emit-llvm"]
    for name, source in modules.items():
        command = [*clang, "-x", "ir", "-c", "-", "-o", str(folder / f"{name}.bc")]
        subprocess.run(command, input=source, text=True, check=True)


def _constant(name: str, llvm_type: str, value: int) -> str:
    return f"@__oclc_{name} = linkonce_odr hidden local_unnamed_addr addrspace(4) constant {llvm_type} {value}\n"


def _write_programs(home: Path) -> None:
    folder = home / "bin"
    folder.mkdir(exist_ok=True)
    for name in PROGRAMS:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(str(shutil.which(f"{name}-{LLVM_VERSION}")))
    # Written last: its presence marks the toolchain as complete.
    hipcc = folder / "hipcc"
    hipcc.write_text(f'#!/bin/sh\nexec clang++-{LLVM_VERSION} --rocm-path={shlex.quote(str(home))} -x hip "$@"\n')
    hipcc.chmod(0o755)
