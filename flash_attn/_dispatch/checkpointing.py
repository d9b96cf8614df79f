"""Selective checkpointing. A policy names the ops whose results it saves, and those in use name upstream's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import CheckpointPolicy

# Further ops for which fwd stands in, such as aten's under the SDPA switch.
FORWARD_ALIASES: list[Any] = []

_SDPA_SWITCH = torch.ops.aten._scaled_dot_product_fused_attention_overrideable.default  # Its eager calls' fwd.
_RECOMPUTE = (False, CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


class _PolicyWithAliases:
    """Saves fwd if the user's policy saves it under any of its names."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        self._policy = policy

    def __call__(self, context: Any, op: Any, *arguments: Any, **keywords: Any) -> Any:
        answer = self._policy(context, op, *arguments, **keywords)
        ops = torch.ops.flash_attn
        if op in (ops.fwd.default, _SDPA_SWITCH) and answer in _RECOMPUTE:
            upstream = ops._flash_attn_forward if arguments[0].dim() == 4 else ops._flash_attn_varlen_forward
            for alias in (ops.fwd.default, upstream.default, *FORWARD_ALIASES):
                if (other := self._policy(context, alias, *arguments, **keywords)) not in _RECOMPUTE:
                    return other
        return answer


def honour_aliases() -> None:
    """Applies to the checkpointed regions that are being run. Each has a dispatch mode that lasts for one pass."""
    for mode in _get_current_dispatch_mode_stack():
        policy = getattr(mode, "policy_fn", None)
        if policy is not None and not isinstance(policy, _PolicyWithAliases):
            mode.policy_fn = _PolicyWithAliases(policy)  # type: ignore[attr-defined]
