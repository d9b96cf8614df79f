"""Compiles binding.cpp once for each state of the sources, with traps on undefined behaviour."""

import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

BINDING = Path(__file__).with_name("binding.cpp")
ROOT = BINDING.parents[2]
FLAGS = [
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fsanitize=undefined",
    "-fsanitize-undefined-trap-on-error",
]


@pytest.fixture(scope="session")
def core():
    pybind11 = pytest.importorskip("pybind11")
    sources = b"".join(path.read_bytes() for path in [BINDING, *sorted((ROOT / "csrc/core").rglob("*.h"))])
    library = ROOT / "build" / "test-core" / f"{hashlib.sha256(sources + sys.version.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        includes = [f"-I{path}" for path in (ROOT / "csrc", pybind11.get_include(), sysconfig.get_path("include"))]
        subprocess.run([os.environ.get("CXX", "c++"), *FLAGS, *includes, BINDING, "-o", unfinished], check=True)
        unfinished.replace(library)
    return _load(library)


def _load(library):
    spec = importlib.util.spec_from_file_location("core", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
