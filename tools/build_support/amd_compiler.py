"""The AMD kernels as ROCm 7.2's own code generator compiles them, with the flags of the real build."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from flash_attn._kernels.architectures import ARCHITECTURES

from . import amd_llvm, hip_toolchain, ninja_file
from .builder import Build
from .common import ROOT, BuildError

FOLDER = Path("amd_llvm")
UNOPTIMISED_IR = ["--cuda-device-only", "-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes"]
FIELDS = {
    "vgprs": "vgpr_count",
    "scratch": "private_segment_fixed_size",
    "vgpr_spills": "vgpr_spill_count",
    "sgpr_spills": "sgpr_spill_count",
}


@dataclass(frozen=True)
class CodeObject:
    arch: str
    path: Path

    def resources(self) -> dict[str, dict[str, int]]:
        """A record for each kernel function, by its symbol."""
        command = [str(hip_toolchain.prefix() / "bin" / "llvm-readelf"), "--notes", str(self.path)]
        notes = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        columns = [map(int, re.findall(rf"\.{field}: +(\d+)", notes)) for field in FIELDS.values()]
        records = [dict(zip(FIELDS, row, strict=True)) for row in zip(*columns, strict=True)]
        return dict(zip(re.findall(r"\.symbol: +(\S+)", notes), records, strict=True))


def compile_as_rocm(build: Build) -> list[CodeObject]:
    """FLASH_ATTN_KERNELS also chooses among the portable kernels' files, by names such as `gfx950_portable_rows`."""
    toolkit, tools = build.toolkit, hip_toolchain.prefix() / "bin"
    if toolkit is None or toolkit.compiler != tools / "hipcc":
        raise BuildError(f"this needs AMD targets in GPU_ARCHS, and ROCM_HOME={tools.parent} from `tools/toolchain`")
    files = [
        (unit.name, unit.first.arch, ninja_file.source_path(unit), ninja_file.instance_flags(toolkit, unit.first))
        for unit in build.units
    ]
    for arch, source in product(build.targets.archs, ninja_file.portable_sources(toolkit)):
        name = "_".join([arch, *source.with_suffix("").parts[1:]])
        if re.search(os.environ.get("FLASH_ATTN_KERNELS", ""), name):
            files.append((name, arch, source, ninja_file.portable_flags(toolkit)))

    amd_llvm.library()
    program = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", amd_llvm.__name__]
    build.graph.rule(
        "amd_llvm", "$program $in $out.o $flags && $linker -shared $out.o -o $out", "$label, by AMD's LLVM"
    )
    outputs = {}
    for name, arch, source, flags in files:
        to_ir = [*flags, *toolkit.arch_flags([arch]), *UNOPTIMISED_IR]
        ir = build.graph.add_hip_device_only(FOLDER / f"{name}.ll", [source], to_ir)
        target = ARCHITECTURES[arch].target
        tool_paths = {"program": program, "linker": [str(tools / "ld.lld")]}
        outputs[build.graph.add("amd_llvm", FOLDER / f"{name}.hsaco", [ir], [target, *flags], **tool_paths)] = arch
    paths = build.make_files(list(outputs), with_portable=len(files) > len(build.units))
    return list(map(CodeObject, outputs.values(), paths))
