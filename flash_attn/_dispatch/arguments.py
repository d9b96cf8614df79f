"""From the loose arguments that callers pass to the exact ones that the ops take."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Window = Sequence[int] | Tensor
Length = int | Tensor
Descale = float | Tensor | None

OPTIONS_SCHEMA = (
    "float? softmax_scale=None, bool causal=False, SymInt window_left=-1, SymInt window_right=-1, float softcap=0.0, "
    "Tensor? alibi_slopes=None, Tensor? sink=None, float dropout_p=0.0, Tensor? rng_state=None, "
    "bool deterministic=False, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_seqlen_q=0, "
    "SymInt max_seqlen_k=0, Tensor? seqused_k=None"
)


class Options(NamedTuple):
    """The run of arguments that the forward and backward ops share, in their order."""

    softmax_scale: float | None = None
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sink: Tensor | None = None
    dropout_p: float = 0.0
    rng_state: Tensor | None = None
    deterministic: bool = False
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    seqused_k: Tensor | None = None


def split_options(arguments: Sequence[Any]) -> tuple[Options, Sequence[Any]]:
    """The options and what follows them. The dispatcher drops trailing arguments that have their default values."""
    count = len(Options._fields)
    return Options(*arguments[:count]), arguments[count:]


def window_bounds(window_size: Window) -> tuple[int, int]:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise RuntimeError(f"window_size must be a pair (left, right), but is {window_size!r}") from None
    return (int(left), int(right)) if type(left) is Tensor or type(right) is Tensor else (left, right)


def length_hint(max_seqlen: Length) -> int:
    """Kernels only tune by the longest length, so it is 0, unknown, where reading it would stall or break a graph."""
    if not isinstance(max_seqlen, Tensor):
        return max_seqlen
    return int(max_seqlen) if max_seqlen.is_cpu and not torch.compiler.is_compiling() else 0


def draw_seed(device: torch.device) -> Tensor:
    """Dropout's rng_state. Drawn on the device, it is fresh on each graph replay and repeats under checkpointing."""
    return torch.randint(1 << 62, (2,), dtype=torch.int64, device=device)


def descale_tensors(q: Tensor, *descales: Descale) -> tuple[Tensor | None, ...]:
    """The ops' three descale arguments, or nothing if none is given."""
    if descales[0] is None and descales[1] is None and descales[2] is None:
        return ()
    return tuple(_descale_tensor(name, descale, q.device) for name, descale in zip("qkv", descales, strict=True))


def _descale_tensor(name: str, descale: Descale, device: torch.device) -> Tensor | None:
    if not isinstance(descale, (int, float)):
        return descale
    # GPU kernels rely on this, and a tensor's values can be checked only under FLASH_ATTN_CHECK.
    if not 0 < descale < math.inf:
        raise RuntimeError(f"{name}_descale is {descale}; it must be positive and finite")
    return torch.full((), descale, dtype=torch.float32, device=device)


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts to autocast's dtype, if it is on. Inputs that already agree on a 16-bit type keep it, as upstream's do."""
    device_type = tensors[0].device.type
    if device_type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device_type):
        return tensors
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype in eligible]
    if all(dtype == dtypes[0] and dtype != torch.float32 for dtype in dtypes):
        return tensors
    target = torch.get_autocast_dtype(device_type)
    return tuple(tensor.to(target) if tensor.dtype in eligible else tensor for tensor in tensors)


def unpack(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of q, k and v, from (q, k, v), (q, kv) or (qkv,)."""
    if len(inputs) == 3:
        return inputs
    name, parts = ("kv", 2) if len(inputs) == 2 else ("qkv", 3)
    packed = inputs[-1]
    if packed.dim() not in (4, 5) or packed.shape[-3] != parts:
        raise RuntimeError(
            f"{name} must be (batch, length, {parts}, heads, head size), or (tokens, {parts}, heads, head size) with "
            f"cu_seqlens, but has shape {tuple(packed.shape)}"
        )
    return (*inputs[:-1], *packed.unbind(-3))
