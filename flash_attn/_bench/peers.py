"""One small adapter for each contender. An adapter raises on a case that its library cannot run."""

import importlib
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flash_attn
from flash_attn._bench.case import Case, Inputs

OURS = "ours"
FA3_MODULES = ("flash_attn_interface", "fa3_fwd_interface")  # The second is PyPI's build of its forward pass.


@dataclass(frozen=True)
class Call:
    run: Callable[[], torch.Tensor]
    heads_first: bool = False  # The result is (batch, heads, length, head_dim).
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # Entered outside the timed region.


Prepare = Callable[[Inputs], Call]


@dataclass(frozen=True)
class Peer:
    prepare: Prepare
    platforms: tuple[str, ...]
    modules: tuple[str, ...] = ("torch",)  # Any one of them will do.
    by_default: bool = True

    def is_present(self, platform: str) -> bool:
        return platform in self.platforms and _installed(self.modules) is not None


def _installed(modules: tuple[str, ...]) -> str | None:
    return next(filter(importlib.util.find_spec, modules), None)


def platform_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "hip" if torch.version.hip else "cuda"


def _allow_only(case: Case, *features: str) -> None:
    if lacking := [feature for feature in case.features() if feature not in features]:
        raise NotImplementedError(f"does not take {lacking[0]}")


def _flash_call(module: Any, inputs: Inputs, **options: Any) -> Call:
    """flash-attn's three entry points, whose common part FlashAttention-3 shares."""
    case, q, k, v = inputs.case, inputs.q, inputs.k, inputs.v
    options.update(inputs.descales(), causal=case.causal)
    if case.window:
        options["window_size"] = (case.window - 1, 0)
    options.update({name: getattr(case, name) for name in ("softcap", "deterministic") if getattr(case, name)})
    if case.decode:
        if case.page_size:
            k, v, options["block_table"] = inputs.paged()
        lengths = inputs.int32([case.seqlen_k] * case.batch)
        return Call(partial(module.flash_attn_with_kvcache, q, k, v, cache_seqlens=lengths, **options))
    if case.lengths:
        offsets, longest = inputs.int32(inputs.offsets), max(case.lengths)
        return Call(partial(module.flash_attn_varlen_func, q, k, v, offsets, offsets, longest, longest, **options))
    return Call(partial(module.flash_attn_func, q, k, v, **options))


def _quantized_call(inputs: Inputs) -> Call:
    case, operands = inputs.case, (inputs.q, inputs.k, inputs.v)
    _allow_only(case, case.precision)
    if refusal := case.plan(inputs.arch, inputs.dtype, inputs.backward).reason:
        raise NotImplementedError(refusal)
    if case.precision == "fp8":
        return Call(partial(flash_attn.flash_attn_fp8_func, *operands, causal=case.causal))
    qk_format = "int8" if case.precision == "sage" else "mxfp4"
    return Call(partial(flash_attn.sageattn, *operands, "NHD", case.causal, qk_format=qk_format))


def _ours(inputs: Inputs) -> Call:
    case = inputs.case
    options: dict[str, Any] = {}
    if case.alibi:
        options["alibi_slopes"] = inputs.slopes
    if case.dropout:
        options["dropout_p"] = case.dropout
    if case.quantization:
        return _quantized_call(inputs)
    return _flash_call(flash_attn, inputs, **options)


def flash_attention_3() -> Any:
    return importlib.import_module(_installed(FA3_MODULES) or FA3_MODULES[0])


def _flash_attention_3(inputs: Inputs) -> Call:
    _allow_only(inputs.case, "lengths", "window", "softcap", "deterministic", "fp8_inputs")
    return _flash_call(flash_attention_3(), inputs)


def _flash_attention_4(inputs: Inputs) -> Call:
    case, operands = inputs.case, (inputs.q, inputs.k, inputs.v)
    _allow_only(case, "lengths", "window", "softcap", "deterministic")
    module = importlib.import_module("flash_attn.cute")
    options: dict[str, Any] = {"causal": case.causal, "softcap": case.softcap, "deterministic": case.deterministic}
    options["window_size"] = (case.window - 1, 0) if case.window else (None, None)
    if not case.lengths:
        return Call(lambda: module.flash_attn_func(*operands, **options)[0])
    offsets, longest = inputs.int32(inputs.offsets), max(case.lengths)
    return Call(
        lambda: module.flash_attn_varlen_func(*operands, None, offsets, offsets, longest, longest, **options)[0]
    )


def _only_mla(inputs: Inputs) -> Call:
    raise NotImplementedError("takes only MLA")


def _aiter(inputs: Inputs) -> Call:
    _allow_only(inputs.case, "dropout")
    attend = importlib.import_module("aiter").flash_attn_func
    options = {"dropout_p": inputs.case.dropout, "causal": inputs.case.causal, "deterministic": False}
    # AITER differentiates only a call that returns the LSE.
    return Call(lambda: attend(inputs.q, inputs.k, inputs.v, return_lse=True, **options)[0])


def _heads_first(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return inputs.q.transpose(1, 2), inputs.k.transpose(1, 2), inputs.v.transpose(1, 2)


def _sdpa(backend: SDPBackend, inputs: Inputs) -> Call:
    case = inputs.case
    _allow_only(case, "dropout")
    causal = case.causal and case.seqlen_q > 1  # A single query sees every key.
    if causal and case.seqlen_q != case.seqlen_k:
        raise NotImplementedError("aligns the causal mask to the top left")
    attend = torch.nn.functional.scaled_dot_product_attention
    options: dict[str, Any] = {"dropout_p": case.dropout, "is_causal": causal, "enable_gqa": case.heads != case.heads_k}
    return Call(partial(attend, *_heads_first(inputs), **options), True, partial(sdpa_kernel, backend))


def _flex(inputs: Inputs) -> Call:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    case, slopes = inputs.case, inputs.slopes
    _allow_only(case, "window", "softcap", "alibi")
    shift, window, softcap = case.seqlen_k - case.seqlen_q, case.window or case.seqlen_k, case.softcap

    def is_visible(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query + shift) & (key > query + shift - window)

    def transform(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        return score if slopes is None else score - slopes[head] * (query + shift - key).abs()

    mask = None
    if case.causal:
        mask = create_block_mask(is_visible, None, None, case.seqlen_q, case.seqlen_k, device=inputs.q.device)
    torch.compiler.reset()  # Past its limit on recompilations, torch would fall back to eager code.
    attend: Any = torch.compile(flex_attention, dynamic=False)
    return Call(partial(attend, *_heads_first(inputs), transform, mask, enable_gqa=case.heads != case.heads_k), True)


GPUS = ("cuda", "hip")
PEERS = {
    OURS: Peer(_ours, ("cpu", *GPUS)),
    "sdpa": Peer(partial(_sdpa, SDPBackend.FLASH_ATTENTION), ("cpu", "hip")),
    "cudnn": Peer(partial(_sdpa, SDPBackend.CUDNN_ATTENTION), ("cuda",)),
    "fa2": Peer(partial(_sdpa, SDPBackend.FLASH_ATTENTION), ("cuda",)),
    "fa3": Peer(_flash_attention_3, ("cuda",), FA3_MODULES),
    "fa4": Peer(_flash_attention_4, ("cuda",), ("flash_attn.cute",)),
    "flashmla": Peer(_only_mla, ("cuda",), ("flash_mla",)),
    "aiter": Peer(_aiter, ("hip",), ("aiter",)),
    "efficient": Peer(partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION), GPUS, by_default=False),
    "flex": Peer(_flex, ("cpu", *GPUS), by_default=False),  # It compiles for many seconds on every case.
}
