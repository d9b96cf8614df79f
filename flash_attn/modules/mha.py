"""Attention layers, with the parameter names that upstream's checkpoints use."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flash_attn._api.serving import flash_attn_with_kvcache
from flash_attn._api.training import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from flash_attn._dispatch.arguments import Window, window_bounds
from flash_attn.layers._constants import ModuleWithConstants, device_with_values
from flash_attn.layers.rotary import RotaryEmbedding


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


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


class MHA(nn.Module):
    """Multi-head self- or cross-attention with its projections.

    `use_flash_attn` chooses this package's kernels over PyTorch's. `dwconv` adds a causal depthwise convolution of
    width 3 after the input projections. `fused_bias_fc` changes nothing: nn.Linear already fuses its bias.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: Window = (-1, -1),
        fused_bias_fc: bool = False,
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        num_heads_kv = num_heads if num_heads_kv is None else num_heads_kv
        _require(embed_dim % num_heads == 0, f"num_heads is {num_heads}; it must divide embed_dim, {embed_dim}")
        _require(num_heads % num_heads_kv == 0, f"num_heads_kv is {num_heads_kv}; it must divide num_heads")
        _require(not (cross_attn and rotary_emb_dim), "cross_attn cannot be combined with rotary_emb_dim")
        windowed = window_bounds(window_size) != (-1, -1)
        _require(use_flash_attn or not (use_alibi or windowed), "use_alibi and window_size need use_flash_attn=True")
        self.embed_dim, self.head_dim = embed_dim, embed_dim // num_heads
        self.num_heads, self.num_heads_kv = num_heads, num_heads_kv
        self.cross_attn, self.causal, self.layer_idx, self.dwconv = cross_attn, causal, layer_idx, dwconv
        self.rotary_emb_dim, self.use_flash_attn = rotary_emb_dim, use_flash_attn
        self.return_residual, self.checkpointing = return_residual, checkpointing
        self._one_packed_qkv = not cross_attn and num_heads_kv == num_heads

        linear = partial(nn.Linear, embed_dim, device=device, dtype=dtype)
        convolution = partial(nn.Conv1d, kernel_size=3, padding=2, device=device, dtype=dtype)
        kv_dim = 2 * num_heads_kv * self.head_dim
        if rotary_emb_dim > 0:
            rotary = rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base
            self.rotary_emb = RotaryEmbedding(*rotary, device)
        if cross_attn:
            self.Wq, self.Wkv = linear(embed_dim, qkv_proj_bias), linear(kv_dim, qkv_proj_bias)
        else:
            self.Wqkv = linear(embed_dim + kv_dim, qkv_proj_bias)
        if dwconv and self._one_packed_qkv:
            self.dwconv_qkv = convolution(3 * embed_dim, 3 * embed_dim, groups=3 * embed_dim)
        elif dwconv:
            self.dwconv_q = convolution(embed_dim, embed_dim, groups=embed_dim)
            self.dwconv_kv = convolution(kv_dim, kv_dim, groups=kv_dim)

        inner: Any = (SelfAttention, CrossAttention)
        if use_flash_attn:
            slopes = None
            if use_alibi:
                slopes = torch.tensor(
                    get_alibi_slopes(num_heads), dtype=torch.float32, device=device_with_values(device)
                )
            inner = [
                partial(kind, alibi_slopes=slopes, window_size=window_size)
                for kind in (FlashSelfAttention, FlashCrossAttention)
            ]
        self.inner_attn, self.inner_cross_attn = (kind(causal, softmax_scale, dropout) for kind in inner)
        self.out_proj = linear(embed_dim, out_proj_bias)

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.out_proj.weight.new_empty(
            (batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim), dtype=dtype
        )

    def _project(self, x: Tensor, x_kv: Tensor | None, mixer_subset: Any) -> list[Tensor]:
        """[qkv] or [q, kv], split into heads."""
        if self.cross_attn:
            parts = [self.Wq(x if mixer_subset is None else x[:, mixer_subset]), self.Wkv(x if x_kv is None else x_kv)]
        else:
            _require(x_kv is None and mixer_subset is None, "x_kv and mixer_subset need cross_attn=True")
            qkv = self.Wqkv(x)
            parts = [qkv] if self._one_packed_qkv else [qkv[..., : self.embed_dim], qkv[..., self.embed_dim :]]
        if self.dwconv:
            layers = [self.dwconv_qkv] if self._one_packed_qkv else [self.dwconv_q, self.dwconv_kv]
            parts = [layer(part.mT)[..., :-2].mT.contiguous() for layer, part in zip(layers, parts, strict=True)]
        heads = [(3, self.num_heads)] if self._one_packed_qkv else [(self.num_heads,), (2, self.num_heads_kv)]
        return [part.unflatten(-1, (*shape, self.head_dim)) for part, shape in zip(parts, heads, strict=True)]

    def _attend_to_cache(self, q: Tensor, kv: Tensor, start: int | Tensor, state: Any) -> Tensor:
        _require(self.layer_idx is not None, "inference_params needs a layer_idx in the constructor")
        caches = state.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(state.max_batch_size, state.max_seqlen, kv.dtype)
        cache = caches[self.layer_idx][state.batch_size_offset : state.batch_size_offset + q.shape[0]]
        inner = self.inner_cross_attn
        if not self.use_flash_attn:
            end = state.seqlen_offset + kv.shape[1]
            cache[:, state.seqlen_offset : end] = kv
            return inner(q, cache[:, :end])
        return flash_attn_with_kvcache(
            q, cache[:, :, 0], cache[:, :, 1], kv[:, :, 0], kv[:, :, 1], cache_seqlens=start, causal=inner.causal,
            softmax_scale=inner.softmax_scale, window_size=inner.window_size, alibi_slopes=inner._slopes(q),
        )  # fmt: skip

    def forward(
        self,
        x: Tensor,
        x_kv: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        mixer_subset: Any = None,
        inference_params: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Returns the output, or (output, x) with return_residual. `kwargs` go to the inner attention.

        Args:
            x: (batch, length, embed_dim), or (tokens, embed_dim) with cu_seqlens, which needs use_flash_attn.
            x_kv: the source of the keys and values in cross-attention.
            key_padding_mask: (batch, length), true for the keys to keep; only without use_flash_attn.
            mixer_subset: in cross-attention, picks the positions of x that become queries.
            inference_params: a KV cache's state, with the attributes key_value_memory_dict, max_batch_size,
                max_seqlen, batch_size_offset, seqlen_offset and lengths_per_sample.
        """
        if cu_seqlens is not None:
            _require(self.use_flash_attn, "cu_seqlens needs use_flash_attn=True")
            _require(not (self.dwconv or self.rotary_emb_dim), "cu_seqlens cannot be combined with dwconv or rotary")
            kwargs |= {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
            if not self._one_packed_qkv and x_kv is None:
                kwargs = {"cu_seqlens_k": cu_seqlens, "max_seqlen_k": max_seqlen} | kwargs
        if key_padding_mask is not None:
            _require(not self.use_flash_attn, "key_padding_mask needs use_flash_attn=False; otherwise use cu_seqlens")
            kwargs["key_padding_mask"] = key_padding_mask
        start, positions = 0, None
        if inference_params is not None:
            _require(
                not (kwargs or self.dwconv), "inference_params cannot be combined with masks, cu_seqlens or dwconv"
            )
            lengths, positions = inference_params.lengths_per_sample, inference_params.max_seqlen
            start = inference_params.seqlen_offset
            if lengths is not None and start > 0:
                start = lengths[: x.shape[0]]

        inputs = self._project(x, x_kv, mixer_subset)
        if self.rotary_emb_dim > 0:
            rotated = self.rotary_emb(*inputs, seqlen_offset=start, max_seqlen=positions)
            inputs = [rotated] if self._one_packed_qkv else list(rotated)
        if inference_params is not None:
            q, kv = (inputs[0][:, :, 0], inputs[0][:, :, 1:]) if self._one_packed_qkv else inputs
            context = self._attend_to_cache(q, kv, start, inference_params)
        else:
            inner = partial(self.inner_attn if self._one_packed_qkv else self.inner_cross_attn, **kwargs)
            context = checkpoint(inner, *inputs, use_reentrant=False) if self.checkpointing else inner(*inputs)
        out = self.out_proj(context.flatten(-2))
        return (out, x) if self.return_residual else out
