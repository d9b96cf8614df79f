"""Attention in plain PyTorch, one sequence at a time in float64: slow, and easy to read and to step through.

Arguments are those of the ops, already validated. Index arrays are read on the host and bounded as csrc/core bounds
them. Inside, a sequence's tensors are (heads, rows, channels).
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flash_attn._reference.masks import apply_masks, patch_of
from flash_attn._reference.philox import keep_mask

_SCORES_PER_STEP = 1 << 24
# These options only choose among kernels, or how they round.
_SPEED_OPTIONS = ("deterministic", "max_seqlen_q", "max_seqlen_k", "quantization", "sm_margin", "num_splits")


def _clamp(value: int, lowest: int, highest: int) -> int:
    return max(lowest, min(value, highest))


def ragged_rows(cu_seqlens: Tensor, total: int) -> list[slice]:
    bounds = itertools.accumulate((_clamp(bound, 0, total) for bound in cu_seqlens.tolist()), max)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def head_factors(factors: Tensor | None, sequence: int, heads: int) -> Tensor | float:
    """One sequence's entries of a scalar, (heads,) or (batch, heads) tensor, as (heads, 1, 1); 1 if there is none."""
    if factors is None:
        return 1.0
    row = factors[min(sequence, len(factors) - 1)] if factors.dim() == 2 else factors
    return row.double().expand(heads)[:, None, None]


@dataclass(frozen=True)
class Sequence:
    index: int
    queries: Any  # picks its rows from q, out and their gradients
    keys: Any  # picks its live rows from k, v and their gradients


