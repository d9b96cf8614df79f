"""Upstream's positional entry points, offered as flash_attn_2_cuda and flash_attn_gpu. None records a gradient.

Arguments come in the order of upstream's C++ functions. `zero_tensors` asks for what always happens here: every
element of every result is written.
"""

import torch
from torch import Tensor

from flash_attn._api.dropout_mask import dropout_mask, sized_for_mask
from flash_attn._api.serving import flash_attn_with_kvcache
from flash_attn._dispatch.arguments import draw_seed, read_options
from flash_attn._dispatch.fake import empty_alike, empty_out
from flash_attn._dispatch.ops import backward_into, forward_into
from flash_attn._dispatch.options import Options

OptionalTensor = Tensor | None


def _require_default_generator(gen: torch.Generator | None) -> None:
    if gen is not None:
        raise RuntimeError("the `generator` argument is no longer supported: gen must be None; use torch.manual_seed")


@torch.no_grad()
def _forward(
    inputs: tuple[Tensor, Tensor, Tensor], out: OptionalTensor, options: Options, return_softmax: bool
) -> list[Tensor]:
    q, k, v = inputs
    rng_state = draw_seed(q.device) if options.dropout_p > 0 else q.new_zeros(2, dtype=torch.int64)
    options = options._replace(rng_state=rng_state)
    out = empty_out(q, v) if out is None else out
    lse = forward_into(q, k, v, out, options)
    return [out, lse, dropout_mask(q, k, options) if return_softmax else q.new_empty(0), rng_state]


@torch.no_grad()
def fill_gradients(
    dout: Tensor,
    inputs: tuple[Tensor, ...],
    out: Tensor,
    lse: Tensor,
    given: tuple[OptionalTensor, ...],
    options: Options,
) -> list[Tensor]:
    """Returns [dq, dk, dv, softmax_d]. It makes the gradients that are not `given`."""
    gradients = [empty_alike(x) if dx is None else dx for x, dx in zip(inputs, given, strict=True)]
    return [*gradients, backward_into(dout, None, inputs, out, lse, gradients, options)]


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: OptionalTensor, alibi_slopes: OptionalTensor, p_dropout: float,
    softmax_scale: float, is_causal: bool, window_left: int, window_right: int, softcap: float, return_softmax: bool,
    gen: torch.Generator | None,
) -> list[Tensor]:  # fmt: skip
    """Returns [out, lse, S_dmask, rng_state]."""
    _require_default_generator(gen)
    options = read_options(
        q, (window_left, window_right), softmax_scale=softmax_scale, causal=is_causal, softcap=softcap,
        alibi_slopes=alibi_slopes, dropout_p=p_dropout,
    )  # fmt: skip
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
    if return_softmax and p_dropout:
        _, _, max_seqlen_q, max_seqlen_k = sized_for_mask(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = read_options(
        q, (window_left, window_right), softmax_scale=softmax_scale, causal=is_causal, softcap=softcap,
        alibi_slopes=alibi_slopes, dropout_p=p_dropout, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, seqused_k=seqused_k, leftpad_k=leftpad_k,
        block_table=block_table, num_splits=num_splits,
    )  # fmt: skip
    return _forward((q, k, v), out, options, return_softmax)


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dq: OptionalTensor, dk: OptionalTensor,
    dv: OptionalTensor, alibi_slopes: OptionalTensor, p_dropout: float, softmax_scale: float, is_causal: bool,
    window_left: int, window_right: int, softcap: float, deterministic: bool, gen: torch.Generator | None,
    rng_state: OptionalTensor,
) -> list[Tensor]:  # fmt: skip
    """Returns [dq, dk, dv, softmax_d]."""
    _require_default_generator(gen)
    options = read_options(
        q, (window_left, window_right), softmax_scale=softmax_scale, causal=is_causal, softcap=softcap,
        alibi_slopes=alibi_slopes, dropout_p=p_dropout, rng_state=rng_state, deterministic=deterministic,
    )  # fmt: skip
    return fill_gradients(dout, (q, k, v), out, lse, (dq, dk, dv), options)


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dq: OptionalTensor, dk: OptionalTensor,
    dv: OptionalTensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, alibi_slopes: OptionalTensor, max_seqlen_q: int,
    max_seqlen_k: int, p_dropout: float, softmax_scale: float, zero_tensors: bool, is_causal: bool, window_left: int,
    window_right: int, softcap: float, deterministic: bool, gen: torch.Generator | None, rng_state: OptionalTensor,
) -> list[Tensor]:  # fmt: skip
    """Returns [dq, dk, dv, softmax_d]."""
    _require_default_generator(gen)
    options = read_options(
        q, (window_left, window_right), softmax_scale=softmax_scale, causal=is_causal, softcap=softcap,
        alibi_slopes=alibi_slopes, dropout_p=p_dropout, rng_state=rng_state, deterministic=deterministic,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
    )  # fmt: skip
    return fill_gradients(dout, (q, k, v), out, lse, (dq, dk, dv), options)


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
