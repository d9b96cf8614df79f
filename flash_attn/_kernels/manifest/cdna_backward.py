"""The backward kernels of csrc/amd/cdna."""

from collections.abc import Iterator
from itertools import product

from ..architectures import archs_of
from .cdna import FLAGS, NO_VECTOR_COMBINE
from .instance import DTYPES, GENERAL, PLAIN, Instance

BUCKETS = ((64, 64), (128, 128), (192, 128), (256, 256))
# A block's four waves own 32 rows each, and take the other side's rows in steps.
OWN_ROWS, STEP_ROWS = 128, 32


def instances() -> Iterator[Instance]:
    for arch, role, dtype, (head_dim, head_dim_v), features in product(
        archs_of("cdna"), ("backward", "backward_dq"), DTYPES, BUCKETS, (PLAIN, GENERAL)
    ):
        owns_keys = role == "backward"
        cdna4 = arch == "gfx950"
        # Keeping fp16 in the range of gfx90a's MFMA takes the last registers that a second wave would leave.
        tight = owns_keys and (arch, dtype, features) == ("gfx90a", "fp16", GENERAL)
        waves_per_simd = 2 if head_dim <= (64 if owns_keys else 128) and not tight else 1
        options = {
            "waves_per_simd": waves_per_simd,
            "read_ahead": 2 if waves_per_simd == 2 else 6 if cdna4 and head_dim == 128 else 4 if cdna4 else 3,
        }
        if owns_keys:
            # Before gfx950, the streamed rows pass through registers on their way to LDS.
            options |= {"two_sweeps": head_dim >= (256 if cdna4 else 192), "halves_dq": head_dim == 256 and not cdna4}
        yield Instance(
            arch=arch,
            family="cdna",
            role=role,
            dtype=dtype,
            head_dim=head_dim,
            head_dim_v=head_dim_v,
            block_q=STEP_ROWS if owns_keys else OWN_ROWS,
            block_k=OWN_ROWS if owns_keys else STEP_ROWS,
            features=features,
            options=options,
            compiler_flags=FLAGS + (() if owns_keys else NO_VECTOR_COMBINE),
        )
