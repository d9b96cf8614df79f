"""FLASH_ATTN_BACKEND=reference: each compiled op still validates and allocates, and _reference fills the results."""

import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.library import checks_only, registry
from flash_attn._reference.attention import Attention, append, ragged_rows, rotated


def requested() -> bool:
    triton_amd_alias = os.environ.get("FLASH_ATTENTION_TRITON_AMD_REF", "").lower() in ("1", "true", "yes")
    return triton_amd_alias or os.environ.get("FLASH_ATTN_BACKEND") == "reference"


def _attention(call: SimpleNamespace, **renamed: Any) -> Attention:
    return Attention.from_arguments(**vars(call) | renamed)


def _fwd(call: SimpleNamespace, results: tuple[Tensor, Tensor]) -> None:
    _attention(call).forward(*results)


def _fwd_into(call: SimpleNamespace, lse: Tensor) -> None:
    _attention(call, q=call.q.clone()).forward(call.out, lse)  # out may be q itself


def _bwd_into(call: SimpleNamespace, delta: Tensor) -> None:
    delta.copy_(_attention(call).backward(call.dout, call.dlse, call.out, call.lse, call.dq, call.dk, call.dv))


def _fwd_kvcache(call: SimpleNamespace, results: tuple[Tensor, Tensor]) -> None:
    attention = _attention(
        call,
        q=call.q.to(results[0].dtype, copy=True),
        k=call.k_cache,
        v=call.v_cache,
        seqused_k=call.cache_seqlens,
        leftpad_k=call.cache_leftpad,
    )
    if call.k is not None:
        lengths = call.cache_seqlens.long().clamp(min=0)
        attention.seqused_k = lengths + call.k.shape[1]
        query_offsets = torch.arange(call.q.shape[1], device=lengths.device)
        if not (call.causal or call.window_left >= 0 or call.window_right >= 0):
            query_offsets.zero_()
        for index, length in enumerate(lengths):
            k, positions = call.k[index], length + torch.arange(call.k.shape[1], device=lengths.device)
            if call.rotary_cos is not None:
                cos, sin, interleaved = call.rotary_cos, call.rotary_sin, call.rotary_interleaved
                k = rotated(k, cos, sin, positions, interleaved)
                attention.q[index] = rotated(call.q[index], cos, sin, length + query_offsets, interleaved)
            append(attention, call.k_cache, index, positions, k, call.k_descale)
            append(attention, call.v_cache, index, positions, call.v[index], call.v_descale)
    attention.forward(*results)


def _rotary_(call: SimpleNamespace, _: None) -> None:
    x, sin = call.x, -call.sin if call.conjugate else call.sin
    for index, rows in enumerate(range(len(x)) if call.cu_seqlens is None else ragged_rows(call.cu_seqlens, len(x))):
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
