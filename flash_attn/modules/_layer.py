"""What MHA and ParallelMHA do between their projections: rotary embedding, the KV cache and attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flash_attn._api.serving import flash_attn_with_kvcache
from flash_attn._dispatch.arguments import Window, window_bounds
from flash_attn.layers._constants import device_with_values
from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn.modules._inner import CrossAttention, FlashCrossAttention, FlashSelfAttention, SelfAttention


def require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _cache_rows(kv: Tensor, state: Any, layer_idx: int | None) -> Tensor:
    """The rows of a layer's cache that belong to this batch. The first call allocates the cache."""
    require(layer_idx is not None, "inference_params needs a layer_idx in the constructor")
    caches, first = state.key_value_memory_dict, state.batch_size_offset
    shape = caches[layer_idx].shape if layer_idx in caches else (state.max_batch_size, state.max_seqlen, *kv.shape[2:])
    if first + kv.shape[0] > shape[0] or state.seqlen_offset + kv.shape[1] > shape[1]:
        raise RuntimeError(
            f"inference_params has room for {shape[0]} sequences of {shape[1]} tokens, but the call needs "
            f"{first + kv.shape[0]} of {state.seqlen_offset + kv.shape[1]}, its offsets included"
        )
    if layer_idx not in caches:
        caches[layer_idx] = kv.new_empty(shape)
    return caches[layer_idx][first : first + kv.shape[0]]


def update_kv_cache(kv: Tensor, inference_params: Any, layer_idx: int | None) -> Tensor:
    """Stores kv, (batch, length, 2, heads_k, size), at seqlen_offset, and returns the cache up to its end."""
    cache = _cache_rows(kv, inference_params, layer_idx)[:, : inference_params.seqlen_offset + kv.shape[1]]
    cache[:, inference_params.seqlen_offset :] = kv
    return cache


