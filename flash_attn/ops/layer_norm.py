"""Layer normalisation after dropout and a residual addition. ops._norms describes the arguments and the results."""

from functools import partial
from typing import Any

from torch import Tensor

from flash_attn.ops._norms import (
    DropoutAddNorm,
    dropout_add_norm,
    dropout_add_norm_parallel_residual,
    dropout_add_norm_subset,
)

dropout_add_layer_norm = partial(dropout_add_norm, False)
dropout_add_layer_norm_subset = partial(dropout_add_norm_subset, False)
dropout_add_layer_norm_parallel_residual = partial(dropout_add_norm_parallel_residual, False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return dropout_add_layer_norm(x, None, weight, bias, 0.0, epsilon)


class DropoutAddLayerNorm(DropoutAddNorm):
    _rms = False


# For clients that call upstream's autograd classes directly. Each apply() may end with four flags.


def _flags(residual_in_fp32: bool = False, prenorm: bool = False, rms: bool = False, mask: bool = False) -> Any:
    return rms, (prenorm, residual_in_fp32, mask)


class DropoutAddLayerNormFn:
    @staticmethod
    def apply(*arguments: Any) -> Any:
        """x0, residual, weight, bias, rowscale, layerscale, dropout_p, epsilon, and the flags."""
        rms, flags = _flags(*arguments[8:])
        return dropout_add_norm(rms, *arguments[:4], *arguments[6:8], *arguments[4:6], *flags)


class DropoutAddLayerNormSubsetFn:
    @staticmethod
    def apply(*arguments: Any) -> Any:
        """As above, with layerscale and both subsets before dropout_p; rowscale_const and out_numrows after epsilon."""
        rms, flags = _flags(*arguments[11:])
        return dropout_add_norm_subset(rms, *arguments[:4], *arguments[7:9], *arguments[4:7], *arguments[9:11], *flags)


class DropoutAddLayerNormParallelResidualFn:
    @staticmethod
    def apply(*arguments: Any) -> Any:
        """The function's arguments up to epsilon, and the flags."""
        rms, flags = _flags(*arguments[9:])
        return dropout_add_norm_parallel_residual(rms, *arguments[:9], *flags)
