"""Eager calls under the switch. They use aten's op for outside attention kernels; csrc/host/ops/sdpa.cpp says why.

Python stays around both of its kernels, because the stable ABI can neither raise torch.OutOfMemoryError nor read the
switch for deterministic algorithms.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.utils.flop_counter import flop_registry, register_flop_formula

from flash_attn._dispatch.arguments import draw_seed
from flash_attn._dispatch.checkpointing import honour_aliases
from flash_attn._dispatch.flops import flops_per_score
from flash_attn._dispatch.ops import guarded

_FORWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable
_BACKWARD = torch.ops.aten._scaled_dot_product_fused_attention_overrideable_backward
_forward, _sdpa_bwd = _FORWARD.default._op, torch.ops.flash_attn._sdpa_bwd.default._op


def attend_eagerly(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, is_causal: bool, scale: float | None) -> Tensor:
    if torch._C._len_torch_dispatch_stack():
        honour_aliases()
    # Drawn outside the op, so that recomputation advances the generator even where it skips the op.
    seed = draw_seed(q.device) if dropout_p > 0 else None
    forward = _forward if scale is None else partial(_forward, scale=scale)
    if not profiler._is_profiler_enabled:
        return guarded(forward, q, k, v, seed, dropout_p, is_causal)[0]
    with torch._C._profiler._RecordFunctionFast("flash_attn::fwd"):  # aten's name would not say whose kernel ran.
        return guarded(forward, q, k, v, seed, dropout_p, is_causal)[0]


def _backward_kernel(*arguments: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    dout, q, k, v, seed, _, out, lse, _, _, _, _, dropout_p, is_causal, _, _ = arguments
    deterministic = torch._C._get_deterministic_algorithms()
    return *_sdpa_bwd(q, k, v, out, lse, dout, dropout_p, is_causal, seed, scale, deterministic), None


_library = torch.library.Library("aten", "IMPL")
for _key in ("CPU", "CUDA"):
    _library.impl(_BACKWARD.default, _backward_kernel, _key)


def _flops(q: torch.Size, k: torch.Size, v: torch.Size, backward: bool) -> int:
    return q[0] * q[1] * q[2] * k[2] * flops_per_score(q[3], v[3], backward)


if _FORWARD not in flop_registry:
    register_flop_formula(_FORWARD)(lambda q, k, v, *_, **__: _flops(q, k, v, False))
    register_flop_formula(_BACKWARD)(lambda dout, q, k, v, *_, **__: _flops(q, k, v, True))
