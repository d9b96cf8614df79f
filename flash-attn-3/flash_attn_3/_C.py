"""Defines the ops of FlashAttention-3's extension. They are composites, so compilers see flash_attn's own ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from flash_attn import v3
from flash_attn._dispatch.checkpointing import FORWARD_ALIASES
from flash_attn._dispatch.no_gradient import without_gradient

registry = torch.library.Library("flash_attn_3", "DEF")


def _optional(names: str) -> str:
    return ", ".join(f"Tensor? {name}=None" for name in names.split())


_MASK = "bool is_causal=False, int window_size_left=-1, int window_size_right=-1"
_LONGEST = "SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None"
_HINTS = "int num_splits=0, bool? pack_gqa=None, int sm_margin=0"

registry.define(
    f"fwd(Tensor q, Tensor(b!) k, Tensor(c!) v, {_optional('k_new v_new q_v')}, Tensor(a!)? out=None, "
    f"{_optional('cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k')}, {_LONGEST}, "
    f"{_optional('page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary')}, "
    f"{_optional('q_descale k_descale v_descale')}, float? softmax_scale=None, {_MASK}, int attention_chunk=0, "
    f"float softcap=0.0, bool is_rotary_interleaved=False, Tensor? scheduler_metadata=None, {_HINTS}) "
    "-> (Tensor(a!), Tensor, Tensor, Tensor)"
)
registry.define(
    "bwd(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, Tensor(a!)? dq=None, "
    f"Tensor(b!)? dk=None, Tensor(c!)? dv=None, {_optional('cu_seqlens_q cu_seqlens_k seqused_q seqused_k')}, "
    f"{_LONGEST}, float? softmax_scale=None, {_MASK}, float softcap=0.0, bool deterministic=False, int sm_margin=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
registry.define(
    "fwd_combine(Tensor out_partial, Tensor lse_partial, Tensor(a!)? out=None, ScalarType? out_dtype=None) "
    "-> (Tensor(a!), Tensor)"
)
registry.define(
    "get_scheduler_metadata(int batch_size, int max_seqlen_q, int max_seqlen_k, int num_heads, int num_heads_k, "
    "int headdim, int headdim_v, ScalarType qkv_dtype, Tensor seqused_k, "
    f"{_optional('cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q leftpad_k')}, int? page_size=None, "
    f"int max_seqlen_k_new=0, {_MASK}, int attention_chunk=0, bool has_softcap=False, {_HINTS}) -> Tensor"
)


def _bwd(*arguments: Any) -> tuple[Tensor, ...]:
    """softmax_d, and empty tensors where upstream returns its four workspaces."""
    softmax_d = v3._bwd(*arguments)[-1]
    return softmax_d, *(softmax_d.new_empty(0) for _ in range(4))


def _get_scheduler_metadata(*arguments: Any) -> Tensor:
    return v3.get_scheduler_metadata(*arguments[:6], arguments[8])  # type: ignore[call-arg]


for _name, _kernel in (("fwd", v3._fwd), ("bwd", _bwd)):
    registry.impl(_name, _kernel, "CompositeImplicitAutograd")
    _reason = f"flash_attn_3::{_name} has no gradient; train with flash_attn_func and its kin"
    for _key in ("AutogradCPU", "AutogradCUDA"):  # The alias for both would lose to the composite.
        registry.impl(_name, partial(without_gradient, _reason, _kernel), _key)
registry.impl("fwd_combine", v3.flash_attn_combine, "CompositeImplicitAutograd")
registry.impl("get_scheduler_metadata", _get_scheduler_metadata, "CompositeImplicitAutograd")
FORWARD_ALIASES.append(torch.ops.flash_attn_3.fwd.default)
