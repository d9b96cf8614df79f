"""Attention on heads that are already projected, as modules: through this package's kernels, or PyTorch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flash_attn._api.training import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from flash_attn._dispatch.arguments import Window
from flash_attn.layers._constants import ModuleWithConstants


def get_alibi_slopes(nheads: int) -> list[float]:
    """A geometric series down to 1/256 for the largest power of two; further heads fall between its terms."""
    regular = 1 << (nheads.bit_length() - 1)
    steps = [head + 1.0 for head in range(regular)] + [head + 0.5 for head in range(nheads - regular)]
    return [2 ** (-8 * step / regular) for step in steps]


class _InnerAttention(nn.Module):
    def __init__(self, causal: bool = False, softmax_scale: float | None = None, attention_dropout: float = 0.0):
        super().__init__()
        self.causal, self.softmax_scale, self.drop = causal, softmax_scale, nn.Dropout(attention_dropout)

    def _settings(self, causal: bool | None) -> tuple[float, float | None, bool]:
        return self.drop.p if self.training else 0.0, self.softmax_scale, self.causal if causal is None else causal


class _FlashAttention(_InnerAttention, ModuleWithConstants):
    _constant_names = ("alibi_slopes",)

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: Window = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)
        self.window_size, self.alibi_slopes, self.deterministic = window_size, alibi_slopes, deterministic

    def _slopes(self, q: Tensor) -> Tensor | None:
        return None if self.alibi_slopes is None else self._constant("alibi_slopes", q.device).float()

    def _options(self, q: Tensor, causal: bool | None) -> tuple[Any, ...]:
        return *self._settings(causal), self.window_size, 0.0, self._slopes(q), self.deterministic


class FlashSelfAttention(_FlashAttention):
    """flash_attn_qkvpacked_func, or its varlen form when given cu_seqlens."""

    def forward(
        self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Tensor | None = None, max_seqlen: int | None = None
    ) -> Tensor:
        if cu_seqlens is None:
            return flash_attn_qkvpacked_func(qkv, *self._options(qkv, causal))
        return flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen or 0, *self._options(qkv, causal))


class FlashCrossAttention(_FlashAttention):
    """flash_attn_kvpacked_func, or its varlen form when given cu_seqlens and cu_seqlens_k."""

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,
        window_size: Window = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout, window_size, alibi_slopes, deterministic)

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Any = None,
        max_seqlen: int | None = None,
        cu_seqlens_k: Any = None,
        max_seqlen_k: int | None = None,
    ) -> Tensor:
        if cu_seqlens is None and cu_seqlens_k is None:
            return flash_attn_kvpacked_func(q, kv, *self._options(q, causal))
        ragged = cu_seqlens, cu_seqlens_k, max_seqlen or 0, max_seqlen_k or 0
        return flash_attn_varlen_kvpacked_func(q, kv, *ragged, *self._options(q, causal))


def _masked_attention(
    q: Tensor, kv: Tensor, live_keys: Tensor | None, diagonal: Any, dropout_p: float, scale: float | None, causal: bool
) -> Tensor:
    """PyTorch's attention. If causal, query i sees the keys up to i + diagonal."""
    visible = None if live_keys is None else live_keys.bool()[:, None, None]
    if causal:
        queries, keys = (torch.arange(x.shape[1], device=q.device) for x in (q, kv))
        earlier = keys <= queries[:, None] + diagonal
        visible = earlier if visible is None else visible & earlier
    q, k, v = (x.transpose(1, 2) for x in (q, *kv.unbind(2)))
    grouped = k.shape[1] != q.shape[1]
    return F.scaled_dot_product_attention(q, k, v, visible, dropout_p, scale=scale, enable_gqa=grouped).transpose(1, 2)


class SelfAttention(_InnerAttention):
    """PyTorch's own attention on a packed qkv: any dtype, and a (batch, length) mask of the keys to keep."""

    def forward(self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None) -> Tensor:
        return _masked_attention(qkv[:, :, 0], qkv[:, :, 1:], key_padding_mask, 0, *self._settings(causal))


class CrossAttention(_InnerAttention):
    """SelfAttention for q and a packed kv. The causal mask ends at each sequence's number of kept keys."""

    def forward(
        self, q: Tensor, kv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        keys = kv.shape[1] if key_padding_mask is None else key_padding_mask.sum(-1)[:, None, None, None]
        return _masked_attention(q, kv, key_padding_mask, keys - q.shape[1], *self._settings(causal))
