"""The mma.sync training kernels of sm80, and of sm86, whose smaller shared memory also suits Ada and later cards."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ..architectures import ARCHITECTURES
from .instance import DTYPES, GENERAL, MASKED, PLAIN, Feature, Instance


@dataclass(frozen=True)
class Tile:
    head_dim: int
    head_dim_v: int
    block_q: int
    block_k: int
    warps: int
    resident_blocks: int = 1  # The compiler leaves registers for this many blocks on a multiprocessor.


@dataclass(frozen=True)
class QueryTile(Tile):
    """For the kernels that keep their queries: the forward, and the deterministic dQ."""

    queries_in_registers: bool = False


@dataclass(frozen=True)
class KeyTile(Tile):
    """For the backward kernel, which keeps its keys."""

    team: int = 1  # Warps that share the same keys.
    stages: int = 2
    values_in_registers: bool = False
    paired: bool = False  # Two warps share keys, but one sums dV and the other dK. The three above do not apply.


PLAIN_FORWARD = (
    QueryTile(64, 64, 128, 64, warps=4, resident_blocks=3),
    QueryTile(128, 128, 128, 64, warps=4),
    QueryTile(192, 128, 128, 48, warps=4),
    QueryTile(256, 256, 64, 64, warps=4),
)
GENERAL_FORWARD = (
    QueryTile(64, 64, 128, 64, warps=4),
    QueryTile(128, 128, 64, 64, warps=4, queries_in_registers=True),
    QueryTile(192, 128, 64, 64, warps=4, queries_in_registers=True),
    QueryTile(256, 256, 64, 64, warps=4),
)
TEAM_BACKWARD = {
    "sm80": (
        KeyTile(64, 64, 32, 128, warps=4),
        KeyTile(128, 128, 64, 128, warps=8, team=2, stages=1),
        KeyTile(192, 128, 32, 128, warps=8),
        KeyTile(256, 256, 64, 64, warps=8, team=4, stages=1),
    ),
    "sm86": (
        KeyTile(64, 64, 32, 128, warps=4),
        KeyTile(128, 128, 32, 128, warps=8, values_in_registers=True),
        KeyTile(192, 128, 64, 64, warps=8, team=4, stages=1),
        KeyTile(256, 256, 32, 64, warps=8, team=2, stages=1, values_in_registers=True),
    ),
}
# By head size, in place of those. Pairs of warps have no registers to spare for the rare features.
PAIRED_BACKWARD = {
    128: KeyTile(128, 128, 32, 128, warps=8, paired=True),
    256: KeyTile(256, 256, 32, 64, warps=8, paired=True),
}
# Two small blocks to a multiprocessor, where shared memory allows it.
NARROW_BACKWARD = KeyTile(128, 128, 64, 64, warps=4, team=2, stages=1)
DQ = (
    QueryTile(64, 64, 64, 64, warps=4, queries_in_registers=True),
    QueryTile(128, 128, 64, 64, warps=4),
    QueryTile(192, 128, 64, 64, warps=4),
    QueryTile(256, 256, 64, 32, warps=4),
)


def instance_of(arch: str, role: str, dtype: str, tile: Tile, features: Feature = PLAIN) -> Instance:
    options: dict[str, Any] = asdict(tile) | {"shared_limit": ARCHITECTURES[arch].shared_kb * 1024}
    sizes = {name: options.pop(name) for name in ("head_dim", "head_dim_v", "block_q", "block_k")}
    if role == "forward":
        # Registers hold two blocks of four warps in any case, so this only tells the schedule what fits.
        queries = 0 if options["queries_in_registers"] else tile.block_q * tile.head_dim
        shared_bytes = 2 * (queries + tile.block_k * (tile.head_dim + tile.head_dim_v))
        options["resident_blocks"] = max(tile.resident_blocks, min(options["shared_limit"] // shared_bytes, 2))
        # A warp's rows stay with one head. A mask's lists of tiles are for whole tiles of one head.
        sizes |= {"packs": 0 if Feature.TILE_MASK in features else tile.block_q // tile.warps, "splits_keys": True}
    writes_dq = role == "backward"
    return Instance(arch, "sm80", role, dtype, features=features, writes_dq=writes_dq, options=options, **sizes)


def masked(tiles: tuple[Tile, ...]) -> Iterator[Tile]:
    """A masked call with head sizes 192 and 128 takes the bucket of 256."""
    return (tile for tile in tiles if tile.head_dim == tile.head_dim_v)


def instances() -> Iterator[Instance]:
    for arch in TEAM_BACKWARD:
        for dtype in DTYPES:
            for pages in (PLAIN, Feature.PAGES):
                yield from (instance_of(arch, "forward", dtype, tile, pages) for tile in PLAIN_FORWARD)
                yield from (instance_of(arch, "forward", dtype, tile, pages | GENERAL) for tile in GENERAL_FORWARD)
            yield from (instance_of(arch, "forward", dtype, tile, MASKED) for tile in masked(GENERAL_FORWARD))
            for team in TEAM_BACKWARD[arch]:
                yield instance_of(arch, "backward", dtype, PAIRED_BACKWARD.get(team.head_dim, team))
                yield instance_of(arch, "backward", dtype, team, GENERAL)
            yield from (instance_of(arch, "backward", dtype, team, MASKED) for team in masked(TEAM_BACKWARD[arch]))
            yield instance_of(arch, "backward", dtype, NARROW_BACKWARD).alternative("narrow")
            yield from (instance_of(arch, "backward_dq", dtype, tile, GENERAL) for tile in DQ)
            yield from (instance_of(arch, "backward_dq", dtype, tile, MASKED) for tile in masked(DQ))
