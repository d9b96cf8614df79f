"""Upstream's positional entry points, offered as flash_attn_2_cuda and flash_attn_gpu. None records a gradient.

Arguments come in the order of upstream's C++ functions. `zero_tensors` asks for what always happens here: every
element of every result is written.
"""

import torch
from torch import Tensor

from flash_attn._api.dropout_mask import dropout_mask
from flash_attn._api.serving import flash_attn_with_kvcache
from flash_attn._dispatch.arguments import Options, draw_seed, length_hint
from flash_attn._dispatch.fake import empty_alike, empty_out

OptionalTensor = Tensor | None


def _require_default_generator(gen: torch.Generator | None) -> None:
    if gen is not None:
        raise RuntimeError("the `generator` argument is no longer supported: gen must be None; use torch.manual_seed")


@torch.no_grad()
def _forward(
    inputs: tuple[Tensor, Tensor, Tensor], out: OptionalTensor, options: Options, return_softmax: bool, *paging: object
) -> list[Tensor]:
    q, k, v = inputs
    rng_state = draw_seed(q.device) if options.dropout_p > 0 else q.new_zeros(2, dtype=torch.int64)
    options = options._replace(rng_state=rng_state)
    out = empty_out(q, v) if out is None else out
    lse = torch.ops.flash_attn._fwd_into.default(q, k, v, out, *options, None, None, None, *paging)
    return [out, lse, dropout_mask(q, k, options) if return_softmax else q.new_empty(0), rng_state]


@torch.no_grad()
def _backward(
    dout: Tensor,
    inputs: tuple[Tensor, ...],
    out: Tensor,
    lse: Tensor,
    given: tuple[OptionalTensor, ...],
    options: Options,
) -> list[Tensor]:
    gradients = [empty_alike(x) if dx is None else dx for x, dx in zip(inputs, given, strict=True)]
    delta = torch.ops.flash_attn._bwd_into.default(dout, None, *inputs, out, lse, *gradients, *options)
    return [*gradients, delta]


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: OptionalTensor, alibi_slopes: OptionalTensor, p_dropout: float,
    softmax_scale: float, is_causal: bool, window_left: int, window_right: int, softcap: float, return_softmax: bool,
    gen: torch.Generator | None,
) -> list[Tensor]:  # fmt: skip
    """Returns [out, lse, S_dmask, rng_state]."""
    _require_default_generator(gen)
    options = Options(softmax_scale, bool(is_causal), window_left, window_right, softcap, alibi_slopes, None, p_dropout)
    return _forward((q, k, v), out, options, return_softmax)


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: OptionalTensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    seqused_k: OptionalTensor, leftpad_k: OptionalTensor, block_table: OptionalTensor, alibi_slopes: OptionalTensor,
    max_seqlen_q: int, max_seqlen_k: int, p_dropout: float, softmax_scale: float, zero_tensors: bool, is_causal: bool,
    window_left: int, window_right: int, softcap: float, return_softmax: bool, gen: torch.Generator | None,
    num_splits: int = 0,
) -> list[Tensor]:  # fmt: skip
    """Returns [out, lse, S_dmask, rng_state]."""
    _require_default_generator(gen)
    if return_softmax and p_dropout > 0:
        if leftpad_k is not None or block_table is not None:
            raise RuntimeError("return_softmax with dropout cannot be combined with leftpad_k or block_table")
        max_seqlen_q, max_seqlen_k = int(max_seqlen_q), int(max_seqlen_k)  # They size S_dmask.
    scores = softmax_scale, bool(is_causal), window_left, window_right, softcap, alibi_slopes, None, p_dropout, None
    ragged = cu_seqlens_q, cu_seqlens_k, length_hint(max_seqlen_q), length_hint(max_seqlen_k), seqused_k
    return _forward(
        (q, k, v), out, Options(*scores, False, *ragged), return_softmax, leftpad_k, block_table, num_splits
    )


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dq: OptionalTensor, dk: OptionalTensor,
    dv: OptionalTensor, alibi_slopes: OptionalTensor, p_dropout: float, softmax_scale: float, is_causal: bool,
    window_left: int, window_right: int, softcap: float, deterministic: bool, gen: torch.Generator | None,
    rng_state: OptionalTensor,
) -> list[Tensor]:  # fmt: skip
    """Returns [dq, dk, dv, softmax_d]."""
    _require_default_generator(gen)
    scores = softmax_scale, bool(is_causal), window_left, window_right, softcap, alibi_slopes, None, p_dropout
    return _backward(dout, (q, k, v), out, lse, (dq, dk, dv), Options(*scores, rng_state, bool(deterministic)))


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dq: OptionalTensor, dk: OptionalTensor,
    dv: OptionalTensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, alibi_slopes: OptionalTensor, max_seqlen_q: int,
    max_seqlen_k: int, p_dropout: float, softmax_scale: float, zero_tensors: bool, is_causal: bool, window_left: int,
    window_right: int, softcap: float, deterministic: bool, gen: torch.Generator | None, rng_state: OptionalTensor,
) -> list[Tensor]:  # fmt: skip
    """Returns [dq, dk, dv, softmax_d]."""
    _require_default_generator(gen)
    scores = softmax_scale, bool(is_causal), window_left, window_right, softcap, alibi_slopes, None, p_dropout
    ragged = cu_seqlens_q, cu_seqlens_k, length_hint(max_seqlen_q), length_hint(max_seqlen_k)
    return _backward(dout, (q, k, v), out, lse, (dq, dk, dv), Options(*scores, rng_state, bool(deterministic), *ragged))


@torch.no_grad()
def fwd_kvcache(
    q: Tensor, kcache: Tensor, vcache: Tensor, k: OptionalTensor, v: OptionalTensor, seqlens_k: OptionalTensor,
    rotary_cos: OptionalTensor, rotary_sin: OptionalTensor, cache_batch_idx: OptionalTensor, leftpad_k: OptionalTensor,
    block_table: OptionalTensor, alibi_slopes: OptionalTensor, out: OptionalTensor, softmax_scale: float,
    is_causal: bool, window_left: int, window_right: int, softcap: float, is_rotary_interleaved: bool, num_splits: int,
) -> list[Tensor]:  # fmt: skip
    """Returns [out, lse]."""
    shape = (*q.shape[:-1], vcache.shape[-1])
    if out is not None and (out.shape, out.dtype, out.device) != (shape, q.dtype, q.device):
        raise RuntimeError(
            f"out is {out.dtype} {tuple(out.shape)} on {out.device}; it must be {q.dtype} {shape} on {q.device}"
        )
    cache = kcache, vcache, k, v, rotary_cos, rotary_sin, seqlens_k, cache_batch_idx, leftpad_k, block_table
    scores = softmax_scale, is_causal, (window_left, window_right), softcap, is_rotary_interleaved, alibi_slopes
    result, lse = flash_attn_with_kvcache(q, *cache, *scores, num_splits, return_softmax_lse=True)
    return [result if out is None else out.copy_(result), lse]
