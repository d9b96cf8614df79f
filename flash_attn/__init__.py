"""Fast, exact attention for AMD Instinct, NVIDIA and CPUs, behind flash-attn's API."""

# Clients compare this with upstream's releases. `python -m flash_attn info` gives this project's own revision.
__version__ = "2.8.3"

from pkgutil import extend_path as _extend_path

from flash_attn._dispatch import library as _library  # noqa: F401  (defines the ops that every other module looks up)

# isort: split
from flash_attn import flash_attn_interface  # noqa: F401
from flash_attn._api.explain import explain
from flash_attn._api.flex import flex_attention
from flash_attn._api.low_precision import (
    flash_attn_fp8_func,
    flash_attn_qkvpacked_fp8_func,
    flash_attn_varlen_fp8_func,
    flash_attn_varlen_qkvpacked_fp8_func,
    sageattn,
)
from flash_attn._api.merge import merge_attention
from flash_attn._api.serving import flash_attn_with_kvcache, unified_attention
from flash_attn._api.training import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from flash_attn._dispatch import vmap as _vmap  # noqa: F401  (registers the rules)
from flash_attn._integrations import sdpa as _sdpa
from flash_attn._integrations.transformers import register_with_transformers
from flash_attn._kernels import tuning as _tuning
from flash_attn._reference import backend as _reference_backend

__all__ = [
    "explain",
    "flash_attn_fp8_func",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_fp8_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_fp8_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_fp8_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "merge_attention",
    "register_with_transformers",
    "sageattn",
    "unified_attention",
]

# flash-attn-4 supplies flash_attn.cute, perhaps from another folder on the path.
__path__ = _extend_path(__path__, __name__)

_tuning.load()
_sdpa.register()
if _reference_backend.requested():
    _reference_backend.install()
