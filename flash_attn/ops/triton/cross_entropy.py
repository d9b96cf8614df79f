"""Fused cross-entropy. The module keeps upstream's name; it needs no Triton."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flash_attn._dispatch.fused.cross_entropy import ParallelCrossEntropy, Settings, cross_entropy
from flash_attn._dispatch.ops import launch


def _may_be_overwritten(logits: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    # The slices of a tensor share one version counter, so writing to one would make autograd refuse all the others.
    return logits.is_contiguous() and (logits._base is None or logits._base.numel() == logits.numel())


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each row's fp32 loss, and the part of it that is the z-loss, lse_square_scale * lse ** 2, without gradient.

    Args:
        logits: (rows, classes), multiplied by logit_scale before use.
        labels: (rows,). Rows labelled ignore_index have a loss of 0.
        precomputed_lse: logits.logsumexp(1), which saves a pass when logit_scale is 1 and nothing is smoothed.
        inplace_backward: the gradient may overwrite the logits, which saves memory.
        process_group: its ranks hold equal, consecutive shares of the classes.
    """
    if labels.is_floating_point():
        raise RuntimeError(f"labels has dtype {labels.dtype}; it must be an integer type")
    tensors = logits, labels.long(), None if precomputed_lse is None else precomputed_lse.detach().float()
    share = (0, 1) if process_group is None else (dist.get_rank(process_group), dist.get_world_size(process_group))
    settings = Settings(label_smoothing, logit_scale, lse_square_scale, ignore_index, *share)
    inplace_backward = inplace_backward and _may_be_overwritten(logits)
    if settings.ranks > 1:
        return ParallelCrossEntropy.apply(*tensors, settings, inplace_backward, process_group)
    return launch(cross_entropy, *tensors, *settings, inplace_backward)[:2]


class CrossEntropyLoss:
    """Upstream's autograd Function. The module of this name is in flash_attn.losses.cross_entropy."""

    apply = staticmethod(cross_entropy_loss)
