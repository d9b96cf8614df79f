"""Upstream's four private ops. Like upstream's, they have no autograd formula.

Clients read their parameters' names and defaults from the functions behind them.
"""

from typing import Any

import torch
from torch import Tensor

from flash_attn._api.dropout_mask import empty_mask
from flash_attn._compat import extension
from flash_attn._dispatch.fake import empty_lse, empty_out
from flash_attn._dispatch.flops import count_flops
from flash_attn._dispatch.no_gradient import register_no_gradient
from flash_attn._dispatch.options import Options

_DRAWS_A_SEED = (torch.Tag.nondeterministic_seeded,)
_GRADIENTS = ("dq", "dk", "dv")


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=(), tags=_DRAWS_A_SEED)
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    out, lse, mask, rng_state = extension.fwd(
        q, k, v, None, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap,
        return_softmax, None,
    )  # fmt: skip
    return out, lse, mask, rng_state


@torch.library.custom_op("flash_attn::_flash_attn_varlen_forward", mutates_args=(), tags=_DRAWS_A_SEED)
def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int = -1, window_size_right: int = -1,
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None, seqused_k: Tensor | None = None,
    zero_tensors: bool = False, num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    out, lse, mask, rng_state = extension.varlen_fwd(
        q, k, v, None, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes, max_seqlen_q,
        max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap,
        return_softmax, None, num_splits,
    )  # fmt: skip
    return out, lse, mask, rng_state


@torch.library.custom_op("flash_attn::_flash_attn_backward", mutates_args=_GRADIENTS)
def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return extension.bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes, dropout_p, softmax_scale, causal, window_size_left,
        window_size_right, softcap, deterministic, None, rng_state,
    )[-1]  # fmt: skip


@torch.library.custom_op("flash_attn::_flash_attn_varlen_backward", mutates_args=_GRADIENTS)
def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool, window_size_left: int,
    window_size_right: int, softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    return extension.varlen_bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes, max_seqlen_q,
        max_seqlen_k, dropout_p, softmax_scale, zero_tensors, causal, window_size_left, window_size_right, softcap,
        deterministic, None, rng_state,
    )[-1]  # fmt: skip


def _register_fake_forward(op: Any) -> None:
    names = [argument.name for argument in op._opoverload._schema.arguments]

    @op.register_fake
    def results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        given = dict(zip(names[3:], others, strict=False))
        mask = q.new_empty(0)
        if given.get("return_softmax") and given["dropout_p"] > 0:
            mask = empty_mask(q, k, *Options(**{name: given[name] for name in Options._fields if name in given}))
        return empty_out(q, v), empty_lse(q), mask, q.new_empty(2, dtype=torch.int64)


_register_fake_forward(_flash_attn_forward)
_register_fake_forward(_flash_attn_varlen_forward)


@_flash_attn_backward.register_fake
@_flash_attn_varlen_backward.register_fake
def _fake_softmax_d(dout: Tensor, q: Tensor, *others: Any) -> Tensor:
    return empty_lse(q)


for _name in ("forward", "varlen_forward", "backward", "varlen_backward"):
    _op = getattr(torch.ops.flash_attn, f"_flash_attn_{_name}")
    register_no_gradient(_op.default, f"_flash_attn_{_name} has no gradient; train with flash_attn_func and its kin")
    count_flops(_op, backward=_name.endswith("backward"))
