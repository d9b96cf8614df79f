"""A run's results as tables, JSON and a plot."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flash_attn._bench.contest import ContestRow
from flash_attn._bench.peers import OURS
from flash_attn._bench.race import Result, Task
from flash_attn._bench.suites import Metric

Entry = tuple[Task, dict[str, Result]]
UNITS = {
    True: {"flops": ("TFLOP/s", 1e12), "bytes": ("TB/s", 1e12), "host": ("us", 1e-6), "memory": ("MiB", 2**20)},
    False: {"flops": ("GFLOP/s", 1e9), "bytes": ("GB/s", 1e9), "host": ("us", 1e-6), "memory": ("MiB", 2**20)},
}


@dataclass
class Report:
    gpu: bool
    environment: dict[str, Any]
    ceilings: dict[Metric, float] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)

    def passed(self) -> bool:
        statuses = {result.status for _, row in self.entries for name, result in row.items() if _is_ours(name)}
        return statuses <= {"ok", "refused"} and any(row[OURS].status == "ok" for _, row in self.entries)

    def line(self, entry: Entry) -> str:
        cells = (f"{name} {self._figure(entry[0].metric, result)}" for name, result in entry[1].items())
        return ", ".join(cells)

    def text(self) -> str:
        lines = [f"{self.environment['device']}; {self.environment['dtype']}; torch {self.environment['torch']}"]
        lines += [f"{name}={value}" for name, value in self.environment["variables"].items()]
        for metric, rate in self.ceilings.items():
            unit, scale = UNITS[self.gpu][metric]
            lines.append(f"Ceiling, {'matrix product' if metric == 'flops' else 'copy'}: {_short(rate / scale)} {unit}")
        lines.append("Shapes are batch x length x heads x head size. Beside a peer's figure: our advantage over it.")
        for title, entries in self._tables().items():
            lines += ["", f"{title} ({UNITS[self.gpu][entries[0][0].metric][0]})", *self._table(entries)]
            lines += _notes(entries)
        return "\n".join(lines)

    def write_json(self, path: Path) -> None:
        rows = [
            {
                "suite": task.suite,
                "pass": task.pass_name,
                "label": task.row.label(),
                "case": asdict(task.row.case),
                "results": {name: _json_safe(asdict(result)) for name, result in results.items()},
            }
            for task, results in self.entries
        ]
        document = {"format": 1, "environment": self.environment, "ceilings": self.ceilings, "rows": rows}
        path.write_text(json.dumps(document, indent=1) + "\n")

    def write_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        tables = self._tables()
        figure = Figure(figsize=(11, 3.8 * len(tables)), layout="constrained")
        figure.suptitle(f"{self.environment['device']}, {self.environment['dtype']}")
        colors = {name: f"C{index}" for index, name in enumerate([OURS, *_peer_columns(self.entries)])}
        for index, (title, entries) in enumerate(tables.items()):
            axes = figure.add_subplot(len(tables), 1, index + 1)
            metric = entries[0][0].metric
            unit, scale = UNITS[self.gpu][metric]
            names = [OURS, *_peer_columns(entries)]
            width = 0.8 / len(names)
            for slot, name in enumerate(names):
                heights = [(_value(metric, results.get(name)) or math.nan) / scale for _, results in entries]
                places = [row + (slot + 0.5) * width - 0.4 for row in range(len(entries))]
                axes.bar(places, heights, width, label=name, color=colors[name])
            axes.set_xticks(range(len(entries)), [task.row.label() for task, _ in entries], rotation=30, ha="right")
            axes.set(title=title, ylabel=unit)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        figure.savefig(path)

    def _tables(self) -> dict[str, list[Entry]]:
        tables: dict[str, list[Entry]] = {}
        for entry in self.entries:
            tables.setdefault(f"{entry[0].suite}, {entry[0].pass_name}", []).append(entry)
        return tables

    def _figure(self, metric: Metric, result: Result | None) -> str:
        value = _value(metric, result)
        if value is None:
            return "-" if result is None or result.status == "ok" else result.status
        return _short(value / UNITS[self.gpu][metric][1])

    def _table(self, entries: list[Entry]) -> list[str]:
        metric, peers = entries[0][0].metric, _peer_columns(entries)
        ceiling = self.ceilings.get(metric)
        rivals = [peer for peer in peers if "/" not in peer]
        best = ["best peer"] if len(rivals) > 1 else []
        rows = [["case", OURS, *peers, *best, "ms", "ceiling", "error", "MiB"]]
        for task, results in entries:
            ours = results[OURS]
            cells = [task.row.label(), self._figure(metric, ours)]
            for peer in peers:
                cells.append(self._figure(metric, results.get(peer)) + _times(advantage(task, results, peer)))
            cells += [_over_best([(task, results)], rivals) for _ in best]
            cells.append(_short(ours.seconds * 1e3) if ours.seconds else "-")
            cells.append(f"{ours.rate / ceiling:.0%}" if ours.rate and ceiling else "-")
            cells.append("-" if ours.error is None else f"{ours.error:.0e}")
            cells.append("-" if ours.peak_bytes is None else _short(ours.peak_bytes / 2**20))
            rows.append(cells)
        for label, alike in _averaged(entries).items():
            means = [self._mean(alike, name) for name in (OURS, *peers)]
            rows.append([label, *means, *(_over_best(alike, rivals) for _ in best), "", "", "", ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]

    def _mean(self, entries: list[Entry], name: str) -> str:
        """Over the rows that ran; a star marks a mean that lacks some."""
        metric = entries[0][0].metric
        values = [value for _, results in entries if (value := _value(metric, results.get(name)))]
        if not values:
            return "-"
        ratios = [ratio for task, results in entries if (ratio := advantage(task, results, name))]
        mean = _short(statistics.geometric_mean(values) / UNITS[self.gpu][metric][1])
        if name != OURS and ratios:
            mean += _times(statistics.geometric_mean(ratios))
        return mean + ("*" if len(ratios) < len(entries) else "")


def advantage(task: Task, results: dict[str, Result], peer: str) -> float | None:
    """How many times quicker, or smaller, we are than a contender."""
    ours, theirs = results[OURS], results.get(peer, Result("failed"))
    if ours.status != "ok" or theirs.status != "ok":
        return None
    if task.metric == "memory":
        return _ratio(theirs.peak_bytes, ours.peak_bytes)
    return _ratio(ours.rate, theirs.rate) if task.row.by_rate else _ratio(theirs.seconds, ours.seconds)


def _over_best(entries: list[Entry], peers: list[str]) -> str:
    """Our advantage over each row's best peer, as a geometric mean."""
    rows = [[ratio for peer in peers if (ratio := advantage(task, results, peer))] for task, results in entries]
    return _times(statistics.geometric_mean(map(min, filter(None, rows)))).strip() if any(rows) else "-"


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _value(metric: Metric, result: Result | None) -> float | None:
    if result is None or result.status != "ok":
        return None
    return {"host": result.seconds, "memory": result.peak_bytes}.get(metric, result.rate)


