"""The wgmma and TMA kernels of sm90."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from .instance import DTYPES, GENERAL, MASKED, PLAIN, Feature, Instance


@dataclass(frozen=True)
class ForwardTile:
    head_dim: int
    head_dim_v: int
    block_q: int
    block_k: int
    stages: int = 2  # Of K and of V.
    q_stages: int = 2
    q_in_registers: bool = False
    early_steps: int = 0  # Runs of 16 keys that are exponentiated before the wait for P V, in spare registers.


@dataclass(frozen=True)
class BackwardTile:
    head_dim: int
    head_dim_v: int
    block_q: int  # Queries streamed past the resident keys at a time.
    passes: int = 1  # 2: dQ has a pass of its own.
    dq_block: int = 64  # Keys streamed at a time in that pass.
    block_k: int = 128


def instance_of(tile: ForwardTile | BackwardTile, dtype: str, features: Feature = PLAIN) -> Instance:
    options = asdict(tile)
    sizes = {name: options.pop(name) for name in ("head_dim", "head_dim_v", "block_q", "block_k")}
    forward = Instance("sm90", "sm90", "forward", dtype, features=features, options=options, **sizes)
    if isinstance(tile, ForwardTile):
        # Several heads in a warp's 16 rows would slow short dense calls, and the other features do not allow them.
        serves_caches = features != PLAIN and features in Feature.PAGES | Feature.CACHE_MASK
        return replace(forward, packs=1 if serves_caches else 16, splits_keys=True)
    return replace(forward, role="backward", deterministic=True, writes_dq=True, finds_delta=True)


PLAIN_FORWARD = (
    ForwardTile(64, 64, 192, 128, stages=3),
    ForwardTile(80, 80, 128, 128, early_steps=3),
    ForwardTile(96, 96, 128, 128, early_steps=3),
    ForwardTile(128, 128, 128, 128, early_steps=4),
    ForwardTile(192, 128, 128, 128, q_stages=1, early_steps=4),
    ForwardTile(192, 192, 128, 112, q_stages=1),
    ForwardTile(256, 256, 128, 80, q_stages=1),
)
# For lengths that waste much of the taller tile.
SHORT_FORWARD = (ForwardTile(64, 64, 128, 128, stages=4, q_in_registers=True, early_steps=3),)
# A third consumer hides more of the softmax, but has registers for fewer keys.
TALL_FORWARD = tuple(ForwardTile(size, size, 192, 96) for size in (80, 96))
# For cross-attention to a short text, whose keys fit one narrow tile. Over several steps the wider tile is quicker.
FEW_KEYS_FORWARD = ForwardTile(64, 64, 192, 80, stages=3)
GENERAL_FORWARD = (
    ForwardTile(64, 64, 128, 128, stages=3),
    ForwardTile(128, 128, 128, 128),
    ForwardTile(256, 256, 128, 80, q_stages=1),
)
# For a boolean mask alone or a mask over a cache, for a bias alone, and for everything. Tiles of a bias take the room
# of a stage of Q or of K.
LISTED_FORWARD = (*SHORT_FORWARD, PLAIN_FORWARD[3])
MASKED_FORWARD = (
    ForwardTile(64, 64, 128, 128, stages=3),
    ForwardTile(128, 128, 128, 128, q_stages=1),
    ForwardTile(256, 256, 128, 64, q_stages=1),
)
# A third consumer hides more of the work on each score.
BIAS_FORWARD = (
    ForwardTile(32, 32, 192, 128),
    ForwardTile(64, 64, 192, 128),
    ForwardTile(128, 128, 128, 128, q_stages=1, early_steps=3),
)
GENERAL_BACKWARD = (BackwardTile(64, 64, 128), BackwardTile(128, 128, 64), BackwardTile(256, 256, 64, passes=2))
# For a boolean mask alone, and for a bias alone.
LEAN_BACKWARD = GENERAL_BACKWARD[:2]
BIAS_BACKWARD = (BackwardTile(32, 32, 128), *LEAN_BACKWARD)
PLAIN_BACKWARD = (
    *GENERAL_BACKWARD,
    BackwardTile(32, 32, 128),
    BackwardTile(48, 48, 128),
    BackwardTile(80, 80, 64),
    BackwardTile(96, 96, 64),
    BackwardTile(192, 128, 64, passes=2, dq_block=80),
    BackwardTile(192, 192, 64, passes=2),
)


def instances() -> Iterator[Instance]:
    for dtype in DTYPES:
        for pages in (PLAIN, Feature.PAGES):
            yield from (instance_of(tile, dtype, pages) for tile in PLAIN_FORWARD)
            yield from (replace(instance_of(tile, dtype, pages), tag="short") for tile in SHORT_FORWARD)
            yield from (instance_of(tile, dtype, pages | GENERAL) for tile in GENERAL_FORWARD)
            yield from (instance_of(tile, dtype, pages | Feature.CACHE_MASK) for tile in LISTED_FORWARD)
        yield from (replace(instance_of(tile, dtype), tag="tall") for tile in TALL_FORWARD)
        yield replace(instance_of(FEW_KEYS_FORWARD, dtype), tag="few_keys", most_keys=FEW_KEYS_FORWARD.block_k)
        for features, tiles in (
            (Feature.TILE_MASK, LISTED_FORWARD),
            (Feature.BIAS, BIAS_FORWARD),
            (MASKED, MASKED_FORWARD),
        ):
            yield from (replace(instance_of(tile, dtype, features), packs=0) for tile in tiles)
        yield from (instance_of(tile, dtype) for tile in PLAIN_BACKWARD)
        # The forward is no quicker with a soft cap alone: tanh and exp2 keep its special function units full.
        for features in (Feature.SOFT_CAP, Feature.DROPOUT, GENERAL, MASKED):
            yield from (instance_of(tile, dtype, features) for tile in GENERAL_BACKWARD)
        yield from (instance_of(tile, dtype, Feature.TILE_MASK) for tile in LEAN_BACKWARD)
        # Encoders train on padded batches with dropout, at a head size where the masked instance spills.
        yield instance_of(LEAN_BACKWARD[0], dtype, Feature.TILE_MASK | Feature.DROPOUT)
        yield from (instance_of(tile, dtype, Feature.BIAS | Feature.BIAS_GRADIENT) for tile in BIAS_BACKWARD)
