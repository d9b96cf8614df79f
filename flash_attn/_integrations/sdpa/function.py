"""The replacement for scaled_dot_product_attention: which calls it serves, and how PyTorch lays out their results."""

import math
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from flash_attn._api.explain import arch_of, explain
from flash_attn._dispatch.arguments import draw_seed
from flash_attn._dispatch.autograd import attend
from flash_attn._dispatch.options import Options
from flash_attn._integrations.sdpa.eager import attend_eagerly
from flash_attn._integrations.sdpa.ranks import broadcast, in_four_dimensions
from flash_attn._reference import backend as reference

SDPA = torch.ops.aten.scaled_dot_product_attention.default

_WIDEST_ORDINARY = 256  # Every architecture has kernels up to this head size, and so has PyTorch's flash back end.
_GPU_DTYPES = {torch.float16, torch.bfloat16}
_CPU_DTYPES = {*_GPU_DTYPES, torch.float32}
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor}
# The reference back end replaces the op fwd, which the eager way does not call.
_EAGER_TYPES = set() if reference.requested() else {Tensor, torch.nn.Parameter}
_HEAD_MAJOR, _TOKEN_MAJOR = [0, 1, 2, 3], [0, 2, 1, 3]


@cache
def _trains(device: torch.device, head_dim: int, head_dim_v: int) -> bool:
    return explain(arch_of(device), head_dim=head_dim, head_dim_v=head_dim_v, backward=True).supported


def _serves(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, enable_gqa: bool) -> bool:
    if not (type(q) in _PLAIN_TYPES and type(k) in _PLAIN_TYPES and type(v) in _PLAIN_TYPES):
        return False
    shapes: Any = q.shape, k.shape, v.shape
    if not len(shapes[0]) == len(shapes[1]) == len(shapes[2]) == 4:
        if not 2 <= q.dim() == k.dim() == v.dim() or not q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
            return False
        shapes = [(math.prod(shape[:-3]), *(1, *shape)[-3:]) for shape in shapes]
    (batch, heads, len_q, size), (batch_k, heads_k, len_k, size_k), (batch_v, heads_v, len_v, size_v) = shapes
    dtype = q.dtype
    return (
        dtype is k.dtype is v.dtype
        and dtype in (_CPU_DTYPES if q.is_cpu else _GPU_DTYPES)
        and batch == batch_k == batch_v > 0
        and heads_k == heads_v > 0
        and (heads == heads_k or (enable_gqa and heads > 0 and heads % heads_k == 0))
        and len_q > 0
        and len_k == len_v > 0
        and 0 < size == size_k
        and size_v > 0
        and ((size <= _WIDEST_ORDINARY and size_v <= _WIDEST_ORDINARY) or _trains(q.device, int(size), int(size_v)))
        and 0 <= dropout_p < 1
        and torch._C._get_flash_sdp_enabled()
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )


def _serves_mask(mask: Tensor, q: Tensor, k: Tensor) -> bool:
    """PyTorch has its own errors for the others."""
    scores = (*q.shape[:-1], k.shape[-2])
    return (
        type(mask) in _PLAIN_TYPES
        and mask.dtype in (torch.bool, torch.float32, q.dtype)
        and mask.device == q.device
        and mask.dim() <= len(scores)
        and all(size == 1 or size == whole for size, whole in zip(mask.shape[::-1], scores[::-1], strict=False))
    )


def _pytorchs_order(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> Any:
    """The dimensions of PyTorch's own result, outermost first, which callers' view() relies on. None: empty_like(q).

    It depends on the back end that PyTorch would choose. Its flash kernels follow q, and serve most calls.
    """
    same_size, adjacent = q.shape[3] == v.shape[3], q.stride()[3] == k.stride()[3] == v.stride()[3] == 1
    if q.is_cpu:
        fused_mask = mask is None or (mask.dim() in (2, 4) and not mask.requires_grad)
        return None if same_size and adjacent and dropout_p == 0 and fused_mask else _HEAD_MAJOR
    ordinary = same_size and adjacent and q.shape[3] <= _WIDEST_ORDINARY
    if mask is None and ordinary and not (is_causal and q.shape[2] != k.shape[2]):
        return None if q.shape[3] % 8 == 0 else _HEAD_MAJOR  # Other sizes are padded first.
    call = cuda.SDPAParams(q, k, v, mask, dropout_p, is_causal, enable_gqa)
    for backend in map(SDPBackend, torch._C._get_sdp_priority_order()):
        if backend == SDPBackend.CUDNN_ATTENTION and cuda.can_use_cudnn_attention(call):
            return None if same_size else [*sorted(range(3), key=lambda dim: -q.stride()[dim]), 3]
        if backend == SDPBackend.EFFICIENT_ATTENTION and cuda.can_use_efficient_attention(call):
            return _TOKEN_MAJOR
        if backend == SDPBackend.MATH and cuda.math_sdp_enabled():
            break
    return _HEAD_MAJOR


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None
) -> Tensor:
    # PyTorch aligns is_causal at the top left: surplus keys are never seen, and surplus queries see every key.
    if is_causal and k.shape[2] > q.shape[2]:
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        mask = mask if mask is None or mask.dim() == 0 else mask[..., : q.shape[2]]
    eager = type(q) in _EAGER_TYPES
    if eager and mask is None:
        return attend_eagerly(q, k, v, dropout_p, is_causal, scale)
    options = Options(
        scale,
        window_right=q.shape[2] - k.shape[2] if is_causal else -1,
        dropout_p=dropout_p,
        rng_state=draw_seed(q.device) if dropout_p > 0 else None,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        attn_mask=mask,
    )
    inputs = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, _ = attend(inputs, options) if eager else torch.ops.flash_attn.fwd.default(*inputs, *options)
    return out.transpose(1, 2)


def scaled_dot_product_attention(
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
    q, k, v = query, key, value
    served = as_given = _serves(q, k, v, dropout_p, enable_gqa)
    if not served and (views := broadcast(q, k, v, enable_gqa)):
        q, k, v = views
        served = _serves(q, k, v, dropout_p, True)
    if not served or (attn_mask is not None and not _serves_mask(attn_mask, q, k)):
        return SDPA.decompose(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if not as_given or q.dim() != 4:  # PyTorch would leave its fused kernels, and give a contiguous result.
        four = partial(_attend, dropout_p=dropout_p, is_causal=is_causal, scale=scale)
        return in_four_dimensions(four, q, k, v, attn_mask).contiguous()
    order = _pytorchs_order(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    out = _attend(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if order is None or out.permute(order).is_contiguous():
        return out
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
