"""RMS normalisation after dropout and a residual addition. ops._norms describes the arguments and the results."""

from functools import partial

import torch
from torch import Tensor

from flash_attn.ops import _norms
from flash_attn.ops.triton import layer_norm

dropout_add_rms_norm = partial(_norms.dropout_add_norm, True)
dropout_add_rms_norm_subset = partial(_norms.dropout_add_norm_subset, True)
dropout_add_rms_norm_parallel_residual = partial(_norms.dropout_add_norm_parallel_residual, True)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return dropout_add_rms_norm(x, None, weight, None, 0.0, epsilon)


class RMSNorm(layer_norm.RMSNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


class DropoutAddRMSNorm(_norms.DropoutAddNorm):
    _rms = True
