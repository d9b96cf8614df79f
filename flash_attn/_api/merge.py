"""Joins the results of attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flash_attn._dispatch.fused.merge import MAX_PARTS, merge
from flash_attn._dispatch.ops import launch


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The (out, lse) of attention over the union of several disjoint key sets, from those of each. Differentiable.

    Args:
        outs: each (batch, length, heads, size), or (tokens, heads, size). The result has the first one's dtype.
        lses: each (batch, heads, length), or (heads, tokens). Either infinity marks a row that saw no key.
    """
    if len(outs) == 0 or len(outs) != len(lses):
        raise RuntimeError(f"outs and lses must have the same length, at least 1, but have {len(outs)} and {len(lses)}")
    outs, lses, dtype = list(outs), [lse.float() for lse in lses], outs[0].dtype
    while len(outs) > MAX_PARTS:
        out, lse = launch(merge, outs[:MAX_PARTS], lses[:MAX_PARTS], torch.float32)
        outs, lses = [out, *outs[MAX_PARTS:]], [lse, *lses[MAX_PARTS:]]
    return launch(merge, outs, lses, dtype)
