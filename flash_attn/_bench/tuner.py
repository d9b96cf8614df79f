"""Finds the built kernels that could serve a case in place of the planner's own choice, and races them against it."""

import math
from dataclasses import replace
from functools import partial

import torch

from flash_attn._bench.case import Inputs
from flash_attn._bench.meters import Meter
from flash_attn._bench.peers import OURS, PEERS, Call
from flash_attn._bench.race import Result, Settings, Task, race_among
from flash_attn._dispatch import library
from flash_attn._kernels.tuning import LONGEST, Choice, choosing

# A rival must save more than timing noise does.
LEAST_GAIN = 1.02


def rivals_of(task: Task, arch: str, dtype: torch.dtype) -> list[str]:
    case = task.row.case

    def plan(*choices: Choice) -> set[str]:
        with choosing(*choices):
            kernels = case.plan(arch, dtype, task.backward).kernels
        return {kernel.name for kernel in kernels} if all(kernel.built for kernel in kernels) else set()

    if not (usual := plan()):
        return []
    return [name for name in library.build_info().kernels if name in plan(Choice(name, case.causal)) - usual]


def race_rivals(task: Task, rivals: list[str], settings: Settings, meter: Meter) -> dict[str, Result]:
    """Results by kernel; the planner's own choice is OURS."""
    contenders = {OURS: partial(_prepare, ())}
    contenders |= {name: partial(_prepare, (Choice(name, task.row.case.causal),)) for name in rivals}
    return race_among(dict(contenders), task, settings, meter)


def winner(results: dict[str, Result]) -> str | None:
    """The quickest rival that was right, if it beats the planner's own choice."""
    times = {name: result.seconds for name, result in results.items() if result.status == "ok" and result.seconds}
    to_beat = times.pop(OURS, math.inf) / LEAST_GAIN
    return min((name for name in times if times[name] < to_beat), key=times.__getitem__, default=None)


def lengths_served(length: int, timed: list[int]) -> tuple[int, int]:
    """The lengths that are nearer, by ratio, to this one than to any other that was timed."""
    shortest = max((math.isqrt(length * other) + 1 for other in timed if other < length), default=0)
    return shortest, min((math.isqrt(length * other) for other in timed if other > length), default=LONGEST)


def _prepare(choices: tuple[Choice, ...], inputs: Inputs) -> Call:
    return replace(PEERS[OURS].prepare(inputs), context=partial(choosing, *choices))
