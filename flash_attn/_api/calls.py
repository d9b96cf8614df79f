"""What the training functions share: from upstream's arguments to an op call, and back to upstream's results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._api.dropout_mask import dropout_mask, sized_for_mask
from flash_attn._dispatch.arguments import Length, Window, autocast, draw_seed, read_options, unpack
from flash_attn._dispatch.autograd import attend
from flash_attn._dispatch.options import Options, given_tensors
from flash_attn._dispatch.shortcut import attend_for_out

Ragged = tuple[Tensor, Tensor, Length, Length]  # cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k


# The options of recent calls that had only numbers for them, by those calls' arguments: a model repeats a few.
_recent: dict[tuple, Options] = {}
_MOST_RECENT = 256
_NUMBERS = (type(None), bool, int, float, str)


def _only_numbers(value: Any) -> bool:
    return all(map(_only_numbers, value)) if type(value) is tuple else type(value) in _NUMBERS


def make_options(inputs: Sequence[Tensor], ragged: Ragged | None, *tail: Any, **others: Any) -> Options:
    """From upstream's arguments, dropout_p to return_attn_probs, and any `others` under the option table's names."""
    if ragged is not None or torch.compiler.is_compiling():
        return _read(inputs[0], ragged, *tail, **others)
    key = tail, *others.items()
    try:
        return _recent[key]
    except (KeyError, TypeError):  # The second is for a list as window_size.
        pass
    options = _read(inputs[0], None, *tail, **others)
    if _only_numbers(key) and not given_tensors(options):
        if len(_recent) >= _MOST_RECENT:
            _recent.clear()
        _recent[key] = options
    return options


def _read(
    q: Tensor,
    ragged: Ragged | None,
    dropout_p: float | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    **others: Any,
) -> Options:
    dropout = dropout_p is not None and dropout_p > 0
    if ragged is not None:
        ragged = sized_for_mask(*ragged) if dropout and return_attn_probs else ragged
        others["cu_seqlens_q"], others["cu_seqlens_k"], others["max_seqlen_q"], others["max_seqlen_k"] = ragged
    return read_options(
        q, window_size, softmax_scale=softmax_scale, causal=causal, softcap=softcap, alibi_slopes=alibi_slopes,
        dropout_p=dropout_p, rng_state=draw_seed(q.device) if dropout else None, deterministic=deterministic, **others,
    )  # fmt: skip


def run(inputs: Sequence[Tensor], options: Options, return_attn_probs: bool) -> Any:
    """`inputs` are (q, k, v), (q, kv) or (qkv,). Returns out, or (out, lse, S_dmask)."""
    if type(inputs[0]) is not Tensor and hasattr(inputs[0], "device_mesh"):
        from flash_attn._dispatch.dtensor import run_on_shards  # torch.distributed.tensor is slow to import.

        return run_on_shards(run, inputs, options, return_attn_probs)
    if torch.compiler.is_compiling() or torch._C._is_any_autocast_enabled():
        inputs = autocast(*inputs)
    if not return_attn_probs:
        return attend_for_out(inputs, options)
    out, lse = attend(inputs, options)
    q, k, _ = unpack(inputs)
    return out, lse, dropout_mask(q, k, options)
