"""Memory in which a stray read, a stray write or a missing write shows."""

import contextlib
import ctypes
import gc
import math
import re
from pathlib import Path

import torch

from tests.support.compare import locate

LAYOUTS = ("contiguous", "head_major", "gaps", "unaligned", "strided_channels")
GUARD = 512  # Elements of NaN on either side of a tensor.

_M_PERTURB = -6
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: 0)


@contextlib.contextmanager
def poisoned_allocations():
    """Whatever is allocated inside starts out as NaN: results and workspaces, on any device."""
    # torch fills empty tensors in its deterministic mode. The public switch also imports the compiler, for seconds.
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    _mallopt(_M_PERTURB, 0x100)  # glibc then fills new blocks with 0xff, for memory that does not come from torch.
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


class Guarded:
    """A (..., row, head, channel) `tensor` of NaN, cut from a larger buffer of NaN in the given layout."""

    def __init__(self, shape, dtype, device, layout="contiguous"):
        *outer, rows, heads, channels = shape
        self._layout, self._shape = layout, shape
        self._stored = {
            "contiguous": shape,
            "unaligned": shape,
            "head_major": (*outer, heads, rows, channels),
            "gaps": (*outer, rows + 3, heads + 1, channels + 8),
            "strided_channels": (*outer, rows, heads, 2 * channels),
        }[layout]
        self._buffer = torch.full((math.prod(self._stored) + 2 * GUARD,), torch.nan, dtype=dtype, device=device)
        self.tensor = self._cut(self._buffer)

    def _cut(self, buffer):
        start = GUARD + (self._layout == "unaligned")
        stored = buffer[start : start + math.prod(self._stored)].view(self._stored)
        if self._layout == "head_major":
            return stored.transpose(-2, -3)
        if self._layout == "strided_channels":
            return stored[..., ::2]
        rows, heads, channels = self._shape[-3:]
        return stored[..., :rows, :heads, :channels]

    def stray_write_fault(self, name):
        """None if nothing outside the tensor has changed."""
        written = ~self._buffer.isnan()
        self._cut(written).fill_(False)
        if not written.any():
            return None
        where = locate(written, self._buffer, torch.full_like(self._buffer, torch.nan), ["element"])
        return f"writes outside {name}, which starts at element {GUARD} with strides {self.tensor.stride()}: {where}"


def guarded_copy(values, device, layout="contiguous"):
    """`values` on the device, with NaN all around."""
    return Guarded(values.shape, values.dtype, device, layout).tensor.copy_(values)


def peak_bytes(backend, work):
    if backend.is_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before

    def resident_peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = resident_peak()
    work()
    return resident_peak() - before


@contextlib.contextmanager
def full_gpu(like, spare=0):
    """Inside, the GPU has room for only `spare` tensors like this one, whatever gaps earlier tests have left."""
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (spare + 0.5) * like.nbytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    held = []
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty_like(like))
        del held[:spare]
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
