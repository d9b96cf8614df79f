"""The entry points of upstream's compiled extension, as adapters over torch.ops.flash_attn."""

from flash_attn._compat.extension import bwd, fwd, fwd_kvcache, varlen_bwd, varlen_fwd

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]
