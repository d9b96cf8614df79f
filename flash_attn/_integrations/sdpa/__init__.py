"""What torch.nn.attention.activate_flash_attention_impl("flash_attn") installs.

scaled_dot_product_attention itself is replaced, because PyTorch's choice of back end would keep from a flash kernel
many calls that these kernels serve: causal ones that are not square, V of another size, dropout on the CPU. What is
passed on to PyTorch, such as a DTensor, can still arrive through aten's flash ops, which are replaced as well.
"""

import contextlib
import warnings
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

from flash_attn._dispatch.arguments import draw_seed
from flash_attn._dispatch.autograd import attend
from flash_attn._dispatch.backward import private_bwd
from flash_attn._dispatch.fake import empty_out
from flash_attn._dispatch.ops import forward_into
from flash_attn._dispatch.options import Options

_MAX_HEAD_DIM = 256
_DTYPES = {"cuda": (torch.float16, torch.bfloat16), "cpu": (torch.float16, torch.bfloat16, torch.float32)}
_EAGER_TYPES = (Tensor, torch.nn.Parameter)
_CACHE_TAG = "+flash_attn"

_sdpa = torch.ops.aten.scaled_dot_product_attention.default


def _serves(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, enable_gqa: bool) -> bool:
    if not torch.backends.cuda.flash_sdp_enabled():
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    for x in (q, k, v):
        plain = type(x) in (*_EAGER_TYPES, FakeTensor, FunctionalTensor) and not x.is_nested
        if not (plain and x.dim() == 4 and x.dtype == q.dtype and x.device == q.device and x.numel() > 0):
            return False
    return (
        q.dtype in _DTYPES.get(q.device.type, ())
        and 0 <= dropout_p < 1
        and q.shape[0] == k.shape[0]
        and k.shape[:3] == v.shape[:3]
        and (q.shape[1] % k.shape[1] == 0 if enable_gqa else q.shape[1] == k.shape[1])
        and q.shape[3] == k.shape[3] <= _MAX_HEAD_DIM
        and v.shape[3] <= _MAX_HEAD_DIM
    )


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None or not _serves(query, key, value, dropout_p, enable_gqa):
        return _sdpa.decompose(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    window_right = -1
    if is_causal:
        # PyTorch aligns the mask at the top left: surplus keys are never seen, and surplus queries see every key.
        if k.shape[1] > q.shape[1]:
            k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
        window_right = q.shape[1] - k.shape[1]
    options = Options(
        scale,
        window_right=window_right,
        dropout_p=dropout_p,
        rng_state=draw_seed(q.device) if dropout_p > 0 else None,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    eager = type(query) in _EAGER_TYPES
    out, _ = attend((q, k, v), options) if eager else torch.ops.flash_attn.fwd.default(q, k, v, *options)
    return out.transpose(1, 2)


def _aten_options(
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor | None,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> Options:
    """aten's flash ops align is_causal at the bottom right, as this package does."""
    left, right = (-1 if side is None else side for side in (window_size_left, window_size_right))
    scores = scale, is_causal, left, right, 0.0, alibi_slopes, None, dropout_p, rng_state
    deterministic = torch.are_deterministic_algorithms_enabled()
    return Options(*scores, deterministic, cum_seq_q, cum_seq_k, max_q, max_k, seqused_k)


def _attend_into(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any
) -> tuple[Tensor, Tensor]:
    cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask = arguments
    if return_debug_mask:
        raise NotImplementedError("return_debug_mask is not supported while flash_attn is the active implementation")
    paging = {"block_table": keywords.pop("block_table", None), "num_splits": keywords.pop("num_splits", None) or 0}
    seed = draw_seed(q.device) if dropout_p > 0 else q.new_empty(2, dtype=torch.int64)
    options = _aten_options(cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, seed, **keywords)
    return forward_into(q, k, v, out, options._replace(**paging)), seed


def _flash_attention_forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    out = empty_out(q, v)
    lse, seed = _attend_into(out, q, k, v, *arguments, **keywords)
    # Compiled graphs expect the generator's state as two int64 scalars on ROCm, and as two uint64 and a spare on CUDA.
    if torch.version.hip:
        return out, lse, seed[0].clone(), seed[1].clone(), q.new_empty(0)
    return out, lse, seed.view(torch.uint64), q.new_empty((), dtype=torch.uint64), q.new_empty(0)


def _flash_attention_forward_inplace(*arguments: Any, **keywords: Any) -> Tensor:
    return _attend_into(*arguments, **keywords)[0]


def _flash_attention_backward(*arguments: Any, **keywords: Any) -> tuple[Tensor, ...]:
    *tensors, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, state, spare = arguments
    seed = None
    if dropout_p > 0:
        seed = torch.stack((state, spare)) if state.dim() == 0 else state.view(torch.int64)
    if tensors[1].dim() == 4:
        cum_seq_q = cum_seq_k = None  # Dense calls pass placeholders.
    options = _aten_options(cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, seed, **keywords)
    return private_bwd(tensors[0], None, *tensors[1:], *options)[:3]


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
                self._library.impl("scaled_dot_product_attention", _scaled_dot_product_attention, key)
            self._library.impl("_flash_attention_forward", _flash_attention_forward, "CUDA")
            self._library.impl("_flash_attention_backward", _flash_attention_backward, "CUDA")
            if hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace"):
                self._library.impl(
                    "_flash_attention_forward_no_dropout_inplace", _flash_attention_forward_inplace, "CUDA"
                )
        # Tracing remembers which kernel an op has, and torch.compile's disk cache what a graph became.
        _sdpa._dispatch_cache.clear()
        torch.compiler.config.cache_key_tag += _CACHE_TAG

    def remove(self) -> None:
        global _active
        if _active is not self:
            return
        _active = None
        self._library._destroy()
        _sdpa._dispatch_cache.clear()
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
