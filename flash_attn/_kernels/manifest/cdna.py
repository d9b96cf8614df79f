"""The forward and decode kernels of csrc/amd/cdna."""

from collections.abc import Iterator
from dataclasses import replace

from ..architectures import archs_of
from .instance import DTYPES, GENERAL, PLAIN, Feature, Instance

# Packed fp32 instructions cannot issue beside an MFMA.
FLAGS = ("-fno-slp-vectorize",)
# In AMD's branch of LLVM, this pass leaves some kernels' small vectors in scratch memory.
NO_VECTOR_COMBINE = ("-mllvm", "-disable-vector-combine")
# These kernels learn the encoding at run time, so one instance serves both kinds of E4M3.
FP8 = "e4m3"
BUCKETS = ((64, 64), (128, 128), (192, 128), (256, 256))


def instances() -> Iterator[Instance]:
    for arch in archs_of("cdna"):
        for dtype in DTYPES:
            for head_dim, head_dim_v in BUCKETS:
                plain = _forward(arch, dtype, head_dim, head_dim_v)
                paged = _forward(arch, dtype, head_dim, head_dim_v, paged=True)
                yield from (*_with_general(plain), *_with_general(paged))
                if head_dim == head_dim_v:
                    yield from _with_general(replace(paged, kv_dtype=FP8))
                    yield from (_decode(paged, kv_dtype) for kv_dtype in (dtype, FP8))
                if head_dim <= 128:
                    # Two small blocks to a compute unit, for short sequences and small grids.
                    yield replace(plain, block_q=128, block_k=32).alternative("q128")


def _with_general(lean: Instance) -> tuple[Instance, Instance]:
    return lean, replace(lean, features=lean.features | GENERAL)


def _forward(arch: str, dtype: str, head_dim: int, head_dim_v: int, *, paged: bool = False) -> Instance:
    # Loads that go straight to LDS leave registers for a longer tile.
    direct = arch == "gfx950" and not paged
    # At 256 channels, Q and the output alone take 192 of the 256 registers that each of two waves would get.
    waves_per_simd = 1 if head_dim == 256 else 2
    # gfx950's MFMAs pass twice as fast, so it reads further ahead, unless that would cost it a second block (at 64
    # channels) or its last registers (paged, at 192).
    read_ahead = 4 if head_dim == 256 or (arch == "gfx950" and head_dim == 128) or (direct and head_dim == 192) else 2
    return Instance(
        arch=arch,
        family="cdna",
        role="forward",
        dtype=dtype,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        block_q=128 * waves_per_simd,
        block_k=64 if head_dim <= 128 or (direct and head_dim == 192) else 32,
        features=Feature.PAGES if paged else PLAIN,
        options={"waves_per_simd": waves_per_simd, "read_ahead": read_ahead},
        compiler_flags=FLAGS,
    )


def _decode(forward: Instance, kv_dtype: str) -> Instance:
    # A block has one wave on each SIMD, which holds a step of K and of V in registers while they arrive.
    options = {"resident_blocks": 2 if forward.head_dim == 64 else 1}
    # Memory sets its pace, so one instance carries every feature.
    features = forward.features | GENERAL
    return replace(
        forward, role="decode", features=features, kv_dtype=kv_dtype, block_q=32, block_k=128, options=options
    )
