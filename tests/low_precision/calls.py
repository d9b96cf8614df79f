"""A case's tensors as the arguments of the public inference calls."""

import torch

import flash_attn
from tests.support.memory import poisoned_allocations

DESCALES = ("q_descale", "k_descale", "v_descale")


def _on_device(backend, inputs):
    """(q, k, v, block_table, the ops' options). Skips if the back end cannot run the case."""
    backend.require_case(inputs.case)
    return *(x if x is None else x.to(backend.device) for x in inputs.stored()), inputs.op_options(backend.device)


def _score_options(case, options):
    shared = {name: options.get(name) for name in ("softmax_scale", "causal", "softcap", "alibi_slopes", *DESCALES)}
    return shared | {"window_size": case.window, "attention_chunk": case.chunk}


def attend(backend, inputs):
    """(out, lse) of flash_attn_func or flash_attn_varlen_func."""
    case = inputs.case
    q, k, v, table, options = _on_device(backend, inputs)
    keywords = _score_options(case, options) | {"learnable_sink": options.get("sink"), "return_attn_probs": True}
    with poisoned_allocations():
        if not case.ragged:
            return flash_attn.flash_attn_func(q, k, v, **keywords)[:2]
        batch = (options[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"))
        return flash_attn.flash_attn_varlen_func(q, k, v, *batch, block_table=table, **keywords)[:2]


def kvcache_arguments(backend, inputs):
    """For a dense case with used_k."""
    backend.require_case(inputs.case.but(page_size=inputs.case.len_k))  # A cache needs the kernels that pages do.
    q, k, v, _, options = _on_device(backend, inputs)
    tensors = {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": options["seqused_k"]}
    return tensors | _score_options(inputs.case, options) | {"return_softmax_lse": True}


def unified_arguments(backend, inputs):
    """For a ragged case with pages."""
    case = inputs.case
    q, k, v, table, options = _on_device(backend, inputs)
    return _score_options(case, options) | {
        "q": q,
        "k": k,
        "v": v,
        "out": torch.full_like(inputs.dout, torch.nan, device=backend.device),
        **{name: options[name] for name in ("cu_seqlens_q", "max_seqlen_q", "max_seqlen_k")},
        "seqused_k": options["cu_seqlens_k"].diff(),
        "block_table": table,
        "sinks": options.get("sink"),
        "quantization": case.quantization,
    }


def unified(arguments, **changes):
    """A copy of unified_attention's output. Fails if a byte of the cache has changed."""
    arguments = arguments | changes
    before = {name: arguments[name].view(torch.uint8).clone() for name in "kv"}
    with poisoned_allocations():
        out = flash_attn.unified_attention(**arguments)
    for name, pool in before.items():
        assert torch.equal(arguments[name].view(torch.uint8), pool), f"the cache {name} has changed"
    return out.clone()
