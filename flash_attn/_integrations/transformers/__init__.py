"""This attention under a name of its own in transformers, which refuses "flash_attention_2" without a GPU."""

# transformers would look for a name that contains "flash" on the model hub.
_NAME = "fa2"


def register_with_transformers() -> str:
    """Registers this attention with transformers, for any device, and returns its name for `attn_implementation`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    from flash_attn._integrations.transformers.attention import attention
    from flash_attn._integrations.transformers.masks import make_mask

    AttentionInterface.register(_NAME, attention)
    AttentionMaskInterface.register(_NAME, make_mask)
    return _NAME
