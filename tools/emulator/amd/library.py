"""Compiles HIP sources into a library that runs on the stand-in runtime, and calls its C functions on tensors."""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import torch

from tools.build_support import hip_toolchain
from tools.build_support.common import BuildError, cache_dir, locked

from . import api, build


class Library:
    """The sources may include only files that never change under the same flags: the compile is cached by both."""

    def __init__(
        self, arch: str, sources: Sequence[Path], flags: Sequence[str] = (), tolerate_races: bool = False
    ) -> None:
        self.arch = arch
        self._tolerate_races = tolerate_races
        self._runtime = ctypes.CDLL(str(build.runtime()))
        self._runtime.hipGetErrorString.restype = ctypes.c_char_p
        self.path = _compile(arch, sources, flags)
        self._library = ctypes.CDLL(str(self.path))

    def call(self, function: str, *arguments: torch.Tensor | int | None) -> None:
        """Calls a function that returns a HIP error code. Its kernels may touch only the tensors passed."""
        words = []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                argument, size = api.span(argument)
                self._runtime.hipEmulatorAllowBuffer(ctypes.c_void_p(argument), ctypes.c_size_t(size), True)
            words.append(ctypes.c_void_p(argument))
        self._runtime.hipEmulatorTolerateRaces(self._tolerate_races)
        try:
            with mock.patch.dict(os.environ, FLASH_ATTN_EMULATED_ARCH=self.arch):
                error = getattr(self._library, function)(*words)
        finally:
            self._runtime.hipEmulatorForgetBuffers()
            self._runtime.hipEmulatorTolerateRaces(False)
        if error:
            self._runtime.hipGetLastError()
            raise RuntimeError(self._runtime.hipGetErrorString(error).decode())


def _compile(arch: str, sources: Sequence[Path], flags: Sequence[str]) -> Path:
    hipcc = hip_toolchain.install() / "bin" / "hipcc"
    command = [str(hipcc), "-std=c++20", "-O3", "-fPIC", "-shared", "-no-hip-rt", f"--offload-arch={arch}", *flags]
    digest = hashlib.sha256(repr([command, *(source.read_text() for source in sources)]).encode())
    folder = cache_dir() / "emulated" / f"{sources[0].stem[:40]}-{arch}-{digest.hexdigest()[:12]}"
    library = folder / "library.so"
    with locked(folder):
        if not library.exists():
            partial = library.with_suffix(".partial")
            link = [f"-L{build.FOLDER}", "-lamdhip64"]  # At run time it is loaded already, so it needs no path.
            result = subprocess.run([*command, *sources, *link, "-o", partial], capture_output=True, text=True)
            if result.returncode:
                raise BuildError(f"{sources[0].name} did not compile for {arch}:\n{result.stderr[-4000:]}")
            partial.replace(library)
    return library
