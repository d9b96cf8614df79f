"""Compiler flags that keep AMD kernels out of scratch memory, under clang 22 and under ROCm 7.2's code generator."""

import re
from dataclasses import replace

from .instance import Instance

# In AMD's branch of LLVM, this pass leaves some kernels' small vectors in scratch memory.
NO_VECTOR_COMBINE = ("-mllvm", "-disable-vector-combine")
# For kernels that spill a few scalar registers. The usual allocator may reload a parameter in place of a spill, and yet
# leave the spill's slot in scratch memory. This one costs their main loops about three instructions.
BASIC_SGPR_ALLOCATOR = ("-mllvm", "-sgpr-regalloc=basic")
# For kernels that have no vector register for the values which the compiler hoists out of their main loop.
NO_HOISTING = ("-mllvm", "-disable-machine-licm")

# Single instances that have no register to spare. `tools/build kernels` and `tools/build rocm` find them.
_CROWDED = {
    "gfx90a_decode_fp16_d256": NO_HOISTING,
    "gfx90a_decode_.*_e4m3_d256": BASIC_SGPR_ALLOCATOR,
    "gfx942_decode_.*_e4m3_d(128|256)": BASIC_SGPR_ALLOCATOR,
    "gfx942_forward_.*_d128_masked": NO_HOISTING,
    "gfx950_backward_[a-z0-9]+_d192v128_masked": NO_HOISTING,
    "gfx950_decode_.*_e4m3_d576": NO_HOISTING,
}


def without_scratch(instance: Instance) -> Instance:
    name = instance.name
    flags = next((flags for pattern, flags in _CROWDED.items() if re.match(pattern, name)), None)
    return replace(instance, compiler_flags=instance.compiler_flags + flags) if flags else instance
