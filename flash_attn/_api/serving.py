"""Attention over a KV cache."""

from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.arguments import Descale, Length, Window, read_options
from flash_attn._dispatch.no_gradient import without_gradient
from flash_attn._dispatch.ops import launch
from flash_attn._dispatch.options import Options, trimmed

_NO_CACHE_GRADIENT = "attention over a KV cache has no gradient; train with flash_attn_func or flash_attn_varlen_func"

_fwd_kvcache = torch.ops.flash_attn._fwd_kvcache.default
_fwd_into = torch.ops.flash_attn._fwd_into.default


def equal_lengths(length: int, batch: int, k_cache: Tensor, k: Tensor | None, block_table: Tensor | None) -> Tensor:
    """The tensor for an int cache_seqlens. `k` holds the keys to append."""
    # The op reports tensors of the wrong rank.
    if k_cache.dim() == 4 and (k is None or k.dim() == 4) and (block_table is None or block_table.dim() == 2):
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        appended = 0 if k is None else k.shape[1]
        if length < 0 or length + appended > capacity:
            raise RuntimeError(
                f"cache_seqlens is {length}, but must be from 0 to {capacity - appended}: the cache"
                f"{'' if block_table is None else ' that block_table addresses'} has a capacity of {capacity} tokens "
                f"for each sequence, and {appended} are appended"
            )
    return torch.full((batch,), length, dtype=torch.int32, device=k_cache.device)


def _append_and_attend(*arguments: Any) -> tuple[Tensor, ...]:
    """Without a new k, the caches are only read."""
    return launch(_fwd_kvcache, *arguments, writes=() if arguments[3] is None else arguments[1:3])


