"""The forward and decode kernels of csrc/amd/cdna."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from ..architectures import archs_of
from .instance import DTYPES, GENERAL, MASKED, PLAIN, Feature, Instance
from .scratch import BASIC_SGPR_ALLOCATOR

# Packed fp32 instructions cannot issue beside an MFMA.
FLAGS = ("-fno-slp-vectorize",)
# These kernels learn the encoding at run time, so one instance serves both kinds of E4M3.
FP8 = "e4m3"
BUCKETS = ((64, 64), (128, 128), (192, 128), (256, 256))
# Memory sets a decode kernel's pace, so one instance carries every feature.
DECODE = GENERAL | Feature.BIAS | Feature.PAGES


def instances() -> Iterator[Instance]:
    for arch, dtype, (head_dim, head_dim_v) in product(archs_of("cdna"), DTYPES, BUCKETS):
        forward = partial(_forward, arch, dtype, head_dim, head_dim_v)
        yield from map(forward, (PLAIN, GENERAL, *mask_features(head_dim)))
        paged = forward(Feature.PAGES), forward(Feature.PAGES | GENERAL)
        yield from paged
        if head_dim == head_dim_v:
            yield from (replace(each, kv_dtype=FP8) for each in paged)
            yield from (_decode(arch, dtype, kv_dtype, head_dim) for kv_dtype in (dtype, FP8))
        if head_dim <= 128:
            # For short sequences and small grids.
            yield forward(PLAIN, small=True).alternative("q128")


def mask_features(head_dim: int) -> tuple[Feature, ...]:
    """At the usual head sizes, a boolean mask alone gets an instance that pays for nothing else."""
    return (MASKED, Feature.TILE_MASK) if head_dim <= 128 else (MASKED,)


def _forward(
    arch: str, dtype: str, head_dim: int, head_dim_v: int, features: Feature, *, small: bool = False
) -> Instance:
    listed, aligned_pages = Feature.TILE_MASK in features, features == Feature.PAGES
    gathers = Feature.PAGES in features and not aligned_pages
    # A block loads every tile that one of its queries sees, so under a mask small tiles skip the most.
    small |= listed
    # Loads that go straight to LDS leave registers for a longer tile.
    direct = arch == "gfx950" and not gathers
    # At 256 channels, Q and the output alone take 192 of the 256 registers that each of two waves would get.
    waves_per_simd = 1 if head_dim == 256 or (small and head_dim == 192) else 2
    # gfx950's MFMAs pass twice as fast, so it reads further ahead, unless that would cost it a second block (at 64
    # channels) or its last registers (when it gathers).
    read_ahead = 4 if head_dim == 256 or (direct and head_dim > 64) else 2
    # Beside staged loads, a tile of bias or fp16's gathered rows leave no register for a second read in flight.
    crowded = (arch, head_dim) == ("gfx942", 128) and (features == MASKED or (gathers and dtype == "fp16"))
    block_q = 128 if small else 128 * waves_per_simd
    return Instance(
        arch=arch,
        family="cdna",
        role="forward",
        dtype=dtype,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        block_q=block_q,
        block_k=64 if not small and (head_dim <= 128 or (direct and head_dim == 192)) else 32,
        features=features,
        # With the general features, a wave's 32 rows must be of one head.
        packs=0 if listed else 32 if GENERAL in features else 1,
        splits_keys=True,
        aligned_pages=aligned_pages,
        options={
            "waves_per_simd": waves_per_simd,
            "resident_blocks": 128 * waves_per_simd // block_q,
            "read_ahead": 1 if crowded else read_ahead,
        },
        compiler_flags=FLAGS + BASIC_SGPR_ALLOCATOR * (features == MASKED),
    )


def _decode(arch: str, dtype: str, kv_dtype: str, head_dim: int) -> Instance:
    return Instance(
        arch=arch,
        family="cdna",
        role="decode",
        dtype=dtype,
        kv_dtype=kv_dtype,
        head_dim=head_dim,
        block_q=32,
        block_k=128,
        features=DECODE,
        # A block has one wave on each SIMD, which holds a step of K and of V in registers while they arrive.
        options={"resident_blocks": 2 if head_dim == 64 else 1},
        compiler_flags=FLAGS,
    )
