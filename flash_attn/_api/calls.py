"""What the training functions share: from upstream's arguments to an op call, and back to upstream's results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flash_attn._api.dropout_mask import dropout_mask, sized_for_mask
from flash_attn._dispatch.arguments import Length, Window, autocast, autocast_mask, draw_seed, read_options, unpack
from flash_attn._dispatch.autograd import attend
from flash_attn._dispatch.options import Options
from flash_attn._dispatch.shortcut import PlainOptions, attend_plainly, is_open, plain_options
from flash_attn._reference import backend as reference_backend

Ragged = tuple[Tensor, Tensor, Length, Length]  # cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k


def make_options(
    inputs: Sequence[Tensor],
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
    """From upstream's arguments in their order, and any `others` under the option table's names."""
    q, dropout = inputs[0], dropout_p is not None and dropout_p > 0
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
        options = autocast_mask(options, inputs[0])
    out, lse = attend(inputs, options)
    if not return_attn_probs:
        return out
    q, k, _ = unpack(inputs)
    return out, lse, dropout_mask(q, k, options)


# The options of recent calls that took the shortcut, by those calls' arguments: a model repeats a few.
_recent: dict[tuple, PlainOptions] = {}
_MOST_RECENT = 256
_RAGGED = Tensor, Tensor, int, int
_REFERENCE = reference_backend.requested()


def _only_numbers(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_only_numbers, value))
    return value is None or type(value) in (bool, int, float, str)


def _remember(key: tuple, inputs: Sequence[Tensor], tail: tuple, others: dict[str, Any]) -> PlainOptions | None:
    # Dropout would draw a seed here, and a descale would make a tensor.
    if _REFERENCE or tail[0] or not _only_numbers(key) or any(others.get(f"{x}_descale") is not None for x in "qkv"):
        return None
    plain = plain_options(make_options(inputs, None, *tail, **others))
    if plain is not None:
        if len(_recent) >= _MOST_RECENT:
            _recent.clear()
        _recent[key] = plain
    return plain


def call(inputs: Sequence[Tensor], ragged: Ragged | None, tail: tuple, **others: Any) -> Any:
    """A training function's results. `tail` is upstream's arguments from dropout_p to return_attn_probs."""
    if is_open() and len(inputs) == 3 and not tail[-1] and (ragged is None or tuple(map(type, ragged)) == _RAGGED):
        key = tail, *others.items()
        try:
            plain = _recent.get(key)
        except TypeError:  # A list as window_size.
            plain = None
        plain = plain or _remember(key, inputs, tail, others)
        q, k, v = inputs
        if plain is not None and type(q) is type(k) is type(v) is Tensor:
            if torch._C._is_any_autocast_enabled():
                q, k, v = autocast(q, k, v)
            return attend_plainly(q, k, v, plain, ragged or ())
    return run(inputs, make_options(inputs, ragged, *tail, **others), tail[-1])
