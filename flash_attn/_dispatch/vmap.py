"""torch.vmap over both passes. The mapped dimension folds into the batch, or else into the heads: one call in all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn._dispatch.backward import BIASES, bwd_with_bias, private_bwd
from flash_attn._dispatch.library import registry
from flash_attn._dispatch.options import DEFAULTS, TABLE, Options, operand_axes
from flash_attn._dispatch.vmap_indices import pool_indices, ragged_options, with_gap

_fwd = torch.ops.flash_attn.fwd.default
# Query heads and KV heads fold together, which keeps each group of query heads with its KV head.
_BATCH, _HEADS, _TOKENS, _POOL = "b", "hk", "s", "p"
_MASKS = "attn_mask", "block_mask"
_LIKE_Q = "qv", "gather_kv_indices"
_FOR_ALL_SEQUENCES = "qq_bias", "partial_blocks"
_OPTION_AXES = Options(*[option.axes for option in TABLE])


class _Argument(NamedTuple):
    value: Any
    dim: int | None  # The mapped one.
    axes: str

    def place(self, fold: str) -> int | None:
        return next((place for place, axis in enumerate(self.axes) if axis in fold), None)

    @property
    def sample_shape(self) -> list[Any]:
        return [size for dim, size in enumerate(self.value.shape) if dim != self.dim]


def _folds_into_heads(arguments: Sequence[_Argument], options: Options) -> bool:
    """That serves a mapped sink, and leaves index tensors as they are. Dropout's draws follow the head's number."""
    mapped = [x for x in arguments if x.dim is not None]
    fits_batch = options.cu_seqlens_q is None and all(x.place(_BATCH) is not None for x in mapped)
    plain = options.dropout_p == 0 and all(getattr(options, name) is None for name in _MASKS + _LIKE_Q)
    return not fits_batch and plain and all(x.place(_HEADS) is not None for x in mapped)


def _by_sample(argument: _Argument, count: int, sizes: dict[str, int]) -> Any:
    """The argument with the samples first. It may broadcast along the axes in `sizes`."""
    tensor = argument.value
    if not isinstance(tensor, Tensor):
        return tensor
    tensor = tensor[None] if argument.dim is None else tensor.movedim(argument.dim, 0)
    while tensor.dim() <= len(argument.axes):
        tensor = tensor.unsqueeze(1)
    return tensor.expand(count, *[sizes.get(axis, -1) for axis in argument.axes.ljust(tensor.dim() - 1)])


def _folded(argument: _Argument, fold: str, count: int, sizes: dict[str, int], gap: bool = False) -> Any:
    if argument.value is None or (place := argument.place(fold)) is None:
        return argument.value
    tensor = _by_sample(argument, count, sizes)
    return (with_gap(tensor) if gap else tensor).movedim(0, place).flatten(place, place + 1)


def _batch_options(
    others: dict[str, _Argument], count: int, sizes: dict[str, int], rows: tuple[int, int | None], pool: int
) -> list[Any]:
    """The options of a batch that has the samples one after another. `pool` is the size of a sample's own pool."""
    ragged = others["cu_seqlens_q"].value is not None
    given = {name: _by_sample(x, count, {}) for name, x in others.items()}
    if pool:
        name = "cache_batch_idx" if given["block_table"] is None else "block_table"
        others = others | {name: _Argument(pool_indices(given[name], pool), 0, others[name].axes)}
    options = {name: _folded(x, _BATCH, count, sizes, gap=ragged) for name, x in others.items() if name not in _MASKS}
    for name in _MASKS:  # They stay as small as they can.
        mask = others[name]
        shared = mask.value is None or (mask.dim is None and given[name].shape[1] == 1)
        options[name] = mask.value if shared else _folded(mask, _BATCH, count, {"b": sizes["b"]})
    for name in _LIKE_Q:
        options[name] = None if given[name] is None else given[name].flatten(0, 1)
    if ragged:
        options |= ragged_options(given, *rows)
    if others["sink"].dim is not None:
        options["sink"] = given["sink"][0]  # Only the backward pass gets here, and it reads the LSE instead.
    if given["rng_state"] is not None:
        options["rng_state"] = given["rng_state"].reshape(-1, 2)
    return list(Options(**options))


def _with_sinks(sinks: _Argument, results: Sequence[Tensor], places: Sequence[int]) -> tuple:
    """Kernels take one sink for all the sequences, so each sample's own is merged in afterwards."""
    out, lse = (x.movedim(place, 0) for x, place in zip(results, places, strict=True))
    sink = sinks.value.movedim(sinks.dim, 0).float().view(len(lse), *[1] * (lse.dim() - 3), -1, 1)
    total = torch.logaddexp(lse, sink)
    share = (lse - total.nan_to_num(neginf=0.0)).exp().mT[..., None]
    return ((out * share).to(out.dtype), total), (0, 0)


