"""Turns PyTorch's operators into a program's nodes.

A few are nodes themselves, and the commonest others are written here in terms of those. For the rest, PyTorch has
decompositions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from flash_attn._flex.program import BOOL, COMPARISONS, FLOAT, INT32, INT64, type_of
from flash_attn._flex.trace import Trace, Traced, operand, type_of_operand

_OF_FLOATS = ("exp", "exp2", "log", "log2", "tanh", "sqrt", "sin", "cos", "atan", "erf")
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_NODES = {
    **{name: name for name in (*_OF_FLOATS, *COMPARISONS, "mul", "neg", "abs", "pow", "minimum", "maximum")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor", "not", "left_shift", "right_shift")},
    "__lshift__": "left_shift",
    "__rshift__": "right_shift",
}
_UNCHANGED = ("detach", "alias", "clone", "lift_fresh", "view_of", "positive", "_conj", "conj_physical")
_RESHAPES = ("expand", "view", "_unsafe_view", "broadcast_in_dim")


def _elementwise(trace: Trace, op: str, *values: Any, least: int = BOOL, condition: Any = None) -> Traced:
    """Promotes as PyTorch does among tensors that have no dimensions."""
    kind = max(FLOAT if op in _OF_FLOATS else least, *map(type_of_operand, values))
    if kind == INT32 and all(type_of_operand(value) == BOOL or not isinstance(value, Tensor) for value in values):
        kind = INT64
    inputs = [operand(trace, value, kind) for value in values]
    if condition is not None:
        inputs.insert(0, operand(trace, condition, BOOL))
    shapes = [value.shape for value in (*values, condition) if isinstance(value, Traced) and value.dim()]
    if len({shape[0] for shape in shapes} - {1}) > 1:
        trace.refuse(f"vectors of different sizes, {' and '.join(str(shape[0]) for shape in shapes)}")
    kind = BOOL if op in COMPARISONS else kind
    return Traced(trace, trace.node(op, kind, *inputs), kind, max(shapes, default=()))


def _cast(trace: Trace, value: Any, kind: int, shape: Sequence[int] | None = None) -> Traced:
    if shape is not None and len(shape) > 1:
        trace.refuse(f"a value of shape {tuple(shape)}")
    return Traced(trace, operand(trace, value, kind), kind, getattr(value, "shape", ()) if shape is None else shape)


def _constant(trace: Trace, value: int, like: Traced, shape: Sequence[int] | None, named: dict) -> Traced:
    kind = type_of(named["dtype"]) if named.get("dtype") else like.kind
    return _cast(trace, Traced(trace, trace.node("constant", kind, value=value), kind, like.shape), kind, shape)


def _full(trace: Trace, like: Traced, shape: Sequence[int], value: float, dtype: Any = None, **_: Any) -> Traced:
    return _cast(trace, value, type_of(dtype) if dtype else like.kind, shape)


def _divide(trace: Trace, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode and max(type_of_operand(a), type_of_operand(b)) != FLOAT:
        return _elementwise(trace, f"{rounding_mode}_divide", a, b, least=INT32)
    quotient = _elementwise(trace, "div", a, b, least=FLOAT)
    return _elementwise(trace, rounding_mode, quotient) if rounding_mode else quotient


def _add(op: str) -> Callable[..., Tensor]:
    def add(trace: Trace, a: Any, b: Any, alpha: float = 1) -> Tensor:
        return _elementwise(trace, op, a, b if alpha == 1 else b * alpha)

    return add


def _logical(op: str) -> Callable[..., Tensor]:
    return lambda trace, *values: _elementwise(trace, op, *(_cast(trace, value, BOOL) for value in values))


def _rounding(op: str) -> Callable[..., Tensor]:
    def rounded(trace: Trace, x: Traced, decimals: int = 0) -> Tensor:
        if decimals:
            return rounded(trace, x * 10.0**decimals) / 10.0**decimals  # type: ignore[arg-type]
        return _elementwise(trace, op, x) if x.kind == FLOAT else _cast(trace, x, x.kind)

    return rounded


def _clamp(trace: Trace, x: Traced, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else _elementwise(trace, "maximum", x, low)
    return x if high is None else _elementwise(trace, "minimum", x, high)


def _where(trace: Trace, condition: Any, a: Any, b: Any) -> Tensor:
    return _elementwise(trace, "where", a, b, condition=condition)


def _atan2(trace: Trace, y: Any, x: Any) -> Tensor:
    angle = _where(trace, y == 0, 0.0, _divide(trace, y, x).atan())
    return _where(trace, x < 0, angle + _where(trace, y < 0, -math.pi, math.pi), angle)


def _sum(trace: Trace, x: Traced, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    kind = type_of(dtype) if dtype else FLOAT if x.kind == FLOAT else INT64
    node = operand(trace, x, kind)
    if x.dim():
        node = trace.node("sum", kind, node, value=x.shape[0])
    return Traced(trace, node, kind, (1,) if keepdim and x.dim() else ())


_RULES: dict[str, Callable[..., Any]] = {
    "add": _add("add"),
    "sub": _add("sub"),
    "rsub": lambda trace, a, b, alpha=1: _add("sub")(trace, b, a, alpha),
    "div": _divide,
    "floor_divide": lambda trace, a, b: _divide(trace, a, b, "floor"),
    "remainder": lambda trace, a, b: a - _divide(trace, a, b, "floor") * b,
    "fmod": lambda trace, a, b: a - _divide(trace, a, b, "trunc") * b,
    "reciprocal": lambda trace, x: _divide(trace, _constant(trace, 1, x, None, {}), x),
    "gt": lambda trace, a, b: _elementwise(trace, "lt", b, a),
    "ge": lambda trace, a, b: _elementwise(trace, "le", b, a),
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **{name: _rounding(name) for name in _ROUNDINGS},
    "where": _where,
    "masked_fill": lambda trace, x, mask, value: _where(trace, mask, _cast(trace, value, x.kind), x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda trace, x, high: _clamp(trace, x, None, high),
    "relu": lambda trace, x: _clamp(trace, x, 0),
    "sgn": lambda trace, x: x.sign(),
    "sign": lambda trace, x: _cast(trace, x > 0, x.kind) - _cast(trace, x < 0, x.kind),
    "isnan": lambda trace, x: x != x,
    "rsqrt": lambda trace, x: x.sqrt().reciprocal(),
    "sigmoid": lambda trace, x: ((-x).exp() + 1).reciprocal(),
    "log1p": lambda trace, x: (x + 1).log(),
    "log10": lambda trace, x: x.log() / math.log(10),
    "expm1": lambda trace, x: x.exp() - 1,
    "erfc": lambda trace, x: 1 - x.erf(),
    "tan": lambda trace, x: x.sin() / x.cos(),
    "sinh": lambda trace, x: (x.exp() - (-x).exp()) * 0.5,
    "cosh": lambda trace, x: (x.exp() + (-x).exp()) * 0.5,
    "asin": lambda trace, x: (x / (1 - x * x).sqrt()).atan(),
    "acos": lambda trace, x: math.pi / 2 - x.asin(),
    "atan2": _atan2,
    "asinh": lambda trace, x: x.sign() * (x.abs() + (x * x + 1).sqrt()).log(),
    "acosh": lambda trace, x: (x + (x * x - 1).sqrt()).log(),
    "atanh": lambda trace, x: ((1 + x) / (1 - x)).log() * 0.5,
    "tanh_backward": lambda trace, gradient, y: gradient * (1 - y * y),
    "sigmoid_backward": lambda trace, gradient, y: gradient * y * (1 - y),
    "threshold_backward": lambda trace, gradient, x, threshold: _where(trace, x <= threshold, 0, gradient),
    "sum": _sum,
    "mean": lambda trace, x, *rest, **named: _sum(trace, x, *rest, **named) / x.numel(),
    "dot": lambda trace, a, b: (a * b).sum(),
    "unsqueeze": lambda trace, x, dim: _cast(trace, x, x.kind, (1, *x.shape)),
    "squeeze": lambda trace, x, *dims: _cast(trace, x, x.kind, [size for size in x.shape if size != 1]),
    "_to_copy": lambda trace, x, dtype=None, **_: _cast(trace, x, type_of(dtype) if dtype else x.kind),
    "convert_element_type": lambda trace, x, dtype: _cast(trace, x, type_of(dtype)),
    "ones_like": lambda trace, x, **named: _constant(trace, 1, x, None, named),
    "zeros_like": lambda trace, x, **named: _constant(trace, 0, x, None, named),
    "empty_like": lambda trace, x, **named: _constant(trace, 0, x, None, named),
    "fill": lambda trace, x, value: _cast(trace, value, x.kind, x.shape),
    "new_ones": lambda trace, x, shape, **named: _constant(trace, 1, x, shape, named),
    "new_zeros": lambda trace, x, shape, **named: _constant(trace, 0, x, shape, named),
    "full_like": lambda trace, x, value, **named: _full(trace, x, x.shape, value, **named),
    "new_full": _full,
}


def lower(trace: Trace, op: Any, arguments: Sequence[Any], named: dict[str, Any] | None) -> Any:
    name, named = op._opname, named or {}
    if op.namespace in ("aten", "prims"):
        if name.endswith("_") and not torch.is_grad_enabled() and (name[:-1] in _RULES or name[:-1] in _NODES):
            return _overwrite(trace, name[:-1], arguments, named)
        if not op._schema.is_mutable and (result := _by_rule(trace, name, arguments, named)) is not None:
            return result
        if name == "_local_scalar_dense":
            trace.refuse("a Python branch or number that depends on the function's arguments; use torch.where")
        if op in decomposition_table and _is_elementwise(op):
            return decomposition_table[op](*arguments, **named)
    elif op.has_kernel_for_dispatch_key(key := torch._C.DispatchKey.CompositeExplicitAutograd):
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            trace.refuse(f"{op}, which has no derivative")
        return op._op_dk(key, *arguments, **named)  # A custom operator that is written in PyTorch's.
    if op._can_decompose():  # Inference mode leaves these whole.
        return op.decompose(*arguments, **named)
    trace.refuse(str(op))


def _by_rule(trace: Trace, name: str, arguments: Sequence[Any], named: dict[str, Any]) -> Any:
    if name in _NODES:
        return _elementwise(trace, _NODES[name], *arguments)
    if name in _UNCHANGED:
        return Traced(trace, arguments[0].node, arguments[0].kind, arguments[0].shape)
    if name in _RESHAPES:
        x, shape = arguments[:2]
        return _cast(trace, x, x.kind, [x.numel() if size == -1 else size for size in shape])
    return _RULES[name](trace, *arguments, **named) if name in _RULES else None


def _overwrite(trace: Trace, name: str, arguments: Sequence[Any], named: dict[str, Any]) -> Traced:
    """Autograd's formulas reuse their temporaries."""
    target = arguments[0]
    target.node, target.source = operand(trace, _by_rule(trace, name, arguments, named), target.kind), None
    return target


