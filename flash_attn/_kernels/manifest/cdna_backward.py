"""The backward kernels of csrc/amd/cdna."""

from collections.abc import Iterator
from itertools import product

from ..architectures import archs_of
from .cdna import FLAGS, mask_features
from .instance import DTYPES, GENERAL, MASKED, PLAIN, Feature, Instance
from .scratch import BASIC_SGPR_ALLOCATOR, NO_VECTOR_COMBINE

BUCKETS = ((64, 64), (128, 128), (192, 128), (256, 256))
# A block's four waves own 32 rows each, and take the other side's rows in steps.
OWN_ROWS, STEP_ROWS = 128, 32


def instances() -> Iterator[Instance]:
    for arch, role, dtype, sizes in product(archs_of("cdna"), ("backward", "backward_dq"), DTYPES, BUCKETS):
        masked = mask_features(sizes[0]) if role == "backward" else (MASKED,) * (sizes[0] < 256)
        yield from (_backward(arch, role, dtype, *sizes, features) for features in (PLAIN, GENERAL, *masked))


def _backward(arch: str, role: str, dtype: str, head_dim: int, head_dim_v: int, features: Feature) -> Instance:
    owns_keys = role == "backward"
    cdna4 = arch == "gfx950"
    # Masks take the last registers that a second wave would leave, as does keeping fp16 in the range of gfx90a's MFMA.
    tight = Feature.TILE_MASK in features and (owns_keys or head_dim == 128)
    tight |= owns_keys and (arch, dtype, features) == ("gfx90a", "fp16", GENERAL)
    waves_per_simd = 2 if head_dim <= (64 if owns_keys else 128) and not tight else 1
    crowded = waves_per_simd == 2 or (cdna4 and owns_keys and (head_dim, features) == (192, MASKED))
    options = {
        "waves_per_simd": waves_per_simd,
        "read_ahead": 2 if crowded else 6 if cdna4 and head_dim == 128 else 4 if cdna4 else 3,
    }
    if owns_keys:
        # Before gfx950, the streamed rows pass through registers on their way to LDS.
        options |= {"two_sweeps": head_dim >= (256 if cdna4 else 192), "halves_dq": head_dim == 256 and not cdna4}
    # Masks leave the largest heads no registers for a share of dQ, so that instance holds the kernel for dQ too.
    pair = features == MASKED and head_dim == 256
    dq_flags = NO_VECTOR_COMBINE + BASIC_SGPR_ALLOCATOR * (features == MASKED)
    return Instance(
        arch=arch,
        family="cdna",
        role=role,
        dtype=dtype,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        block_q=STEP_ROWS if owns_keys else OWN_ROWS,
        block_k=OWN_ROWS if owns_keys else STEP_ROWS,
        features=features,
        deterministic=pair,
        writes_dq=pair,
        options=options,
        compiler_flags=FLAGS + (() if owns_keys and not pair else dq_flags),
    )
