"""The commonest call, with as little Python as will do: q, k and v, dense or ragged, no other tensor and no LSE.

A small call's time is all on the host, where each layer of Python costs about as much as a kernel launch. The ops here
(csrc/host/ops/plain.cpp) are unknown to compilers, transforms and modes, so the shortcut is closed while any is on.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _any_requires_grad, _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import is_legacy_batchedtensor, unwrap_if_dead
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from flash_attn._dispatch.backward import private_bwd
from flash_attn._dispatch.library import registry
from flash_attn._dispatch.options import TABLE, Options

_plain_fwd = torch.ops.flash_attn._plain_fwd.default._op
_plain_bwd = torch.ops.flash_attn._plain_bwd.default._op
for _name in ("_plain_fwd", "_plain_bwd"):
    registry.impl(_name, torch.library.fallthrough_kernel, "Autograd")

_NUMBER_TYPES = {"bool": (bool,), "int": (int,), "SymInt": (int,), "float": (int, float), "float?": (int, float)}


class PlainOptions(NamedTuple):
    options: Options
    numbers: Tensor  # The same, as the ops take them.


def plain_options(options: Options) -> PlainOptions | None:
    """None unless every option that is in use is an ordinary number."""
    numbers = []
    for option, value in zip(TABLE, options, strict=True):
        if value is not None and not (type(value) in _NUMBER_TYPES.get(option.schema_type, ()) and abs(value) < 2**53):
            return None
        numbers.append(math.nan if value is None else value)
    return PlainOptions(options, torch.tensor(numbers, dtype=torch.float64, device="cpu"))


def is_open() -> bool:
    return not (
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _python_dispatch._is_in_torch_dispatch_mode  # Pre-dispatch modes are not on that stack.
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


class PlainAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, plain: PlainOptions, ragged: tuple) -> Tensor:
        ctx.options, ctx.numbers = plain
        ctx.longest = ragged[2:]
        out, lse = _plain_fwd(q, k, v, plain[1], *ragged)
        # In the order of forward_pass: a checkpoint may record by one way and recompute by the other.
        ctx.save_for_backward(out, lse, q, k, v, *ragged[:2])
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, q, k, v, *ragged = ctx.saved_tensors + ctx.longest
        if not is_open() or torch.is_grad_enabled() or type(dout) is not Tensor or is_legacy_batchedtensor(dout):
            names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
            options = Options(
                **dict(zip(Options._fields, ctx.options, strict=True)) | dict(zip(names, ragged, strict=False))
            )
            return *private_bwd(dout, None, q, k, v, out, lse, *options)[:3], None, None
        return _plain_bwd(q, k, v, out, lse, dout, ctx.numbers, *ragged) + (None, None)


# Outside torch.func, Function.apply adds to this only unwrap_if_dead.
_apply = super(torch.autograd.Function, PlainAttention).apply  # type: ignore[misc]


def attend_plainly(q: Tensor, k: Tensor, v: Tensor, plain: PlainOptions, ragged: tuple) -> Tensor:
    """`ragged` is empty, or (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k). The shortcut must be open."""
    if torch.is_grad_enabled() and _any_requires_grad(q, k, v):
        return _apply(unwrap_if_dead(q), unwrap_if_dead(k), unwrap_if_dead(v), plain, ragged)
    return _plain_fwd(q, k, v, plain[1], *ragged)[0]
