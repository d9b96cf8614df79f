"""Builds an emulator as a stand-in GPU runtime, and the op library against it."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from flash_attn._kernels.architectures import ARCHITECTURES

from .common import ROOT, BuildError, job_count
from .ninja_graph import NinjaGraph, Words


def core_flags() -> list[str]:
    """Signed overflow wraps and floats round after each step, as on the device."""
    flags = ["-O2", "-march=native", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
    return [*flags, "-fno-strict-aliasing", "-fno-semantic-interposition", f"-DHOST_CPU_{_cpu_fingerprint()}"]


class Graph:
    """A ninja graph in a folder that the caller has locked."""

    def __init__(self, folder: Path, compiler: Words) -> None:
        self.folder = folder
        self._graph = NinjaGraph(compiler=compiler, folder=[folder.name])
        compile_ = "$compiler $flags -MD -MF $out.d -c $in -o $out"
        self._graph.rule("compile", compile_, "$folder/$out", follows_headers=True)
        self._graph.rule("link", "$compiler -shared $in $flags -o $out.partial && mv $out.partial $out", "$folder/$out")

    def add(self, rule: str, output: str, inputs: Words, flags: Words) -> str:
        self._graph.build(rule, output, inputs, flags=flags)
        return output

    def make(self, target: str) -> Path:
        if not self._graph.run(self.folder, "--quiet", f"-j{job_count()}", target, stdout=2):
            raise BuildError("the emulator did not compile; the compiler's message is above")
        return self.folder / target


def library_environment(arch: str, runtime_setting: Mapping[str, str]) -> dict[str, str]:
    """Builds the op library for `arch`, and returns the environment in which `flash_attn` uses it."""
    environment = dict(os.environ)
    own = ARCHITECTURES[arch].lineage()[0]  # The cards of one Radeon generation share a library.
    folder = Path(environment.get("FLASH_ATTN_BUILD_DIR") or ROOT / "build" / f"emulated-{own}").absolute()
    settings = {"GPU_ARCHS": arch, "FLASH_ATTN_BUILD_DIR": str(folder), **runtime_setting}
    command = [sys.executable, "-m", "tools.build_support"]
    if subprocess.run(command, cwd=ROOT, env=environment | settings, stdout=2).returncode:
        raise BuildError(f"the library for {arch} was not built")
    return environment | {
        **runtime_setting,  # For the kernels that are compiled on demand.
        "FLASH_ATTN_LIBRARY": str(folder / "_ops.so"),
        "FLASH_ATTN_EMULATED_ARCH": arch,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }


def _cpu_fingerprint() -> str:
    """Goes into the command line, so that objects made with -march=native are remade on another processor."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return hashlib.sha256(features.encode()).hexdigest()[:12]
