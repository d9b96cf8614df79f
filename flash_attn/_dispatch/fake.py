"""The shapes and strides of the compiled ops' results, for torch.compile, torch.export and the meta device."""

from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.library import registry


def empty_alike(tensor: Tensor) -> Tensor:
    """Keeps the tensor's order of dimensions, provided that its channels are adjacent."""
    return torch.empty_like(tensor) if tensor.stride(-1) == 1 else tensor.new_empty(tensor.shape)


def out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz) else q.dtype


def empty_out(q: Tensor, v: Tensor) -> Tensor:
    if v.shape[-1] == q.shape[-1] and out_dtype(q) == q.dtype:
        return empty_alike(q)
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=out_dtype(q))


def empty_lse(q: Tensor) -> Tensor:
    if q.dim() not in (3, 4):
        raise RuntimeError(f"q must have 4 dimensions, or 3 with cu_seqlens_q, but has shape {tuple(q.shape)}")
    return q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)


@torch.library.register_fake("flash_attn::fwd", lib=registry)
@torch.library.register_fake("flash_attn::_plain_fwd", lib=registry)
@torch.library.register_fake("flash_attn::_fwd_kvcache", lib=registry)
def _out_and_lse(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return empty_out(q, v), empty_lse(q)


@torch.library.register_fake("flash_attn::_fwd_into", lib=registry)
def _lse(q: Tensor, *others: Any) -> Tensor:
    return empty_lse(q)


@torch.library.register_fake("flash_attn::_bwd_into", lib=registry)
def _delta(dout: Tensor, dlse: Tensor | None, q: Tensor, *others: Any) -> Tensor:
    return empty_lse(q)


@torch.library.register_fake("flash_attn::_plain_bwd", lib=registry)
def _gradients(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return empty_alike(q), empty_alike(k), empty_alike(v)


@torch.library.register_fake("flash_attn::_rotary_", lib=registry)
def _nothing(*arguments: Any) -> None:
    return None
