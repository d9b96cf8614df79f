"""The emulator from Python: describe a code object's kernels, run one, or profile what a library launches."""

import functools
import importlib.util
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from . import build


@dataclass(frozen=True)
class Kernel:
    name: str
    lds_bytes: int
    scratch_bytes: int
    max_threads: int
    vgprs: int  # AGPRs included
    agprs: int
    sgprs: int
    vgpr_spills: int
    sgpr_spills: int


class Line(NamedTuple):
    address: int
    text: str
    category: str
    executions: int
    conflict_cycles: int


@dataclass(frozen=True)
class Profile:
    kernel: Kernel
    grid: list[int]
    block: list[int]
    lds_bytes: int
    executed: int
    listing: list[Line]  # of the functions that ran
    traces: list[list[int]]  # for each wave of the longest block, indices into the listing


def kernels(code_object: bytes) -> list[Kernel]:
    return [Kernel(**fields) for fields in _binding().kernels(code_object)]


def code_objects(library: Path, arch: str) -> list[bytes]:
    """The code objects for one architecture in a HIP library or object file."""
    contents = library.read_bytes()
    offsets = [match.start() for match in re.finditer(b"__CLANG_OFFLOAD_BUNDLE__", contents)]
    return [code for offset in offsets if (code := _binding().unbundle(contents, offset, arch))]


def run(
    code_object: bytes,
    kernel: str,
    grid: Sequence[int],
    block: Sequence[int],
    arguments: bytes,
    *,
    reads: Sequence[torch.Tensor] = (),
    writes: Sequence[torch.Tensor] = (),
    lds_bytes: int = 0,
    seed: int = 0,
    profile: bool = False,
) -> Profile:
    """Runs one launch, which may touch only the given tensors. A broken rule raises RuntimeError."""
    spans = [(*span(tensor), False) for tensor in reads] + [(*span(tensor), True) for tensor in writes]
    grid, block = ([*extents, 1, 1][:3] for extents in (grid, block))
    return _profile(_binding().run(code_object, kernel, grid, block, lds_bytes, arguments, spans, seed, profile))


@contextmanager
def recording() -> Iterator[list[Profile]]:
    """On leaving, the list holds a profile of each launch made through the stand-in HIP runtime."""
    profiles: list[Profile] = []
    _binding().start_recording()
    try:
        yield profiles
    finally:
        profiles.extend(map(_profile, _binding().stop_recording()))


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of a tensor's first byte, and the number of bytes up to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size() if tensor.numel() else 0


def _profile(fields: dict[str, Any]) -> Profile:
    records: dict[str, Any] = {
        "kernel": Kernel(**fields["kernel"]),
        "listing": [Line(*line) for line in fields["listing"]],
    }
    return Profile(**fields | records)


@functools.cache
def _binding() -> ModuleType:
    specification = importlib.util.spec_from_file_location("_emulator", build.binding())
    assert specification and specification.loader
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
