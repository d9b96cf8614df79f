"""FlashAttention-3's functions, and its two private ops. Clients read those ops' parameters from these functions."""

import torch
from torch import Tensor

from flash_attn._dispatch.checkpointing import FORWARD_ALIASES
from flash_attn.flash_attn_interface import maybe_contiguous, round_multiple
from flash_attn.v3 import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from flash_attn_3._C import registry

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_3_cuda",
    "flash_attn_3_gpu",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "maybe_contiguous",
    "round_multiple",
]

flash_attn_3_gpu = flash_attn_3_cuda = torch.ops.flash_attn_3
OptionalTensor = Tensor | None


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: OptionalTensor = None, v_new: OptionalTensor = None,
    qv: OptionalTensor = None, out_: OptionalTensor = None, cu_seqlens_q: OptionalTensor = None,
    cu_seqlens_k: OptionalTensor = None, cu_seqlens_k_new: OptionalTensor = None, seqused_q: OptionalTensor = None,
    seqused_k: OptionalTensor = None, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    page_table: OptionalTensor = None, kv_batch_idx: OptionalTensor = None, leftpad_k: OptionalTensor = None,
    rotary_cos: OptionalTensor = None, rotary_sin: OptionalTensor = None, seqlens_rotary: OptionalTensor = None,
    q_descale: OptionalTensor = None, k_descale: OptionalTensor = None, v_descale: OptionalTensor = None,
    softmax_scale: float | None = None, causal: bool = False, window_size_left: int = -1, window_size_right: int = -1,
    attention_chunk: int = 0, softcap: float = 0.0, rotary_interleaved: bool = True,
    scheduler_metadata: OptionalTensor = None, num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """out, the LSE and two empty tensors. It has a gradient unless it uses a cache or writes to out_."""
    cache = page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin, seqlens_rotary
    descales = q_descale, k_descale, v_descale
    if any(tensor is not None for tensor in (k_new, v_new, out_, cu_seqlens_k_new, *cache)):
        return flash_attn_3_gpu.fwd(
            q, k, v, k_new, v_new, qv, out_, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q, seqused_k,
            max_seqlen_q, max_seqlen_k, *cache, *descales, softmax_scale, causal, window_size_left, window_size_right,
            attention_chunk, softcap, rotary_interleaved, scheduler_metadata, num_splits, pack_gqa, sm_margin,
        )  # fmt: skip
    out, lse = flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, softmax_scale, causal,
        qv, *descales, (window_size_left, window_size_right), attention_chunk, softcap, num_splits, pack_gqa, False,
        sm_margin, True,
    )  # fmt: skip
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    cu_seqlens_q: OptionalTensor = None, cu_seqlens_k: OptionalTensor = None, sequed_q: OptionalTensor = None,
    sequed_k: OptionalTensor = None, max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    dq: OptionalTensor = None, dk: OptionalTensor = None, dv: OptionalTensor = None, softmax_scale: float | None = None,
    is_causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    deterministic: bool = False, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """Overwrites dq, dk and dv, and returns softmax_d. `sequed` is upstream's spelling, which clients pass."""
    return flash_attn_3_gpu.bwd(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k, max_seqlen_q,
        max_seqlen_k, softmax_scale, is_causal, window_size_left, window_size_right, softcap, deterministic, sm_margin,
    )[0]  # fmt: skip


for _function, _written in ((_flash_attn_forward, ("k", "v", "out_")), (_flash_attn_backward, ("dq", "dk", "dv"))):
    registry.define(torch.library.infer_schema(_function, mutates_args=_written, op_name=_function.__name__))
    registry.impl(_function.__name__, _function, "CompositeImplicitAutograd")
FORWARD_ALIASES.append(flash_attn_3_gpu._flash_attn_forward.default)
