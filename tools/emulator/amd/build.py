"""Builds the emulator as a stand-in HIP runtime, its Python binding, and the op library against it."""

import json
import shutil
import sysconfig
from pathlib import Path

from tools.build_support import hip_toolchain, stand_in
from tools.build_support.common import ROOT, locked, write_if_changed

SOURCES = Path(__file__).resolve().parent / "src"
FOLDER = ROOT / "build" / "emulator"
RUNTIME = "libamdhip64.so"
BINDING = f"_emulator{sysconfig.get_config_var('EXT_SUFFIX')}"

FLAGS = ["-std=c++20", "-fPIC", "-Wall", "-D__HIP_PLATFORM_AMD__", "-I."]
FILE_FLAGS = {name: ["-ffp-contract=fast"] for name in ("mfma", "wmma")}


def runtime() -> Path:
    """The stand-in `libamdhip64.so`, which holds the whole emulator."""
    return _make(RUNTIME)


def binding() -> Path:
    return _make(BINDING)


def emulated_environment(arch: str) -> dict[str, str]:
    environment = stand_in.library_environment(arch, {"FLASH_ATTN_HIP_RUNTIME": str(runtime())})
    return environment | {"FLASH_ATTN_HIP_TOOLCHAIN": str(hip_toolchain.install())}


def _make(target: str) -> Path:
    toolchain = hip_toolchain.install()
    locations = {"kObjdump": toolchain / "bin" / "llvm-objdump", "kDisassemblyCache": FOLDER / "disassembly"}
    header = "".join(
        f"constexpr char {name}[] = {json.dumps(str(path), ensure_ascii=False)};\n" for name, path in locations.items()
    )
    with locked(FOLDER):
        write_if_changed(FOLDER / "locations.h", header)
        return _graph(toolchain, with_binding=target == BINDING).make(target)


def _graph(toolchain: Path, with_binding: bool) -> stand_in.Graph:
    # With paths relative to the checkout, other checkouts share the objects.
    launcher = ["env", f"CCACHE_BASEDIR={ROOT}", "ccache"] if shutil.which("ccache") else []
    graph = stand_in.Graph(FOLDER, [*launcher, toolchain / "bin" / "clang++", "--driver-mode=g++"])
    core = [*FLAGS, *stand_in.core_flags(), "-isystem", str(toolchain / "include")]
    objects = [
        graph.add("compile", f"{source.stem}.o", [source], core + FILE_FLAGS.get(source.stem, []))
        for source in sorted(SOURCES.glob("*.cpp"))
        if source.stem != "binding"
    ]
    graph.add("link", RUNTIME, objects, [f"-Wl,-soname,{RUNTIME}", "-Wl,-Bsymbolic-functions", "-Wl,--no-undefined"])
    if with_binding:
        import pybind11

        includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
        graph.add("compile", f"{BINDING}.o", [SOURCES / "binding.cpp"], [*FLAGS, *includes])
        graph.add("link", BINDING, [f"{BINDING}.o", RUNTIME], ["-Wl,-rpath,$ORIGIN"])
    return graph
