"""Results that have no gradient. The error waits for the backward pass, so that inference needs no no_grad()."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.library import registry

registry.define("_refuse_gradient(Tensor gradient, str reason) -> Tensor")


# An op, so that a compiled backward pass raises when it runs and not when it is traced.
@torch.library.impl("flash_attn::_refuse_gradient", "CompositeExplicitAutograd", lib=registry)
def _raise(gradient: Tensor, reason: str) -> Tensor:
    raise RuntimeError(reason)


@torch.library.register_fake("flash_attn::_refuse_gradient", lib=registry)
def _scalar(gradient: Tensor, reason: str) -> Tensor:
    return gradient.new_empty(())


def refuse_gradients(gradient: Tensor, shapes: list[torch.Size], reason: str) -> list[Tensor]:
    """Raises; when traced, gives stand-ins of these shapes that will."""
    failure = torch.ops.flash_attn._refuse_gradient.default(gradient, reason)
    return [failure.expand(shape) for shape in shapes]


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.reason, ctx.shapes = reason, [tensor.shape for tensor in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *refuse_gradients(gradient, ctx.shapes, ctx.reason)


def without_gradient(reason: str, compute: Callable[..., tuple[Tensor, ...]], *arguments: Any) -> tuple[Tensor, ...]:
    """compute(*arguments), whose results raise `reason` if a gradient is asked of them."""
    if not torch.is_grad_enabled():
        return compute(*arguments)
    if not torch.compiler.is_compiling() and not torch._C._any_requires_grad(*arguments):
        return compute(*arguments)
    tracked = [argument for argument in arguments if isinstance(argument, Tensor) and argument.requires_grad]
    if not tracked:
        return compute(*arguments)
    with torch.no_grad():
        results = compute(*arguments)
    return tuple(_Refusal.apply(reason, result, *tracked) for result in results)
