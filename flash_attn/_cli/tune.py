"""Time the built tile configurations on this card, and save the winners for the planner."""

import argparse
import os
from dataclasses import replace
from itertools import product
from pathlib import Path

from flash_attn._api.explain import SCHEMES, arch_of
from flash_attn._bench.case import Case
from flash_attn._bench.peers import OURS
from flash_attn._bench.race import Result, Settings, Task
from flash_attn._bench.suites import Row
from flash_attn._bench.tuner import lengths_served, race_rivals, rivals_of, winner
from flash_attn._bench.worker import Worker, WorkerLost, describe_device
from flash_attn._cli import arguments
from flash_attn._dispatch import library
from flash_attn._kernels import tuning

DTYPES = ("bf16", "fp16")
HEAD_DIMS = (64, 128, 256)
LENGTHS = (256, 1024, 4096, 16384)
TIMEOUT_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, arguments.positive
    arguments.add_device(parser)
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES)
    add("--head-dim", nargs="+", type=positive, default=HEAD_DIMS, metavar="D", help="(default: %(default)s)")
    add("--length", nargs="+", type=positive, default=LENGTHS, metavar="S", help="(default: %(default)s)")
    add("--tokens", type=positive, default=16384, help="in each timed batch (default: %(default)s)")
    add("--heads", type=positive, default=16, help="in each timed call (default: %(default)s)")
    arguments.add_turns(parser)


def run(options: argparse.Namespace) -> int:
    arch = arch_of(options.device)
    contests = {dtype: _contests(options, arch, dtype) for dtype in dict.fromkeys(options.dtype)}
    if not any(contests.values()):
        remedy = "" if arch == "cpu" else " A build with FLASH_ATTN_TUNING_KERNELS=1 has more tiles."
        print(f"Nothing to tune: on {arch}, each of these calls has at most one kernel.{remedy}")
        return 0
    file = _destination()
    tunings = _read(file)
    choices: list[tuning.Choice] = []
    card, all_right = "", True
    for dtype, tasks in contests.items():
        worker = Worker(
            Settings(options.device, arguments.DTYPES[dtype], (), options.rounds, options.calls), TIMEOUT_SECONDS
        )
        try:
            card = "emulator" if library.build_info().emulated else worker.call(describe_device)
            for task, rivals in tasks:
                case = task.row.case
                print(f"{dtype} {task.row.label()}, {task.pass_name}: ", end="", flush=True)
                results = worker.call(race_rivals, task, rivals)
                print(", ".join(_describe(*entry) for entry in results.items()))
                all_right &= all(result.status == "ok" for result in results.values())
                if kernel := winner(results):
                    choices.append(tuning.Choice(kernel, case.causal, *lengths_served(case.seqlen_q, options.length)))
        except (WorkerLost, KeyboardInterrupt) as error:
            print(f"{str(error) or 'interrupted'}\n{file} is unchanged.")
            return 1
        finally:
            worker.stop()
    # Kernel names start with the table's architecture, which for a Radeon and some NVIDIA cards is not the card's own.
    raced = {name for tasks in contests.values() for _, rivals in tasks for name in rivals}
    table = min(raced).partition("_")[0]
    still_valid = set(library.build_info().kernels) - raced
    kept = [choice for choice in tunings[table].choices if choice.kernel in still_valid] if table in tunings else []
    tuning.write(file, tunings | {table: tuning.Tuning(card, (*kept, *choices))})
    print(f"Saved {len(choices)} choices that beat the planner's own in {file}")
    return 0 if all_right else 1


def _contests(options: argparse.Namespace, arch: str, dtype: str) -> list[tuple[Task, list[str]]]:
    # Quantized kernels serve every dtype, so one is enough.
    precisions = ("", *SCHEMES) if dtype == options.dtype[0] else ("",)
    contests = []
    for precision, backward, head_dim, causal, length in product(
        precisions, (False, True), sorted(set(options.head_dim)), (False, True), sorted(set(options.length))
    ):
        case = Case(max(options.tokens // length, 1), length, length, options.heads, options.heads, head_dim, causal)
        task = Task("tune", "flops", Row(replace(case, precision=precision), precision), backward)
        if rivals := rivals_of(task, arch, arguments.DTYPES[dtype]):
            contests.append((task, rivals))
    return contests


def _destination() -> Path:
    file = tuning.path()
    if file is None:
        raise argparse.ArgumentTypeError("FLASH_ATTN_TUNING_FILE is empty, so there is nowhere to save the winners")
    if library.build_info().emulated and "FLASH_ATTN_TUNING_FILE" not in os.environ:
        raise argparse.ArgumentTypeError("emulated times say nothing of a card; set FLASH_ATTN_TUNING_FILE to try it")
    folder = next(parent for parent in file.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {file}; set FLASH_ATTN_TUNING_FILE to another path")
    return file


def _read(file: Path) -> dict[str, tuning.Tuning]:
    try:
        return tuning.read(file)
    except tuning.UnreadableFile as error:
        raise argparse.ArgumentTypeError(f"will not overwrite {file}: {error}. Delete it first.") from None


def _describe(name: str, result: Result) -> str:
    outcome = f"{result.seconds * 1e3:.3g} ms" if result.seconds else f"{result.status} ({result.reason})"
    return f"{'usual' if name == OURS else name} {outcome}"
