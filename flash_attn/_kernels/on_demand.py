"""Compiles a library while the program runs, and keeps it in a cache that processes share.

An entry is one file, named by a hash of all that went into it, and ends in a checksum of itself. It appears by a
rename, under a lock that the system releases if its holder dies. So the worst that can happen is a recompilation.
"""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock

from .flags import CK, SOURCES
from .headers import ck_headers, digest_of, own_headers
from .settings import BuildError, cache_dir
from .toolkits import find_host_compiler

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# It runs in a process of its own, since cpp_extension takes its compiler from the environment. The build folder goes by
# a fixed name there, so that ninja meets no odd characters in a path.
_LOAD = """
import ctypes, sys
from torch.utils.cpp_extension import load
here, count = "/proc/self/cwd", int(sys.argv[1])
ctypes.CDLL(f"{here}/ops.so")
sources = [f"{here}/{name}" for name in sys.argv[2 : 2 + count]]
load("library", sources, extra_ldflags=sys.argv[2 + count :], build_directory=here, is_python_module=False)
"""


@dataclass(frozen=True)
class Source:
    name: str  # Ends in .cpp.
    text: str
    command: Sequence[str]  # A compiler and its flags.


@dataclass(frozen=True)
class Recipe:
    description: str
    sources: Sequence[Source]
    link_flags: Sequence[str]
    op_library: Path
    uses_ck: bool = False

    def links(self) -> Mapping[str, Path]:
        return {str(SOURCES): own_headers(), **({str(CK): ck_headers()} if self.uses_ck else {})}

    def key(self) -> str:
        compilers = sorted({source.command[0] for source in self.sources} | {find_host_compiler()[0]})
        parts = [self.sources, self.link_flags, [*map(_version, compilers)], [*map(digest_of, self.links().values())]]
        return hashlib.sha256(repr([*parts, str(torch.__version__), _LOAD]).encode()).hexdigest()[:32]


@functools.cache
def _version(compiler: str) -> bytes:
    return subprocess.run([compiler, "--version"], capture_output=True, check=False).stdout


def library_for(recipe: Recipe) -> Path:
    """The cached library, compiled first unless a sound one is there."""
    entry = cache_dir() / "score_functions" / f"{recipe.key()}.so"
    if _is_sound(entry):
        return entry
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not _is_sound(entry):
                _compile(recipe, entry)
    except OSError as error:
        raise BuildError(f"{error}. Set FLASH_ATTN_CACHE_DIR to a folder that may be written") from None
    return entry


def _is_sound(entry: Path) -> bool:
    try:
        content = entry.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _compile(recipe: Recipe, entry: Path) -> None:
    search_path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    if not shutil.which("ninja", path=search_path):
        raise BuildError("ninja was not found; run `pip install ninja`")
    for abandoned in entry.parent.glob(f"{entry.stem}.build.*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    _say(f"compiling {recipe.description}. This happens once, and may take a minute; the cache is {entry.parent}")
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix=f"{entry.stem}.build.", dir=entry.parent) as name:
        folder = Path(name)
        for link, target in {**recipe.links(), "ops.so": recipe.op_library}.items():
            (folder / link).symlink_to(target)
        for source in recipe.sources:
            (folder / source.name).write_text(source.text)
        (folder / "compiler").write_text(_compiler_script(recipe.sources))
        (folder / "compiler").chmod(0o755)
        settings = {"CXX": "./compiler", "TORCH_DONT_CHECK_COMPILER_ABI": "1", "TORCH_NO_COMPILER_WRAPPER": "1"}
        settings |= {"PATH": search_path, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        names = [source.name for source in recipe.sources]
        link_flags = [
            "-Wl,--as-needed",
            "-Wl,--exclude-libs,ALL",
            "-Wl,-Bsymbolic",
            "-Wl,--no-undefined",
            "ops.so",
            *recipe.link_flags,
        ]
        # The flags pass through ninja, and then through a shell.
        quoted = [shlex.quote(flag).replace("$", "$$") for flag in link_flags]
        command = [sys.executable, "-c", _LOAD, str(len(names)), *names, *quoted]
        run = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, errors="replace")
        if run.returncode:
            errors = [line for line in run.stderr.splitlines() if "error" in line.lower()]
            raise BuildError("\n".join([f"{recipe.description} did not compile:", *errors[:20], run.stderr[-2000:]]))
        library = folder / "library.so"
        content = library.read_bytes()
        (folder / "entry").write_bytes(content + hashlib.sha256(content).digest())
        (folder / "entry").replace(entry)
    _say(f"compiled {recipe.description} in {time.monotonic() - start:.0f} s")


def _compiler_script(sources: Sequence[Source]) -> str:
    """cpp_extension has one set of flags for all files, and calls nvcc or hipcc only under a torch for that vendor.
    This stands in for its compiler, and gives each file the command that the build would.
    """
    lines = ["#!/bin/sh", 'case "$*" in']
    for source in sources:
        command = [*source.command, "-c", source.name, "-o", Path(source.name).with_suffix(".o").name]
        lines.append(f'*"/{source.name} "*) exec {shlex.join(command)} ;;')
    return "\n".join([*lines, f'*) exec {shlex.join(find_host_compiler())} "$@" ;;', "esac", ""])


def _say(message: str) -> None:
    sys.stderr.write(f"flash_attn: {message}\n")
