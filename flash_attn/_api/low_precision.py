"""Attention with GEMMs below 16 bits: the FP8 training functions, with their namesakes' signatures, and Sage."""

from typing import Any

from torch import Tensor

from flash_attn._api.calls import call, make_options, run
from flash_attn._dispatch.arguments import Descale, Length, Window

_SAGE_SCHEMES = {"int8": "sage", "mxfp4": "sage_mxfp4"}


def flash_attn_fp8_func(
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
    """flash_attn_func with FP8 GEMMs in both passes. Tensors go in and come out as fp16, bf16 or fp32.

    With attn_mask the GEMMs are in 16 bits, and so are those of a backward pass that gives alibi_slopes a gradient.
    """
    inputs = q, k, v
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(
        inputs, None, tail, sink=learnable_sink, attention_chunk=attention_chunk, seqused_q=seqused_q,
        seqused_k=seqused_k, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, attn_mask=attn_mask,
        quantization="fp8",
    )  # fmt: skip


def flash_attn_qkvpacked_fp8_func(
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
    """flash_attn_qkvpacked_func with FP8 GEMMs in both passes."""
    inputs = (qkv,)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(
        inputs,
        None,
        tail,
        sink=learnable_sink,
        attention_chunk=attention_chunk,
        attn_mask=attn_mask,
        quantization="fp8",
    )


def flash_attn_varlen_fp8_func(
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
    """flash_attn_varlen_func with FP8 GEMMs in both passes."""
    inputs = q, k, v
    ragged = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(
        inputs, ragged, tail, sink=learnable_sink, attention_chunk=attention_chunk, seqused_q=seqused_q,
        seqused_k=seqused_k, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, block_table=block_table,
        quantization="fp8",
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_fp8_func(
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
    """flash_attn_varlen_qkvpacked_func with FP8 GEMMs in both passes."""
    inputs = (qkv,)
    ragged = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call(inputs, ragged, tail, sink=learnable_sink, attention_chunk=attention_chunk, quantization="fp8")


def _as_sdpa(
    inputs: list[Tensor],
    is_causal: bool,
    sm_scale: float | None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = True,
) -> tuple[float, float | None]:
    """The dropout and the scale of a call to sageattn that was written for scaled_dot_product_attention."""
    (len_q, heads), (len_k, heads_k) = (tensor.shape[1:3] for tensor in inputs[:2])
    if scale is not None and sm_scale is not None:
        raise RuntimeError("scale and sm_scale are the same argument; give only one")
    if not enable_gqa and heads != heads_k:
        raise RuntimeError(f"enable_gqa is False, but q has {heads} heads and k has {heads_k}")
    if is_causal and len_q != len_k:
        raise RuntimeError(
            f"is_causal with {len_q} queries and {len_k} keys: sageattn aligns the mask at the bottom right, and "
            "scaled_dot_product_attention at the top left. Leave out that function's keywords to mean the first"
        )
    return dropout_p, sm_scale if scale is None else scale


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    qk_format: str = "int8",
    **sdpa_keywords: Any,
) -> Any:
    """Sage attention, for inference: Q K^T in INT8 or MXFP4, and P V in FP8. It has no gradient.

    Args:
        q, k, v: fp16, bf16 or fp32. k and v may have fewer heads than q, and another length.
        tensor_layout: "HND" for (batch, heads, length, head size), or "NHD" for (batch, length, heads, head size).
        is_causal: aligned at the bottom right, as in flash_attn_func.
        sm_scale: head_dim ** -0.5 by default.
        qk_format: "int8", or "mxfp4" for four bits.
        sdpa_keywords: attn_mask, dropout_p, scale and enable_gqa, for callers of scaled_dot_product_attention. With a
            mask the GEMMs are in 16 bits. is_causal with unequal lengths is refused: they mean it at the top left.

    Returns:
        out in the same layout, or (out, lse). The LSE is fp32 (batch, heads, seqlen_q).
    """
    if tensor_layout not in ("HND", "NHD"):
        raise RuntimeError(f"tensor_layout is {tensor_layout!r}; it must be 'HND' or 'NHD'")
    if qk_format not in _SAGE_SCHEMES:
        raise RuntimeError(f"qk_format is {qk_format!r}; it must be 'int8' or 'mxfp4'")
    inputs = [q, k, v]
    for name, tensor in zip("qkv", inputs, strict=True):
        if tensor.dim() != 4:
            raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}; it must have 4 dimensions")
    if v.shape[:-1] != k.shape[:-1]:  # The op would name the shapes in its own layout.
        raise RuntimeError(f"v has shape {tuple(v.shape)}; it must be {(*k.shape[:-1], v.shape[-1])}")
    if tensor_layout == "HND":
        inputs = [tensor.transpose(1, 2) for tensor in inputs]
    dropout_p, sm_scale = _as_sdpa(inputs, is_causal, sm_scale, **sdpa_keywords) if sdpa_keywords else (0.0, sm_scale)
    tail = dropout_p, sm_scale, is_causal, (-1, -1), 0.0, None, False, False
    attn_mask = sdpa_keywords.get("attn_mask")
    options = make_options(inputs, None, *tail, quantization=_SAGE_SCHEMES[qk_format], attn_mask=attn_mask)
    results = run(inputs, options, bool(return_lse))
    out = results[0] if return_lse else results
    out = out.transpose(1, 2) if tensor_layout == "HND" else out
    return (out, results[1]) if return_lse else out
