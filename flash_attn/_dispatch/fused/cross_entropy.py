"""The op _cross_entropy and its two backward ops, on one rank or on several."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from flash_attn._dispatch.fused.register import new_result, register, register_backward
from flash_attn._dispatch.library import registry
from flash_attn._dispatch.ops import launch, redispatch_in_function, register_autograd

cross_entropy = torch.ops.flash_attn._cross_entropy.default
_backward = torch.ops.flash_attn._cross_entropy_backward.default
_backward_in_place = torch.ops.flash_attn._cross_entropy_backward_.default


class Settings(NamedTuple):
    smoothing: float
    logit_scale: float
    lse_square_scale: float
    ignore_index: int
    rank: int
    ranks: int


def _fake(logits: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty(logits.shape[:1], dtype=torch.float32) for _ in range(3))


def _fake_backward(dlosses: Tensor, logits: Tensor, *others: Any) -> Tensor | None:
    return new_result(logits, logits.dtype)


def _dlogits(ctx: Any, dlosses: Tensor) -> Tensor:
    logits, labels, lse = ctx.saved_tensors
    # With grad mode on, the gradient is about to be differentiated, which only the functional op can refuse.
    if not ctx.inplace_backward or torch.is_grad_enabled():
        return launch(_backward, dlosses, logits, labels, lse, *ctx.settings)
    launch(_backward_in_place, dlosses, logits, labels, lse, *ctx.settings, writes=(logits,))
    return logits.detach()


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, keyset: torch.DispatchKeySet, logits: Tensor, labels: Tensor, *others: Any) -> tuple:
        _, *ctx.settings, ctx.inplace_backward = others
        if Settings(*ctx.settings).ranks > 1:
            raise RuntimeError("one rank's share of the losses has no gradient; call cross_entropy_loss")
        losses, z_losses, lse = redispatch_in_function(cross_entropy, keyset, logits, labels, *others)
        ctx.save_for_backward(logits, labels, lse)
        ctx.mark_non_differentiable(z_losses, lse)
        ctx.set_materialize_grads(False)
        return losses, z_losses, lse

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        return None, None if dlosses is None else _dlogits(ctx, dlosses), *[None] * 9


class ParallelCrossEntropy(torch.autograd.Function):
    """Each rank has an equal share of the classes. They exchange two floats a row, in the forward pass only."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        known_lse: Tensor | None,
        settings: Settings,
        inplace_backward: bool,
        group: Any,
    ) -> tuple[Tensor, Tensor]:
        share, _, lse = cross_entropy(logits, labels, known_lse, *settings, False)
        gathered = lse.new_empty(2 * settings.ranks, len(lse))
        dist.all_gather_into_tensor(gathered, torch.stack((share, lse)), group=group)
        lse, ignored = gathered[1::2].logsumexp(0), labels == settings.ignore_index
        z_losses = (settings.lse_square_scale * lse.square()).masked_fill(ignored, 0.0)
        ctx.settings, ctx.inplace_backward = settings, inplace_backward
        ctx.save_for_backward(logits, labels, lse)
        ctx.mark_non_differentiable(z_losses)
        return (gathered[::2].sum(0) + lse + z_losses).masked_fill(ignored, 0.0), z_losses

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return _dlogits(ctx, dlosses), None, None, None, None, None


register(cross_entropy, _fake)
register_autograd(cross_entropy, CrossEntropy, lambda *arguments: arguments)
register_backward(_backward, _fake_backward)
torch.library.register_fake(_backward_in_place, lambda *arguments: None, lib=registry)
