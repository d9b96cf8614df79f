"""The six training functions. The order of their arguments is upstream's; additions are keyword-only."""

from typing import Any

from torch import Tensor

from flash_attn._api.calls import call
from flash_attn._dispatch.arguments import Descale, Length, Window


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    attention_chunk: int = 0,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    attn_mask: Tensor | None = None,
) -> Any:
    """Exact attention, softmax(q k^T * softmax_scale) v, without ever storing the scores.

    Query i's diagonal is key c = i + seqlen_k - seqlen_q, so masks align at the bottom right. A query that sees no key
    gives zeros, and an LSE of -inf.

    Args:
        q: (batch, seqlen_q, heads, head_dim), fp16 or bf16; the CPU also takes fp32. If it is FP8, so are k and v, and
            out is bf16.
        k: (batch, seqlen_k, heads_k, head_dim), where heads_k divides heads.
        v: (batch, seqlen_k, heads_k, head_dim_v).
        dropout_p: the share of probabilities to drop. Pass 0 for evaluation.
        softmax_scale: head_dim ** -0.5 by default.
        causal: hides the keys after c.
        window_size: (left, right) shows only the keys from c - left to c + right. A side that is negative or
            None is open.
        softcap: if positive, scores become softcap * tanh(score / softcap).
        alibi_slopes: fp32 (heads,) or (batch, heads); adds -slope * |key - c| to each score. It has a gradient.
        deterministic: makes the gradients of q, attn_mask and alibi_slopes repeat bit for bit, as all else does.
        return_attn_probs: also returns the LSE and S_dmask.
        learnable_sink: (heads,) logits that join each softmax's denominator.
        attention_chunk: if positive, cuts the keys into chunks of this size, and shows only the chunk that holds c.
        seqused_q, seqused_k: int32 (batch,); only so many of each sequence's first queries and keys count, also for c.
            The other queries see no key.
        q_descale, k_descale, v_descale: factors on the stored values: a number, or fp32 () or (batch, heads_k).
            Such a call has no gradient.
        attn_mask: broadcasts to (batch, heads, seqlen_q, seqlen_k). If it is boolean, only the scores where it is True
            count. If it is fp32 or has q's dtype, it is added to the scores after the soft cap, and has a gradient.

    Returns:
        out (batch, seqlen_q, heads, head_dim_v), or (out, lse, S_dmask). The LSE is fp32 (batch, heads, seqlen_q) and
        carries gradient. S_dmask is empty without dropout; with it, it is negative where dropped.
    """
    inputs = q, k, v
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(
        inputs, None, tail, sink=learnable_sink, attention_chunk=attention_chunk, seqused_q=seqused_q,
        seqused_k=seqused_k, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attn_mask=attn_mask,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    attention_chunk: int = 0,
    attn_mask: Tensor | None = None,
) -> Any:
    """flash_attn_func on kv (batch, seqlen_k, 2, heads_k, head_dim), whose gradient is written as one tensor."""
    inputs = q, kv
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(inputs, None, tail, sink=learnable_sink, attention_chunk=attention_chunk, attn_mask=attn_mask)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    attention_chunk: int = 0,
    attn_mask: Tensor | None = None,
) -> Any:
    """flash_attn_func on qkv (batch, seqlen, 3, heads, head_dim), whose gradient is written as one tensor."""
    inputs = (qkv,)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(inputs, None, tail, sink=learnable_sink, attention_chunk=attention_chunk, attn_mask=attn_mask)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    learnable_sink: Tensor | None = None,
    attention_chunk: int = 0,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
) -> Any:
    """flash_attn_func on sequences of different lengths, laid end to end.

    Args:
        q: (total_q, heads, head_dim).
        k, v: (total_k, heads_k, head size), or (pages, page_size, heads_k, head size) with block_table.
        cu_seqlens_q, cu_seqlens_k: int32 (batch + 1,); sequence b has the rows from entry b up to entry b + 1.
        max_seqlen_q, max_seqlen_k: the longest lengths, or None. They only help to choose kernels.
        block_table: int32 (batch, pages per sequence). Such a call has no gradient.

    Returns:
        out (total_q, heads, head_dim_v), with zeros in the rows of no sequence; or (out, lse, S_dmask), where the LSE
        is (heads, total_q).
    """
    inputs = q, k, v
    ragged = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(
        inputs, ragged, tail, sink=learnable_sink, attention_chunk=attention_chunk, seqused_q=seqused_q,
        seqused_k=seqused_k, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, block_table=block_table,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    attention_chunk: int = 0,
) -> Any:
    """flash_attn_varlen_func on kv (total_k, 2, heads_k, head_dim), whose gradient is written as one tensor."""
    inputs = q, kv
    ragged = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(inputs, ragged, tail, sink=learnable_sink, attention_chunk=attention_chunk)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Tensor | None = None,
    attention_chunk: int = 0,
) -> Any:
    """flash_attn_varlen_func on qkv (total, 3, heads, head_dim), whose gradient is written as one tensor."""
    inputs = (qkv,)
    ragged = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(inputs, ragged, tail, sink=learnable_sink, attention_chunk=attention_chunk)
