"""Between padded (batch, length, ...) tensors and the (tokens, ...) ones that the varlen functions take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def __getattr__(name: str) -> Any:
    # Clients import einops' functions from here. Nothing else needs einops.
    if name in ("rearrange", "repeat"):
        import einops

        return getattr(einops, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros of `first_axis_dim` rows, with `values` in the rows `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


class IndexFirstAxis:
    """For clients that call upstream's autograd classes directly, like the next two."""

    apply = staticmethod(index_first_axis)


class IndexPutFirstAxis:
    apply = staticmethod(index_put_first_axis)


class IndexFirstAxisResidual:
    apply = staticmethod(index_first_axis_residual)


def _select(hidden_states: Tensor, selected: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if selected.shape != hidden_states.shape[:2]:
        raise RuntimeError(
            f"the mask has shape {tuple(selected.shape)}; it must be {tuple(hidden_states.shape[:2])}, "
            "the batch and length of hidden_states"
        )
    indices = selected.flatten().nonzero()[:, 0]
    cu_seqlens = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens that either (batch, length) mask selects.

    Returns:
        The tokens, their indices in the flattened batch, cu_seqlens, the longest length, and how many tokens of each
        sequence `attention_mask` selects.
    """
    used = attention_mask.bool()
    selected = used if unused_mask is None else used | unused_mask.bool()
    return *_select(hidden_states, selected, selected.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that each hold several sequences: [2, 3, 0, 0, 0, 0] says two tokens, three tokens, one of padding.

    Returns:
        The tokens, their indices in the flattened batch, cu_seqlens and the longest length.
    """
    lengths = attention_mask_in_length
    selected = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _select(hidden_states, selected, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of unpad_input, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
