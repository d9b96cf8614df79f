"""The two halves of a hand-written backward pass through a linear layer and an activation, in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_attn.ops.activations import gelu_bwd, gelu_fwd, sqrelu_bwd, sqrelu_fwd

# Each activation, and the function from its output's gradient and its input to its input's gradient.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "id": (torch.clone, lambda gradient, _: gradient),
    "gelu": (F.gelu, torch.ops.aten.gelu_backward),
    "gelu_approx": (gelu_fwd, gelu_bwd),
    "squared_relu": (sqrelu_fwd, sqrelu_bwd),
}


def _passes(activation: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    if activation not in _ACTIVATIONS:
        raise RuntimeError(f"activation is {activation!r}; it must be one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[activation]


def triton_linear_act(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "id", save_act_input: bool = False
) -> Any:
    """activation(linear(x, weight, bias)), followed with save_act_input by what went into the activation."""
    forward, _ = _passes(activation)
    act_input = F.linear(x, weight, bias)
    if save_act_input:
        return forward(act_input), act_input
    return act_input if activation == "id" else forward(act_input)


def triton_dgrad_act(
    grad_output: Tensor, weight: Tensor, activation: str = "id", act_input: Tensor | None = None
) -> Tensor:
    """The gradient of act_input in linear(activation(act_input), weight)."""
    _, backward = _passes(activation)
    if act_input is None and activation != "id":
        raise RuntimeError(f"act_input is None; activation {activation!r} needs it")
    gradient = grad_output @ weight
    return gradient if act_input is None else backward(gradient, act_input.reshape(gradient.shape))
