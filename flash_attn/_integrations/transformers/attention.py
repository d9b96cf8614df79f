"""transformers' attention interface. As in eager attention, the mask alone says which keys a query sees."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from flash_attn._api.serving import flash_attn_with_kvcache
from flash_attn._api.training import flash_attn_func, flash_attn_varlen_func
from flash_attn._integrations.transformers.dense import attend_densely
from flash_attn._integrations.transformers.masks import calls_of
from flash_attn._integrations.transformers.segments import Call


def _refuse_extras(extras: dict[str, Any], masked: bool) -> None:
    # A model that chooses each query's keys gives the choice as indices, and usually as a mask too.
    names = ["sinks", "block_table", "cache", *(() if masked else ("indices", "block_indices"))]
    for name in names:
        if extras.get(name) is not None:
            raise NotImplementedError(
                f"this model's attention takes {name}, which flash_attn does not support. "
                'Load it with attn_implementation="sdpa" or "eager".'
            )


@cache
def _models_in(source: str) -> list[type[PreTrainedModel]]:
    classes = inspect.getmembers(sys.modules.get(source), inspect.isclass)
    return [kind for _, kind in classes if kind.__module__ == source and issubclass(kind, PreTrainedModel)]


@torch.compiler.assume_constant_result
def _is_eager_only(source: str) -> bool:
    """Whether a file's models declare no other attention. Nothing reads their is_causal then, and it may be wrong."""
    models = _models_in(source)
    return bool(models) and not any(x._supports_sdpa or x._supports_flash_attn or x._supports_flex_attn for x in models)


def _declared_call(causal: bool, sliding_window: int | tuple[int, int] | None) -> Call:
    """For a model that makes no mask. transformers counts the query's own position in the window."""
    left, right = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window or (-1, -1)
    return Call((left, 0 if causal else right))


def _packing(q: Tensor, k: Tensor, causal: bool, extras: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Both cu_seqlens, if the rows hold several sequences each. The mask leaves this out when there is a cache."""
    if extras.get("cu_seq_lens_q") is not None and extras.get("cu_seq_lens_k") is not None:
        return extras["cu_seq_lens_q"].int(), extras["cu_seq_lens_k"].int()
    positions = extras.get("position_ids")
    if not causal or positions is None or positions.dim() != 2 or not positions.shape[1] == q.shape[1] == k.shape[1]:
        return None
    restarts = positions[:, 1:] == positions.amin(1, keepdim=True)
    if not restarts.any():
        return None
    starts = F.pad(restarts, (1, 0), value=True).expand(q.shape[:2]).flatten()
    cu_seqlens = F.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
    return cu_seqlens, cu_seqlens


def _attend_whole_rows(q: Tensor, k: Tensor, v: Tensor, call: Call, extras: dict[str, Any], **options: Any) -> Tensor:
    packing = _packing(q, k, call.window[1] == 0, extras)
    if packing is None:
        return flash_attn_func(q, k, v, window_size=call.window, **options)
    tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    return flash_attn_varlen_func(*tokens, *packing, 0, 0, window_size=call.window, **options).unflatten(0, q.shape[:2])


def _attend_in_place(q: Tensor, k: Tensor, v: Tensor, call: Any, **options: Any) -> Tensor:
    """Copies no keys, and depends on no length on the host, so that one compiled step serves a static cache."""
    first, end = call.key_span.to(q.device)
    return flash_attn_with_kvcache(q, k, v, cache_seqlens=end, cache_leftpad=first, window_size=call.window, **options)


def _gather(x: Tensor, tokens: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, tokens)


def _attend_segments(q: Tensor, k: Tensor, v: Tensor, calls: Any, **options: Any) -> Tensor:
    out = None
    for call in calls:
        queries, keys, cu_seqlens_q, cu_seqlens_k = (x.to(q.device) for x in call.segments[:4])
        lengths = cu_seqlens_q, cu_seqlens_k, call.segments.max_seqlen_q, call.segments.max_seqlen_k
        tokens = _gather(q, queries), _gather(k, keys), _gather(v, keys)
        part = flash_attn_varlen_func(*tokens, *lengths, window_size=call.window, **options)
        if out is None:
            out = part.new_zeros(q.shape[0] * q.shape[1], *part.shape[1:])
        out.index_copy_(0, queries, part)
    return q.new_zeros(*q.shape[:3], v.shape[3]) if out is None else out.unflatten(0, q.shape[:2])


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    _refuse_extras(extras, masked=attention_mask is not None)
    batch = max(query.shape[0], key.shape[0])  # Learned queries have a batch of one.
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.shape[0] != k.shape[0]:
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    if attention_mask is None:
        if is_causal is None:
            is_causal = getattr(module, "is_causal", False) and not _is_eager_only(type(module).__module__)
        calls: tuple[Call, ...] | None = (_declared_call(is_causal, sliding_window),)
    else:
        calls = calls_of(attention_mask, batch, q.shape[1], k.shape[1], not (torch.is_grad_enabled() or dropout))
    scores: dict[str, Any] = {"softmax_scale": scaling, "softcap": softcap or 0.0, "learnable_sink": s_aux}
    training: dict[str, Any] = {"dropout_p": dropout, "deterministic": torch.are_deterministic_algorithms_enabled()}
    whole_rows = calls and calls[0].has_whole_rows
    if calls is None or position_bias is not None:
        mask, window = (None, calls[0].window) if calls and whole_rows else (attention_mask, None)
        if window and _packing(q, k, window[1] == 0, extras):
            raise NotImplementedError("flash_attn takes packed sequences with a position bias only if use_cache=False")
        out = attend_densely(q, k, v, mask, position_bias, window, **scores, **training)
    elif calls and calls[0].key_span is not None:
        out = _attend_in_place(q, k, v, calls[0], **scores)
    elif calls and calls[0].live_keys is not None:
        live_keys = calls[0].live_keys.to(q.device)
        out = flash_attn_func(q, k, v, window_size=calls[0].window, attn_mask=live_keys, **scores, **training)
    elif whole_rows:
        out = _attend_whole_rows(q, k, v, calls[0], extras, **scores, **training)
    else:
        out = _attend_segments(q, k, v, calls, **scores, **training)
    return out.contiguous(), None
