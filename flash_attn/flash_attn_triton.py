"""Upstream's Triton module, whose functions take a bias, as an adapter over attn_mask. It needs no Triton.

Unlike flash_attn_interface, this module aligns the causal mask at the top left. The bias has a gradient here.
"""

from torch import Tensor

from flash_attn._api import training
from flash_attn._dispatch.arguments import unpack


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """Attention on (batch, length, heads, head size). `bias` broadcasts to (batch, heads, seqlen_q, seqlen_k)."""
    if bias is not None and not bias.is_floating_point():
        raise RuntimeError(f"bias has dtype {bias.dtype}; it must be float32 or have q's dtype")
    seqlen_q, seqlen_k = q.shape[1], k.shape[1]
    if causal and seqlen_k > seqlen_q:  # No query sees the surplus keys.
        if bias is not None and bias.shape[-1] not in (1, seqlen_k):
            raise RuntimeError(f"bias has shape {tuple(bias.shape)}, but there are {seqlen_k} keys")
        k, v, bias = k[:, :seqlen_q], v[:, :seqlen_q], None if bias is None else bias[..., :seqlen_q]
    window = -1, seqlen_q - k.shape[1] if causal else -1
    return training.flash_attn_func(q, k, v, softmax_scale=softmax_scale, window_size=window, attn_mask=bias)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    """The same on kv (batch, seqlen_k, 2, heads, head size)."""
    _, k, v = unpack((q, kv))
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


def flash_attn_qkvpacked_func(
    qkv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    """The same on qkv (batch, seqlen, 3, heads, head size)."""
    q, k, v = unpack((qkv,))
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)
