"""What torch.nn.attention.activate_flash_attention_impl("flash_attn") installs.

scaled_dot_product_attention itself is replaced, because PyTorch's choice of back end would keep from a flash kernel
many calls that these kernels serve: causal ones that are not square, V of another size, dropout on the CPU. What is
passed on to PyTorch, such as a DTensor, can still arrive through aten's flash ops, which are replaced as well.
"""

import contextlib
import warnings

import torch
import torch.compiler.config
from torch.nn.attention import SDPBackend

from flash_attn._dispatch.checkpointing import FORWARD_ALIASES
from flash_attn._integrations.sdpa import aten
from flash_attn._integrations.sdpa.function import SDPA, scaled_dot_product_attention

_CACHE_TAG = "+flash_attn"
# The ops that PyTorch would have run, and that a selective-checkpointing policy therefore names.
_ATEN_FORWARDS = [
    getattr(torch.ops.aten, f"_scaled_dot_product_{kind}").default
    for kind in ("flash_attention", "cudnn_attention", "efficient_attention", "flash_attention_for_cpu")
]


def _prefer_flash() -> list[int]:
    """Moves the flash back end to the front of PyTorch's order, and returns the order as it was."""
    if torch.cuda.is_available():
        # PyTorch's first choice of a back end overwrites the order to favour cuDNN, so let that happen now.
        probe = torch.empty((0, 1, 8, 8), dtype=torch.float16, device="cuda")
        with contextlib.suppress(RuntimeError):  # The user may have turned off every back end that would serve it.
            torch._fused_sdp_choice(probe, probe, probe)
    order = torch._C._get_sdp_priority_order()
    torch._C._set_sdp_priority_order(sorted(order, key=lambda backend: backend != SDPBackend.FLASH_ATTENTION.value))
    return order


class _Activation:
    def __init__(self) -> None:
        self._order = _prefer_flash()
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
                self._library.impl("scaled_dot_product_attention", scaled_dot_product_attention, key)
            self._library.impl("_flash_attention_forward", aten.flash_attention_forward, "CUDA")
            self._library.impl("_flash_attention_backward", aten.flash_attention_backward, "CUDA")
            if hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace"):
                self._library.impl(
                    "_flash_attention_forward_no_dropout_inplace", aten.flash_attention_forward_inplace, "CUDA"
                )
        FORWARD_ALIASES.extend(_ATEN_FORWARDS)
        # Tracing remembers which kernel an op has, and torch.compile's disk cache what a graph became.
        SDPA._dispatch_cache.clear()
        torch.compiler.config.cache_key_tag += _CACHE_TAG

    def remove(self) -> None:
        global _active
        if _active is not self:
            return
        _active = None
        self._library._destroy()
        FORWARD_ALIASES[:] = [op for op in FORWARD_ALIASES if op not in _ATEN_FORWARDS]
        SDPA._dispatch_cache.clear()
        torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.replace(_CACHE_TAG, "")
        torch._C._set_sdp_priority_order(self._order)


_active: _Activation | None = None


def _activate() -> _Activation:
    # torch 2.10 does not remove one activation before the next.
    global _active
    _active = _active or _Activation()
    return _active


def register() -> None:
    torch.nn.attention.register_flash_attention_impl("flash_attn", register_fn=_activate)
