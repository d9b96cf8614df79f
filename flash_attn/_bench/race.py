"""Races the contenders on one row: each is checked, then they take turns in rounds, and the median counts."""

import functools
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import torch

from flash_attn._bench.case import Inputs
from flash_attn._bench.check import TOLERANCES, Checker, tolerance_of
from flash_attn._bench.contest import Contender, Contenders, ContestRow
from flash_attn._bench.meters import Meter, Reading, Work
from flash_attn._bench.peers import OURS, PEERS, Prepare
from flash_attn._bench.suites import Metric, Row

AnyRow = TypeVar("AnyRow", bound=Row | ContestRow)
GPU_REST_MS = 15  # A GPU under load slows down to keep within its power, which would favour whoever runs first.


@dataclass(frozen=True)
class Settings:
    device: torch.device
    dtype: torch.dtype
    peers: tuple[str, ...]
    rounds: int = 15
    calls: int = 1
    check: bool = True
    rest_ms: int | None = None

    @property
    def rest(self) -> int:
        return self.rest_ms if self.rest_ms is not None else GPU_REST_MS if self.device.type == "cuda" else 0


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
    contender: Contender
    readings: list[Reading] = field(default_factory=list)


def race(task: Task, settings: Settings, meter: Meter) -> dict[str, Result]:
    chosen = (OURS, *settings.peers)
    if isinstance(task.row, Row):
        return race_among({peer: PEERS[peer].prepare for peer in chosen}, task, settings, meter)
    offered = task.row.case.contenders(settings.dtype, settings.device, task.backward)
    contenders = {name: make for name, make in offered.items() if name in chosen or name not in PEERS}
    return _race(contenders, task.metric, settings, meter)


def race_among(peers: dict[str, Prepare], task: Task, settings: Settings, meter: Meter) -> dict[str, Result]:
    """Results by contender; those on the row's baseline are named `<peer>/plain`."""
    contenders = {}
    for suffix, case in (("", task.row.case), ("/plain", task.row.baseline)):
        if case is None:
            continue
        inputs = Inputs(case, settings.dtype, settings.device, task.backward)
        checker = functools.cache(functools.partial(Checker, inputs))
        amount = case.cache_bytes(settings.dtype) if task.metric == "bytes" else case.flops(task.backward)
        for peer, prepare in peers.items():
            contenders[peer + suffix] = functools.partial(_attention, prepare, inputs, checker, amount)
    return _race(contenders, task.metric, settings, meter)


def _attention(prepare: Prepare, inputs: Inputs, checker: Callable[[], Checker], amount: float) -> Contender:
    call = prepare(inputs)

    def tokens_first(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.transpose(1, 2) if call.heads_first else tensor

    def error(result: torch.Tensor | tuple[torch.Tensor, ...]) -> float:
        return checker().error(result if isinstance(result, tuple) else [tokens_first(result)])

    work: Work = call.run
    if inputs.backward:
        with call.context():
            out, leaves = call.run(), (inputs.q, inputs.k, inputs.v)
        work = functools.partial(torch.autograd.grad, out, leaves, tokens_first(inputs.dout), retain_graph=True)
    return Contender(work, amount, error, tolerance_of(inputs), inputs.case.decode, call.context)


def _race(contenders: Contenders, metric: Metric, settings: Settings, meter: Meter) -> dict[str, Result]:
    results, runners = {name: Result() for name in contenders}, []
    for name, result in results.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA explains a refusal in a dozen warnings.
                runner = _Runner(result, _warmed_up(contenders[name](), result, settings, meter))
        except Exception as error:
            meter.wait()  # Raises again if the device itself is lost, which ends this process.
            ours = name.split("/")[0] == OURS
            result.status = "failed" if ours and not isinstance(error, NotImplementedError) else "refused"
            result.reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if result.status == "ok":
            runners.append(runner)
    if metric != "memory":
        _time_in_turns(runners, settings, meter, on_host=metric == "host")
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


def _warmed_up(contender: Contender, result: Result, settings: Settings, meter: Meter) -> Contender:
    """Also checks its result, and measures its memory."""
    with contender.context():
        values = contender.work()
        if settings.check:
            result.judge(contender.error(values), contender.tolerance or TOLERANCES[settings.dtype])
        del values
        result.peak_bytes = meter.peak_bytes(contender.work)
        work = meter.graphed(contender.work) if contender.graphed else contender.work
        meter.wait()
    return replace(contender, work=work)


def _time_in_turns(runners: list[_Runner], settings: Settings, meter: Meter, on_host: bool) -> None:
    measure = meter.host_time if on_host else meter.time
    for _ in range(settings.rounds):
        for runner in runners:
            if settings.rest:
                meter.rest(settings.rest)
            with runner.contender.context():
                runner.readings += [measure(runner.contender.work) for _ in range(settings.calls)]
        runners = runners[1:] + runners[:1]
    meter.wait()
    for runner in runners:
        runner.result.seconds = statistics.median(reading() for reading in runner.readings)
        runner.result.rate = runner.contender.amount / runner.result.seconds
