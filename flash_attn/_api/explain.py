"""Asks the planner which kernels a call would get."""

import os
from dataclasses import dataclass

import torch

from flash_attn._dispatch.arguments import Window, window_bounds
from flash_attn._dispatch.library import Question, ask_planner
from flash_attn._kernels.architectures import find_architecture

SCHEMES = ("fp8", "sage", "sage_mxfp4")  # The values of `quantization`.

# In the order of fa::DType.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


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

    @property
    def supported(self) -> bool:
        return self.reason is None

    def __bool__(self) -> bool:
        return self.supported

    def __str__(self) -> str:
        return self.reason or "\n".join(map(str, self.kernels))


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
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi: bool = False,
    dropout_p: float = 0.0,
    varlen: bool = False,
    page_size: int | None = None,
    deterministic: bool = False,
    num_splits: int = 0,
    backward: bool = False,
    quantization: str | None = None,
) -> Explanation:
    """Which kernels a call would get on an architecture, or why none. It needs neither tensors nor a GPU.

    Args:
        arch: "cpu", or a GPU's name, such as "sm90", "mi300x" or "gfx942:sramecc+:xnack-".
        head_dim_v, kv_dtype, seqlen_k, heads_k: by default, the same as the queries'.
        page_size: for keys that are reached through a block_table.
        backward: asks about the backward pass instead of the forward.
        quantization: "fp8" for the FP8 functions, "sage" or "sage_mxfp4" for sageattn, or as in unified_attention.
    """
    kv_dtype = dtype if kv_dtype is None else kv_dtype
    for name, value in (("dtype", dtype), ("kv_dtype", kv_dtype)):
        if value not in _DTYPES:
            return Explanation(reason=f"{name} is {value!r}; kernels exist only for {', '.join(map(str, _DTYPES))}")
    window_left, window_right = window_bounds(window_size)
    fields = {
        "backward": bool(backward),
        "dtype": _DTYPES.index(dtype),
        "kv_dtype": _DTYPES.index(kv_dtype),
        "batch": batch,
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_q if seqlen_k is None else seqlen_k,
        "heads": heads,
        "heads_k": heads if heads_k is None else heads_k,
        "head_dim": head_dim,
        "head_dim_v": head_dim if head_dim_v is None else head_dim_v,
        "causal": bool(causal),
        "window_left": window_left,
        "window_right": window_right,
        "softcap": softcap > 0,
        "alibi": bool(alibi),
        "dropout": dropout_p > 0,
        "varlen": bool(varlen),
        "page_size": page_size or 0,
        "deterministic": bool(deterministic),
        "num_splits": num_splits,
    }
    # ctypes would wrap a larger number around into a plausible one.
    question = Question(**{name: max(-(1 << 62), min(value, 1 << 62)) for name, value in fields.items()})
    question.quantization = None if quantization is None else str(quantization).encode("unicode_escape")
    kernels = []
    for line in ask_planner(arch, question):
        kind, _, rest = line.partition(" ")
        if kind == "refused":
            return Explanation(reason=rest)
        name, block_q, block_k, built = rest.split()
        kernels.append(Kernel(name, int(block_q), int(block_k), built == "1"))
    return Explanation(tuple(kernels))
