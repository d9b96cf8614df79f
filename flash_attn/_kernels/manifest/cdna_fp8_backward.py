"""The FP8 backward kernels of csrc/amd/cdna. An instance holds both passes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from .cdna import FLAGS
from .instance import GENERAL, PLAIN, Instance

# A block owns 128 rows and takes the other side's in steps of 64. The tile is that of the pass for dK and dV.
OWN_ROWS, STEP_ROWS = 128, 64
# Clang 22 would move scaled MFMAs past a branch, out of their pinned places.
NO_SINKING = ("-mllvm", "-disable-machine-sink")


def instances() -> Iterator[Instance]:
    for arch, width, general in product(("gfx942", "gfx950"), (64, 128, 256), (False, True)):
        instance = _backward(arch, width, general)
        yield instance
        if (arch, width, general) == ("gfx950", 256, False):
            # Two GEMMs fewer, with no register to spare.
            options = {**instance.options, "key_sweeps": 1, "read_ahead": 2}
            yield replace(instance, options=options).alternative("one_sweep")


def _backward(arch: str, width: int, general: bool) -> Instance:
    # Two waves have 256 registers each. gfx942's loads pass through them, which leaves too few for general scores.
    two_key_waves = width == 64 and not (general and arch == "gfx942")
    return Instance(
        arch=arch,
        family="cdna",
        role="quantized_backward",
        dtype="fp8",
        head_dim=width,
        block_q=STEP_ROWS,
        block_k=OWN_ROWS,
        features=GENERAL if general else PLAIN,
        deterministic=True,
        writes_dq=True,
        options={
            "key_waves_per_simd": 2 if two_key_waves else 1,
            "query_waves_per_simd": 2 if width <= 128 else 1,
            # All 256 channels of dK and dV would take half of the registers, and their operands all of gfx942's LDS.
            "key_sweeps": 2 if width == 256 else 1,
            "read_ahead": 4,  # Of a wave that has its SIMD to itself.
        },
        compiler_flags=FLAGS + (NO_SINKING if arch == "gfx950" else ()),
    )
