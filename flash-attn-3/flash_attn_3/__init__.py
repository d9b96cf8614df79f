"""FlashAttention-3's package. The kernels and the functions are flash_attn.v3's."""

__version__ = "3.0.0"
