"""What a kernel does in its steady state: the difference between a long run and a short one."""

import itertools
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from . import machine, schedule
from .api import Kernel, Line, Profile

SCORE_BLOCK = 32 * 32


class Workload(NamedTuple):
    """One kernel on one problem, whose loop runs over `length` keys (or queries) against `rows` fixed ones."""

    name: str
    rows: int
    run: Callable[[int], Profile]
    length: int = 512  # It is also run at twice this.
    sweeps: int = 1  # How often the same code goes over that length.


class LoadLead(NamedTuple):
    """How far a global load is ahead of the wait that covers it, in the same wave."""

    rows: float  # the keys (or queries) that the loop gets through meanwhile
    instructions: int
    address: int


@dataclass(frozen=True)
class MainLoop:
    name: str
    kernel: Kernel
    lds_bytes: int
    waves_per_simd: float
    lines: list[Line]  # what the longer run executes more often, with the differences as counts
    score_blocks: float  # of 32 x 32, that those lines compute
    overlap: schedule.Overlap
    shortest_lead: LoadLead | None

    @property
    def lead_rows(self) -> float:
        return self.shortest_lead.rows if self.shortest_lead else 0

    @property
    def instructions(self) -> float:
        return sum(line.executions for line in self.lines) / self.score_blocks

    @property
    def by_category(self) -> dict[str, float]:
        counts: Counter[str] = Counter()
        for line in self.lines:
            counts[line.category] += line.executions
        return {category: count / self.score_blocks for category, count in counts.items()}

    @property
    def conflict_cycles(self) -> float:
        return sum(line.conflict_cycles for line in self.lines) / self.score_blocks


def measure(workload: Workload, arch: str) -> MainLoop:
    short, long = workload.run(workload.length), workload.run(2 * workload.length)
    differences = [
        after._replace(
            executions=after.executions - before.executions,
            conflict_cycles=after.conflict_cycles - before.conflict_cycles,
        )
        for before, after in zip(short.listing, long.listing, strict=True)
    ]
    lines = [line for line in differences if line.executions]
    loop = {number for number, line in enumerate(differences) if line.executions > 0}
    blocks = machine.resident_blocks(long, arch)
    steady = [schedule.steady_positions(trace, loop, workload.sweeps) for trace in long.traces]
    leads = []
    for short_trace, trace, positions in zip(short.traces, long.traces, steady, strict=True):
        extra_passes = Counter(trace) - Counter(short_trace)
        rows_per_pass = {number: workload.sweeps * workload.length / count for number, count in extra_passes.items()}
        leads += _load_leads(long.listing, trace, positions, rows_per_pass, arch)
    return MainLoop(
        name=workload.name,
        kernel=long.kernel,
        lds_bytes=long.lds_bytes,
        waves_per_simd=blocks * len(long.traces) / machine.SIMDS,
        lines=lines,
        score_blocks=workload.rows * workload.length / SCORE_BLOCK,
        overlap=schedule.overlap(long, steady, arch, blocks),
        shortest_lead=min(leads, default=None),
    )


def _load_leads(
    listing: list[Line], trace: list[int], steady: set[int], rows_per_pass: dict[int, float], arch: str
) -> list[LoadLead]:
    """Progress is measured in MFMAs, as a share of those between two executions of the same load."""
    mfmas = list(itertools.accumulate(listing[number].category == "mfma" for number in trace))
    previous: dict[int, int] = {}
    outstanding: deque[tuple[int, int]] = deque()
    leads = []
    for position, number in enumerate(trace):
        line = listing[number]
        if machine.counter(line, arch) == "vmcnt":
            outstanding.append((position, mfmas[position] - previous.get(number, 0)))
            previous[number] = mfmas[position]
        elif line.category == "wait":
            allowed = machine.wait_counts(line).get("vmcnt", len(outstanding))
            while len(outstanding) > allowed:
                issued, mfmas_per_pass = outstanding.popleft()
                access = listing[trace[issued]]
                if (
                    issued in steady
                    and trace[issued] in rows_per_pass
                    and access.category == "vmem"
                    and "_load" in access.text
                    and mfmas_per_pass  # A pass that only measures the rows has none.
                ):
                    rows = (mfmas[position] - mfmas[issued]) * rows_per_pass[trace[issued]] / mfmas_per_pass
                    leads.append(LoadLead(rows, position - issued, access.address))
    return leads
