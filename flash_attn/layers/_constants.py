"""Tensors that follow from a module's arguments, such as rotary frequencies and ALiBi slopes.

Checkpoints do not hold them, so as buffers they would be lost for good: to_empty() and transformers' from_pretrained()
leave such buffers uninitialised, and a cast to 16 bits rounds them. As plain attributes they keep their values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def device_with_values(device: torch.device | str | None) -> torch.device:
    """Where to compute the constants of a module that is built on `device`, which may be the meta device."""
    resolved = torch.empty(0, device=device).device
    return torch.device("cpu") if resolved.type == "meta" else resolved


class ModuleWithConstants(nn.Module):
    """The attributes named in `_constant_names` follow the module from device to device, and never change."""

    _constant_names: tuple[str, ...] = ()

    def _constant(self, name: str, device: torch.device) -> Any:
        """The constant on `device`. FSDP and load_state_dict(assign=True) move a module without telling it."""
        value = getattr(self, name)
        if value is None or value.device == device:
            return value
        # A copy made in inference mode could not be saved for a backward pass. A graph can only test the grad mode.
        if device.type == "meta" or (torch.compiler.is_compiling() and not torch.is_grad_enabled()):
            return value.to(device)
        with torch.inference_mode(False):
            setattr(self, name, value.to(device))
        return getattr(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for name in self._constant_names:
            if self.__dict__.get(name) is not None:
                self._constant(name, fn(self.__dict__[name].new_empty(0)).device)
        return super()._apply(fn, recurse)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Upstream's constants are buffers, which subclasses replace by registering their own."""
        if name in self._constant_names:
            self.__dict__.pop(name, None)
        super().register_buffer(name, tensor, persistent)
