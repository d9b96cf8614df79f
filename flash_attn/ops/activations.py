"""Activation functions and their derivatives, computed in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return (F.silu(x.float()) * y).to(torch.result_type(x, y))


def gelu_fwd(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    return gelu_fwd(y.float() + bias).to(y.dtype)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return x.relu().square()


def gelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return torch.ops.aten.gelu_backward(g, x, approximate="tanh").to(x.dtype)


def relu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return g.masked_fill(x < 0, 0).to(x.dtype)


def sqrelu_bwd(g: Tensor, x: Tensor) -> Tensor:
    return (2 * g * x.relu()).to(x.dtype)


bias_gelu_impl, fast_gelu_impl, swiglu_fwd = bias_gelu, gelu_fwd, swiglu
