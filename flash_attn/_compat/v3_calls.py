"""From FlashAttention-3's arguments to the ops, and its two positional entry points."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn._api.serving import attend_to_cache
from flash_attn._compat.extension import fill_gradients
from flash_attn._dispatch.arguments import Length, Window, read_options
from flash_attn._dispatch.fake import empty_out, out_dtype
from flash_attn._dispatch.ops import forward_into
from flash_attn._dispatch.options import Options

OptionalTensor = Tensor | None
_MOST_SPLITS, _MOST_SPLITS_RUN = 256, 128


def checked_splits(num_splits: int | None) -> int:
    """The ops' num_splits."""
    if num_splits is not None and num_splits > _MOST_SPLITS:
        raise RuntimeError(f"num_splits is {num_splits}; it must be at most {_MOST_SPLITS}")
    return min(max(num_splits or 0, 0), _MOST_SPLITS_RUN)


def v3_options(q: Tensor, qv: OptionalTensor, window_size: Window, num_splits: int | None, **given: Any) -> Options:
    return read_options(q, window_size, qv=qv, num_splits=checked_splits(num_splits), **given)


def _even_boundaries(name: str, dense: Tensor) -> Tensor:
    if dense.dim() != 4:
        raise RuntimeError(f"{name} has shape {tuple(dense.shape)}; without cu_seqlens_{name} it needs 4 dimensions")
    return torch.arange(dense.shape[0] + 1, dtype=torch.int32, device=dense.device) * dense.shape[1]


def _both_ragged(q: Tensor, k: Tensor, options: Options) -> Options | None:
    """Upstream lets one side be dense and the other ragged. These options take the dense one as laid end to end."""
    if options.cu_seqlens_q is None and options.cu_seqlens_k is not None:
        qv = None if options.qv is None else _tokens(options.qv)
        return options._replace(cu_seqlens_q=_even_boundaries("q", q), max_seqlen_q=q.shape[1], qv=qv)
    if options.cu_seqlens_q is not None and options.cu_seqlens_k is None:
        return options._replace(cu_seqlens_k=_even_boundaries("k", k), max_seqlen_k=k.shape[1])
    return None


def _tokens(x: Tensor) -> Tensor:
    return x.flatten(0, -3)


def _rows_like(q: Tensor, rows: Tensor) -> Tensor:
    """A (heads, tokens) tensor as the LSE of q."""
    return rows if q.dim() == 3 else rows.unflatten(1, q.shape[:2]).transpose(0, 1)


def in_any_layout(attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, ...]:
    """(out, lse) from attend((q, k, v), options), which needs both sides dense or both ragged."""
    ragged = _both_ragged(q, k, options)
    if ragged is None:
        return attend((q, k, v), options)[:2]
    out, lse = attend((_tokens(q), _tokens(k), _tokens(v)), ragged)[:2]
    return out.unflatten(0, q.shape[:-2]), _rows_like(q, lse)


def batch_size(q: Tensor, cu_seqlens_q: OptionalTensor) -> int:
    return q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1


def _page_table(batch: int, k_cache: Tensor, options: Options) -> Tensor:
    """One table for a call's page table, its cache_batch_idx or both. A contiguous cache has a page an entry."""
    table, entries = options.block_table, options.cache_batch_idx
    if entries is None:
        if table is None and k_cache.shape[0] < batch:
            raise RuntimeError(f"k_cache has batch size {k_cache.shape[0]}; it must be at least {batch} like q")
        return torch.arange(batch, dtype=torch.int32, device=k_cache.device)[:, None] if table is None else table
    if (entries.shape, entries.dtype) != ((batch,), torch.int32):
        raise RuntimeError(f"cache_batch_idx is {entries.dtype} {tuple(entries.shape)}; it must be int32 ({batch},)")
    if table is None:
        return entries[:, None]
    bounded = entries.clamp(0, table.shape[0] - 1)
    return torch.where((bounded == entries)[:, None], table[bounded], -1)  # No token is stored in page -1.


def on_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, new: tuple[Any, ...], options: Options) -> tuple[Tensor, ...]:
    """attend_to_cache for the combinations that the op takes only through a page table."""
    ragged = options.cu_seqlens_q is not None
    if ragged or (options.block_table is not None and options.cache_batch_idx is not None):
        batch = batch_size(q, options.cu_seqlens_q)
        table, lengths = _page_table(batch, k_cache, options), options.seqused_k
        if lengths is None and new[0] is not None:
            raise RuntimeError("appending k and v needs cache_seqlens, which says where they go")
        if lengths is None:
            lengths = table.new_full((batch,), table.shape[-1] * k_cache.shape[1])
        options = options._replace(block_table=table, cache_batch_idx=None, seqused_k=lengths)
    return attend_to_cache(q, k_cache, v_cache, new, options)


