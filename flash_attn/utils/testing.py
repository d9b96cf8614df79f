"""Helpers for clients' own tests of attention. A padding mask is (batch, length), true for the real tokens."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_attn.bert_padding import pad_input, unpad_input

Device = torch.device | str | None
Sides = tuple[int | None, int | None]


def generate_random_padding_mask(
    max_seqlen: int, batch_size: int, device: Device, mode: str = "random", zero_lengths: bool = False
) -> Tensor:
    """Pads nothing ("full"), up to 20 tokens ("random") or up to two thirds ("third").

    zero_lengths empties every fifth sequence, from the first on, and the last.
    """
    shortest = {"full": max_seqlen, "random": max(max_seqlen - 20, int(not zero_lengths)), "third": max_seqlen // 3}
    if mode not in shortest:
        raise RuntimeError(f"mode is {mode!r}; it must be one of {', '.join(shortest)}")
    lengths = torch.full((batch_size, 1), max_seqlen, device=device)
    if mode != "full":
        lengths.random_(shortest[mode], max_seqlen + 1)
    if zero_lengths:
        lengths[::5] = lengths[-1] = 0
    return torch.arange(max_seqlen, device=device) < lengths


class _Packing(NamedTuple):
    indices: Tensor
    cu_seqlens: Tensor
    longest: int
    used: Tensor | None
    pad: Callable[[Tensor], Tensor]

    def unpad(self, x: Tensor) -> Tensor:
        return x.detach().flatten(0, 1)[self.indices]


def _packing(x: Tensor, mask: Tensor | None, unused: Tensor | None) -> _Packing:
    real = x.new_ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
    _, indices, cu_seqlens, longest, used = unpad_input(real, real, unused)
    pad = partial(pad_input, indices=indices, batch=x.shape[0], seqlen=x.shape[1])
    return _Packing(indices, cu_seqlens, longest, None if mask is None else used, pad)


def _leaves(*tensors: Tensor) -> list[Tensor]:
    return [x.detach().requires_grad_() for x in tensors]


def generate_qkv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    qv: Tensor | None = None,
    kvpacked: bool = False,
    qkvpacked: bool = False,
    query_unused_mask: Tensor | None = None,
    key_unused_mask: Tensor | None = None,
) -> tuple[Any, ...]:
    """A varlen call's arguments, from padded (batch, length, heads, size) tensors.

    Returns:
        The unpadded inputs; cu_seqlens; seqused, unless packed; the longest lengths; the padded inputs; and the
        functions that pad the output and the gradients. Each group has the queries' item before the keys'.
    """
    if kvpacked + qkvpacked + (query_unused_mask is not None or key_unused_mask is not None) > 1:
        raise RuntimeError("kvpacked, qkvpacked and the unused masks exclude each other")
    if k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]):
        raise RuntimeError(f"k and v have shapes {tuple(k.shape)} and {tuple(v.shape)}, but q has {tuple(q.shape)}")
    rows, keys = _packing(q, query_padding_mask, query_unused_mask), _packing(k, key_padding_mask, key_unused_mask)
    if qkvpacked:
        if q.shape != k.shape or not torch.equal(rows.indices, keys.indices):
            raise RuntimeError("qkvpacked needs q and k to have the same shape and padding mask")
        qkv = torch.stack((q, k, v), 2)
        return *_leaves(rows.unpad(qkv)), rows.cu_seqlens, rows.longest, *_leaves(qkv), rows.pad, rows.pad
    starts, longest = (rows.cu_seqlens, keys.cu_seqlens), (rows.longest, keys.longest)
    pads = rows.pad, rows.pad, keys.pad
    if kvpacked:
        kv = torch.stack((k, v), 2)
        return *_leaves(rows.unpad(q), keys.unpad(kv)), *starts, *longest, *_leaves(q, kv), *pads
    unpadded = *_leaves(rows.unpad(q), keys.unpad(k), keys.unpad(v)), None if qv is None else rows.unpad(qv)
    padded = *_leaves(q, k, v), None if qv is None else qv.detach()
    return *unpadded, *starts, rows.used, keys.used, *longest, *padded, *pads


def _positions(
    seqlen_q: int, seqlen_k: int, real_q: Tensor | None, real_k: Tensor | None, leftpad: Tensor | None, device: Device
) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's and key's position, with the last real query on the last real key, and the number of real keys."""
    len_q, len_k = (
        torch.tensor(length, device=device) if real is None else real.sum(-1).view(-1, 1, 1, 1)
        for length, real in ((seqlen_q, real_q), (seqlen_k, real_k))
    )
    keys = torch.arange(seqlen_k, device=device)
    if leftpad is not None:
        keys = keys - leftpad.view(-1, 1, 1, 1)
        keys = keys.masked_fill(keys < 0, 1 << 32)  # Left padding lies to the right of every window.
    return torch.arange(seqlen_q, device=device)[:, None] + len_k - len_q, keys, len_k


