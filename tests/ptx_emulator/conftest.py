import ctypes
import os
from pathlib import Path

import pytest
import torch

from flash_attn._kernels.toolkits import find_cuda
from tools.build_support import stand_in
from tools.build_support.common import CSRC, BuildError, locked
from tools.emulator.ptx import build


class Kernels:
    """The functions of rules.cu. Their kernels may touch the tensors among the arguments, and nothing else."""

    def __init__(self, library):
        self._library = ctypes.CDLL(str(library))
        self._library.cudaGetErrorString.restype = ctypes.c_char_p

    def __call__(self, name, *arguments, writable=True):
        library = self._library
        words = [ctypes.c_void_p(each.data_ptr()) if torch.is_tensor(each) else each for each in arguments]
        for argument, word in zip(arguments, words, strict=True):
            if torch.is_tensor(argument):
                library.cudaEmulatorAllowBuffer(word, ctypes.c_size_t(argument.nbytes), writable)
        result = getattr(library, name)(*words)
        library.cudaEmulatorForgetBuffers()
        if error := library.cudaGetLastError():
            raise RuntimeError(library.cudaGetErrorString(error).decode())
        return result


@pytest.fixture(scope="session")
def compiled():
    try:
        toolkit = find_cuda()
    except BuildError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))
    runtime = build.runtime()
    flags = [*toolkit.device_flags, f"-I{CSRC}", "-gencode=arch=compute_90a,code=compute_90a", "--no-compress"]
    graph = stand_in.Graph(build.FOLDER / "tests", [toolkit.compiler])
    code = graph.add("compile", "rules.o", [Path(__file__).with_name("rules.cu")], flags)
    linking = [
        "--cudart=none",
        "--no-device-link",
        f"-L{runtime.parent}",
        f"-l:{runtime.name}",
        f"-Xlinker=-rpath={runtime.parent}",
    ]
    with locked(graph.folder):
        return Kernels(graph.make(graph.add("link", "rules.so", [code], linking)))


@pytest.fixture
def kernels(compiled, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_EMULATED_ARCH", "sm90")
    torch.manual_seed(0)
    return compiled
