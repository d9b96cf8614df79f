"""Upstream's six autograd classes, for clients that call their apply() directly.

apply() takes the tensors, the ragged batch's description if there is one, and then dropout_p, softmax_scale, causal,
window_size, softcap, alibi_slopes, deterministic, return_softmax and is_grad_enabled, which autograd knows anyway.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._api.calls import Ragged, make_options
from flash_attn._api.dropout_mask import dropout_mask
from flash_attn._dispatch.arguments import Length, unpack
from flash_attn._dispatch.autograd import backward_pass, forward_pass

_OPTION_COUNT = 8  # from dropout_p to return_softmax


def _forward(
    ctx: Any, inputs: Sequence[Tensor], ragged: Ragged | None, tail: Sequence[Any], block_table: Tensor | None = None
) -> Any:
    options = make_options(inputs, ragged, *tail[:_OPTION_COUNT], block_table=block_table)
    return_softmax, ctx.count = tail[_OPTION_COUNT - 1], len(inputs)
    out, lse = forward_pass(ctx, inputs, options)
    if not return_softmax:
        return out
    q, k, _ = unpack(inputs)
    mask = dropout_mask(q, k, options)
    ctx.mark_non_differentiable(mask)
    return out, lse, mask


class _Function(torch.autograd.Function):
    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None, *_: Any) -> tuple[Tensor | None, ...]:
        gradients = backward_pass(ctx, dout, dlse)
        # Of the other arguments only alibi_slopes can need a gradient, and it is the first tensor among the options.
        others = [gradients[ctx.count] if needed else None for needed in ctx.needs_input_grad[ctx.count :]]
        return *gradients[: ctx.count], *others


class FlashAttnFunc(_Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *tail: Any) -> Any:
        return _forward(ctx, (q, k, v), None, tail)


class FlashAttnKVPackedFunc(_Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, *tail: Any) -> Any:
        return _forward(ctx, (q, kv), None, tail)


class FlashAttnQKVPackedFunc(_Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, *tail: Any) -> Any:
        return _forward(ctx, (qkv,), None, tail)


class FlashAttnVarlenFunc(_Function):
    """Takes block_table between return_softmax and is_grad_enabled."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
        return _forward(ctx, (q, k, v), rest[:4], rest[4:], block_table=rest[4 + _OPTION_COUNT])


class FlashAttnVarlenKVPackedFunc(_Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, *rest: Any) -> Any:
        return _forward(ctx, (q, kv), rest[:4], rest[4:])


class FlashAttnVarlenQKVPackedFunc(_Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: Length, *tail: Any) -> Any:
        return _forward(ctx, (qkv,), (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), tail)
