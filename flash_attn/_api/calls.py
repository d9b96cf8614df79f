"""What the training functions share: from upstream's arguments to an op call, and back to upstream's results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._api.dropout_mask import dropout_mask
from flash_attn._dispatch.arguments import (
    Descale,
    Length,
    Options,
    Window,
    autocast,
    descale_tensors,
    draw_seed,
    length_hint,
    unpack,
    window_bounds,
)
from flash_attn._dispatch.autograd import attend
from flash_attn._dispatch.fake import empty_out
from flash_attn._dispatch.no_gradient import without_gradient

NO_PAGED_GRADIENT = "attention with a block_table is for inference and has no gradient"

Ragged = tuple[Tensor, Tensor, Length, Length]  # cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k


def make_options(
    inputs: Sequence[Tensor],
    ragged: Ragged | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    sink: Tensor | None = None,
) -> Options:
    left, right = window_bounds(window_size)
    rng_state = draw_seed(inputs[0].device) if dropout_p > 0 else None
    dense = softmax_scale, bool(causal), left, right, softcap, alibi_slopes, sink, dropout_p, rng_state
    if ragged is None:
        return Options(*dense, bool(deterministic))
    cu_seqlens_q, cu_seqlens_k, max_q, max_k = ragged
    if return_attn_probs and dropout_p > 0:
        max_q, max_k = int(max_q), int(max_k)  # They size S_dmask.
    max_q, max_k = length_hint(max_q), length_hint(max_k)
    return Options(*dense, bool(deterministic), cu_seqlens_q, cu_seqlens_k, max_q, max_k)


def attend_into_new(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out = empty_out(q, v)
    return out, torch.ops.flash_attn._fwd_into.default(q, k, v, out, *rest)


def run(
    inputs: Sequence[Tensor],
    options: Options,
    return_attn_probs: bool,
    descales: tuple[Descale, Descale, Descale] = (None, None, None),
    block_table: Tensor | None = None,
    quantization: str | None = None,
) -> Any:
    """`inputs` are (q, k, v), (q, kv) or (qkv,). Returns out, or (out, lse, S_dmask)."""
    if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
        inputs = autocast(*inputs)
    factors = descale_tensors(inputs[0], *descales)
    if block_table is None and not factors:
        out, lse = attend(inputs, options, quantization)
    else:
        arguments = *inputs, *options, *(factors or (None, None, None))
        if block_table is None:
            out, lse = torch.ops.flash_attn.fwd.default(*arguments, quantization)
        elif return_attn_probs and options.dropout_p > 0:
            raise RuntimeError("return_attn_probs with dropout cannot be combined with block_table")
        else:
            paging = None, block_table, 0, quantization
            out, lse = without_gradient(NO_PAGED_GRADIENT, attend_into_new, *arguments, *paging)
    if not return_attn_probs:
        return out
    q, k, _ = unpack(inputs)
    return out, lse, dropout_mask(q, k, options, *factors[:2])
