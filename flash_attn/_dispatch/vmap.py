"""torch.vmap over both passes. The mapped dimension folds into the batch, or else into the heads: one call in all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flash_attn._dispatch.backward import private_bwd
from flash_attn._dispatch.library import registry
from flash_attn._dispatch.options import DEFAULTS, TABLE, Options, operand_axes

_fwd = torch.ops.flash_attn.fwd.default
# Query heads and KV heads fold together, which keeps each group of query heads with its KV head.
_BATCH, _HEADS = "b", "hk"


class _Argument(NamedTuple):
    value: Any
    dim: int | None  # The mapped one.
    axes: str

    def place(self, fold: str) -> int | None:
        return next((place for place, axis in enumerate(self.axes) if axis in fold), None)

    @property
    def sample_shape(self) -> list[Any]:
        return [size for dim, size in enumerate(self.value.shape) if dim != self.dim]


def _choose_fold(operands: Sequence[_Argument], others: Sequence[_Argument], options: Options) -> str | None:
    # Dropout's draws depend on the sequence's and the head's number, so a fold would change them.
    if options.dropout_p > 0:
        return None
    if any(x.value is not None and len(x.sample_shape) != len(x.axes) for x in operands):
        return None  # The op will name the tensor.
    mapped = [x for x in (*operands, *others) if x.dim is not None]
    folds = (_BATCH, _HEADS) if options.cu_seqlens_q is None else (_HEADS,)
    return next((fold for fold in folds if all(x.place(fold) is not None for x in mapped)), None)


def _folded(argument: _Argument, fold: str, count: int, sizes: dict[str, int]) -> Any:
    """The argument for the folded call. It may broadcast along the axes in `sizes`."""
    tensor, place = argument.value, argument.place(fold)
    if tensor is None or place is None:
        return tensor
    tensor = tensor[None] if argument.dim is None else tensor.movedim(argument.dim, 0)
    while tensor.dim() <= len(argument.axes):
        tensor = tensor.unsqueeze(1)
    tensor = tensor.expand(count, *[sizes.get(axis, -1) for axis in argument.axes])
    return tensor.movedim(0, place).flatten(place, place + 1)


def _map(op: Any, count: int, dims: Sequence[int | None], values: Sequence[Any], takes: str, gives: str) -> tuple:
    """`takes` and `gives` spell the op's tensors, by whether each is laid out like q, k or the LSE."""
    options = Options(*values[len(takes) :])
    axes = dict(zip("qkl", operand_axes(options), strict=True))
    dims = *dims, *[None] * (len(takes) + len(DEFAULTS) - len(dims))
    operands = [_Argument(value, dim, axes[like]) for value, dim, like in zip(values, dims, takes, strict=False)]
    others = list(map(_Argument, options, dims[len(takes) :], [option.axes for option in TABLE]))
    fold = _choose_fold(operands, others, options)
    if fold is None:
        arguments = *operands, *others
        calls = [op(*[x.value if x.dim is None else x.value.select(x.dim, i) for x in arguments]) for i in range(count)]
        return tuple(map(torch.stack, zip(*calls, strict=True))), (0,) * len(gives)

    q, k = (operands[takes.index(like)].sample_shape for like in "qk")
    batch = q[0] if options.cu_seqlens_q is None else options.cu_seqlens_q.shape[0] - 1
    sizes = {"b": batch, "h": q[-2], "k": k[-2]}
    results = op(*[_folded(x, fold, count, {}) for x in operands], *[_folded(x, fold, count, sizes) for x in others])
    places: list[Any] = [_Argument(None, None, axes[like]).place(fold) for like in gives]
    unfolded = [
        result.unflatten(place, (count, sizes[axes[like][place]]))
        for result, place, like in zip(results, places, gives, strict=True)
    ]
    return tuple(unfolded), tuple(places)


@torch.library.register_vmap("flash_attn::fwd", lib=registry)
def _map_forward(info: Any, dims: Sequence[int | None], *values: Any) -> tuple:
    return _map(_fwd, info.batch_size, dims, values, takes="qkk", gives="ql")


@torch.library.register_vmap("flash_attn::_bwd", lib=registry)
def _map_backward(info: Any, dims: Sequence[int | None], *values: Any) -> tuple:
    return _map(private_bwd, info.batch_size, dims, values, takes="qlqkkql", gives="qkkl")
