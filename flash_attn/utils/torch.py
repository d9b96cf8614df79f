"""torch.amp's decorators for autograd functions, bound to the GPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def custom_amp_decorator(dec: Callable[..., Any], cuda_amp_deprecated: bool) -> Callable[..., Any]:
    return partial(dec, device_type="cuda") if cuda_amp_deprecated else dec


custom_fwd = custom_amp_decorator(torch.amp.custom_fwd, True)
custom_bwd = custom_amp_decorator(torch.amp.custom_bwd, True)