def _is_contest(task: Task) -> bool:
    return isinstance(task.row, ContestRow)


def _is_ours(name: str) -> bool:
    return name.split("/")[0] == OURS


def _averaged(entries: list[Entry]) -> dict[str, list[Entry]]:
    """The rows behind each mean. Variants of a plainer case are averaged only with their own kind."""
    groups: dict[str, list[Entry]] = {}
    for task, results in entries:
        if task.metric != "memory":
            kind = f", {task.row.note}" if task.row.note and (task.row.baseline or _is_contest(task)) else ""
            groups.setdefault(f"geometric mean{kind}", []).append((task, results))
    return {label: group for label, group in groups.items() if len(group) > 1}


def _peer_columns(entries: list[Entry]) -> list[str]:
    """A peer that refused every row appears only in the notes."""
    names = (name for _, results in entries for name, result in results.items() if result.status != "refused")
    return [name for name in dict.fromkeys(names) if name != OURS]


def _notes(entries: list[Entry]) -> list[str]:
    reasons: dict[tuple[str, str], dict[str, None]] = {}
    for _, results in entries:
        for name, result in results.items():
            if result.status != "ok":
                reasons.setdefault((name, result.status), {})[result.reason] = None
    return [f"  {name} {status}: {'; '.join(texts)[:400]}" for (name, status), texts in reasons.items()]


def _short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f" {ratio:.2f}x"


def _json_safe(result: dict[str, Any]) -> dict[str, Any]:
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in result.items()
    }
