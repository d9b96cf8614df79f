"""The 16-bit kernels of csrc/amd/rdna.

A feature that a call does not use costs these kernels a scalar branch a tile, and a few registers. So there are few
instances: a masked one serves any dense call of its head size, and so does a paged one if the call has no mask.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ..architectures import archs_of
from . import cdna
from .instance import DTYPES, GENERAL, MASKED, PLAIN, Feature, Instance

# Otherwise the compiler rewrites branches on scalars as if lanes could part, and copies the scores around each.
FLAGS = (*cdna.FLAGS, "-mllvm", "-structurizecfg-skip-uniform-regions")
PAGED = GENERAL | Feature.PAGES
DECODE = PAGED | Feature.BIAS
WAVE_ROWS = 16
# On a pair of compute units, whatever the card and the registers.
RESIDENT_WAVES = 16


class Tile(NamedTuple):
    """A block owns `own` rows and streams `streamed` at a time. Each 16 own rows take `slices` waves."""

    own: int
    streamed: int
    slices: int = 1


def instances() -> Iterator[Instance]:
    for arch, dtype in product(archs_of("rdna"), DTYPES):
        yield from _instances(Instance(arch, "rdna", "forward", dtype, 0, 0, 0, compiler_flags=FLAGS))


def _instances(base: Instance) -> Iterator[Instance]:
    # An operand takes twice the registers on gfx11, which therefore has shorter tiles and slices heads sooner.
    gfx11 = base.arch == "gfx11"

    def size(head_dim: int, head_dim_v: int = 0) -> Instance:
        return replace(base, head_dim=head_dim, head_dim_v=head_dim_v)

    d64, tile = size(64), Tile(128, 64)
    yield from (_forward(d64, GENERAL, tile), _forward(d64, MASKED, Tile(128, 32)))
    yield from _both_caches(_forward(d64, PAGED, tile), _decode(d64, Tile(64, 64)))
    yield from (_backward(d64, GENERAL, tile, tile), _backward(d64, MASKED, Tile(128, 32), Tile(128, 32)))
    yield _forward(d64, GENERAL, Tile(64, 32)).alternative("q64")
    yield _forward(d64, GENERAL, Tile(256, 64)).alternative("q256")

    d128, tile, halved = size(128), Tile(128, 32 if gfx11 else 64), Tile(64, 32, 2)
    yield from (_forward(d128, GENERAL, tile), _forward(d128, MASKED, Tile(128, 32)))
    yield from _both_caches(_forward(d128, PAGED, tile), _decode(d128, Tile(32, 32, 2)))
    dq = halved if gfx11 else Tile(128, 32)
    yield from (_backward(d128, GENERAL, halved, dq), _backward(d128, MASKED, halved, dq))
    # Without the variant and dropout, one more of the two kernels has the registers for whole heads.
    yield _backward(d128, PLAIN, halved if gfx11 else Tile(128, 32), Tile(128, 32))
    yield _forward(d128, GENERAL, Tile(64, 32)).alternative("q64")
    yield _forward(d128, GENERAL, Tile(256, 64)).alternative("q256")

    d192, tile, quartered = size(192, 128), halved if gfx11 else Tile(128, 32), Tile(32, 32, 4)
    yield from (_forward(d192, MASKED, tile), _forward(d192, PAGED, tile))
    owner = Tile(64, 16, 2) if gfx11 else halved
    yield _backward(d192, PLAIN, owner, owner)
    yield _backward(d192, MASKED, quartered, quartered if gfx11 else halved)

    d256, quartered = size(256), Tile(32, 16, 4)
    yield _forward(d256, MASKED, Tile(64, 16, 2) if gfx11 else halved)
    for features in (GENERAL, MASKED):
        yield _backward(d256, features, quartered, quartered if gfx11 else Tile(64, 16, 2))
    yield from _both_caches(_forward(d256, PAGED, halved), _decode(d256, Tile(32, 32, 4)))

    # The decode kernels' tiles are as tall as the forward's here, so they also serve prefill over a cache.
    d512, tile, eighths = size(512), Tile(64, 16, 4), Tile(16, 16, 8)
    yield from (_forward(d512, MASKED, tile), _backward(d512, MASKED, eighths, eighths if gfx11 else quartered))
    yield from _both_caches(_decode(size(576, 512), tile), _decode(size(64, 512), tile, Feature.LATENT))


def _both_caches(*readers: Instance) -> Iterator[Instance]:
    for reader in readers:
        yield from (reader, replace(reader, kv_dtype=cdna.FP8))


def _holding_queries(base: Instance, features: Feature, tile: Tile) -> Instance:
    options = {"slices": tile.slices, "resident_blocks": RESIDENT_WAVES * WAVE_ROWS // (tile.own * tile.slices)}
    return replace(base, block_q=tile.own, block_k=tile.streamed, features=features, options=options)


def _forward(base: Instance, features: Feature, tile: Tile) -> Instance:
    packs = 0 if Feature.TILE_MASK in features else WAVE_ROWS  # A mask's list of tiles belongs to one head.
    return replace(_holding_queries(base, features, tile), packs=packs, splits_keys=True)


def _decode(base: Instance, tile: Tile, further: Feature = PLAIN) -> Instance:
    return replace(_holding_queries(base, DECODE | further, tile), role="decode")


def _backward(base: Instance, features: Feature, dkv: Tile, dq: Tile) -> Instance:
    """One instance holds both kernels, which stream tiles of the same height and need no accumulator."""
    return replace(
        base,
        role="backward",
        block_q=dkv.streamed,
        block_k=dkv.own,
        features=features,
        deterministic=True,
        writes_dq=True,
        options={"slices": dkv.slices, "dq_rows": dq.own, "dq_slices": dq.slices},
    )
