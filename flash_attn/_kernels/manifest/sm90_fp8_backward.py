"""The FP8 backward kernels of sm90."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from .instance import GENERAL, Instance


@dataclass(frozen=True)
class BackwardTile:
    head_dim: int
    passes: int  # 1: all, with dQ in bf16; 2: dK with dV, and dQ; 3: one for each.
    dq_groups: int = 2  # Consumer warpgroups in the pass for dQ.
    ping_pong: bool = True


def backward_instance(tile: BackwardTile) -> Instance:
    options = asdict(tile)
    backward = Instance("sm90", "sm90", "quantized_backward", "fp8", options.pop("head_dim"), 64, 128)
    return replace(backward, options=options, deterministic=True, writes_dq=True, wide_dq=tile.passes == 1)


BACKWARD = (
    BackwardTile(64, passes=2, dq_groups=3),
    BackwardTile(128, passes=1),
    BackwardTile(256, passes=3),
)


def instances() -> Iterator[Instance]:
    for tile in BACKWARD:
        yield backward_instance(tile)
        # The general features need the registers that a third warpgroup would take.
        yield replace(backward_instance(BackwardTile(tile.head_dim, tile.passes)), features=GENERAL)
        yield backward_instance(replace(tile, ping_pong=False)).alternative("free")
