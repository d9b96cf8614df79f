"""Kernels for aten's flash ops, through which DTensors, nested tensors and varlen_attn arrive."""

from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.arguments import draw_seed
from flash_attn._dispatch.backward import private_bwd
from flash_attn._dispatch.fake import empty_out
from flash_attn._dispatch.ops import forward_into
from flash_attn._dispatch.options import Options


def _aten_options(
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor | None,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Options:
    """aten's flash ops align is_causal at the bottom right, as this package does."""
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    scores = scale, is_causal, left, right, 0.0, alibi_slopes, None, dropout_p, rng_state
    deterministic = torch.are_deterministic_algorithms_enabled()
    return Options(*scores, deterministic, cum_seq_q, cum_seq_k, max_q, max_k, seqused_k)


def _attend_into(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any
) -> tuple[Tensor, Tensor]:
    cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask = arguments
    if return_debug_mask:
        raise NotImplementedError("return_debug_mask is not supported while flash_attn is the active implementation")
    paging = {"block_table": keywords.pop("block_table", None), "num_splits": keywords.pop("num_splits", None) or 0}
    seed = draw_seed(q.device) if dropout_p > 0 else q.new_empty(2, dtype=torch.int64)
    options = _aten_options(cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, seed, **keywords)
    return forward_into(q, k, v, out, options._replace(**paging)), seed


def flash_attention_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    out = empty_out(q, v)
    lse, seed = _attend_into(out, q, k, v, *arguments, **keywords)
    # Compiled graphs expect the generator's state as two int64 scalars on ROCm, and as two uint64 and a spare on CUDA.
    if torch.version.hip:
        return out, lse, seed[0].clone(), seed[1].clone(), q.new_empty(0)
    return out, lse, seed.view(torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def flash_attention_forward_inplace(*arguments: Any, **keywords: Any) -> Tensor:
    return _attend_into(*arguments, **keywords)[0]


def flash_attention_backward(*arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    *tensors, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, state, spare = arguments
    seed = None
    if dropout_p > 0:
        seed = torch.stack((state, spare)) if state.dim() == 0 else state.view(torch.int64)
    if tensors[1].dim() == 4:
        cum_seq_q = cum_seq_k = None  # Dense calls pass placeholders.
    options = _aten_options(cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, seed, **keywords)
    return private_bwd(tensors[0], None, *tensors[1:], *options)[:3]
