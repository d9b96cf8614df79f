"""The FP8 and INT8 forward kernels of sm89, which sm120 runs too. All their other kernels are sm86's."""

from collections.abc import Iterator
from itertools import product

from ..architectures import ARCHITECTURES
from .instance import GENERAL, PLAIN, Instance


def instances() -> Iterator[Instance]:
    for scheme, width, features in product(("fp8", "sage"), (64, 128, 256), (PLAIN, GENERAL)):
        # Two strips of 16 queries halve a warp's reads of K and V, where the registers have room for them.
        warps = 4 if width == 64 or (width == 128 and features == PLAIN) else 8
        options = {"warps": warps, "shared_limit": ARCHITECTURES["sm89"].shared_kb * 1024}
        yield Instance("sm89", "sm89", "quantized_forward", scheme, width, 128, 64, features=features, options=options)
