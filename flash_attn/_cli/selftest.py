"""Check each kernel family on this device against float64 attention, and print a report for a bug ticket."""

import argparse
import time
from collections import Counter

import torch

from flash_attn._api.explain import arch_of
from flash_attn._cli import arguments, machine
from flash_attn._cli.scenarios import SCENARIOS, Trial
from flash_attn._dispatch import library

HEAD_DIMS = [(32, 32), (64, 64), (72, 72), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512)]
# Of |result - exact| / |exact|. Rounding the probabilities and the result alone gives about a quarter of each.
TOLERANCES = {torch.bfloat16: 1.2e-2, torch.float16: 1.5e-3, torch.float32: 1e-5}
# Below 16 bits, about 1.5 times the usual error.
PRECISION_TOLERANCES = {"fp8_inputs": 0.04, "fp8": 0.1, "sage": 0.06, "sage_mxfp4": 0.25}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_device(parser)
    parser.add_argument("--dtype", nargs="+", choices=arguments.DTYPES, help="by default, each that the device takes")
    parser.add_argument("--head-dim", nargs="+", type=arguments.positive, metavar="D", help="by default, 32 to 512")


def run(options: argparse.Namespace) -> int:
    arch, start = arch_of(options.device), time.monotonic()
    print(f"{machine.description()}\n\nTesting {options.device} ({arch}). Each figure is the largest relative error.")
    dtypes = options.dtype or ["bf16", "fp16", *(["fp32"] if arch == "cpu" else [])]
    default_sizes = [(72, 72), (192, 128)] if arch == "cpu" else HEAD_DIMS  # The CPU's kernels take any size.
    sizes = [(size, size) for size in options.head_dim] if options.head_dim else default_sizes
    session = _Session(options.device)
    print(" " * 28 + "".join(f"{d if d == dv else f'{d}/{dv}':>9}" for d, dv in sizes))
    for dtype in dtypes:
        for scenario in SCENARIOS:
            print(f"{dtype} {scenario.name:<23}", end="", flush=True)
            for size in sizes:
                # Flushed one by one, so that the report shows where a crash or a hang happened.
                print(
                    f"{session.attempt(Trial(scenario, arch, arguments.DTYPES[dtype], *size)):>9}", end="", flush=True
                )
            print()
    print("", *session.notes, session.summary() + f" in {time.monotonic() - start:.0f} s", sep="\n")
    return 0 if session.counts["passed"] and not session.counts["failed"] else 1


class _Session:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.partial_build = bool(library.build_record().get("kernel_filter", True))
        self.counts = Counter(passed=0, failed=0, skipped=0)
        self.notes: dict[str, None] = {}
        self.kernels: set[str] = set()

    def attempt(self, trial: Trial) -> str:
        """Returns the table's cell."""
        plans = trial.plans()
        kernels = [kernel for plan in plans for kernel in plan.kernels]
        if refusal := next((plan.reason for plan in plans if plan.reason), None):
            return self._record("skipped", "-", f"Skipped: {refusal}")
        if self.partial_build and not all(kernel.built for kernel in kernels):
            return self._record("skipped", "-", "Skipped: calls whose kernels were left out of this build")
        self.kernels.update(kernel.name for kernel in kernels)
        subject = f"FAILED: {trial.scenario.name}, head size {trial.head_dim} ({', '.join(k.name for k in kernels)})"
        try:
            errors = {name: _relative_error(*pair) for name, pair in trial.run(self.device).items()}
        except RuntimeError as error:
            return self._record("failed", "FAILED", f"{subject}: {str(error).splitlines()[0]}")
        tolerance = PRECISION_TOLERANCES.get(trial.scenario.precision, TOLERANCES[trial.dtype])
        if wrong := [f"{name} {error:.1e}" for name, error in errors.items() if not error <= tolerance]:
            return self._record("failed", "FAILED", f"{subject}: {', '.join(wrong)} > {tolerance:.1e}")
        return self._record("passed", f"{max(errors.values()):.1e}")

    def summary(self) -> str:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items())
        return f"{counts}, on {len(self.kernels)} kernels"

    def _record(self, outcome: str, cell: str, note: str = "") -> str:
        self.counts[outcome] += 1
        if note:
            self.notes[note] = None
        return cell


def _relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    result = result.detach().cpu().double()
    no_keys = exact.isinf() & (result == exact)  # The LSE of a query that sees nothing.
    return float((result - exact).masked_fill(no_keys, 0).norm() / exact.masked_fill(no_keys, 0).norm())
