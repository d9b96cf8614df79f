"""The decode kernel of every NVIDIA card."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..architectures import ARCHITECTURES, archs_of
from .instance import DTYPES, FP8_DTYPES, GENERAL, Feature, Instance

ROW_ADDRESS_BYTES = 16


class Pipeline(NamedTuple):
    block_k: int
    stages: int
    most_blocks: int = 2
    one_block_saturates: bool = False  # With few rows, one block on each multiprocessor reads at the memory's speed.


# By head size and bytes per stored element.
PIPELINES = {
    (64, 2): Pipeline(64, 4, most_blocks=3),
    (128, 2): Pipeline(64, 3, one_block_saturates=True),
    (256, 2): Pipeline(32, 3),
    (64, 1): Pipeline(128, 3, most_blocks=3),
    (128, 1): Pipeline(128, 3),
    (256, 1): Pipeline(64, 3),
}
# Less shared memory takes shorter pipelines: for two blocks on sm80, and for one on sm86.
SHORTER_PIPELINES = {
    "sm80": {(128, 2): Pipeline(64, 2), (128, 1): Pipeline(128, 2)},
    "sm86": {(128, 1): Pipeline(128, 2)},
}


def instances() -> Iterator[Instance]:
    for arch in (*archs_of("sm80"), *archs_of("sm90")):
        pipelines = PIPELINES | SHORTER_PIPELINES.get(arch, {})
        for dtype in DTYPES:
            for kv_dtype in (dtype, *FP8_DTYPES):
                for head_dim in (64, 128, 256):
                    yield _decode(arch, dtype, kv_dtype, head_dim, pipelines[head_dim, _bytes(kv_dtype)])
    for dtype in DTYPES:
        # Up to 16 rows: warps of their own copy the keys, and their block has a multiprocessor to itself.
        yield replace(_decode("sm90", dtype, dtype, 128, Pipeline(64, 4, most_blocks=1)), block_q=16, tag="rows16")


def _bytes(dtype: str) -> int:
    return 1 if dtype in FP8_DTYPES else 2


def _decode(arch: str, dtype: str, kv_dtype: str, head_dim: int, pipeline: Pipeline) -> Instance:
    shared_bytes = pipeline.stages * pipeline.block_k * (2 * head_dim * _bytes(kv_dtype) + ROW_ADDRESS_BYTES)
    # Each block also takes 1 KB that the runtime reserves.
    resident_blocks = min((ARCHITECTURES[arch].shared_kb + 1) * 1024 // (shared_bytes + 1024), pipeline.most_blocks)
    return Instance(
        arch=arch,
        family="nvidia",
        role="decode",
        dtype=dtype,
        kv_dtype=kv_dtype,
        head_dim=head_dim,
        block_q=64,
        block_k=pipeline.block_k,
        features=GENERAL | Feature.BIAS | Feature.PAGES,
        options={
            "stages": pipeline.stages,
            "resident_blocks": resident_blocks,
            "saturating_blocks": 1 if pipeline.one_block_saturates else resident_blocks,
        },
    )
