"""Writes the ninja graph.

The graph that `cpp_extension` writes has one set of flags per compiler and follows no headers under hipcc. Here each
instance is compiled for its own architecture and each CPU file for its own instruction set.
"""

import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from flash_attn._kernels.flags import (
    CK,
    COMMON_FLAGS,
    HIPIFIED,
    HOST_FLAGS,
    SONAME,
    SOURCES,
    instance_flags,
    portable_flags,
)
from flash_attn._kernels.manifest import Instance
from flash_attn._kernels.toolkits import Toolkit, find_host_compiler
from flash_attn._kernels.torch_setup import STABLE_ABI_TARGET, TorchSetup

from . import composable_kernel
from .common import CSRC
from .ninja_graph import NinjaGraph, Words
from .targets import Targets
from .units import Unit, units_of

LIBRARY = "_ops.so"
GENERATED = Path("generated")
HIP_DEVICE_ONLY = ["--cuda-device-only", "--no-gpu-bundle-output", "-c"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512_BF16 = [*AVX512, "-mavx512bf16"]
AMX = [*AVX512_BF16, "-mamx-tile", "-mamx-bf16"]
# Narrowest first: of several copies of an inline function the linker keeps the first, which must run everywhere.
ISA_FLAGS = {
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512bf16": AVX512_BF16,
    "amx": AMX,
}

# A device compiler's report of registers and spills goes to a log beside its output; warnings are shown as well.
DEVICE_COMMAND = (
    "$launcher $device_compiler $flags $depend $in -o $out 2> $out.log "
    "&& { grep -E 'warning|Performance Loss' $out.log || true; } || { cat $out.log; false; }"
)


def object_path(unit: Unit) -> Path:
    return Path("objects") / f"{unit.name}.o"


def source_path(code: Instance | Unit) -> Path:
    return GENERATED / f"{code.name}.cu"


def code_path(instance: Instance, vendor: str) -> Path:
    return Path("code") / f"{instance.name}.{'hsaco' if vendor == 'hip' else 'cubin'}"


def links(torch: TorchSetup, toolkit: Toolkit | None) -> dict[str, Path]:
    """What each link in the build folder must point to."""
    ck = {str(CK): composable_kernel.include_dir()} if toolkit and toolkit.vendor == "hip" else {}
    return {str(SOURCES): CSRC, "torch": Path(torch.include_dir), **ck}


def render(torch: TorchSetup, targets: Targets, toolkit: Toolkit | None, instances: Sequence[Instance]) -> "Graph":
    graph = Graph(
        # ccache takes -gencode for a debug option, and would then hash the build folder's name.
        launcher=["env", "CCACHE_DEPEND=1", "CCACHE_NOHASHDIR=1", "ccache"] if shutil.which("ccache") else [],
        cxx=find_host_compiler(),
        device_compiler=[toolkit.compiler] if toolkit else [],
    )
    graph.rule("host", "$launcher $cxx $flags -MD -MF $out.d -c $in -o $out", "$label", follows_headers=True)
    graph.rule("device", DEVICE_COMMAND, "$label", follows_headers=True)
    graph.rule("link", "$cxx -shared $in -o $out $flags", "link $out")
    objects = _add_host_files(graph, toolkit)
    if toolkit:
        objects += _add_device_files(graph, toolkit, targets, instances)
    graph.add("link", Path(LIBRARY), objects, _link_flags(torch, toolkit))
    return graph


class Graph(NinjaGraph):
    def add(self, rule: str, output: Path, inputs: Words, flags: Words, **variables: Words) -> Path:
        self.build(rule, output, inputs, flags=flags, label=["/".join(output.with_suffix("").parts[1:])], **variables)
        return output

    def add_device(self, output: Path, inputs: Words, flags: Words) -> Path:
        return self.add("device", output, inputs, flags, depend=["-MD", "-MF", f"{output}.d"])

    def add_hip_device_only(self, output: Path, inputs: Words, flags: Words) -> Path:
        """With no host pass, clang's driver ignores -MD: this asks its front end."""
        front_end = ["-dependency-file", f"{output}.d", "-MT", str(output), "-sys-header-deps"]
        depend = [word for argument in front_end for word in ("-Xclang", argument)]
        return self.add("device", output, inputs, flags, depend=depend, launcher=[])


def _add_host_files(graph: Graph, toolkit: Toolkit | None) -> list[Path]:
    common = [*COMMON_FLAGS, *HOST_FLAGS, f"-DTORCH_TARGET_VERSION={STABLE_ABI_TARGET}", "-isystem", "torch"]
    # Host files only check and plan: a lower level of optimisation compiles torch's headers sooner.
    host = [*common, "-O2", f"-I{GENERATED}", *(toolkit.host_flags if toolkit else [])]
    files = [(path, host) for path in _sources("host/**/*.cpp")]
    cpu_files = _sources("cpu/**/*.cpp")
    files += [(path, common) for path in cpu_files if not path.stem.endswith(tuple(f"_{isa}" for isa in ISA_FLAGS))]
    if platform.machine() == "x86_64":
        # Without its flags, the AMX file defines no kernels.
        for isa, flags in (ISA_FLAGS if _compiler_has_amx() else {**ISA_FLAGS, "amx": []}).items():
            files += [(path, common + flags) for path in cpu_files if path.stem.endswith(f"_{isa}")]
    return [graph.add("host", _object_for(path), [path], flags) for path, flags in files]


def _compiler_has_amx() -> bool:
    """It takes g++ 11 and binutils 2.36."""
    command = [*find_host_compiler(), *AMX, "-x", "c++", "-c", "-", "-o", os.devnull]
    return subprocess.run(command, input=b'asm("tilerelease");', capture_output=True, check=False).returncode == 0


def portable_sources(toolkit: Toolkit) -> list[Path]:
    sources = _sources("portable/**/*.cu")
    return [HIPIFIED / path.relative_to(SOURCES) for path in sources] if toolkit.vendor == "hip" else sources


def _add_device_files(graph: Graph, toolkit: Toolkit, targets: Targets, instances: Sequence[Instance]) -> list[Path]:
    objects = []
    for unit in units_of(instances):
        flags = [*instance_flags(toolkit, unit.first), *toolkit.arch_flags([unit.first.arch], targets.cards), "-c"]
        objects.append(graph.add_device(object_path(unit), [source_path(unit)], flags))
    for instance in instances:
        flags, arch = instance_flags(toolkit, instance), toolkit.arch_flags([instance.arch], targets.cards)
        sources, code = [source_path(instance)], code_path(instance, toolkit.vendor)
        if toolkit.vendor == "hip":
            graph.add_hip_device_only(code, sources, [*flags, *arch, *HIP_DEVICE_ONLY])
        else:
            graph.add_device(code, sources, [*flags, arch[0], "-cubin"])
    # An sm89 card would take sm86's machine code, whose quantizer is empty, rather than its own PTX.
    flags = [*portable_flags(toolkit), *toolkit.arch_flags(targets.archs, (*targets.archs, *targets.cards)), "-c"]
    return objects + [graph.add_device(_object_for(path), [path], flags) for path in portable_sources(toolkit)]


def _sources(pattern: str) -> list[Path]:
    return sorted(SOURCES / path.relative_to(CSRC) for path in CSRC.glob(pattern))


def _object_for(source: Path) -> Path:
    return Path("objects", *source.parts[1:]).with_suffix(".o")


def _link_flags(torch: TorchSetup, toolkit: Toolkit | None) -> list[str]:
    flags = ["-pthread", f"-Wl,-soname,{SONAME}", "-Wl,--exclude-libs,ALL", *(toolkit.link_flags if toolkit else [])]
    # libtorch pulls in a GPU build's stream functions, which the library references weakly.
    flags += [*(f"-L{folder}" for folder in torch.library_dirs), "-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu"]
    if toolkit is None or toolkit.links_runtime:
        flags.append("-Wl,--no-undefined")
    return flags
