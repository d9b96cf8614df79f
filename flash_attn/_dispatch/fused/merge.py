"""The ops _merge and _merge_backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.fused.register import NO_SECOND_DERIVATIVE, new_result, register
from flash_attn._dispatch.ops import redispatch_in_function, register_autograd

MAX_PARTS = 16  # kMaxParts

merge = torch.ops.flash_attn._merge.default
_merge_backward = torch.ops.flash_attn._merge_backward.default


def _halves(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]


def _fake(outs: list[Tensor], lses: list[Tensor], dtype: torch.dtype) -> tuple[Tensor | None, ...]:
    return new_result(outs[0], dtype), new_result(lses[0], torch.float32)


def _fake_backward(dout: Tensor, dlse: Tensor | None, outs: list[Tensor], lses: list[Tensor]) -> list[Tensor | None]:
    return [new_result(tensor, tensor.dtype) for tensor in (*outs, *lses)]


# Autograd sees no tensor inside a list, so both Functions take the outs and the lses one by one.
class Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: torch.DispatchKeySet, dtype: torch.dtype, *parts: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*parts)
        ctx.set_materialize_grads(False)
        return redispatch_in_function(merge, keyset, *_halves(parts), dtype)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        outs, lses = _halves(ctx.saved_tensors)
        return None, None, *_merge_backward(torch.zeros_like(outs[0]) if dout is None else dout, dlse, outs, lses)


class MergeBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: torch.DispatchKeySet, dout: Tensor, dlse: Tensor | None, *parts: Tensor) -> Any:
        return tuple(redispatch_in_function(_merge_backward, keyset, dout, dlse, *_halves(parts)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(NO_SECOND_DERIVATIVE)


register(merge, _fake)
register_autograd(merge, Merge, lambda keyset, outs, lses, dtype: (keyset, dtype, *outs, *lses))
register(_merge_backward, _fake_backward)
register_autograd(_merge_backward, MergeBackward, lambda *given: (*given[:3], *given[3], *given[4]))
