"""FLASH_ATTN_BACKEND=reference: each compiled op still validates and allocates, and _reference fills the results."""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.library import checks_only, registry
from flash_attn._dispatch.options import Options
from flash_attn._reference.attention import Attention, append, ragged_rows, rotated


def requested() -> bool:
    triton_amd_alias = os.environ.get("FLASH_ATTENTION_TRITON_AMD_REF", "").lower() in ("1", "true", "yes")
    return triton_amd_alias or os.environ.get("FLASH_ATTN_BACKEND") == "reference"


def _attention(call: SimpleNamespace, **renamed: Any) -> Attention:
    arguments = {name: getattr(call, name) for name in ("q", "k", "v", *Options._fields)}
    return Attention.from_arguments(**arguments | renamed)


def _fwd(call: SimpleNamespace, results: tuple[Tensor, Tensor]) -> None:
    _attention(call).forward(*results)


def _fwd_into(call: SimpleNamespace, lse: Tensor) -> None:
    _attention(call, q=call.q.clone()).forward(call.out, lse)  # out may be q itself


def _bwd_into(call: SimpleNamespace, delta: Tensor) -> None:
    gradients = call.dq, call.dk, call.dv, call.dmask, call.dslopes
    delta.copy_(_attention(call).backward(call.dout, call.dlse, call.out, call.lse, *gradients))


def _token_rows(x: Tensor, cu_seqlens: Tensor | None) -> Any:
    """For each sequence, what picks its tokens from x."""
    return range(len(x)) if cu_seqlens is None else ragged_rows(cu_seqlens, len(x))


def _append(call: SimpleNamespace, attention: Attention) -> None:
    """Stores the new keys and values, and brings the queries and the lengths of `attention` up to date."""
    lengths = attention.seqused_k = call.seqused_k.long().clamp(min=0)
    masked = call.causal or call.window_left >= 0 or call.window_right >= 0 or call.attention_chunk > 0
    rows = zip(_token_rows(call.q, call.cu_seqlens_q), _token_rows(call.k, call.cu_seqlens_k_new), strict=True)
    for index, (queries, keys) in enumerate(rows):
        q, k, length = attention.q[queries], call.k[keys], int(lengths[index])
        offsets = torch.arange(len(k), device=k.device)
        if call.rotary_cos is not None:
            first = length if call.rotary_seqlens is None else int(call.rotary_seqlens[index])
            cos, sin, interleaved = call.rotary_cos, call.rotary_sin, call.rotary_interleaved
            k = rotated(k, cos, sin, first + offsets, interleaved)
            q.copy_(rotated(q, cos, sin, first + torch.arange(len(q), device=q.device) * masked, interleaved))
        append(attention, call.k_cache, index, length + offsets, k, call.k_descale)
        if call.v is not None:
            append(attention, call.v_cache, index, length + offsets, call.v[keys], call.v_descale)
        lengths[index] += len(k)


def _fwd_kvcache(call: SimpleNamespace, results: tuple[Tensor, Tensor]) -> None:
    attention = _attention(call, q=call.q.to(results[0].dtype, copy=True), k=call.k_cache, v=call.v_cache)
    if call.k is not None:
        _append(call, attention)
    attention.forward(*results)


def _rotary_(call: SimpleNamespace, _: None) -> None:
    x, sin = call.x, -call.sin if call.conjugate else call.sin
    for index, rows in enumerate(_token_rows(x, call.cu_seqlens)):
        first = call.offset + (0 if call.offsets is None else int(call.offsets[index]))
        positions = first + torch.arange(len(x[rows]), device=x.device)
        x[rows] = rotated(x[rows], call.cos, sin, positions, call.interleaved)


def _replace(name: str, fill: Callable[[SimpleNamespace, Any], None], dispatch_key: str) -> None:
    op = getattr(torch.ops.flash_attn, name).default
    compiled_kernel: Any = torch.library.get_kernel(op, dispatch_key)
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}

    def kernel(keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
        with checks_only():
            results = compiled_kernel.call_boxed(keyset, *arguments)
        with torch._C._AutoDispatchBelowADInplaceOrView():  # Like a kernel, it leaves no trace for autograd.
            fill(SimpleNamespace(**defaults | dict(zip(defaults, arguments, strict=False))), results)
        return results

    registry.impl(name, kernel, dispatch_key, with_keyset=True)


def install() -> None:
    for dispatch_key in ("CPU", "CUDA"):
        _replace("fwd", _fwd, dispatch_key)
        _replace("_fwd_into", _fwd_into, dispatch_key)
        _replace("_bwd_into", _bwd_into, dispatch_key)
        _replace("_fwd_kvcache", _fwd_kvcache, dispatch_key)
        _replace("_rotary_", _rotary_, dispatch_key)
