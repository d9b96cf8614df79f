"""Turns clang's unoptimised IR into an object file with the optimiser and code generator of ROCm 7.2.

Users compile with AMD's branch of LLVM, which may spill where the distribution's does not. AMD publishes that branch as
a library without a front end. So clang stops at the IR, and this program does the rest through LLVM's C API.
"""

import argparse
import ctypes
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .common import cache_dir, locked
from .wheels import PinnedWheel

WHEEL = PinnedWheel(
    "rocm-llvm-python", "7.2.2.562.46", "e96118552366a135ff9c3d8b9d8dc2d5889eca1b457986f5546861f3e9a19762"
)
TRIPLE = b"amdgcn-amd-amdhsa"
# Values of LLVMCodeGenOptLevel, LLVMRelocMode, LLVMCodeModel and LLVMCodeGenFileType.
AGGRESSIVE, POSITION_INDEPENDENT, DEFAULT_CODE_MODEL, OBJECT_FILE = 3, 2, 0, 1
# What clang 22 writes and the slightly older branch cannot read. None of it bears on the code.
TOO_NEW = (
    r" ?nocreateundeforpoison",
    r", target_mem\d: \w+",
    r"(?<=e-)m:e-",
    r"\+(cube-insts|cvt-pknorm-vop2-insts|lerp-inst|qsad-insts|sad-insts),",
)


class Handle(ctypes.c_void_p):
    """ctypes would turn a plain pointer result into an int, and pass that on in 32 bits."""


def library() -> Path:
    """Downloads it if needed."""
    path = cache_dir() / f"rocm-llvm-{WHEEL.sha256[:12]}" / "librocmllvm.so"
    with locked(path.parent):
        if not path.exists():
            WHEEL.unpack({"rocm/llvm/librocmllvm.so": path.with_suffix(".partial")})
            path.with_suffix(".partial").replace(path)
    return path


class Llvm:
    def __init__(self, options: Sequence[str]) -> None:
        self._library = ctypes.CDLL(str(library()))
        for part in ("TargetInfos", "Targets", "TargetMCs", "AsmParsers", "AsmPrinters"):
            self.call(f"InitializeAll{part}")
        words = [word.encode() for word in ("amd_llvm", *options)]
        self.call("ParseCommandLineOptions", len(words), (ctypes.c_char_p * len(words))(*words), None)

    def call(self, name: str, *arguments: object, result: Any = Handle) -> Any:
        function = self._library[f"LLVM{name}"]
        function.restype = result
        return function(*arguments)

    def call_or_exit(self, name: str, *arguments: object) -> None:
        """For the functions that return true on failure, with a message in their last argument."""
        message = ctypes.c_char_p()
        if self.call(name, *arguments, ctypes.byref(message), result=ctypes.c_int):
            sys.exit(f"LLVM{name}: {(message.value or b'').decode()}")


def compile_ir(source: Path, output: Path, arch: str, clang_flags: Sequence[str]) -> None:
    # Clang's driver always adds the first of these.
    options = [value for flag, value in zip(clang_flags, clang_flags[1:], strict=False) if flag == "-mllvm"]
    llvm = Llvm(["-amdgpu-internalize-symbols", *options])

    target, module = Handle(), Handle()
    llvm.call_or_exit("GetTargetFromTriple", TRIPLE, ctypes.byref(target))
    choices = (AGGRESSIVE, POSITION_INDEPENDENT, DEFAULT_CODE_MODEL)
    machine = llvm.call("CreateTargetMachine", target, TRIPLE, arch.encode(), b"", *choices)

    text = re.sub("|".join(TOO_NEW), "", source.read_text()).encode()
    buffer = llvm.call("CreateMemoryBufferWithMemoryRangeCopy", text, ctypes.c_size_t(len(text)), bytes(source))
    llvm.call_or_exit("ParseIRInContext", llvm.call("ContextCreate"), buffer, ctypes.byref(module))
    llvm.call("SetModuleDataLayout", module, llvm.call("CreateTargetDataLayout", machine))

    tuning = llvm.call("CreatePassBuilderOptions")
    for loops in ("Unrolling", "Interleaving", "Vectorization"):
        llvm.call(f"PassBuilderOptionsSetLoop{loops}", tuning, True)
    llvm.call("PassBuilderOptionsSetSLPVectorization", tuning, "-fno-slp-vectorize" not in clang_flags)
    if error := llvm.call("RunPasses", module, b"default<O3>", machine, tuning):
        sys.exit(llvm.call("GetErrorMessage", error, result=ctypes.c_char_p).decode())
    llvm.call_or_exit("TargetMachineEmitToFile", machine, module, bytes(output), OBJECT_FILE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("arch")
    parser.add_argument("clang_flags", nargs=argparse.REMAINDER, help="those that the IR was made with")
    compile_ir(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
