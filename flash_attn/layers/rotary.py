"""Differentiable rotary position embedding. The arguments are described in ops.triton.rotary.apply_rotary."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash_attn.layers._constants import ModuleWithConstants, device_with_values
from flash_attn.layers._overwrite import Overwrite
from flash_attn.ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of channels (a, b) into (-b, a)."""
    pair_dim = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_dim)
    return torch.stack((-b, a), pair_dim).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In plain PyTorch. cos and sin are (length, rotary_dim / 2), with or without a leading batch."""
    pair_dim = -1 if interleaved else -2
    cos, sin = (torch.stack((table, table), pair_dim).flatten(-2).unsqueeze(-2) for table in (cos, sin))
    turned, rest = x.split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
    return torch.cat((turned * cos + rotate_half(turned, interleaved) * sin, rest), -1)


class _Settings(NamedTuple):
    # The runs of dimension 2 that turn, each by its own pair of tables; None for the whole tensor.
    spans: tuple[tuple[int, int] | None, ...]
    interleaved: bool
    offset: int
    max_seqlen: int | None
    conjugate: bool = False


def _rotate_(x: Tensor, settings: _Settings, offsets: Any, cu_seqlens: Any, *tables: Tensor) -> Tensor:
    first, conjugate = settings.offset if offsets is None else offsets, settings.conjugate
    for span, cos, sin in zip(settings.spans, tables[::2], tables[1::2], strict=True):
        part = x if span is None else x[:, :, span[0] : span[1]]
        views = [part]
        if part.dim() == 5:
            adjacent = part.stride(2) == part.shape[3] * part.stride(3)
            views = [part.flatten(2, 3)] if adjacent else list(part.unbind(2))
        for view in views:
            apply_rotary(view, cos, sin, first, cu_seqlens, settings.max_seqlen, settings.interleaved, True, conjugate)
    return x


def _table_gradients(
    x: Tensor, gradient: Tensor, settings: _Settings, offsets: Any, cu_seqlens: Any, *tables: Tensor
) -> list[Tensor]:
    """For learned angles, in plain PyTorch. x is the input as it was before the rotation."""
    tokens = x.shape[: 2 if cu_seqlens is None else 1]
    results = []
    for span, cos in zip(settings.spans, tables[::2], strict=True):
        # The kernel finds each token's position: these tables turn 1 into position + 2, where they turn it at all.
        marks = torch.arange(2, len(cos) + 2, dtype=torch.float32, device=x.device)[:, None]
        probe = marks.new_ones(*tokens, 1, 2)
        rows = _rotate_(probe, settings._replace(spans=(None,)), offsets, cu_seqlens, marks, marks * 0)[..., 0].long()
        parts = [tensor if span is None else tensor[:, :, span[0] : span[1]] for tensor in (x, gradient)]
        turned, dturned = (part[..., : 2 * cos.shape[1]].float().flatten(len(tokens), -2) for part in parts)
        by_sine = rotate_half(-turned if settings.conjugate else turned, settings.interleaved)
        for factor in (turned, by_sine):
            products = (factor * dturned).sum(-2).flatten(0, -2)
            pairs = products[:, ::2] + products[:, 1::2] if settings.interleaved else torch.add(*products.chunk(2, 1))
            results.append(pairs.new_zeros(len(cos) + 2, cos.shape[1]).index_add(0, rows.flatten(), pairs)[2:])
    return results


class _Rotation(torch.autograd.Function):
    """`before` is a copy of x if the tables need a gradient. `tensors` are offsets, cu_seqlens and the tables."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool, settings: _Settings, before: Any, *tensors: Any) -> Tensor:
        ctx.settings, ctx.overwrite = settings, None
        ctx.save_for_backward(before, *tensors)
        if not inplace:
            return _rotate_(x.clone(), settings, *tensors)
        _rotate_(x, settings, *tensors)
        ctx.overwrite = Overwrite(x)
        return ctx.overwrite.alias(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        before, *tensors = ctx.saved_tensors
        if ctx.overwrite:
            ctx.overwrite.pass_through()
        back = ctx.settings._replace(conjugate=not ctx.settings.conjugate)
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # For a second derivative.
            dx = _Rotation.apply(gradient, False, back, None if before is None else gradient.clone(), *tensors)
        else:
            dx = _rotate_(gradient.clone(memory_format=torch.contiguous_format), back, *tensors)
        dtables: list[Any] = [None] * len(tensors[2:])
        if before is not None:
            dtables = _table_gradients(before, gradient, ctx.settings, *tensors)
        return dx, None, None, None, None, None, *dtables


def _rotate(
    x: Tensor,
    spans: tuple[tuple[int, int] | None, ...],
    tables: tuple[Tensor, ...],
    interleaved: bool,
    seqlen_offsets: int | Tensor,
    inplace: bool = True,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    offset, offsets = (0, seqlen_offsets) if isinstance(seqlen_offsets, Tensor) else (seqlen_offsets, None)
    settings = _Settings(spans, interleaved, offset, max_seqlen)
    before = x.clone() if torch.is_grad_enabled() and any(table.requires_grad for table in tables) else None
    if inplace and torch.compiler.is_compiling():  # A traced Function may not change its input.
        result = _Rotation.apply(x, False, settings, before, offsets, cu_seqlens, *tables)
        with torch.no_grad():
            x.copy_(result)
        return result
    result = _Rotation.apply(x, inplace, settings, before, offsets, cu_seqlens, *tables)
    if inplace and result.grad_fn is not None:
        result.grad_fn.overwrite.guard(x)
    return result


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates x: (batch, length, heads, size), or (tokens, heads, size) with cu_seqlens."""
    return _rotate(x, (None,), (cos, sin), interleaved, seqlen_offsets, inplace, cu_seqlens, max_seqlen)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place: (batch, length, 3, heads, size) or (batch, length, num_heads_q + 2 heads_k, size)."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        end_q, end_k = 1, 2
    elif qkv.dim() == 4 and num_heads_q and qkv.shape[2] > num_heads_q and (qkv.shape[2] - num_heads_q) % 2 == 0:
        end_q, end_k = num_heads_q, (qkv.shape[2] + num_heads_q) // 2
    else:
        raise RuntimeError(
            f"qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; it must be "
            "(batch, length, 3, heads, size) or (batch, length, num_heads_q + 2 * heads_k, size)"
        )
    if cos_k is None and sin_k is None:
        return _rotate(qkv, ((0, end_k),), (cos, sin), interleaved, seqlen_offsets)
    tables = cos, sin, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _rotate(qkv, ((0, end_q), (end_q, end_k)), tables, interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in (batch, length, 2, heads, size)."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise RuntimeError(f"kv has shape {tuple(kv.shape)}; it must be (batch, length, 2, heads, size)")
    return _rotate(kv, ((0, 1),), (cos, sin), interleaved, seqlen_offsets)


# Upstream's autograd Functions, of which clients use only apply().
class ApplyRotaryEmb:
    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    apply = staticmethod(apply_rotary_emb_kv_)


class RotaryEmbedding(ModuleWithConstants):
    """RoPE over the first `dim` channels, with tables that grow on demand; with `scale_base`, xPos.

    xPos scales queries down and keys up by their distance from a centre, which cancels in the scores. The centre is
    the middle of the first tables, and stays there as they grow, because a cache may hold keys that were scaled by it.

    Subclasses in other packages use the attributes and methods whose names start with an underscore.
    """

    _constant_names = ("inv_freq", "scale")
    pos_idx_in_fp32 = True
    _centre: int | None = None
    _inference_tables = False
    _captured_tables: tuple[Tensor, ...] = ()

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if not pos_idx_in_fp32:
            raise NotImplementedError("pos_idx_in_fp32 must be True: positions are always counted in float32")
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        device = device_with_values(device)
        self.inv_freq = self._compute_inv_freq(device)
        self.scale = None if scale_base is None else (self._channel_fractions(device) + 0.4) / 1.4
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _channel_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._channel_fractions(device)).reciprocal()

    def _xpos_gain(self, positions: Tensor, dtype: torch.dtype, scale_base: float) -> Tensor:
        """What queries are multiplied and keys divided by: (positions, dim / 2)."""
        count = positions.shape[0]
        centre = count // 2 if self._centre is None else self._centre
        reach = int(scale_base * math.log(torch.finfo(dtype).max) / math.log(1.4 / 0.4))
        if max(centre, count - 1 - centre) > reach:
            raise RuntimeError(
                f"xPos with scale_base {scale_base} overflows {dtype} beyond {reach} positions from its centre, "
                f"{centre}, but {count} positions are needed. The centre is half of the first call's max_seqlen."
            )
        self._centre = centre
        return self._constant("scale", positions.device).float() ** ((positions - centre) / scale_base)

    def _fill_tables(self, seqlen: int, device: Any, dtype: torch.dtype) -> None:
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        inv_freq = self._constant("inv_freq", positions.device)
        if inv_freq.dtype != torch.float32:  # A subclass's own buffer, which a cast of the model has rounded.
            inv_freq = self._compute_inv_freq(positions.device)
        angles = positions * inv_freq
        cos, sin = angles.cos(), angles.sin()
        if self.scale_base is not None:
            gain = self._xpos_gain(positions, dtype, self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / gain).to(dtype), (sin / gain).to(dtype)
            cos, sin = cos * gain, sin * gain
        self._cos_cached, self._sin_cached, self._seq_len_cached = cos.to(dtype), sin.to(dtype), seqlen
        # Tables made in inference mode cannot be saved for a backward pass. A graph can only test the grad mode.
        self._inference_tables = not torch.is_grad_enabled() if torch.compiler.is_compiling() else cos.is_inference()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: torch.dtype | None = None) -> None:
        table, dtype = self._cos_cached, dtype or torch.float32
        fits = table is not None and seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype)
        if not fits or (self._inference_tables and torch.is_grad_enabled()):
            self._fill_tables(max(seqlen, self._seq_len_cached), device, dtype)
        if self._cos_cached.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
            # The graph will read these tables after they have been replaced.
            self._captured_tables += self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates in place and returns a packed `qkv`; or, given `kv`, takes `qkv` as q and returns (q, kv).

        A tensor of offsets is not read on the host, so `max_seqlen` must then say how many positions are needed.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is None and self._cos_cached is None:
            raise RuntimeError("max_seqlen is None; the first call with a tensor as seqlen_offset must give it")
        self._update_cos_sin_cache(max_seqlen or self._seq_len_cached, device=qkv.device, dtype=qkv.dtype)
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        if cos_k is not None:
            cos, sin = cos_k, sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)
