"""This attention under a name of its own in transformers, which refuses "flash_attention_2" without a GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_attn._api.training import flash_attn_func, flash_attn_varlen_func
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input

# transformers would look for a name that contains "flash" on the model hub.
_NAME = "fa2"


def _padding_mask(kv_length: int, attention_mask: Tensor | None = None, **others: Any) -> Tensor | None:
    """(batch, keys), true for real tokens, or None if all are. A static cache has further, unused keys."""
    chunk = getattr(others.get("config"), "attention_chunk_size", None)
    if others.get("use_vmap") or (chunk and others.get("kv_offset", 0) + kv_length > chunk):
        raise NotImplementedError(
            f"this model's mask is not causal, windowed or padding, which {_NAME!r} is limited to"
        )
    if attention_mask is None:
        return None
    attention_mask = attention_mask[:, -kv_length:]
    return None if attention_mask.shape[1] == kv_length and attention_mask.all() else attention_mask


def _padded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    if mask.dim() != 2:
        raise NotImplementedError(f"attention_mask has shape {tuple(mask.shape)}; {_NAME!r} takes (batch, length)")
    batch, length = q.shape[:2]
    # Without a mask on positions, the queries may belong to another sequence than the keys.
    aligned = options["causal"] or options["window_size"] != (-1, -1)
    q, query_indices, cu_seqlens_q, max_q, _ = unpad_input(
        q, mask[:, -length:] if aligned else mask.new_ones(q.shape[:2])
    )
    k, key_indices, cu_seqlens_k, max_k, _ = unpad_input(k[:, : mask.shape[1]], mask)
    v = index_first_axis(v[:, : mask.shape[1]].flatten(0, 1), key_indices)
    out = flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, **options)
    return pad_input(out, query_indices, batch, length)


def _packing(q: Tensor, k: Tensor, others: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Both cu_seqlens, if the rows hold several sequences each: as given, or from where the positions restart."""
    if others.get("cu_seq_lens_q") is not None and others.get("cu_seq_lens_k") is not None:
        return others["cu_seq_lens_q"].int(), others["cu_seq_lens_k"].int()
    positions = others.get("position_ids")
    if positions is None or positions.dim() != 2 or not positions.shape[1] == q.shape[1] == k.shape[1]:
        return None
    restarts = positions.diff() != 1
    if not restarts.any():
        return None
    starts = F.pad(restarts, (1, 0), value=True).expand(q.shape[:2]).flatten()
    cu_seqlens = F.pad(starts, (0, 1), value=True).nonzero()[:, 0].int()
    return cu_seqlens, cu_seqlens


def _attention(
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
    **others: Any,
) -> tuple[Tensor, None]:
    for name in ("position_bias", "block_table", "cache"):
        if others.get(name) is not None:
            raise NotImplementedError(f"{_NAME!r} does not support {name}")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    # transformers counts the query's own position in the window.
    window = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window or (-1, -1)
    options: dict[str, Any] = {
        "dropout_p": dropout,
        "softmax_scale": scaling,
        "causal": module.is_causal if is_causal is None else is_causal,
        "window_size": window,
        "softcap": softcap or 0.0,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "learnable_sink": s_aux,
    }
    if attention_mask is not None:
        return _padded(q, k, v, attention_mask, options), None
    packing = _packing(q, k, others)
    if packing is None:
        return flash_attn_func(q, k, v, **options).contiguous(), None
    out = flash_attn_varlen_func(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), *packing, 0, 0, **options)
    return out.unflatten(0, q.shape[:2]).contiguous(), None


def register_with_transformers() -> str:
    """Registers this attention with transformers, for any device, and returns its name for `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _padding_mask)
    return _NAME