def _map(
    op: Any,
    count: int,
    dims: Sequence[int | None],
    values: Sequence[Any],
    takes: str,
    gives: str,
    by_heads: bool = True,
) -> tuple:
    """`takes` and `gives` spell the op's tensors, by whether each is laid out like q, k or the LSE."""
    options = Options(*values[len(takes) :])
    axes = dict(zip("qkl", operand_axes(options), strict=True))
    dims = *dims, *[None] * (len(takes) + len(DEFAULTS) - len(dims))
    operands = [_Argument(value, dim, axes[like]) for value, dim, like in zip(values, dims, takes, strict=False)]
    others = dict(zip(Options._fields, map(_Argument, options, dims[len(takes) :], _OPTION_AXES), strict=True))
    arguments = *operands, *others.values()
    if any(x.value is not None and len(x.sample_shape) != len(x.axes) for x in operands):
        op(*[x.value if x.dim is None else x.value.select(x.dim, 0) for x in arguments])  # It names the wrong tensor.
    for name in _FOR_ALL_SEQUENCES:
        if others[name].dim is not None:
            raise NotImplementedError(f"vmap cannot map {name}, which all the sequences of a call share")

    q, k = (operands[takes.index(like)].sample_shape for like in "qk")
    ragged, pooled = options.cu_seqlens_q is not None, axes["k"][0] == _POOL
    sizes = {"b": others["cu_seqlens_q"].sample_shape[0] - 1 if ragged else q[0], "h": q[-2], "k": k[-2]}
    sinks = None
    if by_heads and _folds_into_heads(arguments, options):
        folds, folded = dict.fromkeys("qkl", _HEADS), [_folded(x, _HEADS, count, sizes) for x in others.values()]
    else:
        if op is _fwd and others["sink"].dim is not None:
            sinks, others["sink"] = others["sink"], _Argument(None, None, "")
        folds = dict.fromkeys("qkl", _TOKENS if ragged else _BATCH)
        own_pool = pooled and any(x.dim is not None for x in operands if x.axes == axes["k"])
        if pooled:
            folds["k"] = _POOL if own_pool else ""
        folded = _batch_options(others, count, sizes, (q[0], None if pooled else k[0]), k[0] if own_pool else 0)

    results = op(*[_folded(x, folds[like], count, {}) for x, like in zip(operands, takes, strict=True)], *folded)
    places: list[Any] = [_Argument(None, None, axes[like]).place(folds[like]) for like in gives]
    results = [x.unflatten(place, (count, x.shape[place] // count)) for x, place in zip(results, places, strict=True)]
    return _with_sinks(sinks, results, places) if sinks else (tuple(results), tuple(places))


@torch.library.register_vmap("flash_attn::fwd", lib=registry)
def _map_forward(info: Any, dims: Sequence[int | None], *values: Any) -> tuple:
    return _map(_fwd, info.batch_size, dims, values, takes="qkk", gives="ql")


@torch.library.register_vmap("flash_attn::_bwd", lib=registry)
def _map_backward(info: Any, dims: Sequence[int | None], *values: Any) -> tuple:
    return _map(private_bwd, info.batch_size, dims, values, takes="qlqkkql", gives="qkkl")


@torch.library.register_vmap("flash_attn::_bwd_with_bias", lib=registry)
def _map_backward_with_bias(info: Any, dims: Sequence[Any], *values: Any) -> tuple:
    """Each sequence gets its own copy of a bias, and so its own gradient. Those of a sample are then summed."""
    count, tensors, wanted = info.batch_size, values[:7], values[7]
    options = Options(*values[8:])
    option_dims = Options(*[*dims[8:], *[None] * len(TABLE)][: len(TABLE)])
    biases = {
        name: _Argument(getattr(options, name), getattr(option_dims, name), getattr(_OPTION_AXES, name))
        for name in BIASES
    }
    own = {name: _by_sample(biases[name], count, {}).float() for name, want in zip(BIASES, wanted, strict=True) if want}
    gradients: list[Tensor] = []

    def op(*arguments: Any) -> Sequence[Tensor]:
        results = bwd_with_bias(*arguments[:7], wanted, *arguments[7:])
        gradients.extend(results[4:])
        return results[:4]

    dims = *dims[:7], *option_dims._replace(**dict.fromkeys(own, 0))
    results, places = _map(op, count, dims, (*tensors, *options._replace(**own)), "qlqkkql", "qkkl", by_heads=False)
    for index, name in enumerate(BIASES):
        if name in own:
            by_sequence = gradients[index].unflatten(0, (count, -1))
            by_sequence = by_sequence if options.cu_seqlens_q is None else by_sequence[:, :-1]
            summed = by_sequence.sum_to_size(own[name].shape).to(biases[name].value.dtype)
            gradients[index] = summed.reshape(count, *biases[name].sample_shape)
    return (*results, *gradients), (*places, *[0 if want else None for want in wanted])
