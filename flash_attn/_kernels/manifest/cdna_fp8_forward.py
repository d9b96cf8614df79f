"""The forward kernels of csrc/amd/cdna that multiply below 16 bits."""

from collections.abc import Iterator
from dataclasses import replace

from .cdna import FLAGS
from .instance import GENERAL, PLAIN, Instance
from .scratch import NO_VECTOR_COMBINE

SCHEMES = {"gfx942": ("fp8", "sage"), "gfx950": ("fp8", "sage", "sage_mxfp4")}
# Keys in a tile, by width: what the LDS has room for, and at most one block of a transposed operand.
BLOCK_K = {"gfx942": {64: 128, 128: 64, 256: 32}, "gfx950": {64: 128, 128: 128, 256: 64}}


def instances() -> Iterator[Instance]:
    for arch, schemes in SCHEMES.items():
        for scheme in schemes:
            for width, block_k in BLOCK_K[arch].items():
                yield from (_forward(arch, scheme, width, block_k, general=general) for general in (False, True))
                if width <= 128:
                    # Two small blocks to a compute unit, for short sequences and small grids.
                    small = _forward(arch, scheme, width, 64 if arch == "gfx950" else block_k // 2, general=False)
                    yield replace(small, block_q=128).alternative("q128")


def _forward(arch: str, scheme: str, width: int, block_k: int, *, general: bool) -> Instance:
    # At 256 channels the output alone takes half of the registers that each of two waves would get.
    waves_per_simd = 2 if width < 256 or (arch == "gfx942" and scheme == "fp8" and not general) else 1
    # Entries of P that are summed late even out the vector work, but stay in registers until then.
    if block_k == 32:
        read_ahead, late_sums = (2, 0) if waves_per_simd == 2 else (4, 8)
    else:
        read_ahead, late_sums = (4, 32) if arch == "gfx950" else (3, 24)
    key_fragments = min(block_k, 64) // 32 * width // (64 if scheme == "sage_mxfp4" else 32)
    return Instance(
        arch=arch,
        family="cdna",
        role="quantized_forward",
        dtype=scheme,
        head_dim=width,
        block_q=128 * waves_per_simd,
        block_k=block_k,
        features=GENERAL if general else PLAIN,
        options={
            "waves_per_simd": waves_per_simd,
            "read_ahead": min(read_ahead, key_fragments),
            "late_sums": 16 if general and late_sums > 16 else late_sums,
        },
        compiler_flags=FLAGS + (NO_VECTOR_COMBINE if (arch, scheme) == ("gfx950", "sage") else ()),
    )