def attend_to_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, new: tuple[Any, ...], options: Options) -> Any:
    """(out, lse). `new` is (k, v, cu_seqlens_k_new, rotary_cos, rotary_sin, rotary_seqlens, rotary_interleaved)."""
    arguments = q, k_cache, v_cache, *new, *trimmed(options)
    if torch.is_grad_enabled():
        return without_gradient(_NO_CACHE_GRADIENT, _append_and_attend, *arguments)
    return _append_and_attend(*arguments)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    attention_chunk: int = 0,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    gather_kv_indices: Tensor | None = None,
    attn_mask: Tensor | None = None,
) -> Any:
    """Appends k and v to the caches in place, if they are given, and attends to the caches. It has no gradient.

    Arguments that are not listed mean what they do in flash_attn_func.

    Args:
        q: (batch, seqlen_q, heads, head_dim).
        k_cache, v_cache: (entries, capacity, heads_k, head size), or (pages, page_size, heads_k, head size) with
            block_table; in q's dtype, or in FP8 with k_descale and v_descale.
        k, v: (batch, new, heads_k, head size), stored from position cache_seqlens on. If v_cache is a view of the first
            channels of k_cache, as in MLA, k alone is enough.
        rotary_cos, rotary_sin: (capacity, rotary_dim / 2), to rotate q and the new keys. Query t sits at
            cache_seqlens + t if the call is causal, windowed or chunked, and at cache_seqlens otherwise.
        cache_seqlens: an int, or int32 (batch,): the tokens already cached, left padding included. It is not advanced.
            Without it, the whole cache counts.
        cache_batch_idx: int32 (batch,), the cache entry of each sequence.
        cache_leftpad: int32 (batch,), the leading keys to skip.
        block_table: int32 (batch, pages per sequence). Pages may have any size.
        rotary_interleaved: pairs channels (2n, 2n + 1) instead of (n, n + rotary_dim / 2).
        num_splits: the parts into which the keys are split; 0 chooses. With 1, no result depends on its batch.
        gather_kv_indices: int32 (batch, seqlen_q, top), each query's own keys, as positions in its sequence. Those
            that are negative, past the sequence's end or masked count for nothing.
        attn_mask: broadcasts to (batch, heads, seqlen_q, capacity). Its columns are the cache's positions, left padding
            included. With block_table, the capacity is what one of its rows addresses.

    Returns:
        out (batch, seqlen_q, heads, head_dim_v), or (out, lse) with return_softmax_lse.
    """
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_seqlens = equal_lengths(cache_seqlens, q.shape[0], k_cache, k, block_table)
    options = read_options(
        q, window_size, softmax_scale=softmax_scale, causal=causal, softcap=softcap, alibi_slopes=alibi_slopes,
        sink=learnable_sink, attention_chunk=attention_chunk, seqused_k=cache_seqlens, leftpad_k=cache_leftpad,
        block_table=block_table, cache_batch_idx=cache_batch_idx, num_splits=num_splits, q_descale=q_descale,
        k_descale=k_descale, v_descale=v_descale, gather_kv_indices=gather_kv_indices,
        attn_mask=attn_mask,
    )  # fmt: skip
    new = k, v, None, rotary_cos, rotary_sin, None, bool(rotary_interleaved)
    out, lse = attend_to_cache(q, k_cache, v_cache, new, options)
    return (out, lse) if return_softmax_lse else out


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: Length,
    seqused_k: Tensor,
    max_seqlen_k: Length,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    block_table: Tensor,
    softcap: float,
    q_descale: Descale,
    k_descale: Descale,
    v_descale: Descale,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    attention_chunk: int = 0,
    quantization: str | None = None,
    gather_kv_indices: Tensor | None = None,
) -> Tensor:
    """Prefill and decode requests in one call over a paged cache, with AITER's arguments. It has no gradient.

    Args:
        q: (total_q, heads, head_dim), the requests' queries laid end to end.
        k, v: (pages, page_size, heads_k, head size). They already hold the keys of these queries.
        out: (total_q, heads, head_dim_v); it is overwritten and returned.
        cu_seqlens_q: int32 (batch + 1,).
        seqused_k: int32 (batch,), each request's keys.
        block_table: int32 (batch, pages per request).
        sinks, attention_chunk: flash_attn_func's learnable_sink and attention_chunk.
        qq_bias: a square float matrix for all requests and heads. Entry (i, j) is added to the score of a request's
            query i with the key of its query j, and nothing outside the matrix. With -inf it is a tree of draft tokens.
        q_scales, output_scale: must be None.
        quantization: "fp8", "sage" or "sage_mxfp4" multiplies in that format for the requests of more than 16 queries.
            The cache stays as it is.
        gather_kv_indices: int32 (total_q, top), as in flash_attn_with_kvcache.
        max_seqlen_q, max_seqlen_k: the longest lengths. They only help to choose kernels.
    """
    unsupported = {"q_scales": q_scales, "output_scale": output_scale}
    for name, value in unsupported.items():
        if value is not None:
            raise NotImplementedError(f"unified_attention does not support {name}, which must be None")
    if block_table is None or seqused_k is None:
        raise RuntimeError("unified_attention needs both block_table and seqused_k, but one is None")
    options = read_options(
        q, window_size, softmax_scale=softmax_scale, causal=causal, softcap=softcap, alibi_slopes=alibi_slopes,
        sink=sinks, attention_chunk=attention_chunk, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k, seqused_k=seqused_k, block_table=block_table, q_descale=q_descale,
        k_descale=k_descale, v_descale=v_descale, quantization=quantization, gather_kv_indices=gather_kv_indices,
        qq_bias=qq_bias,
    )  # fmt: skip
    (result,) = without_gradient(_NO_CACHE_GRADIENT, _overwrite, q, k, v, out, *options)
    return out if result is out else out.copy_(result)  # The copy hands the refusal on to the caller's tensor.


def _overwrite(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *rest: Any) -> tuple[Tensor]:
    launch(_fwd_into, q, k, v, out, *rest, writes=(out,))
    return (out,)
