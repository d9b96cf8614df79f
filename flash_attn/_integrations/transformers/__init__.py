"""This attention under a name of its own in transformers, which refuses "flash_attention_2" without a GPU."""

import functools
from typing import Any

# transformers would look for a name that contains "flash" on the model hub.
_NAME = "fa2"


def register_with_transformers() -> str:
    """Registers this attention with transformers, for any device, and returns its name for `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from flash_attn._integrations.transformers.attention import attention
    from flash_attn._integrations.transformers.masks import make_mask

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, make_mask)
    _admit_to_continuous_batching()
    return _NAME


@functools.cache
def _admit_to_continuous_batching() -> None:
    """generate_batch has a fixed list of names, and swaps or refuses any other. Left alone with this one, it describes
    its ragged batches by cu_seq_lens_q and cu_seq_lens_k, as it does for upstream's kernels.
    """
    from transformers.generation.continuous_batching import ContinuousBatchingManager as Manager

    choose_attention = getattr(Manager, "switch_to_cb_friendly_attn", None)
    if choose_attention is None:
        return

    @functools.wraps(choose_attention)
    def keep_ours(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        # Only a model that supports upstream's kernels tells them its window, which no mask does here.
        if model.config._attn_implementation != _NAME or not model._supports_flash_attn:
            choose_attention(manager, model, *arguments, **keywords)

    Manager.switch_to_cb_friendly_attn = keep_ours  # type: ignore[method-assign,assignment]
