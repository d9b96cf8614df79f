"""Records what a mask or score function does, by calling it with tensors that have no data.

Every call traces its functions anew, so a changed number or a rebound tensor is never missed. The stand-ins are real
tensors to autograd, which therefore differentiates a score function with PyTorch's own formulas.
"""

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from flash_attn._flex.program import (
    BOOL,
    DTYPES,
    FLOAT,
    INDICES,
    INT32,
    INT64,
    STORED_DTYPES,
    Closure,
    Node,
    Program,
    encode_number,
    to_text,
    type_of,
)

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent), contextlib.__file__)
_CPU = torch.device("cpu")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Trace:
    """One function's operations so far, and the tensors and numbers that it has read."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.nodes: dict[Node, int] = {}
        self.tensors: list[Tensor] = []
        self.numbers: list[int] = []
        self.learned: list[Traced] = []
        self.records_gradients = name == "score_mod" and torch.is_grad_enabled()
        self.origin = ""  # The user's latest line, for an operation that autograd runs later.

    def node(self, op: str, kind: int, *inputs: int, value: int = 0) -> int:
        return self.nodes.setdefault(Node(op, kind, inputs, value), len(self.nodes))

    def number(self, number: float, kind: int) -> int:
        self.numbers.append(encode_number(number, kind))
        return self.node("number", kind, value=len(self.numbers) - 1)

    def arguments(self) -> list["Traced"]:
        """The indices have the dtype that PyTorch gives them: int64 in create_block_mask, and int32 in its kernels."""
        kind = INT32 if self.name == "score_mod" else INT64
        with outside_modes():
            indices = [Traced(self, self.node(index, kind), kind) for index in INDICES]
            if self.name != "score_mod":
                return indices
            return [Traced(self, self.node("score", FLOAT), FLOAT, requires_grad=self.records_gradients), *indices]

    def load(self, tensor: Tensor, indices: Sequence[int | None]) -> "Traced":
        """The part of a captured tensor at these nodes. None leaves an axis free, to be indexed or summed later."""
        if tensor.dtype not in STORED_DTYPES or tensor.numel() == 0:
            self.refuse(f"a captured tensor of dtype {tensor.dtype} and shape {tuple(tensor.shape)}")
        if tensor.dtype == torch.float64 and self.name == "score_mod":
            tensor = tensor.float()
        shape = [size for size, index in zip(tensor.shape, indices, strict=True) if index is None]
        kind, node = type_of(tensor.dtype), None
        learns = self.records_gradients and tensor.requires_grad
        if learns and not torch.is_grad_enabled():
            self.refuse("a tensor that requires a gradient inside no_grad or an autograd.Function; index it outside")
        if len(shape) <= 1:
            if not any(tensor is known for known in self.tensors):
                self.tensors.append(tensor)
            place = next(place for place, known in enumerate(self.tensors) if tensor is known)
            shape = list(map(int, shape))
            inputs = [self.node("channel", INT32, value=shape[0]) if index is None else index for index in indices]
            node = self.node("load", kind, *inputs, value=place)
        with outside_modes():
            part = Traced(self, node, kind, [int(size) if node is not None else 1 for size in shape], learns)
        part.source = tensor, indices
        if learns and node is not None:
            self.learned.append(part)
        return part

    def capture(self, value: Any) -> Any:
        """What stands for an operand of a traced operation. Plain numbers wait until the operation's type is known."""
        if isinstance(value, _SYMBOLS):
            value = torch.full((), value, device=self.device)  # type: ignore[call-overload]
        if isinstance(value, Tensor) and not isinstance(value, Traced):
            if value.device != self.device and value.dim() == 0:
                if type(value) is Tensor and value.is_cpu and not value.requires_grad:
                    return self.filled(value.item(), type_of(value.dtype))
                value = value.to(self.device)
            return self.load(value, [None] * value.dim())
        return type(value)(map(self.capture, value)) if type(value) in (tuple, list) else value

    def filled(self, number: float, kind: int, shape: Sequence[int] = ()) -> "Traced":
        with outside_modes():
            return Traced(self, self.number(number, kind), kind, shape)

    def refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(f"flex_attention cannot compile {what}, in the {self.name}{_users_line(self)}")

    def close(self, result: Any, score: "Traced | None" = None) -> Closure:
        """Ends the trace. Given the score, it also differentiates the result."""
        kind = FLOAT if self.name == "score_mod" else BOOL
        result = self.capture(result)
        if not isinstance(result, Tensor | int | float) or (isinstance(result, Tensor) and result.dim()):
            given = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"the {self.name} must return a tensor with no dimensions, but gave {given}")
        nodes = [operand(self, result, kind)]
        if score is not None:
            nodes += self._derivatives(result, [score, *self.learned])
        loads = [part.node for part in self.learned]
        learned = tuple((load, node) for load, node in zip(loads, nodes[2:], strict=False) if node is not None)
        if score is not None and nodes[1] is None:
            nodes[1] = self.node("constant", FLOAT, value=0)
        stored = tuple(STORED_DTYPES.index(tensor.dtype) for tensor in self.tensors)
        program = Program(tuple(self.nodes), stored, *nodes[:2], learned=learned)  # type: ignore[arg-type,misc]
        return Closure(to_text(program), self.tensors, self.numbers)

    def _derivatives(self, result: Any, leaves: list["Traced"]) -> list[Any]:
        if not getattr(result, "requires_grad", False):
            return [None] * len(leaves)
        with outside_modes(), torch._C.DisableTorchFunction():
            one = Traced(self, self.node("constant", FLOAT, value=1), FLOAT)
            gradients = torch.autograd.grad(result, leaves, one, allow_unused=True)
            return [None if gradient is None else operand(self, gradient, FLOAT) for gradient in gradients]


