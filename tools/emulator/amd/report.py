"""Reports each AMD kernel's resources and main loop, beside AMD's assembly and Composable Kernel's stock kernels.

FLASH_ATTN_KERNELS chooses the kernels, and whatever is missing is built first. docs/emulator.md explains the columns.
"""

import argparse
import os
import subprocess
import sys
from typing import TYPE_CHECKING

from flash_attn._kernels.architectures import AMD_ARCHS, ARCHITECTURES, cards_of
from flash_attn._kernels.manifest import all_instances
from tools.build_support.common import BuildError
from tools.build_support.targets import Targets, choose_instances

from .build import emulated_environment

if TYPE_CHECKING:
    from .main_loop import MainLoop

CARDS = tuple(card for arch in AMD_ARCHS for card in cards_of(arch))
# The cards of a Radeon generation run the same code.
ONE_OF_EACH = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
CATEGORIES = {
    "matrix": ["mfma"],
    "VALU": ["valu"],
    "trans": ["transcendental"],
    "LDS": ["lds"],
    "memory": ["vmem", "scratch", "smem", "cache"],
    "scalar": ["salu", "branch"],
    "wait": ["wait", "barrier", "nop"],
}


def main() -> None:
    parser = argparse.ArgumentParser("tools/kernel_report", description=__doc__)
    parser.add_argument("archs", nargs="*", metavar="ARCH", help=f"by default, {', '.join(ONE_OF_EACH)}")
    parser.add_argument("--causal", action="store_true", help="add a row for each kernel under a causal mask")
    parser.add_argument("--no-baselines", action="store_true", help="leave out AMD's kernels")
    parser.add_argument("--listing", action="store_true", help="print each main loop, with counts and conflicts")
    options = parser.parse_args()
    if unknown := set(options.archs) - set(CARDS):
        parser.error(f"unknown architecture {min(unknown)!r}; known: {', '.join(CARDS)}")
    try:
        if options.archs == [os.environ.get("FLASH_ATTN_EMULATED_ARCH")]:
            sys.exit(_report(options.archs[0], options))
        # A process can hold the library of only one architecture.
        command = [sys.executable, "-m", __spec__.name, *(word for word in sys.argv[1:] if word not in CARDS)]
        archs = options.archs or ONE_OF_EACH
        sys.exit(any([subprocess.run([*command, arch], env=emulated_environment(arch)).returncode for arch in archs]))
    except BuildError as error:
        sys.exit(f"flash-attn: {error}")


def _report(arch: str, options: argparse.Namespace) -> bool:
    """Returns whether any kernel failed."""
    from . import assembly, main_loop, stock, workloads

    instances = choose_instances(all_instances(), Targets(tuple(ARCHITECTURES[arch].lineage())))
    masks = (False, True) if options.causal else (False,)
    kernels = [kernel for instance in instances for kernel in workloads.passes(instance)]
    chosen = [workloads.of_pass(kernel, causal) for kernel in kernels for causal in masks]
    roles = set() if options.no_baselines else {instance.role for instance in instances} or {"forward", "backward"}
    if "forward" in roles:
        chosen += [workloads.assembly_forward(arch)] if arch in assembly.ARCHS else []
        chosen += [workloads.stock_forward(arch)] if arch in stock.FAMILIES else []
    if "backward" in roles and arch in stock.FAMILIES:
        chosen.append(workloads.stock_backward(arch))

    print(f"{arch}, emulated. Counts are wave-instructions per 32 x 32 scores in the main loop; they are not speeds.")
    width = max((len(workload.name) for workload in chosen), default=0)
    loops: list[MainLoop] = []
    for workload in chosen:
        try:
            loops.append(main_loop.measure(workload, arch))
        except RuntimeError as error:
            print(f"{workload.name} failed: {error}")
            continue
        cells = _cells(loops[-1])
        if len(loops) == 1:
            print(" " * width, *(f"{heading:>6}" for heading in cells))
        print(workload.name.ljust(width), *(cell.rjust(max(len(key), 6)) for key, cell in cells.items()), flush=True)
    for loop in loops if options.listing else ():
        _print_listing(loop)
    return len(loops) < len(chosen)


def _cells(loop: "MainLoop") -> dict[str, str]:
    kernel, counts = loop.kernel, loop.by_category
    numbers = {
        "VGPRs": kernel.vgprs - kernel.agprs,
        "AGPRs": kernel.agprs,
        "SGPRs": kernel.sgprs,
        "LDS-KB": loop.lds_bytes / 1024,
        "spills": kernel.vgpr_spills,
        "scratch": kernel.scratch_bytes,
        "waves": loop.waves_per_simd,
        "total": loop.instructions,
        **{heading: sum(counts.get(name, 0) for name in names) for heading, names in CATEGORIES.items()},
        "conflicts": loop.conflict_cycles,
        "busy%": round(100 * loop.overlap.busy),
        "idle": loop.overlap.longest_idle,
        "lead": loop.shortest_lead.instructions if loop.shortest_lead else 0,
        "lead-rows": loop.lead_rows,
    }
    return {heading: f"{round(number, 1):g}" for heading, number in numbers.items()}


def _print_listing(loop: "MainLoop") -> None:
    print(f"\n{loop.name}: address, executions per 32 x 32 scores, instruction")
    for line in loop.lines:
        notes = [f"{line.conflict_cycles / line.executions:g} cycles of conflicts"] if line.conflict_cycles else []
        if line.address == loop.overlap.idle_until:
            notes.append("ends the longest idle stretch")
        if loop.shortest_lead and line.address == loop.shortest_lead.address:
            notes.append("has the shortest lead")
        remark = f"  <- {'; '.join(notes)}" if notes else ""
        print(f"{line.address:6x} {line.executions / loop.score_blocks:6.3f}  {line.text}{remark}")


if __name__ == "__main__":
    main()
