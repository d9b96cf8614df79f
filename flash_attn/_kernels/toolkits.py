"""Finds the host compiler and the GPU toolkit, and says which flags they take."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .architectures import ARCHITECTURES, OTHER_NVIDIA
from .settings import BuildError, switched_on
from .torch_setup import TorchSetup

OLDEST_CUDA, BLACKWELL_CUDA = (12, 4), (12, 8)
SYSTEM_CUDA, SYSTEM_ROCM = Path("/usr/local/cuda"), Path("/opt/rocm")
_CPU_ALONE = "or set GPU_ARCHS=cpu to build for the CPU alone"


@dataclass(frozen=True)
class Toolkit:
    vendor: str
    version: str
    compiler: Path
    host_flags: list[str]  # For host files that call the runtime.
    device_flags: list[str]
    link_flags: list[str]
    links_runtime: bool = True
    ptx_only: bool = False

    def arch_flags(self, archs: Sequence[str], cards: Sequence[str] = ()) -> list[str]:
        """Compiles a source as written for `archs`, into machine code for those of `cards` that run one of them.

        Without `cards`, the machine code is for `archs` themselves.
        """
        if self.vendor == "hip":
            return [f"--offload-arch={ARCHITECTURES[arch].target}" for arch in archs]
        if self.ptx_only:
            return [*(_gencode(arch, f"compute_{_ptx_number(arch)}") for arch in archs), "--no-compress"]
        if switched_on("FLASH_ATTN_AMPERE_ON_HOPPER"):  # A file can hold only one image for sm_90.
            return [_gencode(max(archs), "sm_90a" if max(archs) == "sm90" else "sm_90")]
        flags = []
        for card in (ARCHITECTURES[name] for name in cards or archs):
            source = next((arch for arch in card.lineage() if arch in archs), None)
            # An older nvcc does not know Blackwell, which must then make do with PTX.
            too_new = int(card.target[2:]) >= 100 and tuple(map(int, self.version.split("."))) < BLACKWELL_CUDA
            if source and not too_new:
                flags.append(_gencode(source, f"sm_{_ptx_number(card.target)}"))
        # The driver compiles PTX for the cards that a build did not name.
        fallbacks = {OTHER_NVIDIA, *(each.fallback for each in ARCHITECTURES.values())}
        flags += [_gencode(arch, f"compute_{_ptx_number(arch)}") for arch in archs if arch in fallbacks]
        return list(dict.fromkeys(flags))


def _ptx_number(arch: str) -> str:
    """wgmma exists only in the variant of sm90 that no later card can run."""
    return "90a" if arch == "sm90" else arch.removeprefix("sm")


def _gencode(arch: str, code: str) -> str:
    return f"-gencode=arch=compute_{_ptx_number(arch)},code={code}"


def find_host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise BuildError(f"the C++ compiler {command[0]!r} was not found; install g++, or name another in CXX")
    return command


def find_cuda() -> Toolkit:
    """FLASH_ATTN_CUDA_STAND_IN names the PTX emulator's runtime, which takes the place of CUDA's."""
    home = _cuda_home()
    # conda keeps the headers and libraries under targets/, and Debian its libraries under a triple.
    header = _first(home, "include/cuda_runtime_api.h", "targets/*/include/cuda_runtime_api.h")
    runtime = _first(home, *(f"{folder}/libcudart_static.a" for folder in ("lib64", "targets/*/lib", "lib", "lib/*")))
    if header is None or runtime is None:
        raise BuildError(
            f"{home} has nvcc but no {'libcudart_static.a' if header else 'cuda_runtime_api.h'}. Complete the toolkit "
            "(conda install cuda-cudart-dev cuda-cudart-static), or set CUDA_HOME to another"
        )
    number = _defined_number(header, "CUDART_VERSION")
    version = (number // 1000, number % 1000 // 10)
    if version < OLDEST_CUDA:
        raise BuildError(f"{home} holds CUDA {version[0]}.{version[1]}; set CUDA_HOME to version 12.4 or later")
    compiler = find_host_compiler()[-1:] if os.environ.get("CXX") else []
    # A static runtime ties the library to no CUDA release of torch's; it finds the driver when first used.
    link_flags = [f"-L{runtime.parent}", "-lcudart_static", "-ldl", "-lrt"]
    if stand_in := os.environ.get("FLASH_ATTN_CUDA_STAND_IN"):
        link_flags = [stand_in, f"-Wl,-rpath,{Path(stand_in).parent}"]
    return Toolkit(
        vendor="cuda",
        version=f"{version[0]}.{version[1]}",
        compiler=home / "bin" / "nvcc",
        host_flags=["-DFA_CUDA", f"-I{header.parent}"],
        device_flags=[
            *("-DFA_CUDA", "-std=c++17", "--expt-relaxed-constexpr", "-Xptxas=-v"),
            *("-Xcompiler=-fPIC", "-Xcompiler=-fvisibility=hidden", *(f"-ccbin={name}" for name in compiler)),
        ],
        link_flags=link_flags,
        ptx_only=bool(stand_in),
    )


def _cuda_home() -> Path:
    if named := _named_home(("CUDA_HOME", "CUDA_PATH"), ["bin/nvcc"]):
        return named
    for home in [*_home_of("nvcc"), SYSTEM_CUDA, *_in_python("nvidia/cu13")]:
        # An nvcc with neither of these near it is a script that calls the real one.
        if (home / "bin/nvcc").exists() and _first(home, "bin/nvcc.profile", "include/cuda_runtime_api.h"):
            return home
    raise BuildError(f"nvcc was not found. Install the CUDA toolkit and set CUDA_HOME to it, {_CPU_ALONE}")


def find_hip(torch: TorchSetup, own: Path | None = None) -> Toolkit:
    """`own` is the last resort: a compiler without ROCm, and so without a runtime."""
    home = _rocm_home(torch, own)
    runtime = find_hip_runtime([*map(Path, torch.library_dirs), home / "lib", home / "lib64"])
    if runtime is None and home != own:
        raise BuildError(f"neither torch nor {home} has libamdhip64.so; name it in FLASH_ATTN_HIP_RUNTIME")
    # Only a runtime named by hand gets a search path: otherwise the library binds to the one that torch has loaded.
    search = [f"-Wl,-rpath,{runtime.parent}"] if runtime and os.environ.get("FLASH_ATTN_HIP_RUNTIME") else []
    # Ahead of a distribution's own HIP headers. Naming /usr/include so would break the C++ library's #include_next.
    headers = [] if home.resolve() == Path("/usr") else ["-isystem", str(home / "include")]
    device_flags = ["-DFA_HIP", "-std=c++20", *torch.hip_flags, "-fvisibility=hidden", "-fno-gpu-rdc"]
    # ROCm's Python packages lack the link through which clang finds the device libraries.
    bitcode = home / "lib/llvm/amdgcn/bitcode"
    if bitcode.is_dir() and not (home / "amdgcn").exists():
        device_flags += [f"--rocm-path={home}", f"--rocm-device-lib-path={bitcode}"]
    return Toolkit(
        vendor="hip",
        version=_hip_version(home),
        compiler=home / "bin" / "hipcc",
        host_flags=["-DFA_HIP", *torch.hip_flags, *headers],
        device_flags=device_flags,
        link_flags=[f"-L{runtime.parent}", f"-l:{runtime.name}", *search] if runtime else [],
        links_runtime=runtime is not None,
    )


def _rocm_home(torch: TorchSetup, own: Path | None) -> Path:
    files = ("bin/hipcc", "include/hip/hip_version.h")
    named = _named_home(("ROCM_HOME", "ROCM_PATH"), files)
    # pip's ROCm comes first, since torch then runs on it. The hipcc that it puts on PATH is only a launcher.
    guesses = [*_in_python("_rocm_sdk_devel"), *_in_python("_rocm_sdk_core"), *_home_of("hipcc"), SYSTEM_ROCM]
    homes = [named] if named else [home for home in guesses if all((home / file).exists() for file in files)]
    # Each major release has its own runtime library, in which the other's streams mean nothing.
    major = torch.hip_version and torch.hip_version.split(".")[0]
    for home in homes:
        if not major or _hip_version(home).split(".")[0] == major:
            return home
    if homes:
        raise BuildError(
            f"{homes[0]} holds ROCm {_hip_version(homes[0])}, but torch {torch.version} uses ROCm {torch.hip_version}. "
            f"Install ROCm {major} and set ROCM_HOME to it, or install a torch for ROCm {_hip_version(homes[0])}"
        )
    if own:
        return own
    raise BuildError(
        f"hipcc was not found. Install ROCm and set ROCM_HOME to it, {_CPU_ALONE}. For the emulator, `tools/toolchain` "
        "sets up a compiler without ROCm"
    )


def _hip_version(home: Path) -> str:
    header = home / "include/hip/hip_version.h"
    return ".".join(str(_defined_number(header, f"HIP_VERSION_{part}")) for part in ("MAJOR", "MINOR"))


def find_hip_runtime(folders: Sequence[Path]) -> Path | None:
    if named := os.environ.get("FLASH_ATTN_HIP_RUNTIME"):
        if not Path(named).is_file():
            raise BuildError(f"FLASH_ATTN_HIP_RUNTIME={named} is not a file")
        return Path(named).absolute()
    for folder in folders:
        # ROCm's Python packages have no unversioned link, and may keep an older runtime beside the current one.
        versioned = sorted(
            folder.glob("libamdhip64.so.*"), key=lambda path: list(map(int, re.findall(r"\d+", path.name)))
        )
        for path in (folder / "libamdhip64.so", *versioned[-1:]):
            if path.exists():
                return path
    return None


def _named_home(variables: Iterable[str], files: Sequence[str]) -> Path | None:
    for variable in variables:
        if named := os.environ.get(variable):
            if missing := [file for file in files if not Path(named, file).exists()]:
                raise BuildError(f"{variable}={named} has no {missing[0]}; correct it or unset it")
            return Path(named).absolute()
    return None


def _home_of(program: str) -> list[Path]:
    path = shutil.which(program)
    return [Path(path).resolve().parents[1]] if path else []


def _in_python(folder: str) -> list[Path]:
    return [Path(entry, folder).absolute() for entry in sys.path if entry]


def _first(home: Path, *patterns: str) -> Path | None:
    return next((path for pattern in patterns for path in sorted(home.glob(pattern))), None)


def _defined_number(header: Path, macro: str) -> int:
    match = re.search(rf"#\s*define\s+{macro}\s+(\d+)", header.read_text(errors="replace"))
    if match is None:
        raise BuildError(f"{header} does not define {macro}")
    return int(match[1])
