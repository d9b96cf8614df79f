"""The FP8 and INT8 forward kernels of sm90."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from .instance import GENERAL, Instance


@dataclass(frozen=True)
class ForwardTile:
    head_dim: int
    block_q: int
    stages: int  # Of K and of V.
    ping_pong: bool = True  # The consumers start their GEMMs in strict rotation.


def forward_instance(tile: ForwardTile, scheme: str) -> Instance:
    options = asdict(tile)
    sizes = {name: options.pop(name) for name in ("head_dim", "block_q")}
    return Instance("sm90", "sm90", "quantized_forward", scheme, block_k=128, options=options, **sizes)


PLAIN_FORWARD = (ForwardTile(64, 192, stages=4), ForwardTile(128, 192, stages=4), ForwardTile(256, 128, stages=2))
GENERAL_FORWARD = tuple(replace(tile, block_q=128) for tile in PLAIN_FORWARD)
ALTERNATIVE_FORWARD = (
    *(("short", replace(tile, block_q=128)) for tile in PLAIN_FORWARD if tile.block_q > 128),
    *(("free", replace(tile, ping_pong=False)) for tile in PLAIN_FORWARD),
)


def instances() -> Iterator[Instance]:
    for scheme in ("fp8", "sage"):
        yield from (forward_instance(tile, scheme) for tile in PLAIN_FORWARD)
        yield from (replace(forward_instance(tile, scheme), features=GENERAL) for tile in GENERAL_FORWARD)
        yield from (forward_instance(tile, scheme).alternative(tag) for tag, tile in ALTERNATIVE_FORWARD)
