"""Activation functions and their derivatives, each in one pass that computes in fp32. Arguments broadcast."""

import torch
from torch import Tensor

from flash_attn._dispatch.fused.activation import activation, activation_backward
from flash_attn._dispatch.ops import launch


def _broadcast(**named: Tensor) -> tuple[Tensor, ...]:
    first, *others = tensors = tuple(named.values())
    if all(other.shape == first.shape for other in others):
        return tensors
    try:
        return torch.broadcast_tensors(*tensors)
    except RuntimeError:
        shapes = ", ".join(f"{name} has shape {tuple(tensor.shape)}" for name, tensor in named.items())
        raise RuntimeError(f"flash_attn: {shapes}; they must broadcast together") from None


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """silu(x) * y."""
    return launch(activation, "swiglu", *_broadcast(x=x, y=y))


def swiglu_bwd(x: Tensor, y: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x and y, given that of swiglu(x, y)."""
    return launch(activation_backward, "swiglu", *_broadcast(g=g, x=x, y=y))


def gelu_fwd(x: Tensor) -> Tensor:
    """The tanh approximation of GELU."""
    return launch(activation, "gelu", x, None)


def gelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    """The gradient of x, given that of gelu_fwd(x)."""
    return launch(activation_backward, "gelu", *_broadcast(g=g, x=x), None)[0]


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    """gelu_fwd(y + bias), in y's dtype."""
    return launch(activation, "gelu", *_broadcast(y=y, bias=bias))


def bias_gelu_back(g: Tensor, y: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of y, (rows, width), and of bias, (width,), given that of bias_gelu(y, bias)."""
    dy = launch(activation_backward, "gelu", *_broadcast(g=g, y=y, bias=bias))[0]
    return dy, dy.sum(0, dtype=torch.promote_types(dy.dtype, bias.dtype)).to(bias.dtype)


def relu_bwd(g: Tensor, x: Tensor) -> Tensor:
    """g where x is not negative, and 0 elsewhere."""
    return launch(activation_backward, "relu", *_broadcast(g=g, x=x), None)[0]


def sqrelu_fwd(x: Tensor) -> Tensor:
    """relu(x) ** 2."""
    return launch(activation, "sqrelu", x, None)


def sqrelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    """The gradient of x, given that of sqrelu_fwd(x)."""
    return launch(activation_backward, "sqrelu", *_broadcast(g=g, x=x), None)[0]


# Upstream has a plain and a differentiable form of each function. Here one serves as both.
swiglu_fwd, fast_gelu_impl, bias_gelu_impl = swiglu, gelu_fwd, bias_gelu


class SwiGLUFunction:
    apply = staticmethod(swiglu)


class FastGeLUFunction:
    apply = staticmethod(gelu_fwd)


class GeLUFunction:
    apply = staticmethod(bias_gelu)