def _is_elementwise(op: Any) -> bool:
    activation = op._opname.endswith(("_backward", "_forward")) or hasattr(torch.nn.functional, op._opname)
    random = torch.Tag.nondeterministic_seeded in op.tags
    return (torch.Tag.pointwise in op.tags or activation) and not random and not op._schema.is_mutable


def _operator(dunder: str, name: str) -> Callable[..., Any]:
    """Integers have no gradient, so their commonest operators skip the dispatcher, which is most of a trace's time."""
    usual = getattr(Tensor, dunder)

    def method(self: Traced, *others: Any) -> Any:
        operands = self, *others
        if any(type(x) is not int and (type(x) is not Traced or x.kind == FLOAT) for x in operands):
            return usual(*operands)
        with torch._C.DisableTorchFunction():
            return _by_rule(self.owner, name, operands, {})

    return method


_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "abs", "gt", "ge", *COMPARISONS)},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "floordiv": "floor_divide",
    "mod": "remainder",
    "truediv": "div",
}
for _symbol, _name in _OPERATORS.items():
    setattr(Traced, f"__{_symbol}__", _operator(f"__{_symbol}__", _name))
    # `score += bias` rebinds a name, as it does in PyTorch's kernels.
    if hasattr(Tensor, f"__i{_symbol}__"):
        setattr(Traced, f"__i{_symbol}__", getattr(Traced, f"__{_symbol}__"))
Traced.lower = staticmethod(lower)
