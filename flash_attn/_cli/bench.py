"""Race this package against the peers that are present, checking each result before timing it."""

import argparse
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from flash_attn._bench.case import PRECISIONS
from flash_attn._bench.contest import ContestRow
from flash_attn._bench.peers import OURS, PEERS, platform_of
from flash_attn._bench.race import GPU_REST_MS, Result, Settings, Task, measure_ceiling, race
from flash_attn._bench.report import Report
from flash_attn._bench.suites import SUITES, Metric, Row
from flash_attn._bench.worker import Worker, WorkerLost, describe_device
from flash_attn._cli import arguments, machine
from flash_attn._dispatch import library
from flash_attn._kernels import tuning

PASSES = ("forward", "backward")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = "; ".join(f"{name}: {suite.summary}" for name, suite in SUITES.items())
    add, positive = parser.add_argument, arguments.positive
    add("--suite", nargs="+", choices=[*SUITES, "all"], metavar="NAME", help=f"{suites}; or all. By default, grid")
    add("--shape", nargs="+", type=arguments.shape, default=[], help=f"your own: {arguments.SHAPE_HELP}")
    add("--causal", action="store_true", help="give your own shapes a causal mask")
    add("--decode", action="store_true", help="run your own shapes over a KV cache, as in 16x1:4096x32:8x128")
    add("--precision", choices=PRECISIONS, default="", help="run your own shapes below 16 bits, beside the 16-bit call")
    add("--pass", dest="passes", nargs="+", choices=PASSES, default=PASSES)
    add("--head-dim", nargs="+", type=positive, metavar="D", help="keep only these head sizes")
    add("--match", type=_regex, default="", metavar="REGEX", help="keep only the cases whose label this is found in")
    peers = [name for name in PEERS if name != OURS]
    add("--peers", nargs="*", choices=[*peers, "all"], metavar="NAME", help=f"any of {', '.join(peers)}; or all")
    add("--dtype", choices=arguments.DTYPES, default="bf16")
    arguments.add_device(parser)
    arguments.add_turns(parser)
    add("--rest", type=_milliseconds, metavar="MS", help=f"idle before each turn (default on a GPU: {GPU_REST_MS})")
    add("--timeout", type=positive, metavar="SECONDS", help="give up on a row after this long")
    add("--no-check", action="store_true", help="time results without checking them")
    add("--json", type=_writable, metavar="PATH", help="also write every figure here, after each row")
    add("--plot", type=_writable, metavar="PATH", help="also draw the tables into this PNG, SVG or PDF file")


def run(options: argparse.Namespace) -> int:
    gpu = options.device.type == "cuda"
    tasks = _tasks(options, gpu)
    dtype, peers = arguments.DTYPES[options.dtype], _peers(options)
    settings = Settings(options.device, dtype, peers, options.rounds, options.calls, not options.no_check, options.rest)
    _check_plot(options.plot)
    worker = Worker(settings, options.timeout or (60 if gpu and "flex" not in peers else 900))
    report = Report(gpu, _environment(options, settings))
    try:
        report.environment["device"] = worker.call(describe_device)
        for metric in dict.fromkeys(task.metric for task in tasks if task.metric in ("flops", "bytes")):
            report.ceilings[metric] = worker.call(measure_ceiling, metric)
        for index, task in enumerate(tasks, 1):
            _progress(f"[{index}/{len(tasks)}] {task.row.label()}, {task.pass_name}: ", end="")
            report.entries.append((task, _race(worker, task)))
            _progress(report.line(report.entries[-1]))
            if options.json:
                report.write_json(options.json)
    except WorkerLost as error:
        _progress(f"cannot measure on {options.device}: {error}")
    except KeyboardInterrupt:
        _progress("interrupted")
    finally:
        worker.stop()
    if report.entries:
        print(report.text())
        if options.plot:
            report.write_plot(options.plot)
    return 0 if report.passed() and len(report.entries) == len(tasks) else 1


def _race(worker: Worker, task: Task) -> dict[str, Result]:
    try:
        return worker.call(race, task)
    except WorkerLost as error:
        return {OURS: Result("failed", str(error))}


def _tasks(options: argparse.Namespace, gpu: bool) -> list[Task]:
    if (options.causal or options.decode or options.precision) and not options.shape:
        raise argparse.ArgumentTypeError("--causal, --decode and --precision apply to --shape; for a suite use --match")
    if options.decode and options.precision:
        raise argparse.ArgumentTypeError("--precision does not apply to --decode; the cache suite has FP8 caches")
    names = options.suite or ([] if options.shape else ["grid"])
    tables: list[tuple[str, Metric, Sequence[Row | ContestRow]]] = [
        (name, suite.metric, suite.rows(gpu)) for name, suite in SUITES.items() if name in names or "all" in names
    ]
    own = [Row(replace(case, causal=options.causal or options.decode, decode=options.decode)) for case in options.shape]
    if options.precision:
        own = [Row(replace(row.case, precision=options.precision), options.precision, row.case) for row in own]
    tables.append(("custom", "bytes" if options.decode else "flops", own))
    tasks = [
        Task(name, metric, row, backward)
        for name, metric, rows in tables
        for backward in (False, True)
        for row in rows
        if PASSES[backward] in options.passes
        and (row.case.has_backward or not backward)
        and (not options.head_dim or row.case.head_dim in options.head_dim)
        and options.match.search(row.label())
    ]
    if not tasks:
        raise argparse.ArgumentTypeError("--pass, --head-dim and --match leave no case to run")
    return tasks


def _peers(options: argparse.Namespace) -> tuple[str, ...]:
    platform = platform_of(options.device)
    present = [name for name, peer in PEERS.items() if name != OURS and peer.is_present(platform)]
    if options.peers is None:
        return tuple(name for name in present if PEERS[name].by_default)
    if absent := [name for name in options.peers if name not in (*present, "all")]:
        raise argparse.ArgumentTypeError(f"the peer {absent[0]} is not present; here there are: {', '.join(present)}")
    return tuple(name for name in present if name in options.peers or "all" in options.peers)


def _environment(options: argparse.Namespace, settings: Settings) -> dict[str, object]:
    return {
        "dtype": options.dtype,
        "torch": str(torch.__version__),
        "rounds": settings.rounds,
        "calls": settings.calls,
        "rest ms": settings.rest,
        "checked": settings.check,
        "tuned choices": len(tuning.active()),
        "variables": machine.variables(),
        "revision": library.build_record().get("revision"),
    }


def _check_plot(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"--plot {path} must end in .png, .svg or .pdf")
    if path and importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("--plot needs matplotlib; run `pip install matplotlib`")


def _milliseconds(text: str) -> int:
    return 0 if text == "0" else arguments.positive(text)


def _regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _writable(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write the file {text}")
    return path


def _progress(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)
