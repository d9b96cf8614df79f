"""Asks the planner which kernels a call would get."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from flash_attn._dispatch.arguments import Window, window_bounds
from flash_attn._dispatch.library import OptionValue, Query, ask_planner
from flash_attn._dispatch.options import TABLE, Option, Options
from flash_attn._kernels.architectures import find_architecture

SCHEMES = ("fp8", "sage", "sage_mxfp4")  # The values of `quantization`.

# In the order of fa::DType.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_IN_16_BITS = "This call runs in 16 bits; docs/low_precision.md says which calls do, and why."


@dataclass(frozen=True)
class Kernel:
    name: str
    block_q: int  # 0 on the CPU, which sizes its tiles for each call
    block_k: int
    built: bool  # whether this installation contains it

    def __str__(self) -> str:
        tiles = f", {self.block_q} x {self.block_k} tiles" if self.block_q else ""
        return f"{self.name}{tiles}{'' if self.built else ', not in this build'}"


@dataclass(frozen=True)
class Explanation:
    """The kernels that a call would run, or the reason why there are none."""

    kernels: tuple[Kernel, ...] = ()
    reason: str | None = None
    note: str | None = None  # where the kernels are not of the kind that the call asks for

    @property
    def supported(self) -> bool:
        return self.reason is None

    def __bool__(self) -> bool:
        return self.supported

    def __str__(self) -> str:
        return self.reason or "\n".join(str(line) for line in (*self.kernels, self.note) if line)


def arch_of(device: torch.device) -> str:
    """The name under which the planner sees calls on this device."""
    if device.type == "cpu":
        return os.environ.get("FLASH_ATTN_EMULATED_ARCH", "cpu")
    if torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName
    forced = os.environ.get("FLASH_ATTN_BACKEND", "")
    return forced if forced.startswith("sm") else "sm{}{}".format(*torch.cuda.get_device_capability(device))


def native_fp8(arch: str) -> torch.dtype:
    architecture = find_architecture(arch)
    return torch.float8_e4m3fnuz if architecture and architecture.fp8 == "e4m3fnuz" else torch.float8_e4m3fn


def _bounded(number: Any) -> Any:
    """ctypes would wrap a larger integer around into a plausible one."""
    return max(-(1 << 62), min(number, 1 << 62))


def _option_value(option: Option, value: Any) -> OptionValue:
    if value is None or option.schema_type == "Tensor?":
        return OptionValue(given=value is not None and value is not False)
    if option.schema_type == "str?":
        return OptionValue(given=True, text=str(value).encode("unicode_escape"))
    return OptionValue(given=True, number=value if isinstance(value, float) else _bounded(value))


def explain(
    arch: str,
    *,
    head_dim: int = 128,
    head_dim_v: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kv_dtype: torch.dtype | None = None,
    batch: int = 1,
    seqlen_q: int = 4096,
    seqlen_k: int | None = None,
    heads: int = 16,
    heads_k: int | None = None,
    window_size: Window = (-1, -1),
    alibi: bool = False,
    varlen: bool = False,
    page_size: int | None = None,
    attn_mask: torch.dtype | bool | None = None,
    backward: bool = False,
    bias_gradient: bool = False,
    **options: Any,
) -> Explanation:
    """Which kernels a call would get on an architecture, or why none. It needs neither tensors nor a GPU.

    Args:
        arch: "cpu", or a GPU's name, such as "sm90", "mi300x" or "gfx942:sramecc+:xnack-".
        head_dim_v, kv_dtype, seqlen_k, heads_k: by default, the same as the queries'.
        page_size: for keys that are reached through a block_table.
        attn_mask: the mask's dtype. True stands for torch.bool.
        backward: asks about the backward pass instead of the forward.
        bias_gradient: whether that pass also gives the gradient of a float attn_mask, or of the ALiBi slopes.
        options: any argument of torch.ops.flash_attn.fwd, such as causal, softcap, dropout_p, attention_chunk or
            quantization. True stands for a tensor.
    """
    kv_dtype = dtype if kv_dtype is None else kv_dtype
    for name, value in (("dtype", dtype), ("kv_dtype", kv_dtype)):
        if value not in _DTYPES:
            return Explanation(reason=f"{name} is {value!r}; kernels exist only for {', '.join(map(str, _DTYPES))}")
    left, right = window_bounds(window_size)
    implied: dict[str, Any] = {"attn_mask": attn_mask}
    implied |= {"window_left": left, "window_right": right, "alibi_slopes": bool(alibi), "rng_state": True}
    implied |= {"cu_seqlens_q": bool(varlen), "cu_seqlens_k": bool(varlen), "block_table": bool(page_size)}
    values = list(map(_option_value, TABLE, Options(**implied | options)))
    fields = {
        "backward": bool(backward),
        "additive_mask": isinstance(attn_mask, torch.dtype) and attn_mask.is_floating_point,
        "bias_gradient": bool(bias_gradient),
        "dtype": _DTYPES.index(dtype),
        "kv_dtype": _DTYPES.index(kv_dtype),
        "batch": batch,
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_q if seqlen_k is None else seqlen_k,
        "heads": heads,
        "heads_k": heads if heads_k is None else heads_k,
        "head_dim": head_dim,
        "head_dim_v": head_dim if head_dim_v is None else head_dim_v,
        "page_size": page_size or 0,
    }
    query = Query(options=(OptionValue * len(values))(*values), **{name: _bounded(x) for name, x in fields.items()})
    kernels = []
    for line in ask_planner(arch, query):
        kind, _, rest = line.partition(" ")
        if kind == "refused":
            return Explanation(reason=rest.removeprefix("flash_attn: "))
        name, block_q, block_k, built = rest.split()
        kernels.append(Kernel(name, int(block_q), int(block_k), built == "1"))
    unquantized = options.get("quantization") and not any("quantised" in kernel.name for kernel in kernels)
    return Explanation(tuple(kernels), note=_IN_16_BITS if unquantized and arch != "cpu" else None)
