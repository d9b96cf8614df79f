"""Calls a user's function on stand-ins, eagerly or inside torch.compile.

Dynamo inlines the function, on plain tensors, into its graph. The calls before and after it stay whole, and so make the
stand-ins and read the trace when that graph runs or is compiled further.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_current_node
from torch.overrides import TorchFunctionMode

from flash_attn._flex import lowering  # noqa: F401  (gives the stand-ins their operators)
from flash_attn._flex.trace import Trace, Traced, find_trace

Call = tuple[Sequence[Any], Any]  # A function's arguments and its result.


def only_shapes_matter() -> bool:
    """Whether Dynamo is running a node of its graph to learn the shapes of its results."""
    return get_current_node() is not None


@torch.compiler.allow_in_graph
def _arguments(name: str, query: Tensor) -> Sequence[Tensor]:
    if not only_shapes_matter():
        return Trace(name, query.device).arguments()
    indices = [query.new_zeros((), dtype=torch.int32 if name == "score_mod" else torch.int64) for _ in range(4)]
    # Without a gradient, Dynamo would inline an autograd.Function's forward and forget its backward.
    score = query.new_zeros((), dtype=torch.float32, requires_grad=torch.is_grad_enabled()).clone()
    return [score, *indices] if name == "score_mod" else indices


@torch.compiler.allow_in_graph
def _index(tensor: Tensor, index: Any) -> Tensor:
    if find_trace([tensor, index]):
        return tensor[index]
    # Plain indexing would read a scalar tensor on the host.
    scalars = [place for place, entry in enumerate(index) if isinstance(entry, Tensor) and entry.dim() == 0]
    if not scalars:
        return tensor[index]
    dots = next((place for place, entry in enumerate(index) if entry is Ellipsis), len(index))
    axis = scalars[0] if scalars[0] < dots else tensor.dim() - len(index) + scalars[0]
    tensor = tensor[(slice(None),) * axis + (index[scalars[0]][None],)].squeeze(axis)
    return _index(tensor, index[: scalars[0]] + index[scalars[0] + 1 :])


class _IndexInGraph(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        if function is Tensor.__getitem__:
            tensor, index = arguments
            return _index(tensor, index if isinstance(index, tuple) else (index,))
        return function(*arguments, **(named or {}))


def call(name: str, function: Callable[..., Any], query: Tensor) -> Call:
    arguments = _arguments(name, query)
    if torch.compiler.is_dynamo_compiling():
        with _IndexInGraph():
            return arguments, function(*arguments)
    if code := getattr(function, "__code__", None):
        find_trace(arguments).origin = f" at {code.co_filename}:{code.co_firstlineno}"
    with _without_saving_hooks():
        return arguments, function(*arguments)


def _without_saving_hooks() -> contextlib.AbstractContextManager[Any]:
    """Checkpointing and offloading must not take the stand-ins for activations."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def closure_of(traced: Call, inputs: Sequence[Tensor] = ()) -> Any:
    """It has a derivative if a captured tensor or one of the inputs needs one."""
    arguments, result = traced
    first: Traced = arguments[0]
    trace = first.owner
    result = trace.capture(result)
    differentiable = trace.records_gradients and (trace.learned or any(x.requires_grad for x in inputs))
    return trace.close(result, first if differentiable else None)
