"""Results that have no gradient. The error waits for the backward pass, so that inference needs no no_grad()."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.library import registry
from flash_attn._dispatch.ops import redispatch_in_function, register_autograd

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


class _RefusedOp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reason: str, op: Any, keyset: torch.DispatchKeySet, *arguments: Any) -> Any:
        ctx.reason = reason
        ctx.shapes = [x.shape if isinstance(x, Tensor) and x.is_floating_point() else None for x in arguments]
        return redispatch_in_function(op, keyset, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        (failure,) = refuse_gradients(gradient, [torch.Size()], ctx.reason)
        return None, None, None, *[None if shape is None else failure.expand(shape) for shape in ctx.shapes]


def register_no_gradient(op: Any, reason: str) -> None:
    """Makes every derivative through an op raise: `reason` in reverse mode."""
    register_autograd(op, _RefusedOp, lambda keyset, *arguments: (reason, op, keyset, *arguments))


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(reason: str, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.reason, ctx.shapes = inputs[0], [tensor.shape for tensor in inputs[2:]]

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