def with_accumulators(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Upstream also returns the partial results of split keys. Here those live in a workspace."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


@torch.no_grad()
def fwd(
    q: Tensor, k: Tensor, v: Tensor, k_new: OptionalTensor = None, v_new: OptionalTensor = None,
    q_v: OptionalTensor = None, out: OptionalTensor = None, cu_seqlens_q: OptionalTensor = None,
    cu_seqlens_k: OptionalTensor = None, cu_seqlens_k_new: OptionalTensor = None, seqused_q: OptionalTensor = None,
    seqused_k: OptionalTensor = None, max_seqlen_q: Length = None, max_seqlen_k: Length = None,
    page_table: OptionalTensor = None, kv_batch_idx: OptionalTensor = None, leftpad_k: OptionalTensor = None,
    rotary_cos: OptionalTensor = None, rotary_sin: OptionalTensor = None, seqlens_rotary: OptionalTensor = None,
    q_descale: OptionalTensor = None, k_descale: OptionalTensor = None, v_descale: OptionalTensor = None,
    softmax_scale: float | None = None, is_causal: bool = False, window_size_left: int = -1,
    window_size_right: int = -1, attention_chunk: int = 0, softcap: float = 0.0, is_rotary_interleaved: bool = False,
    scheduler_metadata: OptionalTensor = None, num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Upstream's op flash_attn_3::fwd. It records no gradient."""
    options = v3_options(
        q, q_v, (window_size_left, window_size_right), num_splits, softmax_scale=softmax_scale, causal=is_causal,
        attention_chunk=attention_chunk, softcap=softcap, sm_margin=sm_margin, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k, block_table=page_table, cache_batch_idx=kv_batch_idx, leftpad_k=leftpad_k,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
    )  # fmt: skip
    new = k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin, seqlens_rotary
    cached = any(tensor is not None for tensor in (*new, page_table, kv_batch_idx))
    if not cached and (cu_seqlens_q is None) == (cu_seqlens_k is None):
        out = empty_out(q, v) if out is None else out
        return with_accumulators(out, forward_into(q, k, v, out, options))
    if cached and cu_seqlens_k is not None:
        raise RuntimeError("cu_seqlens_k cannot be combined with page_table, kv_batch_idx or new keys")
    shape = (*q.shape[:-1], v.shape[-1])
    dtype = out_dtype(q)
    if out is not None and (out.shape, out.dtype, out.device) != (shape, dtype, q.device):
        raise RuntimeError(f"out is {out.dtype} {tuple(out.shape)} on {out.device}; it must be {dtype} {shape} like q")
    if cu_seqlens_k is None:
        result, lse = on_cache(q, k, v, (*new, is_rotary_interleaved), options)
    else:
        result, lse = in_any_layout(lambda inputs, own: torch.ops.flash_attn.fwd(*inputs, *own), q, k, v, options)
    return with_accumulators(result if out is None else out.copy_(result), lse.contiguous())


@torch.no_grad()
def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: OptionalTensor = None,
    dk: OptionalTensor = None, dv: OptionalTensor = None, cu_seqlens_q: OptionalTensor = None,
    cu_seqlens_k: OptionalTensor = None, seqused_q: OptionalTensor = None, seqused_k: OptionalTensor = None,
    max_seqlen_q: Length = None, max_seqlen_k: Length = None, softmax_scale: float | None = None,
    is_causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    deterministic: bool = False, sm_margin: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Upstream's op flash_attn_3::bwd. Returns (dq, dk, dv, softmax_d), and makes the gradients that are None."""
    options = read_options(
        q, (window_size_left, window_size_right), softmax_scale=softmax_scale, causal=is_causal, softcap=softcap,
        deterministic=deterministic, sm_margin=sm_margin, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q, seqused_k=seqused_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
    )  # fmt: skip
    ragged = _both_ragged(q, k, options)
    if ragged is None:
        return tuple(fill_gradients(dout, (q, k, v), out, softmax_lse, (dq, dk, dv), options))
    for name, x, dx in zip("qkv", (q, k, v), (dq, dk, dv), strict=True):
        if dx is not None and (dx.shape, dx.dtype, dx.device) != (x.shape, x.dtype, x.device):
            raise RuntimeError(f"d{name} is {dx.dtype} {tuple(dx.shape)} on {dx.device}; it must be like {name}")
    inputs, lse = tuple(map(_tokens, (q, k, v))), softmax_lse.movedim(-2, 0).flatten(1)
    *made, delta = fill_gradients(_tokens(dout), inputs, _tokens(out), lse, (None, None, None), ragged)
    made = [gradient.unflatten(0, x.shape[:-2]) for gradient, x in zip(made, (q, k, v), strict=True)]
    gradients = [new if dx is None else dx.copy_(new) for new, dx in zip(made, (dq, dk, dv), strict=True)]
    return *gradients, _rows_like(q, delta).contiguous()
