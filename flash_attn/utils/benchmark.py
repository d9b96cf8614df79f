"""Times and profiles `fn(*inputs, **kwinputs)`. If fn returns a tuple, the backward pass starts at its first item.

A timing is the pair (Timer, Measurement) of torch.utils.benchmark, over `repeats` calls.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from torch.utils.benchmark import Measurement, Timer

Timing = tuple[Timer, Measurement]
Function = Callable[..., Any]


class _Call:
    def __init__(self, fn: Function, inputs: Any, kwinputs: Any, amp: bool, amp_dtype: torch.dtype) -> None:
        self.fn, self.inputs, self.kwinputs = fn, inputs, kwinputs
        self.tensors = [x for x in (*inputs, *kwinputs.values()) if isinstance(x, Tensor)]
        on_cpu = bool(self.tensors) and all(x.is_cpu for x in self.tensors)
        self.device_type = "cuda" if torch.cuda.is_available() and not on_cpu else "cpu"
        self.amp, self.amp_dtype = amp, amp_dtype

    def forward(self) -> Any:
        with torch.autocast(self.device_type, self.amp_dtype, self.amp):
            out = self.fn(*self.inputs, **self.kwinputs)
        return out[0] if isinstance(out, tuple) else out

    def backward(self, out: Tensor, grad: Tensor) -> None:
        for x in self.tensors:
            x.grad = None  # Otherwise the time would include an accumulation.
        out.backward(grad, retain_graph=True)


def _cotangent(out: Tensor, grad: Tensor | None) -> Tensor:
    if grad is not None and grad.shape != out.shape:
        raise RuntimeError(f"grad has shape {tuple(grad.shape)}; it must be {tuple(out.shape)} like the output")
    return torch.randn_like(out) if grad is None else grad


def _time(step: Callable[[], Any], repeats: int, title: str, verbose: bool) -> Timing:
    if repeats < 1:
        raise RuntimeError(f"repeats is {repeats}; it must be at least 1")
    timer = Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads())
    measurement = timer.timeit(repeats)
    if verbose:
        print(title, measurement, sep="\n")
    return timer, measurement


def benchmark_forward(
    fn: Function, *inputs: Any, repeats: int = 10, desc: str = "", verbose: bool = True, amp: bool = False,
    amp_dtype: torch.dtype = torch.float16, **kwinputs: Any,
) -> Timing:  # fmt: skip
    return _time(_Call(fn, inputs, kwinputs, amp, amp_dtype).forward, repeats, f"{desc} - Forward pass", verbose)


def benchmark_backward(
    fn: Function, *inputs: Any, grad: Tensor | None = None, repeats: int = 10, desc: str = "", verbose: bool = True,
    amp: bool = False, amp_dtype: torch.dtype = torch.float16, **kwinputs: Any,
) -> Timing:  # fmt: skip
    call = _Call(fn, inputs, kwinputs, amp, amp_dtype)
    out = call.forward()
    cotangent = _cotangent(out, grad)
    return _time(lambda: call.backward(out, cotangent), repeats, f"{desc} - Backward pass", verbose)


def benchmark_combined(
    fn: Function, *inputs: Any, grad: Tensor | None = None, repeats: int = 10, desc: str = "", verbose: bool = True,
    amp: bool = False, amp_dtype: torch.dtype = torch.float16, **kwinputs: Any,
) -> Timing:  # fmt: skip
    """One timing of both passes together."""
    call = _Call(fn, inputs, kwinputs, amp, amp_dtype)
    cotangent = _cotangent(call.forward(), grad)
    title = f"{desc} - Forward + Backward pass"
    return _time(lambda: call.backward(call.forward(), cotangent), repeats, title, verbose)


def benchmark_fwd_bwd(
    fn: Function, *inputs: Any, grad: Tensor | None = None, repeats: int = 10, desc: str = "", verbose: bool = True,
    amp: bool = False, amp_dtype: torch.dtype = torch.float16, **kwinputs: Any,
) -> tuple[Timing, ...]:  # fmt: skip
    """The forward and the backward timing."""
    options: Any = dict(kwinputs, repeats=repeats, desc=desc, verbose=verbose, amp=amp, amp_dtype=amp_dtype)
    return benchmark_forward(fn, *inputs, **options), benchmark_backward(fn, *inputs, grad=grad, **options)


def benchmark_all(
    fn: Function, *inputs: Any, grad: Tensor | None = None, repeats: int = 10, desc: str = "", verbose: bool = True,
    amp: bool = False, amp_dtype: torch.dtype = torch.float16, **kwinputs: Any,
) -> tuple[Timing, ...]:  # fmt: skip
    """The forward, the backward and the combined timing."""
    options: Any = dict(kwinputs, repeats=repeats, desc=desc, verbose=verbose, amp=amp, amp_dtype=amp_dtype)
    return *benchmark_fwd_bwd(fn, *inputs, grad=grad, **options), benchmark_combined(fn, *inputs, grad=grad, **options)


def pytorch_profiler(
    fn: Function, *inputs: Any, trace_filename: str | None = None, backward: bool = False, amp: bool = False,
    amp_dtype: torch.dtype = torch.float16, cpu: bool = False, verbose: bool = True, **kwinputs: Any,
) -> None:  # fmt: skip
    """Profiles one call after 30 to warm up. `cpu` adds the host's activity to a GPU's."""
    call = _Call(fn, inputs, kwinputs, amp, amp_dtype)
    cotangent = torch.randn_like(call.forward()) if backward else None
    step = call.forward if cotangent is None else lambda: call.backward(call.forward(), cotangent)
    for _ in range(30):
        step()
    activities = [ProfilerActivity.CUDA] if call.device_type == "cuda" else []
    if cpu or not activities:
        activities.append(ProfilerActivity.CPU)
    with profile(activities=activities, record_shapes=True, with_stack=True) as profiler:
        step()
    if verbose:
        print(profiler.key_averages().table(row_limit=50))
    if trace_filename is not None:
        profiler.export_chrome_trace(trace_filename)


def benchmark_memory(fn: Function, *inputs: Any, desc: str = "", verbose: bool = True, **kwinputs: Any) -> float:
    """The peak, in thousands of MiB, of all the tensors on the GPU, or on the CPU of those that the call makes."""
    if _Call(fn, inputs, kwinputs, False, torch.float16).device_type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        fn(*inputs, **kwinputs)
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()
    else:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            fn(*inputs, **kwinputs)
        events = sorted(profiler.events(), key=lambda event: event.time_range.end)
        peak = max(itertools.accumulate((event.self_cpu_memory_usage for event in events), initial=0))
    gigabytes = peak / (1000 << 20)
    if verbose:
        print(f"{desc} max memory: {gigabytes}GB")
    return gigabytes