def construct_local_mask(
    seqlen_q: int,
    seqlen_k: int,
    window_size: Sides = (None, None),
    sink_token_length: int = 0,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    key_leftpad: Tensor | None = None,
    device: Device = None,
) -> Tensor:
    """True for the keys outside a query's window. None leaves a side open; the first sink_token_length keys stay."""
    queries, keys, len_k = _positions(seqlen_q, seqlen_k, query_padding_mask, key_padding_mask, key_leftpad, device)
    left, right = window_size
    hidden = keys > queries + (seqlen_q + seqlen_k if right is None else right)
    if left is None:
        return hidden
    return hidden | (keys > len_k) | ((keys < queries - left) & (keys >= sink_token_length))


def construct_chunk_mask(
    seqlen_q: int,
    seqlen_k: int,
    attention_chunk: int,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    key_leftpad: Tensor | None = None,
    device: Device = None,
) -> Tensor:
    """True for the keys outside a query's chunk."""
    queries, keys, _ = _positions(seqlen_q, seqlen_k, query_padding_mask, key_padding_mask, key_leftpad, device)
    return keys // attention_chunk != queries // attention_chunk


def attention_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_padding_mask: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    key_leftpad: Tensor | None = None,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_mask: Tensor | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sides = (None, None),
    attention_chunk: int = 0,
    sink_token_length: int = 0,
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    upcast: bool = True,
    reorder_ops: bool = False,
    intermediate_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention in plain PyTorch: the output, and the probabilities (batch, heads, seqlen_q, seqlen_k) before dropout.

    Three arguments help to estimate a fair rounding error. Without `upcast` it computes in q's dtype, not in fp32;
    `reorder_ops` scales k instead of q; and `intermediate_dtype` rounds the probabilities. `dropout_mask` is true for
    the probabilities to keep, and descales are (batch, heads_k).
    """
    heads, dtype = q.shape[2], torch.float32 if upcast else q.dtype

    def by_head(x: Tensor, descale: Tensor | None) -> Tensor:
        x = x.to(dtype).repeat_interleave(heads // x.shape[2], 2).transpose(1, 2)
        if descale is not None:
            x = x.float() * descale.repeat_interleave(heads // k.shape[2], 1)[..., None, None]
        return x.to(dtype)

    queries, keys, values = by_head(q, q_descale), by_head(k, k_descale), by_head(v, v_descale)
    scale = 1 / math.sqrt(q.shape[3] + (0 if qv is None else v.shape[3]))
    scores = queries @ (keys * scale).mT if reorder_ops else (queries * scale) @ keys.mT
    if qv is not None:
        scores = scores + (by_head(qv, q_descale) * scale) @ values.mT
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    if attn_bias is not None:
        scores = scores + attn_bias

    lengths, padding = (q.shape[1], k.shape[1]), (query_padding_mask, key_padding_mask, key_leftpad)
    window = window_size[0], 0 if causal else window_size[1]
    hidden = construct_local_mask(*lengths, window, sink_token_length, *padding, device=q.device)
    if attention_chunk > 0:
        hidden = hidden | construct_chunk_mask(*lengths, attention_chunk, *padding, device=q.device)
    if key_padding_mask is not None:
        hidden = hidden | ~key_padding_mask[:, None, None]
    if query_padding_mask is not None:
        hidden = hidden | ~query_padding_mask[:, None, :, None]
    # A row that hides every key keeps its finite scores until after the softmax, or its gradients would be NaN.
    scores = scores.masked_fill(hidden & ~hidden.all(-1, keepdim=True), -torch.inf)
    if learnable_sink is not None:
        scores = torch.cat((scores.float(), learnable_sink.float().view(-1, 1, 1).expand(*scores.shape[:3], 1)), -1)
    probabilities = F.softmax(scores, -1)[..., : k.shape[1]].to(dtype).masked_fill(hidden, 0)

    kept = probabilities if dropout_mask is None else probabilities * dropout_mask
    out = kept.to(intermediate_dtype or dtype).to(dtype) @ (values * (1 / (1 - dropout_p)))
    return out.transpose(1, 2).to(q.dtype), probabilities.to(q.dtype)
