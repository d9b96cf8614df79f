"""FlashAttention-3's functions, with its arguments in its order, on every back end.

Arguments mean what they do in flash_attn.flash_attn_func and its kin. These are FlashAttention-3's own:

    qv: shaped like out, for MLA with absorbed weights. The product in a score is q.k + qv.v, and the default scale
        counts the channels of both. On a GPU, q then has at most 64. There is no gradient.
    num_splits: the parts into which keys may be split, up to 256. 0 chooses.
    sm_margin: the multiprocessors to leave free, for communication kernels. A call whose kernels cannot raises.
    pack_gqa, scheduler_metadata: hints, which change no result. The kernels decide both for themselves.
"""

from typing import Any

import torch
from torch import Tensor

from flash_attn._api.calls import call, make_options, run
from flash_attn._api.merge import merge_attention
from flash_attn._api.serving import equal_lengths
from flash_attn._compat.v3_calls import (
    batch_size,
    checked_splits,
    in_any_layout,
    on_cache,
    v3_options,
    with_accumulators,
)
from flash_attn._compat.v3_calls import bwd as _bwd  # noqa: F401  (for the flash-attn-3 distribution)
from flash_attn._compat.v3_calls import fwd as _fwd  # noqa: F401
from flash_attn._dispatch.arguments import Descale, Length, Window

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Descale = None, k_descale: Descale = None, v_descale: Descale = None, window_size: Window = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attention on (batch, length, heads, head size) tensors. Returns out, or (out, lse) with return_attn_probs."""
    tail = 0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs
    results = call(
        (q, k, v), None, tail, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        attention_chunk=attention_chunk, qv=qv, num_splits=checked_splits(num_splits), sm_margin=sm_margin,
    )  # fmt: skip
    return results[:2] if return_attn_probs else results


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Descale = None,
    k_descale: Descale = None, v_descale: Descale = None, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """qkv is (batch, length, 3, heads, head size), or (batch, length, num_heads_q + 2 * heads_k, head size)."""
    inputs: tuple[Tensor, ...] = (qkv,)
    if qkv.dim() == 4:
        heads = qkv.shape[2]
        if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
            raise RuntimeError(
                f"num_heads_q is {num_heads_q}; it must leave an even number of the {heads} heads of qkv"
            )
        heads_k = (heads - num_heads_q) // 2
        inputs = qkv.split([num_heads_q, heads_k, heads_k], 2)
    elif qkv.dim() == 5 and num_heads_q not in (None, qkv.shape[3]):
        raise RuntimeError(f"num_heads_q is {num_heads_q}, but qkv has {qkv.shape[3]} heads")
    tail = 0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs
    results = call(
        inputs, None, tail, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
        attention_chunk=attention_chunk, num_splits=1, sm_margin=sm_margin,
    )  # fmt: skip
    return results[:2] if return_attn_probs else results


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, max_seqlen_q: Length,
    max_seqlen_k: Length, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None, q_descale: Descale = None,
    k_descale: Descale = None, v_descale: Descale = None, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attention on (tokens, heads, head size) tensors, with an LSE of (heads, tokens).

    A side whose cu_seqlens is None is dense instead.
    """
    ragged: Any = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    tail = 0.0, softmax_scale, causal, window_size, softcap, None, deterministic, return_attn_probs
    others: dict[str, Any] = dict(
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, seqused_q=seqused_q, seqused_k=seqused_k,
        attention_chunk=attention_chunk, qv=qv, num_splits=checked_splits(num_splits), sm_margin=sm_margin,
    )  # fmt: skip
    if (cu_seqlens_q is None) == (cu_seqlens_k is None):
        results = call((q, k, v), ragged, tail, **others)
        return results[:2] if return_attn_probs else results
    options = make_options((q, k, v), ragged, *tail, **others)
    results = in_any_layout(lambda inputs, own: run(inputs, own, True), q, k, v, options)
    return results if return_attn_probs else results[0]


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: Length = None, rotary_seqlens: Tensor | None = None,
    q_descale: Descale = None, k_descale: Descale = None, v_descale: Descale = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Appends k and v to the caches in place, if they are given, and attends to the caches. It has no gradient.

    Args:
        page_table: flash_attn.flash_attn_with_kvcache's block_table. cache_batch_idx then picks its rows.
        cu_seqlens_q: int32 (batch + 1,), if q is ragged: (tokens, heads, head size).
        cu_seqlens_k_new: the same for k and v. Without them it has no effect.
        rotary_seqlens: int32 (batch,), the rotary position of each first new token, in place of cache_seqlens.

    Returns:
        out, or with return_softmax_lse (out, lse) and two empty tensors, where upstream has its split accumulators.
    """
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        dense_k = k if cu_seqlens_k_new is None else None
        cache_seqlens = equal_lengths(cache_seqlens, batch_size(q, cu_seqlens_q), k_cache, dense_k, page_table)
    options = v3_options(
        q, qv, window_size, num_splits, softmax_scale=softmax_scale, causal=causal, q_descale=q_descale,
        k_descale=k_descale, v_descale=v_descale, attention_chunk=attention_chunk, softcap=softcap, sm_margin=sm_margin,
        cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, seqused_k=cache_seqlens, leftpad_k=cache_leftpad,
        block_table=page_table, cache_batch_idx=cache_batch_idx,
    )  # fmt: skip
    new = k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, bool(rotary_interleaved)
    out, lse = on_cache(q, k_cache, v_cache, new, options)
    return with_accumulators(out, lse) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges (splits, batch, length, heads, head size) partial results by their (splits, batch, length, heads) LSEs.

    Returns out, in out_dtype or else the parts' dtype, and the LSE as (batch, length, heads).
    """
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:-1]:
        raise RuntimeError(
            f"out_partial has shape {tuple(out_partial.shape)} and lse_partial {tuple(lse_partial.shape)}; they must "
            "be (splits, batch, length, heads, head size) and (splits, batch, length, heads)"
        )
    dtype = out_dtype or (out_partial if out is None else out).dtype
    shape, device = out_partial.shape[1:], out_partial.device
    if not dtype.is_floating_point:
        raise RuntimeError(f"out_dtype is {dtype}; it must be a floating-point type")
    if out is not None and (out.shape, out.dtype, out.device) != (shape, dtype, device):
        raise RuntimeError(
            f"out is {out.dtype} {tuple(out.shape)} on {out.device}; it must be {dtype} {tuple(shape)} on {device}"
        )
    merged, lse = merge_attention(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16, headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None, cache_leftpad: Tensor | None = None,
    page_size: int | None = None, max_seqlen_k_new: int = 0, causal: bool = False, window_size: Window = (-1, -1),
    attention_chunk: int = 0, has_softcap: bool = False, num_splits: int = 0, pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """A tensor to pass as scheduler_metadata. It holds no plan, since the kernels divide their work as they start."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)
