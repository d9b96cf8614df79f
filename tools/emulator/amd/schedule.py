"""A coarse model of one compute unit, which replays a block's instruction traces to see when the matrix cores starve.

It ranks schedules; it does not predict speed. Each wave issues in order, an instruction at most every four cycles.
The waves of a SIMD share its vector unit and its matrix core, and all waves share the LDS.
"""

import heapq
import itertools
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from .api import Line, Profile

SIMDS = 4
ISSUE_CYCLES = 4
LATENCY = {"lds": 64, "smem": 64, "vmem": 500}
SLOW_INTEGER = ("v_mul_lo_u32", "v_mul_hi_u32", "v_mul_hi_i32", "v_mad_u64_u32", "v_mad_i64_i32")


class Cost(NamedTuple):
    unit: str  # the shared unit that the instruction occupies, if any
    cycles: int  # for which it occupies that unit
    issue: int  # until the wave's next instruction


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
    arrivals: dict[str, list[int]] = field(default_factory=lambda: {"vmcnt": [], "lgkmcnt": []})


def wait_counts(line: Line) -> dict[str, int]:
    return {name: int(count) for name, count in re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", line.text)}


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


def _cost(line: Line, arch: str) -> Cost:
    mnemonic = line.text.split()[0]
    if shape := re.match(r"v_mfma\w*_(\d+)x", mnemonic):
        # A quicker type sums more terms in the same time: a cycle for each row, or two in these cases.
        slow = arch == "gfx90a" or (mnemonic.endswith("f8f6f4") and "cbsz:4" not in line.text)
        return Cost("mfma", max(int(shape[1]) * (2 if slow else 1), 8), ISSUE_CYCLES)
    if line.category in ("valu", "transcendental"):
        cycles = 16 if mnemonic in SLOW_INTEGER else ISSUE_CYCLES
        if line.category == "transcendental":
            cycles = 8 if arch == "gfx950" else 16
        return Cost("packed" if re.match(r"v_pk_\w+_f32", mnemonic) else "valu", cycles, cycles)
    if line.category == "lds":
        width = re.search(r"_[bui](\d+)", mnemonic)
        words = max(int(width[1]) // 32, 1) if width else 1
        cycles = 2 * words * (2 if re.match(r"ds_(read|write)2", mnemonic) else 1)
        if arch == "gfx950" and mnemonic.startswith(("ds_read_b64", "ds_read_b128")):
            cycles //= 2
        return Cost("lds", cycles + round(line.conflict_cycles / max(line.executions, 1)), ISSUE_CYCLES)
    if mnemonic == "s_nop":
        return Cost("", 0, ISSUE_CYCLES * (int(line.text.split()[1], 0) + 1))
    return Cost("", 0, ISSUE_CYCLES)


def _replay(profile: Profile, steady: list[set[int]], arch: str, resident_blocks: int) -> dict[int, list[Product]]:
    """The MFMAs of each SIMD, in order."""
    lines = profile.listing
    costs = {number: _cost(line, arch) for number, line in enumerate(lines) if line.executions}
    waits = {number: wait_counts(lines[number]) for number in costs if lines[number].category == "wait"}
    per_block = len(profile.traces)
    waves = [
        Wave(trace, steady[i % per_block], i % SIMDS, i // per_block)
        for i, trace in enumerate(profile.traces * resident_blocks)
    ]
    running = [per_block] * resident_blocks
    at_barrier: list[list[int]] = [[] for _ in running]
    free_at: dict[tuple[str, int], int] = defaultdict(int)
    products = defaultdict(list)

    ready = [(0, 0, index) for index in range(len(waves))]
    while ready:
        now, _, index = heapq.heappop(ready)
        wave = waves[index]
        number = wave.trace[wave.position]
        line, cost = lines[number], costs[number]
        vector, matrix = ("valu", wave.simd), ("mfma", wave.simd)

        start = max(now, free_at[vector]) if cost.unit in ("valu", "packed", "mfma") else now
        if cost.unit in ("packed", "mfma"):  # Packed fp32 arithmetic cannot run beside an MFMA.
            start = max(start, free_at[matrix])
        for counter, allowed in waits.get(number, {}).items():
            arrivals = wave.arrivals[counter]
            start = max(start, arrivals[-allowed - 1]) if len(arrivals) > allowed else start
        if start > now:
            heapq.heappush(ready, (start, -wave.priority, index))
            continue

        finish = now
        if cost.unit == "lds":
            finish = free_at["lds", 0] = max(now, free_at["lds", 0]) + cost.cycles
        elif cost.unit:
            free_at[vector] = now + cost.issue
        if cost.unit == "mfma":
            free_at[matrix] = now + cost.cycles
            products[wave.simd].append(Product(now, now + cost.cycles, line.address, wave.position in wave.steady))
        if line.category in ("vmem", "scratch"):
            wave.arrivals["vmcnt"].append(finish + LATENCY["vmem"])
        elif line.category in LATENCY:
            wave.arrivals["lgkmcnt"].append(finish + LATENCY[line.category])
        elif line.text.startswith("s_setprio"):
            wave.priority = int(line.text.split()[1], 0)

        wave.position += 1
        waiting = at_barrier[wave.block]
        if wave.position == len(wave.trace):
            running[wave.block] -= 1
        elif line.category == "barrier":
            waiting.append(index)
        else:
            heapq.heappush(ready, (now + cost.issue, -wave.priority, index))
        if len(waiting) == running[wave.block]:
            for released in waiting:
                heapq.heappush(ready, (now + ISSUE_CYCLES, -waves[released].priority, released))
            waiting.clear()
    return products