class AttentionLayer(nn.Module):
    cross_attn = False
    out_proj: nn.Linear
    inner_attn: Any
    inner_cross_attn: Any

    def __init__(
        self, embed_dim: int, heads: int, heads_kv: int | None, causal: bool, layer_idx: int | None, flash: bool,
        checkpointing: bool,
    ) -> None:  # fmt: skip
        super().__init__()
        heads_kv = heads if heads_kv is None else heads_kv
        require(heads > 0 and embed_dim % heads == 0, f"num_heads is {heads}; it must divide embed_dim, {embed_dim}")
        require(heads_kv > 0 and heads % heads_kv == 0, f"num_heads_kv is {heads_kv}; it must divide num_heads")
        self.embed_dim, self.num_heads, self.num_heads_kv = embed_dim, heads, heads_kv
        self.head_dim, self.causal, self.layer_idx = embed_dim // heads, causal, layer_idx
        self.use_flash_attn, self.checkpointing = flash, checkpointing

    @property
    def _one_packed_qkv(self) -> bool:
        return not self.cross_attn and self.num_heads_kv == self.num_heads  # Clients change num_heads_kv afterwards.

    def _add_rotary(self, dim: int, base: float, interleaved: bool, scale_base: float | None, device: Any) -> None:
        require(0 <= dim <= self.head_dim, f"rotary_emb_dim is {dim}; it must be from 0 to {self.head_dim}")
        self.rotary_emb_dim = dim
        if dim > 0:
            self.rotary_emb = RotaryEmbedding(dim, base, interleaved, scale_base, device)

    def _add_inner_attention(
        self, scale: float | None, dropout: float, slopes: list[float] | None, window_size: Window, device: Any
    ) -> None:
        kinds: Any = SelfAttention, CrossAttention
        options: dict[str, Any] = {}
        if slopes is not None:
            options["alibi_slopes"] = torch.tensor(slopes, dtype=torch.float32, device=device_with_values(device))
        if window_bounds(window_size) != (-1, -1):
            options["window_size"] = window_size
        if self.use_flash_attn:
            kinds = FlashSelfAttention, FlashCrossAttention
        require(self.use_flash_attn or not options, "use_alibi and window_size need use_flash_attn=True")
        self.inner_attn, self.inner_cross_attn = (kind(self.causal, scale, dropout, **options) for kind in kinds)

    def _local_heads(self) -> tuple[int, int]:
        return self.num_heads, self.num_heads_kv

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None) -> Tensor:
        shape = batch_size, max_seqlen, 2, self._local_heads()[1], self.head_dim
        return self.out_proj.weight.new_empty(shape, dtype=dtype)

    def _check_input(self, x: Tensor, dims: int) -> None:
        if x.dim() != dims or x.shape[-1] != self.embed_dim:
            layout = "batch, length" if dims == 3 else "tokens"
            raise RuntimeError(f"x has shape {tuple(x.shape)}; this call needs ({layout}, {self.embed_dim})")

    def _split(self, qkv: Tensor) -> list[Tensor]:
        width = self._local_heads()[0] * self.head_dim
        return [qkv] if self._one_packed_qkv else [qkv[..., :width], qkv[..., width:]]

    def _rotated(self, inputs: list[Tensor], start: int | Tensor = 0, positions: int | None = None) -> list[Tensor]:
        if self.rotary_emb_dim == 0:
            return inputs
        rotated = self.rotary_emb(*inputs, seqlen_offset=start, max_seqlen=positions)
        return [rotated] if len(inputs) == 1 else list(rotated)

    def _attend(self, parts: list[Tensor], state: Any, options: dict[str, Any]) -> Tensor:
        """From the projections, [qkv] or [q, kv], to the input of out_proj."""
        heads, heads_kv = self._local_heads()
        shapes = [(3, heads)] if self._one_packed_qkv else [(heads,), (2, heads_kv)]
        inputs = [part.unflatten(-1, (*shape, self.head_dim)) for part, shape in zip(parts, shapes, strict=True)]
        if state is not None:
            if options:
                raise RuntimeError(f"inference_params cannot be combined with {', '.join(options)}")
            q, kv = (inputs[0][:, :, 0], inputs[0][:, :, 1:]) if self._one_packed_qkv else inputs
            return self._attend_to_cache(q, kv, state).flatten(-2)
        inner = partial(self.inner_attn if self._one_packed_qkv else self.inner_cross_attn, **options)
        inputs = self._rotated(inputs)
        return (checkpoint(inner, *inputs, use_reentrant=False) if self.checkpointing else inner(*inputs)).flatten(-2)

    def _cache_kernel_can_rotate(self, q: Tensor) -> bool:
        """It knows only plain RoPE, and in a call that is not causal it gives all queries the same position."""
        if not (self.use_flash_attn and self.rotary_emb_dim and (self.inner_cross_attn.causal or q.shape[1] == 1)):
            return False
        return type(self.rotary_emb).forward is RotaryEmbedding.forward and self.rotary_emb.scale_base is None

    def _attend_to_cache(self, q: Tensor, kv: Tensor, state: Any) -> Tensor:
        cache, inner, start = _cache_rows(kv, state, self.layer_idx), self.inner_cross_attn, state.seqlen_offset
        if start == 0 and self.use_flash_attn:  # A prompt needs nothing from the cache, whose kernel has no gradient.
            q, kv = self._rotated([q, kv], 0, state.max_seqlen)
            cache[:, : kv.shape[1]] = kv.detach()
            return inner(q, kv)
        if start > 0 and state.lengths_per_sample is not None:
            start = state.lengths_per_sample[: q.shape[0]]
        rotary: dict[str, Any] = {}
        if self._cache_kernel_can_rotate(q):
            tables = self.rotary_emb
            tables._update_cos_sin_cache(cache.shape[1], device=q.device, dtype=q.dtype)
            rotary = {"rotary_cos": tables._cos_cached, "rotary_sin": tables._sin_cached}
            rotary["rotary_interleaved"] = tables.interleaved
        else:
            q, kv = self._rotated([q, kv], start, state.max_seqlen)
        if self.use_flash_attn:
            return flash_attn_with_kvcache(
                q, cache[:, :, 0], cache[:, :, 1], kv[:, :, 0], kv[:, :, 1], cache_seqlens=start, causal=inner.causal,
                softmax_scale=inner.softmax_scale, window_size=inner.window_size, alibi_slopes=inner._slopes(q),
                **rotary,
            )  # fmt: skip
        if not isinstance(start, Tensor):
            return inner(q, update_kv_cache(kv, state, self.layer_idx))
        # The lengths stay on the device, as a CUDA graph needs, so the whole cache goes in under a mask. Its unwritten
        # part may hold NaN, which a probability of zero would not cancel.
        slots = start[:, None] + torch.arange(kv.shape[1], device=kv.device)
        cache[torch.arange(len(kv), device=kv.device)[:, None], slots] = kv
        live = torch.arange(cache.shape[1], device=kv.device) <= slots[:, -1:]
        return inner(q, cache.masked_fill(~live[..., None, None, None], 0), key_padding_mask=live)
