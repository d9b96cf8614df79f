"""The 16-bit kernels of csrc/amd/rdna.

A feature that a call does not use costs these kernels one scalar branch a tile, and a few registers. So most instances
carry every feature, and only the usual head sizes also have plain ones.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ..architectures import archs_of
from . import cdna
from .instance import DTYPES, GENERAL, PLAIN, Feature, Instance

# Otherwise the compiler rewrites branches on scalars as if lanes could part, and copies the scores around each.
FLAGS = (*cdna.FLAGS, "-mllvm", "-structurizecfg-skip-uniform-regions")


class Tile(NamedTuple):
    """A block owns `own` rows and streams `streamed` at a time. Each 16 own rows take `slices` waves."""

    own: int
    streamed: int
    slices: int = 1


class Tiles(NamedTuple):
    forward: Tile
    decode: Tile | None  # None if a larger bucket serves caches.
    dkv: Tile
    dq: Tile  # It streams as many rows as `dkv`.


# By head size. An operand takes twice the registers on gfx11, which therefore slices heads sooner.
TILES = {
    "gfx11": {
        (64, 64): Tiles(Tile(128, 64), Tile(32, 64, 2), Tile(128, 64), Tile(128, 64)),
        (128, 128): Tiles(Tile(128, 32), Tile(32, 32, 2), Tile(64, 32, 2), Tile(64, 32, 2)),
        (192, 128): Tiles(Tile(64, 32, 2), None, Tile(64, 32, 2), Tile(64, 32, 2)),
        (256, 256): Tiles(Tile(64, 32, 2), Tile(32, 32, 4), Tile(32, 16, 4), Tile(32, 16, 4)),
    },
    "gfx12": {
        (64, 64): Tiles(Tile(128, 64), Tile(32, 64, 2), Tile(128, 64), Tile(128, 64)),
        (128, 128): Tiles(Tile(128, 64), Tile(32, 32, 2), Tile(64, 32, 2), Tile(128, 32)),
        (192, 128): Tiles(Tile(128, 32), None, Tile(64, 32, 2), Tile(64, 32, 2)),
        (256, 256): Tiles(Tile(64, 32, 2), Tile(32, 32, 4), Tile(32, 16, 4), Tile(64, 16, 2)),
    },
}
# The registers that a plain instance saves let it slice less.
PLAIN_TILES = {
    ("gfx11", 128): {"dq": Tile(128, 32)},
    ("gfx12", 128): {"dkv": Tile(128, 32)},
}


def instances() -> Iterator[Instance]:
    for arch, dtype in product(archs_of("rdna"), DTYPES):
        for (head_dim, head_dim_v), tiles in TILES[arch].items():
            base = Instance(arch, "rdna", "forward", dtype, head_dim, 0, 0, head_dim_v, compiler_flags=FLAGS)
            if head_dim <= 128:
                plain = tiles._replace(**PLAIN_TILES.get((arch, head_dim), {}))
                yield from (_forward(base, plain.forward, PLAIN), _backward(base, plain, PLAIN))
            yield from (_forward(base, tiles.forward, GENERAL), _backward(base, tiles, GENERAL))
            paged = _forward(base, tiles.forward, GENERAL | Feature.PAGES)
            yield paged
            if tiles.decode:
                decode = _forward(base, tiles.decode, paged.features | Feature.BIAS, resident_blocks=3)
                decode = replace(decode, role="decode")
                yield from (replace(paged, kv_dtype=cdna.FP8), decode, replace(decode, kv_dtype=cdna.FP8))


def _forward(base: Instance, tile: Tile, features: Feature, **options: int) -> Instance:
    options |= {"slices": tile.slices, "read_ahead": 2 if base.arch == "gfx11" else 4}
    return replace(base, block_q=tile.own, block_k=tile.streamed, features=features, options=options)


def _backward(base: Instance, tiles: Tiles, features: Feature) -> Instance:
    """One instance holds both kernels, which need no accumulator and always give the same bits."""
    dkv, dq = tiles.dkv, tiles.dq
    return replace(
        base,
        role="backward",
        block_q=dkv.streamed,
        block_k=dkv.own,
        features=features,
        deterministic=True,
        writes_dq=True,
        options={"slices": dkv.slices, "dq_rows": dq.own, "dq_slices": dq.slices, "read_ahead": 2},
    )
