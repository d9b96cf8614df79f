"""Builds the emulator as a stand-in CUDA runtime, and the op library against it."""

from pathlib import Path

from flash_attn._kernels.toolkits import find_cuda, find_host_compiler
from tools.build_support import stand_in
from tools.build_support.common import ROOT, locked

SOURCES = Path(__file__).resolve().parent / "src"
FOLDER = ROOT / "build" / "ptx_emulator"
RUNTIME = "libptx_emulator.so"

FLAGS = ["-std=c++20", "-fPIC", "-Wall", "-Wno-psabi", "-ftree-vectorize"]
FILE_FLAGS = {"matrix": ["-ffp-contract=fast"]}
# Symbol versions keep the library's calls away from a real runtime that torch may have loaded.
LINK_FLAGS = [f"-Wl,-soname,{RUNTIME}", "-Wl,--default-symver", "-Wl,-Bsymbolic-functions", "-Wl,--no-undefined"]


def runtime() -> Path:
    flags = [*FLAGS, *stand_in.core_flags(), *find_cuda().host_flags]
    graph = stand_in.Graph(FOLDER, find_host_compiler())
    objects = [
        graph.add("compile", f"{source.stem}.o", [source], flags + FILE_FLAGS.get(source.stem, []))
        for source in sorted(SOURCES.glob("*.cpp"))
    ]
    with locked(FOLDER):
        return graph.make(graph.add("link", RUNTIME, objects, LINK_FLAGS))


def emulated_environment(arch: str) -> dict[str, str]:
    return stand_in.library_environment(arch, {"FLASH_ATTN_CUDA_STAND_IN": str(runtime())})
