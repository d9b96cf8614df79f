"""Index tensors for a batch in which vmap's samples lie one after another.

Each sample's indices are first bounded as the kernels would bound them, so that none reaches into another sample.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def _starts(like: Tensor, step: int) -> Tensor:
    return torch.arange(len(like), dtype=like.dtype, device=like.device).view(-1, *[1] * (like.dim() - 1)) * step


def pool_indices(indices: Tensor, entries: int) -> Tensor:
    """Page numbers or cache entries, (samples, ...), for the samples' pools end to end."""
    return indices.clamp(0, entries - 1) + _starts(indices, entries)


def with_gap(per_sequence: Tensor) -> Tensor:
    """(samples, batch, ...) with a row of zeros for the sequence that `ragged_options` adds to each sample."""
    return pad(per_sequence, [0, 0] * (per_sequence.dim() - 2) + [0, 1])


def ragged_options(given: dict[str, Any], rows_q: int, rows_k: int | None) -> dict[str, Tensor]:
    """Joins the samples' boundaries, (samples, batch + 1). rows_k is None for paged keys.

    The rows between one sample's last boundary and the next one's first become a sequence that uses no keys.
    """

    def joined(boundaries: Tensor, rows: int) -> Tensor:
        return pad((boundaries + _starts(boundaries, rows)).flatten(), (0, 1), value=len(boundaries) * rows)

    def ordered(boundaries: Tensor, rows: int | None) -> Tensor:
        return boundaries.clamp(0, rows).cummax(1).values

    options = {"cu_seqlens_q": joined(ordered(given["cu_seqlens_q"], rows_q), rows_q)}
    if (boundaries := given["cu_seqlens_k"]) is not None:
        boundaries = ordered(boundaries, rows_k)
        options["cu_seqlens_k"] = joined(boundaries, rows_k or 0)
        if given["seqused_k"] is None:
            options["seqused_k"] = with_gap(boundaries.diff()).flatten()
    return options
