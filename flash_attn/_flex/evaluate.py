"""Runs a program with PyTorch's own operators, on arguments that broadcast against each other."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._flex.program import ARGUMENTS, BOOL, DTYPES, Closure, Node, decode_number


def _quotient(rounding_mode: str) -> Callable[[Any, Any], Tensor]:
    """A block's spare rows may divide by zero, which the CPU would not survive."""
    return lambda a, b: torch.div(a, b + (b == 0), rounding_mode=rounding_mode)


def _bound(of_tensors: Callable[..., Tensor], by_number: Callable[..., Tensor]) -> Callable[[Any, Any], Tensor]:
    return lambda a, b: (of_tensors if isinstance(b, Tensor) else by_number)(a, b)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not", "left_shift", "right_shift")},
    "floor_divide": _quotient("floor"),
    "trunc_divide": _quotient("trunc"),
    "minimum": _bound(torch.minimum, torch.clamp_max),
    "maximum": _bound(torch.maximum, torch.clamp_min),
}
# With a number on the left, these need no tensor to be made of it.
_REFLECTED = {name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")}


def evaluate(closure: Closure, arguments: Sequence[Tensor]) -> Tensor:
    """Each value gets a last axis for a vector's channels, and has only the other axes that it depends on."""
    program, device = closure.program, arguments[0].device
    order = program.needed_for([program.result])
    last_use = {source: index for index in order for source in program.nodes[index].inputs}
    values: dict[int, Any] = {}

    def as_tensor(value: Any, kind: int) -> Tensor:
        return value if isinstance(value, Tensor) else torch.full((1,), value, dtype=DTYPES[kind], device=device)

    def run(node: Node, inputs: list[Any]) -> Any:
        op, kinds = node.op, [program.nodes[source].type for source in node.inputs]
        if op in ARGUMENTS:
            return arguments[ARGUMENTS.index(op)][..., None]
        if op in ("constant", "number"):
            constant = bool(node.value) if node.type == BOOL else node.value
            return constant if op == "constant" else decode_number(closure.numbers[node.value], node.type)
        if op == "channel":
            return torch.arange(node.value, dtype=torch.int32, device=device)
        if op == "load":
            tensor = closure.tensors[node.value].detach()
            bounded = [_bounded(index, size) for index, size in zip(inputs, tensor.shape, strict=True)]
            return tensor[tuple(bounded)].to(DTYPES[node.type])
        if op in ("and", "or") and node.type == BOOL and not isinstance(inputs[0], Tensor):
            return inputs[1] if inputs[0] == (op == "and") else inputs[0]  # As and_masks and or_masks begin.
        if op in _REFLECTED and isinstance(inputs[1], Tensor):
            return _REFLECTED[op](*inputs)
        first = as_tensor(inputs[0], kinds[0])
        if op == "sum":
            return first.expand(*first.shape[:-1], node.value).sum(-1, keepdim=True, dtype=DTYPES[node.type])
        if op == "cast":
            return first.to(DTYPES[node.type])
        return (_OPERATORS.get(op) or getattr(torch, op))(first, *inputs[1:]).to(DTYPES[node.type])

    for index in order:
        node = program.nodes[index]
        values[index] = run(node, [values[source] for source in node.inputs])
        for source in set(node.inputs):
            if last_use[source] == index:
                del values[source]
    result = as_tensor(values[program.result], program.nodes[program.result].type)
    return result[..., 0] if result.dim() else result


def _bounded(index: Any, size: int) -> Any:
    """Negative indices count from the end, as in the kernels."""
    return index.clamp(-size, size - 1) if isinstance(index, Tensor) else max(-size, min(index, size - 1))
