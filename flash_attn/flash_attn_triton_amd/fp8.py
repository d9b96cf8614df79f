"""Where upstream keeps the FP8 functions. Here they need no Triton."""

# ruff: noqa: F401

from flash_attn._api.low_precision import (
    flash_attn_fp8_func,
    flash_attn_qkvpacked_fp8_func,
    flash_attn_varlen_fp8_func,
    flash_attn_varlen_qkvpacked_fp8_func,
)
