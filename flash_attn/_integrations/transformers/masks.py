"""The mask that a model gets from transformers, and hands back to the attention function.

Some models read or change that mask, or apply it in attention code of their own, so it has to be what eager attention
would get: (batch, 1, queries, keys), with 0 for a visible key and the lowest number for a hidden one. Most models only
pass it on. It is therefore not computed until something reads it, and it carries the kernel calls that stand for it.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from flash_attn._integrations.transformers.segments import Call, calls_for

_BLOCK_ELEMENTS = 1 << 26  # A mask is examined in blocks of rows, so that memory stays linear in the length.
# Below so many scores, a mask from elsewhere goes to the kernels as it is. Examining it would wait for the device.
_WORTH_EXAMINING = 1 << 20
_HIDDEN = -1e4  # Older models add this in place of the lowest number.


class _LazyMask(Tensor):
    """A tensor that calls `compute` when it is first read."""

    compute: Callable[[], Tensor]
    flash_attn_booleans: Callable[[], Tensor]
    flash_attn_calls: tuple[Call, ...] | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    @torch.inference_mode(False)
    def __new__(cls, shape: Any, dtype: torch.dtype, device: torch.device, compute: Callable[[], Tensor]) -> Any:
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.compute = compute
        return mask

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:  # type: ignore[override]
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):  # As checkpointing does.
            (mask,) = arguments
            alias = cls(mask.shape, mask.dtype, mask.device, mask.compute)
            alias.flash_attn_calls, alias.flash_attn_booleans = mask.flash_attn_calls, mask.flash_attn_booleans
            return alias
        if op is torch.ops.aten.logical_not.default:  # It would hide the visible keys, in eager attention too.
            raise NotImplementedError(
                "this model reads its mask as booleans, which flash_attn's is not. "
                'Load it with attn_implementation="sdpa", and activate the SDPA switch.'
            )
        with torch.overrides.enable_reentrant_dispatch():  # transformers may make the mask with vmap.
            arguments, keywords = tree_map_only(cls, lambda mask: mask.compute(), (arguments, keywords or {}))
        return op(*arguments, **keywords)


def _row_ranges(batch: int, queries: int, keys: int) -> Iterator[slice]:
    step = max(_BLOCK_ELEMENTS // max(batch * keys, 1), 1)
    return (slice(start, min(start + step, queries)) for start in range(0, queries, step))


def _visible_blocks(request: dict[str, Any]) -> Iterator[Tensor]:
    positions = request["cache_position"]
    for rows in _row_ranges(request["batch_size"], len(positions), request["kv_length"]):
        part: dict[str, Any] = request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        part.update(cache_position=positions[rows], q_length=rows.stop - rows.start, q_offset=positions[rows.start])
        yield cast(Tensor, masking_utils.sdpa_mask(**part))[:, 0]


def _is_plain_causal(request: dict[str, Any]) -> bool:
    """Whether the mask is known to be a whole lower triangle, without a look at any tensor."""
    return (
        request["mask_function"] is masking_utils.causal_mask_function
        and request.get("attention_mask") is None
        and isinstance(request.get("q_offset"), int)
        and request["q_offset"] + request["q_length"] == request["kv_offset"] + request["kv_length"]
    )


def _eager_mask(request: dict[str, Any]) -> Tensor:
    whole: dict[str, Any] = request | {"allow_is_bidirectional_skip": False}
    return masking_utils.eager_mask(**whole).contiguous()


@torch.compiler.disable
@torch.inference_mode(False)  # So that the mask has a version counter.
def _examined_mask(request: dict[str, Any], forward_only: bool) -> Tensor:
    if "cache_position" not in request:  # Early releases of transformers 5 give it in place of the length and offset.
        request["cache_position"] = torch.arange(request["q_length"], device=request["device"]) + request["q_offset"]
    positions = request["cache_position"]
    plain = _is_plain_causal(request)
    mask: Any
    if len(positions) == 1:  # It is small, and generate() passes it to a compiled step.
        mask = _eager_mask(request)
        blocks: Iterable[Tensor] = [mask[:, 0] == 0]
    else:
        request["q_offset"] = positions[0]  # A static cache changes its own offset in place.
        shape = request["batch_size"], 1, len(positions), request["kv_length"]
        compute = cache(torch.inference_mode(False)(lambda: _eager_mask(request)))
        mask, blocks = _LazyMask(shape, request["dtype"], positions.device, compute), _visible_blocks(request)
        booleans = torch.inference_mode(False)(lambda: torch.cat(list(_visible_blocks(request)), 1)[:, None])
        mask.flash_attn_booleans = cache(booleans)
    mask.flash_attn_calls = (Call((-1, 0)),) if plain else calls_for(blocks, positions.device, forward_only)
    return mask


def make_mask(**request: Any) -> Tensor | None:
    """transformers' mask interface."""
    if request.get("allow_is_bidirectional_skip") and request.get("local_size") is None:
        padding = request.get("attention_mask")
        if padding is None or padding.all():
            return None
    if torch.compiler.is_compiling() and _is_plain_causal(request):
        mask: Any = _eager_mask(request)  # The compiler drops it if nothing reads it.
        mask.flash_attn_calls = (Call((-1, 0)),)
        return mask
    return _examined_mask(request, not torch.is_grad_enabled())


def _is_unchanged(mask: Tensor) -> bool:
    return torch.compiler.is_compiling() or mask._version == 0


@torch.compiler.disable
def booleans_of(mask: Any) -> Tensor | None:
    """(batch, 1, queries, keys) for one of make_mask's own. All layers share it, and the kernels skip what it hides."""
    return mask.flash_attn_booleans() if hasattr(mask, "flash_attn_booleans") and _is_unchanged(mask) else None


@torch.compiler.disable
def _calls_from_values(
    mask: Tensor, batch: int, queries: int, keys: int, forward_only: bool
) -> tuple[Call, ...] | None:
    mask = mask[:, 0, :, :keys].expand(batch, queries, -1)
    blocks = [mask[:, rows] for rows in _row_ranges(batch, queries, keys)]
    if any(((block != 0) & ~(block <= _HIDDEN)).any() for block in blocks):  # It holds a bias.
        return None
    return calls_for((block == 0 for block in blocks), mask.device, forward_only)


def calls_of(mask: Any, batch: int, queries: int, keys: int, forward_only: bool) -> tuple[Call, ...] | None:
    """The calls that stand for a mask, be it make_mask's, a model's or a user's. None if the kernels must read it."""
    if mask.dim() != 4 or mask.shape[0] not in (1, batch) or mask.shape[2] not in (1, queries) or mask.shape[3] < keys:
        raise NotImplementedError(
            f"attention_mask has shape {tuple(mask.shape)}; flash_attn needs ({batch}, 1, {queries}, {keys})"
        )
    if hasattr(mask, "flash_attn_calls") and mask.shape == (batch, 1, queries, keys) and _is_unchanged(mask):
        calls = mask.flash_attn_calls
        return None if calls and calls[0].key_span is not None and not forward_only else calls
    # The kernels skip no tile of a float mask, so a large one is worth turning into a ragged batch.
    examinable = mask.is_floating_point() and not mask.requires_grad and mask.shape[1] == 1
    if not examinable or torch.compiler.is_compiling() or queries * keys < _WORTH_EXAMINING:
        return None
    return _calls_from_values(mask, batch, queries, keys, forward_only)
