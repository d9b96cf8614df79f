"""S_dmask, from an op that replays dropout's draws. It takes memory for every score, and is meant for tests."""

from typing import Any

import torch
from torch import Tensor

from flash_attn._dispatch.arguments import Length
from flash_attn._dispatch.fake import out_dtype
from flash_attn._dispatch.library import build_info, registry
from flash_attn._dispatch.options import Options, schema
from flash_attn._reference import backend as reference
from flash_attn._reference.attention import Attention

registry.define(f"_dropout_mask(Tensor q, Tensor k, {schema()}) -> Tensor")


def round_multiple(x: int, m: int) -> int:
    return (x + m - 1) // m * m


@torch.library.register_fake("flash_attn::_dropout_mask", lib=registry)
def empty_mask(q: Tensor, k: Tensor, *arguments: Any) -> Tensor:
    options = Options(*arguments)
    if options.cu_seqlens_q is None:
        batch, rows, columns = q.shape[0], q.shape[1], k.shape[1]
    else:
        batch, rows, columns = options.cu_seqlens_q.shape[0] - 1, options.max_seqlen_q, options.max_seqlen_k
    shape = batch, q.shape[-2], round_multiple(rows, 128), round_multiple(columns, 128)
    return q.new_empty(shape, dtype=out_dtype(q))


@torch.library.impl("flash_attn::_dropout_mask", "CompositeExplicitAutograd", lib=registry)
def _signed_probabilities(q: Tensor, k: Tensor, *arguments: Any) -> Tensor:
    """exp(score - the row's largest), negated where dropped, and 0 where masked."""
    mask, options = empty_mask(q, k, *arguments), Options(*arguments)
    if options.cu_seqlens_q is not None:
        queries, used = _longest(options.cu_seqlens_q), options.seqused_k
        keys = _longest(options.cu_seqlens_k) if used is None else max(used.tolist(), default=0)
        if queries > mask.shape[2] or keys > mask.shape[3]:
            raise RuntimeError(
                f"S_dmask is sized by max_seqlen_q and max_seqlen_k, which are too small for {queries} queries "
                f"and {keys} keys"
            )
    if (q.is_cuda or build_info().emulated) and mask.element_size() == 2 and not reference.requested():
        torch.ops.flash_attn._dropout_mask_into.default(q, k, k, mask, *options)
    else:
        _fill_in_pytorch(mask, Attention.from_arguments(q=q, k=k, v=k, **options._asdict()))
    return mask


def _longest(cu_seqlens: Tensor) -> int:
    return max(cu_seqlens.cummax(0).values.diff().tolist(), default=0)


def _fill_in_pytorch(mask: Tensor, call: Attention) -> None:
    mask.zero_()
    # A dropped score that rounded to -0 would read as kept.
    smallest = torch.finfo(mask.dtype).tiny * (torch.finfo(mask.dtype).eps if mask.dtype == torch.float16 else 1)
    for sequence in call.sequences():
        queries, keys, _ = call.operands(sequence)
        for rows, scores, _, dropout in call.steps(sequence, queries, keys):
            size = torch.exp(scores - scores.amax(-1, keepdim=True)).clamp_(min=smallest)
            signed = torch.where(dropout > 0, size, -size).masked_fill_(scores == -torch.inf, 0.0)
            mask[sequence.index, :, rows, : keys.shape[1]] = signed


def sized_for_mask(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Length, max_seqlen_k: Length
) -> tuple[Tensor, Tensor, int, int]:
    """A ragged batch with its longest lengths on the host, where they size S_dmask."""

    def longest(cu_seqlens: Tensor, stated: Length) -> int:
        return _longest(cu_seqlens) if stated is None else int(stated)

    return cu_seqlens_q, cu_seqlens_k, longest(cu_seqlens_q, max_seqlen_q), longest(cu_seqlens_k, max_seqlen_k)


def dropout_mask(q: Tensor, k: Tensor, options: Options) -> Tensor:
    """Upstream's third result: empty without dropout."""
    if not options.dropout_p > 0:
        return q.new_empty(0, dtype=out_dtype(q))
    with torch.no_grad():
        return torch.ops.flash_attn._dropout_mask.default(q, k, *options)
