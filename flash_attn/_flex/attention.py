"""flex_attention behind its signature: it checks the arguments, traces the functions and calls the ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn.attention.flex_attention import AuxOutput, BlockMask, noop_mask

from flash_attn._dispatch.arguments import autocast
from flash_attn._dispatch.autograd import attend
from flash_attn._dispatch.fake import empty_lse, empty_out
from flash_attn._dispatch.no_gradient import without_gradient
from flash_attn._flex import capture
from flash_attn._flex.blocks import block_options
from flash_attn._flex.mask import from_function
from flash_attn._flex.ops import Flex, attend_with_functions
from flash_attn._flex.program import NO_FUNCTION

_WHOLE_SEQUENCE = 1 << 30  # The block size with which PyTorch says that there is no mask.
# The LSE of scores times this, divided by it, is their maximum to within log(keys that tie for it) / 2^16.
_SHARPENING = 65536.0


def attend_flexibly(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None,
    block_mask: BlockMask | None,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: Any,
) -> Any:
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; use return_aux=AuxRequest(lse=True)")
    _check_inputs(query, key, value, enable_gqa)
    q, k, v = (x.transpose(1, 2) for x in autocast(query, key, value))
    if k.shape[0] != q.shape[0]:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    if block_mask is not None and min(block_mask.BLOCK_SIZE) >= _WHOLE_SEQUENCE:
        block_mask = None
    scale = None if scale is None else float(scale)
    out, lse = _attend(q, k, v, score_mod, block_mask, scale)
    out = out.transpose(1, 2)
    if return_aux is None:
        return (out, lse) if return_lse else out
    maxima = _max_scores(q, k, v, score_mod, block_mask, scale) if return_aux.max_scores else None
    return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=maxima)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    if query.is_nested or key.is_nested or value.is_nested:
        raise NotImplementedError("flex_attention takes no nested tensors; pack them, and mask the documents")
    if not query.dim() == key.dim() == value.dim() == 4:
        problem = "they must be (batch, heads, length, head size)"
    elif key.shape[:3] != value.shape[:3] or query.shape[3] != key.shape[3]:
        problem = "key must have query's head size, and value's other sizes"
    elif key.shape[0] != query.shape[0] and key.shape[0] != 1:
        problem = "key's batch size must be query's, or 1"
    elif key.shape[1] != query.shape[1] and not enable_gqa:
        problem = "their numbers of heads must be equal, unless enable_gqa is set"
    else:
        return
    raise ValueError(f"query, key and value have shapes {query.shape}, {key.shape} and {value.shape}; {problem}")


def _lists_of(block_mask: BlockMask, q: Tensor, k: Tensor) -> list[Tensor]:
    batch, seqlen_q, heads, _ = q.shape
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]  # type: ignore[list-item]
    fits = block_mask.seq_lengths[0] == seqlen_q and block_mask.seq_lengths[1] == k.shape[1]
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        sizes = (1, 1, *counts.shape)
        fits = fits and counts.shape == indices.shape[:-1] and len(sizes) <= 5
        fits = fits and (sizes[-3] == 1 or sizes[-3] == batch) and (sizes[-2] == 1 or sizes[-2] == heads)
        fits = fits and sizes[-1] * block_mask.BLOCK_SIZE[0] >= seqlen_q
    if not fits:
        raise ValueError(
            f"block_mask has shape {block_mask.shape} and lists of shape {lists[1].shape}, which do not broadcast to "
            f"the scores' {(batch, heads, seqlen_q, k.shape[1])}"
        )
    for tensor in lists:
        if tensor.device != q.device or tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"block_mask's lists are {tensor.dtype} on {tensor.device}; they must be int32 on {q.device}"
            )
    return lists


def _attend(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: BlockMask | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    lists = [] if block_mask is None else _lists_of(block_mask, q, k)
    block_size = [] if block_mask is None else list(block_mask.BLOCK_SIZE)
    mask_mod = None if block_mask is None or block_mask.mask_mod is noop_mask else block_mask.mask_mod
    score = None if score_mod is None else capture.call("score_mod", score_mod, q)
    # How many blocks are partial depends on the data, so a traced call leaves them to the op.
    if torch.compiler.is_compiling() or q.is_meta or (type(q) is not Tensor and is_fake(q)):
        mask = None if mask_mod is None else capture.call("mask_mod", mask_mod, q)
        return _attend_traced(q, k, v, scale, lists, block_size, mask, score)
    if lists:
        lists = list(block_options(lists, block_size, mask_mod and from_function(mask_mod, q), q, k))
    if score is None:
        return attend((q, k, v), Flex(scale, lists, [], *NO_FUNCTION, *NO_FUNCTION).options(q, k))
    return _attend_traced(q, k, v, scale, lists, [], None, score)


@torch.compiler.allow_in_graph
def _attend_traced(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    blocks: Sequence[Tensor],
    block_size: Sequence[int],
    mask: capture.Call | None,
    score: capture.Call | None,
) -> tuple[Tensor, Tensor]:
    if capture.only_shapes_matter():
        inputs = [q, k, v, score[1]] if score and isinstance(score[1], Tensor) else [q, k, v]
        tracked = sum(tensor.sum() for tensor in inputs)  # The results require a gradient if any of these does.
        return empty_out(q, v).copy_(tracked), empty_lse(q).copy_(tracked)  # type: ignore[arg-type]
    mask_closure = capture.closure_of(mask) if mask else NO_FUNCTION
    score_closure = capture.closure_of(score, (q, k, v)) if score else NO_FUNCTION
    flex = Flex(scale, list(blocks), list(map(int, block_size)), *mask_closure, *score_closure)
    return attend_with_functions(q, k, v, flex)


def _max_scores(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: BlockMask | None, scale: float | None
) -> Tensor:
    """No kernel keeps a row's true maximum, so this takes a second forward pass."""

    def sharpened(*arguments: Tensor) -> Tensor:
        return score_mod(*arguments) * _SHARPENING

    def compute(q: Tensor, k: Tensor) -> tuple[Tensor]:
        own_scale = scale if score_mod else (q.shape[-1] ** -0.5 if scale is None else scale) * _SHARPENING
        with torch.no_grad():
            return (_attend(q, k, v, sharpened if score_mod else None, block_mask, own_scale)[1] / _SHARPENING,)

    return without_gradient("max_scores has no gradient", compute, q, k)[0]
