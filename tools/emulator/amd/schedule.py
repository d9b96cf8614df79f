"""A coarse model of one compute unit, which replays a block's instruction traces to see when the matrix cores starve.

It ranks schedules; it does not predict speed. Each wave issues in order, at the costs that machine.py assumes.
The waves of a SIMD share its vector unit and its matrix core, and all waves share the LDS.
"""

import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .api import Profile
from .machine import LATENCY, SIMDS, cost, counter, is_rdna, wait_counts


class Overlap(NamedTuple):
    busy: float  # the share of cycles in which a matrix core works
    longest_idle: int  # cycles
    idle_until: int  # the address of the MFMA that ends that stretch


class Product(NamedTuple):
    start: int
    end: int
    address: int
    steady: bool


@dataclass
class Wave:
    trace: list[int]
    steady: set[int]
    simd: int
    block: int
    position: int = 0
    priority: int = 0
    arrivals: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))


def steady_positions(trace: list[int], loop: set[int], sweeps: int) -> set[int]:
    """The middle of a loop's first sweep in a trace: away from its start, and from the masked tiles at its end."""
    executions = defaultdict(list)
    for position, number in enumerate(trace):
        if number in loop:
            executions[number].append(position)
    return {
        position
        for positions in executions.values()
        for position in positions[max(len(positions) // sweeps // 4, 1) : len(positions) // sweeps * 5 // 8]
    }


def overlap(profile: Profile, steady: list[set[int]], arch: str, resident_blocks: int) -> Overlap:
    """`steady` holds each trace's steady positions."""
    busy = span = 0
    longest = (0, 0)
    for products in _replay(profile, steady, arch, resident_blocks).values():
        for before, product in itertools.pairwise(products):
            if product.steady:
                busy, span = busy + product.end - product.start, span + product.end - before.end
                longest = max(longest, (product.start - before.end, product.address))
    return Overlap(busy / max(span, 1), *longest)


def _replay(profile: Profile, steady: list[set[int]], arch: str, resident_blocks: int) -> dict[int, list[Product]]:
    """The MFMAs of each SIMD, in order."""
    lines = profile.listing
    costs = {number: cost(line, arch) for number, line in enumerate(lines) if line.executions}
    waits = {number: wait_counts(lines[number]) for number in costs if lines[number].category == "wait"}
    counters = {number: counter(lines[number], arch) for number in costs}
    per_block = len(profile.traces)
    waves = [
        Wave(trace, steady[i % per_block], i % SIMDS, i // per_block)
        for i, trace in enumerate(profile.traces * resident_blocks)
    ]
    running = [per_block] * resident_blocks
    at_barrier: list[list[int]] = [[] for _ in running]
    free_at: dict[tuple[str, int], int] = defaultdict(int)
    products = defaultdict(list)

    barrier_cycles = 1 if is_rdna(arch) else 4
    ready = [(0, 0, index) for index in range(len(waves))]
    while ready:
        now, _, index = heapq.heappop(ready)
        wave = waves[index]
        number = wave.trace[wave.position]
        line, (unit, cycles, issue) = lines[number], costs[number]
        vector, matrix = ("valu", wave.simd), ("mfma", wave.simd)
        lds = ("lds", wave.simd // 2 if is_rdna(arch) else 0)  # Each of the pair of compute units has its own port.

        start = max(now, free_at[vector]) if unit in ("valu", "packed", "mfma") else now
        if unit in ("packed", "mfma"):  # Packed fp32 arithmetic cannot run beside an MFMA.
            start = max(start, free_at[matrix])
        for name, allowed in waits.get(number, {}).items():
            arrivals = wave.arrivals[name]
            start = max(start, arrivals[-allowed - 1]) if len(arrivals) > allowed else start
        if start > now:
            heapq.heappush(ready, (start, -wave.priority, index))
            continue

        finish = now
        if unit == "lds":
            finish = free_at[lds] = max(now, free_at[lds]) + cycles
        elif unit:
            free_at[vector] = now + issue
        if unit == "mfma":
            free_at[matrix] = now + cycles
            products[wave.simd].append(Product(now, now + cycles, line.address, wave.position in wave.steady))
        if counted_by := counters[number]:
            wave.arrivals[counted_by].append(finish + LATENCY[line.category])
        elif line.text.startswith("s_setprio"):
            wave.priority = int(line.text.split()[1], 0)

        wave.position += 1
        waiting = at_barrier[wave.block]
        if wave.position == len(wave.trace):
            running[wave.block] -= 1
        elif line.category == "barrier":
            waiting.append(index)
        else:
            heapq.heappush(ready, (now + issue, -wave.priority, index))
        if len(waiting) == running[wave.block]:
            for released in waiting:
                heapq.heappush(ready, (now + barrier_cycles, -waves[released].priority, released))
            waiting.clear()
    return products
