"""The kernels of csrc/amd/cdna/wide, for head sizes past 256 and for MLA. Each instance carries every feature."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from ..architectures import archs_of
from .cdna import DECODE, FLAGS, FP8
from .instance import DTYPES, MASKED, Feature, Instance
from .scratch import BASIC_SGPR_ALLOCATOR, NO_VECTOR_COMBINE


def instances() -> Iterator[Instance]:
    for arch, dtype in product(archs_of("cdna"), DTYPES):
        forward = Instance(
            arch=arch,
            family="cdna",
            subfamily="wide",
            role="forward",
            dtype=dtype,
            head_dim=512,
            block_q=64,
            block_k=32,
            features=MASKED,
            compiler_flags=FLAGS + NO_VECTOR_COMBINE + BASIC_SGPR_ALLOCATOR,
        )
        yield forward
        yield replace(forward, role="backward", block_q=32, deterministic=True, writes_dq=True)
        for kv_dtype in (dtype, FP8):
            decode = replace(forward, role="decode", kv_dtype=kv_dtype, head_dim=576, features=DECODE)
            yield from (decode, replace(decode, head_dim=64, features=DECODE | Feature.LATENT))
