"""Rotary embedding without autograd. The module keeps upstream's name, but runs this package's own kernel."""

import torch
from torch import Tensor

from flash_attn._dispatch.ops import launch


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates the first 2 * cos.shape[1] channels of each head by the angles of its token's position.

    Args:
        x: (batch, length, heads, size), or (tokens, heads, size) with cu_seqlens.
        cos, sin: (positions, rotary_dim / 2).
        seqlen_offsets: the position of each sequence's first token: an int, or (batch,).
        max_seqlen: with cu_seqlens, the longest length. The tables are checked against it.
        interleaved: pairs channels (2n, 2n + 1) instead of (n, n + rotary_dim / 2).
        conjugate: rotates the other way.
    """
    offset, offsets = (0, seqlen_offsets.int()) if isinstance(seqlen_offsets, Tensor) else (seqlen_offsets, None)
    longest = x.shape[1] if x.dim() == 4 else max_seqlen
    if longest is not None and not isinstance(longest, Tensor) and not 0 <= offset <= cos.shape[0] - longest:
        raise RuntimeError(f"cos has {cos.shape[0]} positions; the tokens need {offset} to {offset + longest - 1}")
    # Inside a client's Function, that Function tells autograd: it would refuse the other parts of a changed tensor.
    silent = torch.compiler.is_compiling() or (not torch.is_grad_enabled() and x.requires_grad and x._is_view())
    with torch.no_grad():
        result = x if inplace else x.clone()
        arguments = result, cos, sin, offset, offsets, cu_seqlens, interleaved, conjugate
        launch(torch.ops.flash_attn._rotary_.default, *arguments, writes=(x,) if inplace and not silent else ())
    return result
