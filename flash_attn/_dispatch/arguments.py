"""From the loose arguments that callers pass to the exact ones that the ops take."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flash_attn._dispatch.options import DEFAULTS, TABLE, Option, Options, replaced

Window = Sequence[int | None] | Tensor | None
Length = int | Tensor | None
Descale = float | Tensor | None


def window_bounds(window_size: Window) -> tuple[int, int]:
    """(left, right), where an open side is negative."""
    if window_size is None:
        return -1, -1
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise RuntimeError(f"window_size must be a pair (left, right), but is {window_size!r}") from None
    return (left, right) if type(left) is type(right) is int else (_window_side(left), _window_side(right))


def _window_side(side: Any) -> int:
    return -1 if side is None else int(side) if type(side) is Tensor else side


def draw_seed(device: torch.device) -> Tensor:
    """Dropout's rng_state. Drawn on the device, it is fresh on each graph replay and repeats under checkpointing."""
    return torch.randint(1 << 62, (2,), dtype=torch.int64, device=device)


def _flag(name: str, value: Any, q: Tensor) -> bool:
    return bool(value)


def _number(name: str, value: Any, q: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    if (value.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(value).tangent is not None:
        raise RuntimeError(f"{name} is a tensor that requires a gradient, but it gets none; pass a number")
    return float(value)


def _length_hint(name: str, longest: Any, q: Tensor) -> Any:
    """Kernels only tune by the longest length, so it is 0, unknown, where reading it would stall or break a graph."""
    if not isinstance(longest, Tensor):
        return longest
    readable = not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active()
    return int(longest) if readable and longest.is_cpu else 0


def _descale(name: str, descale: Any, q: Tensor) -> Any:
    if not isinstance(descale, (int, float)):
        return descale
    if not 0 < descale < math.inf:
        raise RuntimeError(f"{name} is {descale}; it must be positive and finite")
    return torch.full((), descale, dtype=torch.float32, device=q.device)


def _reader(option: Option) -> tuple[type | None, Callable[[str, Any, Tensor], Any] | None]:
    """The type that an option's value usually has, and what converts any other."""
    if option.name.startswith("max_seqlen"):
        return int, _length_hint
    if option.name.endswith("descale"):
        return Tensor, _descale
    readers = {"bool": (bool, _flag), "float": (float, _number), "float?": (float, _number)}
    return readers.get(option.schema_type, (None, None))


_READERS = {option.name: (place, *_reader(option)) for place, option in enumerate(TABLE)}
_LEFT, _RIGHT = _READERS["window_left"][0], _READERS["window_right"][0]


def read_options(q: Tensor, window_size: Window, **given: Any) -> Options:
    """The options of a call on q, from values under the table's names. None always means the default."""
    values = list(DEFAULTS)
    values[_LEFT], values[_RIGHT] = window_bounds(window_size)
    for name, value in given.items():
        if value is not None:
            place, usual, convert = _READERS[name]
            values[place] = value if convert is None or type(value) is usual else convert(name, value, q)
    return Options(*values)


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Casts to autocast's dtype, if it is on. Inputs that already agree on a 16-bit type keep it, as upstream's do."""
    first = tensors[0].dtype
    if first.itemsize == 2 and first == tensors[-1].dtype == tensors[len(tensors) // 2].dtype:
        return tensors
    device_type = tensors[0].device.type
    if device_type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device_type):
        return tensors
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype in eligible]
    if all(dtype == dtypes[0] and dtype != torch.float32 for dtype in dtypes):
        return tensors
    target = torch.get_autocast_dtype(device_type)
    return tuple(tensor.to(target) if tensor.dtype in eligible else tensor for tensor in tensors)


def autocast_mask(options: Options, q: Tensor) -> Options:
    """Under autocast, a mask of the other 16-bit type goes to fp32, which holds the extremes of both."""
    mask = options.attn_mask
    halves = torch.float16, torch.bfloat16
    if mask is None or mask.dtype not in halves or mask.dtype == q.dtype:
        return options
    if mask.device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(mask.device.type):
        return options
    return replaced(options, [(_READERS["attn_mask"][0], mask.float())])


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
