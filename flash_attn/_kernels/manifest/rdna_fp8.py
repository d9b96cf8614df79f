"""The 8-bit kernels of csrc/amd/rdna, which only gfx12 has."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from .instance import GENERAL, PLAIN, Feature, Instance
from .rdna import FLAGS

OWN_ROWS, STEP_ROWS = 128, 64
# A tile waits in the registers of all the block's waves. Where those run short, a block has twice the waves.
MANY_ROWS = 256


def instances() -> Iterator[Instance]:
    for width, features in product((64, 128, 256), (PLAIN, GENERAL)):
        yield _backward(width, features)
        for scheme in ("fp8", "sage"):
            own_rows = MANY_ROWS if width == 256 else OWN_ROWS
            forward = _instance("quantized_forward", scheme, width, features, own_rows, STEP_ROWS, read_ahead=4)
            yield forward
            if features == PLAIN and width <= 128:
                # Small blocks for short sequences, or twice the waves to share each tile's loads on long ones.
                rows = 64 if width == 64 else MANY_ROWS
                yield replace(forward, block_q=rows).alternative(f"q{rows}")


def _backward(width: int, features: Feature) -> Instance:
    """One instance holds both kernels. Its tile is that of the one for dK and dV."""
    # A sweep sums at most 128 channels of dK or dQ, and dV has one of its own unless the registers hold both.
    options = {"sweeps": max(width // 128, 1), "dv_apart": width == 256 or (width == 128 and features == GENERAL)}
    own_rows = MANY_ROWS if width == 256 or (width == 128 and features == PLAIN) else OWN_ROWS
    instance = _instance("quantized_backward", "fp8", width, features, STEP_ROWS, own_rows, **options)
    return replace(instance, deterministic=True, writes_dq=True)


def _instance(role: str, scheme: str, width: int, features: Feature, *tile: int, **options: int) -> Instance:
    block_q, block_k = tile
    return Instance(
        "gfx12", "rdna", role, scheme, width, block_q, block_k, features=features, options=options, compiler_flags=FLAGS
    )
