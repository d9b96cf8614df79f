"""NVIDIA's kernels for head sizes past 256, and for MLA."""

from collections.abc import Iterator
from dataclasses import replace

from .instance import DTYPES, FP8_DTYPES, GENERAL, MASKED, Feature, Instance

WIDEST, ROTARY = 512, 64
DECODE = GENERAL | Feature.BIAS | Feature.PAGES


def instances() -> Iterator[Instance]:
    for dtype in DTYPES:
        for arch in ("sm80", "sm86"):
            forward = Instance(arch, "sm80", "forward", dtype, WIDEST, 32, 32, subfamily="wide")
            yield replace(forward, features=GENERAL | Feature.PAGES)
            yield from _with_every_feature(forward)
        forward = Instance("sm90", "sm90", "forward", dtype, WIDEST, 64, 64, subfamily="wide")
        # Hopper's warpgroups have no registers to spare for features that a call does not use.
        yield replace(forward, features=Feature.PAGES)
        yield _backward(forward)
        yield from (replace(_latent(forward, Feature.PAGES), kv_dtype=kv_dtype) for kv_dtype in (dtype, "e4m3"))
        yield from _with_every_feature(forward)


def _backward(forward: Instance) -> Instance:
    return replace(forward, role="backward", deterministic=True, writes_dq=True)


def _latent(forward: Instance, features: Feature) -> Instance:
    return replace(forward, role="decode", head_dim=ROTARY, features=features | Feature.LATENT)


def _with_every_feature(forward: Instance) -> Iterator[Instance]:
    yield replace(forward, features=MASKED)
    yield replace(_backward(forward), features=MASKED)
    for kv_dtype in (forward.dtype, *FP8_DTYPES):
        yield replace(forward, role="decode", kv_dtype=kv_dtype, head_dim=WIDEST + ROTARY, features=DECODE)
        yield replace(_latent(forward, DECODE), kv_dtype=kv_dtype)