@dataclass
class Attention:
    """One call. The fields are named as the ops' arguments are."""

    q: Tensor
    k: Tensor
    v: Tensor
    softmax_scale: float | None = None
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    attention_chunk: int = 0
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sink: Tensor | None = None
    dropout_p: float = 0.0
    rng_state: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    leftpad_k: Tensor | None = None
    block_table: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    qv: Tensor | None = None
    gather_kv_indices: Tensor | None = None
    attn_mask: Tensor | None = None
    block_mask: Tensor | None = None
    partial_blocks: Tensor | None = None
    qq_bias: Tensor | None = None

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "Attention":
        """From q, k, v and any options. One that the reference does not know raises."""
        return cls(**{name: value for name, value in arguments.items() if name not in _SPEED_OPTIONS})

    @property
    def scale(self) -> float:
        channels = self.q.shape[-1] + (0 if self.qv is None else self.qv.shape[-1])
        return channels**-0.5 if self.softmax_scale is None else self.softmax_scale

    def sequences(self) -> Iterator[Sequence]:
        ragged_q = None if self.cu_seqlens_q is None else ragged_rows(self.cu_seqlens_q, len(self.q))
        ragged_k = None
        if self.cu_seqlens_k is not None:
            ragged_k = ragged_rows(self.cu_seqlens_k, len(self.k) if self.block_table is None else 1 << 31)
        for index in range(len(self.q if ragged_q is None else ragged_q)):
            rows = slice(0, self.q.shape[1]) if ragged_q is None else ragged_q[index]
            if self.seqused_q is not None:
                rows = slice(rows.start, _clamp(rows.start + int(self.seqused_q[index]), rows.start, rows.stop))
            queries = (index, rows) if ragged_q is None else rows
            yield Sequence(index, queries, self._live_keys(index, None if ragged_k is None else ragged_k[index]))

    def unused_queries(self) -> Iterator[Any]:
        """Picks the rows past seqused_q, which may hold anything."""
        slots = None if self.cu_seqlens_q is None else ragged_rows(self.cu_seqlens_q, len(self.q))
        for index, used in enumerate([] if self.seqused_q is None else self.seqused_q.clamp(min=0).tolist()):
            yield (index, slice(used, None)) if slots is None else slice(slots[index].start + used, slots[index].stop)

    def _live_keys(self, index: int, rows: slice | None) -> Any:
        entry_rows = self.k.shape[1]
        end = entry_rows if rows is None else rows.stop - rows.start
        if self.block_table is not None:
            capacity = self.block_table.shape[1] * entry_rows
            end = capacity if rows is None or self.seqused_k is not None else min(end, capacity)
        if self.seqused_k is not None:
            end = _clamp(int(self.seqused_k[index]), 0, end)
        begin = 0 if self.leftpad_k is None else _clamp(int(self.leftpad_k[index]), 0, end)
        if self.block_table is not None:
            positions = torch.arange(begin, end, device=self.k.device)
            pages = self.block_table[index, positions // entry_rows].clamp(0, len(self.k) - 1)
            return pages, positions % entry_rows
        if rows is not None:
            return slice(rows.start + begin, rows.start + end)
        entry = index if self.cache_batch_idx is None else _clamp(int(self.cache_batch_idx[index]), 0, len(self.k) - 1)
        return entry, slice(begin, end)

    def operands(self, sequence: Sequence) -> tuple[Tensor, Tensor, Tensor]:
        """Descaled q, k and v, with each KV head repeated for its group."""
        heads, heads_k = self.q.shape[-2], self.k.shape[-2]

        def load(rows: Tensor, descale: Tensor | None) -> Tensor:
            grouped = rows.double().transpose(0, 1).unflatten(0, (heads_k, -1))
            factors = head_factors(descale, sequence.index, heads_k)
            grouped = grouped * (factors[:, None] if isinstance(factors, Tensor) else factors)
            return grouped.expand(-1, heads // heads_k, -1, -1).flatten(0, 1)

        q, k = load(self.q[sequence.queries], self.q_descale), load(self.k[sequence.keys], self.k_descale)
        if self.qv is not None:
            q = torch.cat((load(self.qv[sequence.queries], self.q_descale), q), -1)
            k = torch.cat((load(self.v[sequence.keys], self.k_descale), k), -1)
        return q, k, load(self.v[sequence.keys], self.v_descale)

    def _seed_of(self, index: int) -> tuple[Tensor, int]:
        """Each seed serves an equal run of sequences, which it numbers from zero."""
        assert self.rng_state is not None
        seeds = self.rng_state.reshape(-1, 2)
        batch = len(self.q) if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1
        run, index = divmod(index, batch // len(seeds))
        return seeds[run], index

    def steps(self, sequence: Sequence, q: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor, Any, Any]]:
        """For each run of queries: (its rows, masked scores, the soft cap's derivative, dropout's factors)."""
        (heads, len_q, _), len_k = q.shape, k.shape[1]
        if heads * len_k == 0:
            return
        stride = max(16, _SCORES_PER_STEP // (heads * len_k))
        for first in range(0, len_q, stride):
            rows = slice(first, min(first + stride, len_q))
            scores = q[:, rows] @ k.mT * self.scale
            cap_derivative: Any = 1.0
            if self.softcap > 0:
                squashed = torch.tanh(scores / self.softcap)
                scores, cap_derivative = self.softcap * squashed, 1 - squashed.square()
            distance = _distances(rows, q, k)
            if self.alibi_slopes is not None:
                scores -= head_factors(self.alibi_slopes, sequence.index, heads) * distance.abs()
            padding = 0 if self.leftpad_k is None else max(int(self.leftpad_k[sequence.index]), 0)
            apply_masks(self, scores, sequence.index, rows, padding, len_k - len_q)
            if self.window_left >= 0:
                scores.masked_fill_(distance < -self.window_left, -torch.inf)
            if self.causal or self.window_right >= 0:
                scores.masked_fill_(distance > (0 if self.causal else self.window_right), -torch.inf)
            if self.attention_chunk > 0:
                diagonal = -distance[:, :1]
                other_chunk = (diagonal + distance) // self.attention_chunk != diagonal // self.attention_chunk
                scores.masked_fill_(other_chunk, -torch.inf)
            if self.gather_kv_indices is not None:
                listed = self.gather_kv_indices[sequence.queries][rows].long()
                listed = listed.where((listed >= 0) & (listed < len_k), len_k)
                times = scores.new_zeros(len(listed), len_k + 1).scatter_add_(1, listed, scores.new_ones(listed.shape))
                scores += times[:, :-1].log()  # A key counts as often as it is listed.
            dropout: Any = 1.0
            if self.rng_state is not None and self.dropout_p > 0:
                queries = range(rows.start, rows.stop)
                seed, index = self._seed_of(sequence.index)
                kept = keep_mask(seed, self.dropout_p, index, heads, queries, len_k)
                dropout = kept.double() / (1 - self.dropout_p)
            # Rounded like the LSE that the backward pass subtracts from them, so that huge scores still cancel.
            yield rows, scores.float().double(), cap_derivative, dropout

    def forward(self, out: Tensor, lse: Tensor) -> None:
        """Overwrites out and lse."""
        out.zero_()
        lse[...] = -torch.inf if self.sink is None else self.sink[:, None]
        for sequence in self.sequences():
            q, k, v = self.operands(sequence)
            sequence_lse = _rows_of(lse, sequence)
            for rows, scores, _, dropout in self.steps(sequence, q, k):
                # A last column holds the sink, or -inf.
                logits = torch.cat((scores, sequence_lse[:, rows, None]), -1)
                total = logits.logsumexp(-1)
                p = logits.softmax(-1)[..., :-1].masked_fill((total == -torch.inf)[..., None], 0.0)
                out[sequence.queries][rows] = ((p * dropout) @ v).transpose(0, 1)
                sequence_lse[:, rows] = total

    def backward(
        self,
        dout: Tensor,
        dlse: Tensor | None,
        out: Tensor,
        lse: Tensor,
        dq: Tensor,
        dk: Tensor,
        dv: Tensor,
        dmask: Tensor | None = None,
        dslopes: Tensor | None = None,
    ) -> Tensor:
        """Overwrites the gradients, and returns delta. It trusts out and lse, which may cover more keys than k."""
        products = (dout.double() * out.double()).sum(-1)
        for rows in self.unused_queries():
            products[rows] = 0
        delta = products.mT - (0 if dlse is None else dlse)
        lse = lse.masked_fill(lse.isinf(), torch.inf)  # Either infinity marks a row whose probabilities are 0.
        for gradient in (dq, dk, dv):
            gradient.zero_()
        sum_dmask, sum_dslopes = (None if x is None else torch.zeros_like(x).double() for x in (dmask, dslopes))
        for sequence in self.sequences():
            q, k, v = self.operands(sequence)
            sequence_dout = dout[sequence.queries].double().transpose(0, 1)
            sum_dk, sum_dv = k.new_zeros(k.shape), v.new_zeros(v.shape)
            for rows, scores, cap_derivative, dropout in self.steps(sequence, q, k):
                p = torch.exp(scores - _rows_of(lse, sequence)[:, rows, None])
                p = p / p.sum(-1, keepdim=True).clamp(min=1)  # Under a huge bias, the LSE is only the largest score.
                dp = sequence_dout[:, rows] @ v.mT * dropout
                dscores = p * (dp - _rows_of(delta, sequence)[:, rows, None])
                if sum_dmask is not None:
                    patch = patch_of(sum_dmask, sequence.index, rows, slice(k.shape[1]))
                    patch += dscores.sum_to_size(patch.shape)
                if sum_dslopes is not None:
                    own = sum_dslopes[sequence.index] if sum_dslopes.dim() == 2 else sum_dslopes
                    own -= (dscores * _distances(rows, q, k).abs()).sum((1, 2))
                ds = dscores * cap_derivative * self.scale
                dq[sequence.queries][rows] = (ds @ k).transpose(0, 1)
                sum_dk += ds.mT @ q[:, rows]
                sum_dv += (p * dropout).mT @ sequence_dout[:, rows]
            for gradient, total in ((dk, sum_dk), (dv, sum_dv)):
                gradient[sequence.keys] = total.unflatten(0, (gradient.shape[-2], -1)).sum(1).transpose(0, 1)
        for result, summed in ((dmask, sum_dmask), (dslopes, sum_dslopes)):
            if result is not None and summed is not None:
                result.copy_(summed)
        return delta


def _distances(rows: slice, q: Tensor, k: Tensor) -> Tensor:
    """Of each key from the diagonal of each of these queries."""
    diagonal = torch.arange(rows.start, rows.stop, device=q.device)[:, None] + (k.shape[1] - q.shape[1])
    return torch.arange(k.shape[1], device=q.device) - diagonal


def _rows_of(values: Tensor, sequence: Sequence) -> Tensor:
    """A sequence's (heads, rows) view of a tensor that is laid out like the LSE."""
    return values.mT[sequence.queries].mT


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x, (rows, heads, size), turned by the tables' angles at `positions`. Rows beyond the tables stay as they are."""
    result, half = x.to(torch.float64 if x.dtype == torch.float64 else torch.float32, copy=True), cos.shape[1]
    rows = ((positions >= 0) & (positions < len(cos))).nonzero()[:, 0]
    cos, sin = (table[positions[rows], None].to(result.dtype) for table in (cos, sin))
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    a, b = result[rows, :, first], result[rows, :, second]
    result[rows, :, first], result[rows, :, second] = a * cos - b * sin, a * sin + b * cos
    return result


def append(call: Attention, cache: Tensor, index: int, positions: Tensor, rows: Tensor, descale: Tensor | None) -> None:
    """Stores one sequence's new rows in a cache, except those whose place does not exist."""
    entry_rows = cache.shape[1]
    if call.block_table is None:
        entry = index if call.cache_batch_idx is None else int(call.cache_batch_idx[index])
        table = torch.tensor([entry], device=cache.device)
    else:
        table = call.block_table[index]
    if rows.element_size() == 1:
        descale = None  # Rows that come as FP8 are already stored values.
    rows = (rows.double().transpose(0, 1) / head_factors(descale, index, cache.shape[2])).transpose(0, 1)
    if cache.element_size() == 1:
        rows = rows.clamp(-torch.finfo(cache.dtype).max, torch.finfo(cache.dtype).max)
    pages = table.tolist()
    for position, row in zip(positions.tolist(), rows.float(), strict=True):
        if position < len(pages) * entry_rows and 0 <= pages[position // entry_rows] < len(cache):
            cache[pages[position // entry_rows], position % entry_rows] = row
