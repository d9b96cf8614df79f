"""Attention layers, with the parameter names that upstream's checkpoints use."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from flash_attn._dispatch.arguments import Window
from flash_attn.layers.rotary import RotaryEmbedding as RotaryEmbedding
from flash_attn.modules._inner import CrossAttention as CrossAttention
from flash_attn.modules._inner import FlashCrossAttention as FlashCrossAttention
from flash_attn.modules._inner import FlashSelfAttention as FlashSelfAttention
from flash_attn.modules._inner import SelfAttention as SelfAttention
from flash_attn.modules._inner import get_alibi_slopes
from flash_attn.modules._layer import AttentionLayer, require
from flash_attn.modules._layer import update_kv_cache as _update_kv_cache  # noqa: F401 (clients' layers import it)
from flash_attn.ops._linear import ColumnParallelLinear, RowParallelLinear
from flash_attn.utils.distributed import get_dim_for_local_rank


class MHA(AttentionLayer):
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
        super().__init__(embed_dim, num_heads, num_heads_kv, causal, layer_idx, use_flash_attn, checkpointing)
        require(not (cross_attn and rotary_emb_dim), "cross_attn cannot be combined with rotary_emb_dim")
        self.cross_attn, self.dwconv, self.return_residual = cross_attn, dwconv, return_residual
        self._add_rotary(rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base, device)

        linear = partial(nn.Linear, embed_dim, device=device, dtype=dtype)
        convolution = partial(nn.Conv1d, kernel_size=3, padding=2, device=device, dtype=dtype)
        kv_dim = 2 * self.num_heads_kv * self.head_dim
        if cross_attn:
            self.Wq, self.Wkv = linear(embed_dim, qkv_proj_bias), linear(kv_dim, qkv_proj_bias)
        else:
            self.Wqkv = linear(embed_dim + kv_dim, qkv_proj_bias)
        if dwconv and self._one_packed_qkv:
            self.dwconv_qkv = convolution(3 * embed_dim, 3 * embed_dim, groups=3 * embed_dim)
        elif dwconv:
            self.dwconv_q = convolution(embed_dim, embed_dim, groups=embed_dim)
            self.dwconv_kv = convolution(kv_dim, kv_dim, groups=kv_dim)
        slopes = get_alibi_slopes(num_heads) if use_alibi else None
        self._add_inner_attention(softmax_scale, dropout, slopes, window_size, device)
        self.out_proj = linear(embed_dim, out_proj_bias)

    def _project(self, x: Tensor, x_kv: Tensor | None, mixer_subset: Any) -> list[Tensor]:
        if self.cross_attn:
            parts = [self.Wq(x if mixer_subset is None else x[:, mixer_subset]), self.Wkv(x if x_kv is None else x_kv)]
        else:
            require(x_kv is None and mixer_subset is None, "x_kv and mixer_subset need cross_attn=True")
            parts = self._split(self.Wqkv(x))
        if not self.dwconv:
            return parts
        layers = [self.dwconv_qkv] if self._one_packed_qkv else [self.dwconv_q, self.dwconv_kv]
        return [layer(part.mT)[..., :-2].mT.contiguous() for layer, part in zip(layers, parts, strict=True)]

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
            inference_params: a utils.generation.InferenceParams. The layer appends to its cache and attends to that.
        """
        self._check_input(x, 3 if cu_seqlens is None else 2)
        if cu_seqlens is not None:
            require(self.use_flash_attn, "cu_seqlens needs use_flash_attn=True")
            require(not (self.dwconv or self.rotary_emb_dim), "cu_seqlens cannot be combined with dwconv or rotary")
            kwargs |= {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
            if not self._one_packed_qkv and x_kv is None:
                kwargs = {"cu_seqlens_k": cu_seqlens, "max_seqlen_k": max_seqlen} | kwargs
        if key_padding_mask is not None:
            require(not self.use_flash_attn, "key_padding_mask needs use_flash_attn=False; otherwise use cu_seqlens")
            kwargs["key_padding_mask"] = key_padding_mask
        require(inference_params is None or not self.dwconv, "inference_params cannot be combined with dwconv")
        out = self.out_proj(self._attend(self._project(x, x_kv, mixer_subset), inference_params, kwargs))
        return (out, x) if self.return_residual else out


class ParallelMHA(AttentionLayer):
    """Self-attention with its heads sharded over process_group. The other arguments are MHA's.

    Each KV head stays with its query heads, and the first ranks may get one more. A rank's Wqkv holds its queries, then
    its keys, then its values.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        process_group: Any,
        num_heads_kv: int | None = None,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: Window = (-1, -1),
        use_flash_attn: bool = False,
        checkpointing: bool = False,
        sequence_parallel: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(embed_dim, num_heads, num_heads_kv, causal, layer_idx, use_flash_attn, checkpointing)
        require(process_group is not None, "process_group is None; MHA is the layer that needs none")
        ranks, rank = dist.get_world_size(process_group), dist.get_rank(process_group)
        self.process_group, self.world_size, self.local_rank = process_group, ranks, rank
        require(self.num_heads_kv >= ranks, f"num_heads_kv is {self.num_heads_kv}; each of {ranks} ranks needs a head")
        group = num_heads // self.num_heads_kv
        heads = [get_dim_for_local_rank(num_heads, ranks, each, group) for each in range(rank + 1)]
        self.num_heads_per_rank, self.num_heads_kv_per_rank = heads[-1], heads[-1] // group
        self._add_rotary(rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base, device)

        width = (group + 2) * self.head_dim  # A KV head and its query heads.
        self.Wqkv = ColumnParallelLinear(
            embed_dim, self.num_heads_kv * width, process_group, qkv_proj_bias, sequence_parallel, width, device, dtype
        )
        slopes = get_alibi_slopes(num_heads)[sum(heads[:-1]) : sum(heads)] if use_alibi else None
        self._add_inner_attention(softmax_scale, dropout, slopes, window_size, device)
        self.out_proj = RowParallelLinear(
            embed_dim, embed_dim, process_group, out_proj_bias, sequence_parallel, group * self.head_dim, device, dtype
        )

    def _local_heads(self) -> tuple[int, int]:
        return self.num_heads_per_rank, self.num_heads_kv_per_rank

    def forward(self, x: Tensor, seqlen: int | None = None, inference_params: Any = None, **kwargs: Any) -> Tensor:
        """x is (batch, length, embed_dim), or with seqlen (tokens, embed_dim), which ranks can split more finely."""
        self._check_input(x, 3 if seqlen is None else 2)
        qkv = self.Wqkv(x)
        if seqlen is None:
            return self.out_proj(self._attend(self._split(qkv), inference_params, kwargs))
        if seqlen < 1 or qkv.shape[0] % seqlen:
            raise RuntimeError(f"seqlen is {seqlen}; it must divide the batch's {qkv.shape[0]} tokens")
        context = self._attend(self._split(qkv.unflatten(0, (-1, seqlen))), inference_params, kwargs)
        return self.out_proj(context.flatten(0, 1))
