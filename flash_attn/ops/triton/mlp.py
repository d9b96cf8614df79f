"""FusedMLP with a squared ReLU, under its older names."""

import torch
from torch import Tensor

from flash_attn.ops._linear import Device
from flash_attn.ops.fused_dense import FusedMLP, fused_mlp_func


def fused_dense_sqrelu_dense_function(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None, checkpoint_lvl: int = 0
) -> Tensor:
    return fused_mlp_func(x, weight1, weight2, bias1, bias2, "sqrelu", checkpoint_lvl=checkpoint_lvl)


class FusedDenseSqreluDenseFunc:
    apply = staticmethod(fused_dense_sqrelu_dense_function)


class FusedDenseSqreluDense(FusedMLP):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        checkpoint_lvl: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        widths = in_features, hidden_features, out_features
        super().__init__(*widths, bias1, bias2, "sqrelu", checkpoint_lvl=checkpoint_lvl, device=device, dtype=dtype)
