"""Measures time and memory on one device."""

import ctypes
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

Work = Callable[[], object]
Reading = Callable[[], float]  # Seconds; valid after `wait`, so that taking it never stalls the device.
L2_FLUSH_BYTES = 256 << 20
HOST_CALLS = 50
RESTING_CYCLES_PER_MS = 2_000_000


class Meter:
    """The CPU's meter."""

    def wait(self) -> None:
        pass

    def rest(self, milliseconds: int) -> None:
        time.sleep(milliseconds / 1e3)

    def time(self, work: Work) -> Reading:
        start = time.perf_counter()
        work()
        elapsed = time.perf_counter() - start
        return lambda: elapsed

    def host_time(self, work: Work) -> Reading:
        self.wait()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            work()
        elapsed = time.perf_counter() - start
        return lambda: elapsed / HOST_CALLS

    def graphed(self, work: Work) -> Work:
        return work

    def peak_bytes(self, work: Work) -> int | None:
        """Growth of the resident set, which includes a back end's own scratch memory; None where it cannot be read."""
        try:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        except (AttributeError, OSError):
            return None
        before = _status_bytes("VmRSS")
        work()
        return max(0, _status_bytes("VmHWM") - before)


class GpuMeter(Meter):
    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device.index or 0)
        self.flush = torch.zeros(L2_FLUSH_BYTES // 4, device=device)

    def wait(self) -> None:
        torch.cuda.synchronize()

    def rest(self, milliseconds: int) -> None:
        torch.cuda._sleep(milliseconds * RESTING_CYCLES_PER_MS)  # On the device, so that the host stays ahead of it.

    def time(self, work: Work) -> Reading:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self.flush.sum()  # Writing would leave dirty lines, which the timed work would pay to evict.
        start.record()
        work()
        end.record()
        return lambda: start.elapsed_time(end) / 1e3

    def graphed(self, work: Work) -> Work:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work()  # Libraries set themselves up for each stream, which a capture forbids.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            work()

        def replay(alive: Work = work) -> None:  # The graph reads tensors that may have no other owner.
            graph.replay()

        return replay

    def peak_bytes(self, work: Work) -> int | None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before


def meter_for(device: torch.device) -> Meter:
    return GpuMeter(device) if device.type == "cuda" else Meter()


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
