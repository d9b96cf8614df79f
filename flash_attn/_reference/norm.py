"""The norms in plain PyTorch, under the names and with the roundings that upstream's tests expect."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def _norm_ref(
    rms: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    zero_centered_weight: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
) -> Any:
    """Each step rounds to its inputs' dtype, or to fp32 with `upcast`. Given masks replace dropout's own draws."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.float() if upcast else tensor

    def dropped(addend: Tensor, mask: Tensor | None) -> Tensor:
        return F.dropout(addend, dropout_p) if mask is None or dropout_p == 0 else addend * mask / (1 - dropout_p)

    total = dropped(cast(x) if rowscale is None else cast(x) * rowscale[..., None], dropout_mask)
    if x1 is not None:
        total = total + dropped(cast(x1), dropout_mask1)
    if residual is not None:
        total = (total + residual).to(total.dtype)

    def normalised(weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = cast(weight) + zero_centered_weight
        if not rms:
            bias = None if bias is None else cast(bias)
            return F.layer_norm(total.to(weight.dtype), weight.shape, weight, bias, eps).to(x.dtype)
        scaled = total * (total.square().mean(-1, keepdim=True) + eps).sqrt().reciprocal() * weight
        return (scaled if bias is None else scaled + bias).to(x.dtype)

    results = [normalised(weight, bias)] + ([] if weight1 is None else [normalised(weight1, bias1)])
    return results[0] if weight1 is None and not prenorm else tuple(results + [total] * prenorm)


layer_norm_ref, rms_norm_ref = partial(_norm_ref, False), partial(_norm_ref, True)