def outside_modes() -> contextlib.AbstractContextManager[Any]:
    """Hides the stand-ins from a compiler's or a profiler's modes, which do see the work on captured tensors."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def type_of_operand(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.kind if isinstance(value, Traced) else type_of(value.dtype)
    if isinstance(value, int):
        return BOOL if isinstance(value, bool) else INT32 if -(1 << 31) <= value < 1 << 31 else INT64
    return FLOAT


def operand(trace: Trace, value: Any, kind: int) -> int:
    """The node of a stand-in or a number, converted to a type."""
    if isinstance(value, Tensor) and not isinstance(value, Traced):  # From one of autograd's formulas.
        value = value.item() if value.is_cpu and value.dim() == 0 else trace.capture(value.detach())
    if not isinstance(value, Traced):
        return trace.number(value, kind)
    if value.node is None:
        trace.refuse("arithmetic on a part of a captured tensor that has several dimensions")
    return value.node if value.kind == kind else trace.node("cast", kind, value.node)


class Traced(Tensor):
    """A scalar or a vector inside a function. To PyTorch it lies on the CPU, so tracing launches nothing."""

    owner: Trace
    node: int | None  # None for a part of a captured tensor with several free axes.
    kind: int
    source: tuple[Tensor, Sequence[int | None]] | None = None  # Of a load.
    lower: Callable[..., Any]  # Set by lowering.py.

    def __new__(
        cls, trace: Trace, node: int | None, kind: int, shape: Sequence[int] = (), requires_grad: bool = False
    ) -> "Traced":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=DTYPES[kind], device=_CPU, requires_grad=requires_grad)
        self.owner, self.node, self.kind = trace, node, kind
        return self

    def __init__(self, *arguments: Any, **named: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a value inside the {self.owner.name}>"

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.owner.device

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ == "__get__":
                return function(*arguments)
            trace = find_trace([arguments, list(named.values())] if named else arguments)
            if function is Tensor.__getitem__:
                return _index(trace, *arguments)
            arguments = trace.capture(arguments)
            # The stand-ins stay on the CPU wherever they are sent.
            if function is Tensor.to:
                arguments = ["cpu" if isinstance(x, str | torch.device) else x for x in arguments]
            named = {name: "cpu" if name == "device" else trace.capture(x) for name, x in (named or {}).items()}
            with outside_modes():
                return function(*arguments, **named)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:  # type: ignore[override]
        return cls.lower(find_trace([arguments, list(named.values())] if named else arguments), op, arguments, named)


def find_trace(values: Any) -> Any:
    for value in values:
        if isinstance(value, Traced):
            return value.owner
        if type(value) in (tuple, list) and (trace := find_trace(value)):
            return trace
    return None


def _index(trace: Trace, tensor: Tensor, index: Any) -> Traced:
    if isinstance(tensor, Traced) and tensor.source is None:
        trace.refuse("indexing of a computed vector; index the captured tensors first")
    captured, before = tensor.source if isinstance(tensor, Traced) else (tensor, [None] * tensor.dim())  # type: ignore[misc]
    free = [axis for axis, node in enumerate(before) if node is None]
    entries = list(index) if isinstance(index, tuple) else [index]
    dots = next((place for place, entry in enumerate(entries) if entry is Ellipsis), len(entries))
    entries = [entry for entry in entries if entry is not Ellipsis]
    if len(entries) > len(free):
        raise IndexError(f"too many indices for a tensor of dimension {len(free)}{_users_line(trace)}")
    entries[dots:dots] = [slice(None)] * (len(free) - len(entries))
    indices = list(before)
    for axis, entry in zip(free, entries, strict=True):
        if isinstance(entry, slice):
            if entry != slice(None):
                captured = captured[(slice(None),) * axis + (entry,)]
            continue
        entry = trace.capture(entry)
        if type_of_operand(entry) not in (INT32, INT64) or (isinstance(entry, Tensor) and entry.dim()):
            trace.refuse("an index that is not an integer scalar or a slice")
        indices[axis] = operand(trace, entry, type_of_operand(entry))
    return trace.load(captured, indices)


def _users_line(trace: Trace) -> str:
    # Under torch.compile the function has become a graph, whose nodes remember their lines.
    recorded = torch.fx.traceback.get_current_meta().get("stack_trace") or ""
    if lines := re.findall(r'File "(.+)", line (\d+).*\n\s*(.*)', recorded):
        return " at {}:{}: {}".format(*[line for line in lines if not line[0].startswith(_LIBRARIES)][-1])
    for frame in inspect.stack():
        if frame.function == "close" and frame.filename == __file__:
            return f"'s derivative{trace.origin}"
        if not frame.filename.startswith(_LIBRARIES):
            return f" at {frame.filename}:{frame.lineno}: {''.join(frame.code_context or ()).strip()}"
    return ""
