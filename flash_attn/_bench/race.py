"""Races the contenders on one row: each is checked, then they take turns in rounds, and the median counts."""

import statistics
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from flash_attn._bench.case import Inputs
from flash_attn._bench.check import TOLERANCES, Checker
from flash_attn._bench.fused import FusedCase, FusedInputs
from flash_attn._bench.meters import Meter, Reading, Work
from flash_attn._bench.peers import OURS, PEERS, Call, Prepare
from flash_attn._bench.suites import FusedRow, Metric, Row

AnyRow = TypeVar("AnyRow", bound=Row | FusedRow)


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    peers: tuple[str, ...]
    rounds: int = 5
    calls: int = 4
    check: bool = True
    rest_ms: int = 0


@dataclass(frozen=True)
class Task(Generic[AnyRow]):
    suite: str
    metric: Metric
    row: AnyRow
    backward: bool

    @property
    def pass_name(self) -> str:
        return "backward" if self.backward else "forward"


@dataclass
class Result:
    """`status` is ok, wrong (failed the check), refused (the case is not offered) or failed (our error, or a crash)."""

    status: str = "ok"
    reason: str = ""
    seconds: float | None = None
    rate: float | None = None  # Operations or bytes a second.
    error: float | None = None
    peak_bytes: int | None = None

    def judge(self, error: float, tolerance: float) -> None:
        self.error = error
        if not error <= tolerance:
            self.status, self.reason = "wrong", f"error {error:.2g} exceeds {tolerance:g}"


@dataclass
class _Runner:
    result: Result
    context: Callable[[], AbstractContextManager[object]]
    work: Work
    amount: float
    readings: list[Reading] = field(default_factory=list)


def race(task: Task, settings: Settings, meter: Meter) -> dict[str, Result]:
    if isinstance(task.row, FusedRow):
        return _race_fused(task.row.case, task.backward, settings, meter)
    return race_among({peer: PEERS[peer].prepare for peer in (OURS, *settings.peers)}, task, settings, meter)


def race_among(contenders: dict[str, Prepare], task: Task, settings: Settings, meter: Meter) -> dict[str, Result]:
    """Results by contender; those on the row's baseline are named `<peer>/plain`."""
    results: dict[str, Result] = {}
    runners = []
    for suffix, case in (("", task.row.case), ("/plain", task.row.baseline)):
        if case is None:
            continue
        inputs = Inputs(case, settings.dtype, settings.device, task.backward)
        checker = Checker(inputs) if settings.check else None
        amount = case.cache_bytes(settings.dtype) if task.metric == "bytes" else case.flops(task.backward)
        for peer, prepare in contenders.items():
            result = results[peer + suffix] = Result()
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # SDPA explains a refusal in a dozen warnings.
                    call = prepare(inputs)
                    work = _enter(call, inputs, checker, meter, result)
            except Exception as error:
                meter.wait()  # Raises again if the device itself is lost, which ends this process.
                result.status = "failed" if peer == OURS and not isinstance(error, NotImplementedError) else "refused"
                result.reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            if result.status == "ok":
                runners.append(_Runner(result, call.context, work, amount))
    if task.metric != "memory":
        _time_in_turns(runners, settings, meter, on_host=task.metric == "host")
    return results


def _race_fused(case: FusedCase, backward: bool, settings: Settings, meter: Meter) -> dict[str, Result]:
    """Both contenders' rates count the bytes that ours must move. With no peers, PyTorch does not run."""
    inputs = FusedInputs(case, settings.dtype, settings.device, backward)
    contenders = {OURS: inputs.op.ours} | ({"pytorch": inputs.op.plain} if settings.peers else {})
    results, runners = {name: Result() for name in contenders}, []
    amount = inputs.moved_bytes(inputs.work(inputs.op.ours)())
    for name, result in results.items():
        work = inputs.work(contenders[name])
        if settings.check:
            result.judge(inputs.error(work()), TOLERANCES[settings.dtype])
        result.peak_bytes = meter.peak_bytes(work)
        if result.status == "ok":
            runners.append(_Runner(result, nullcontext, work, amount))
    _time_in_turns(runners, settings, meter, on_host=False)
    return results


def measure_ceiling(metric: Metric, settings: Settings, meter: Meter) -> float:
    """A large matrix product's operations a second, or a large copy's bytes a second, read plus written."""
    gpu = settings.device.type == "cuda"
    if metric == "flops":
        # Most processors multiply 16-bit numbers quickest by widening them.
        dtypes = {settings.dtype} if gpu else {torch.float32, settings.dtype} - {torch.float16}
        return max(_product_rate(8192 if gpu else 1024, dtype, settings.device, meter) for dtype in dtypes)
    source = torch.rand(1 << (28 if gpu else 26), device=settings.device)
    copy = torch.empty_like(source)
    return 2 * source.nbytes / _median_time(lambda: copy.copy_(source), meter)


def _product_rate(size: int, dtype: torch.dtype, device: torch.device, meter: Meter) -> float:
    a, b, c = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(3))
    return 2 * size**3 / _median_time(lambda: torch.mm(a, b.T, out=c), meter)


def _median_time(work: Work, meter: Meter) -> float:
    work()
    readings = [meter.time(work) for _ in range(7)]
    meter.wait()
    return statistics.median(reading() for reading in readings)


def _enter(call: Call, inputs: Inputs, checker: Checker | None, meter: Meter, result: Result) -> Work:
    """Checks and warms up one contender."""
    with call.context():
        out = call.run()
        dout = inputs.dout.transpose(1, 2) if call.heads_first else inputs.dout

        def backward() -> tuple[torch.Tensor, ...]:
            return torch.autograd.grad(out, (inputs.q, inputs.k, inputs.v), dout, retain_graph=True)

        values = backward() if inputs.backward else (out.transpose(1, 2) if call.heads_first else out,)
        if checker:
            result.judge(checker.error(values), checker.tolerance)
        work: Work = backward if inputs.backward else call.run
        result.peak_bytes = meter.peak_bytes(work)
        if inputs.case.decode:
            work = meter.graphed(work)
        meter.wait()
    return work


def _time_in_turns(runners: list[_Runner], settings: Settings, meter: Meter, on_host: bool) -> None:
    measure = meter.host_time if on_host else meter.time
    for _ in range(settings.rounds):
        for runner in runners:
            if settings.rest_ms:
                meter.rest(settings.rest_ms)
            with runner.context():
                runner.readings += [measure(runner.work) for _ in range(settings.calls)]
    meter.wait()
    for runner in runners:
        runner.result.seconds = statistics.median(reading() for reading in runner.readings)
        runner.result.rate = runner.amount / runner.result.seconds
