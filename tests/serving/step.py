"""One step of a server: its description, its tensors, and what the cache and the results must hold afterwards."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

import flash_attn
from tests.support import compare, oracle
from tests.support.case import DTYPES, STORED
from tests.support.memory import poisoned_allocations


@dataclass(frozen=True)
class Step:
    cached: tuple[int, ...] = (150, 37)  # cache_seqlens.
    len_q: int | tuple[int, ...] = 1  # A tuple makes the queries ragged.
    new: int = 0  # Tokens to append.
    capacity: int = 0  # 0: a little more than is needed.
    heads: int = 4
    heads_k: int = 2
    head_dim: int = 128
    head_dim_v: int = 0
    dtype: str = "bf16"
    kv_dtype: str = ""
    page_size: int = 0
    indexed: bool = False  # Passes cache_batch_idx.
    leftpad: tuple[int, ...] | None = None
    head_major: bool = False  # The cache's layout.
    rotary_dim: int = 0
    interleaved: bool = True
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    chunk: int = 0
    scale: float | None = None
    softcap: float = 0.0
    alibi: bool = False
    sink: bool = False
    descales: bool = False
    num_splits: int = 0
    gain: float = 1.0  # On q.

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def batch(self):
        return len(self.cached)

    @property
    def ragged(self):
        return isinstance(self.len_q, tuple)

    @property
    def lengths_q(self):
        return self.len_q if self.ragged else (self.len_q,) * self.batch

    @property
    def slots(self):
        """The tokens that each sequence has room for."""
        wanted, page = self.capacity or max(self.cached) + self.new + 3, self.page_size or 1
        return -(-wanted // page) * page

    def query(self, backward):
        return {
            "backward": backward,
            "dtype": DTYPES[self.dtype],
            "kv_dtype": STORED[self.kv_dtype or self.dtype],
            "head_dim": self.head_dim,
            "head_dim_v": self.head_dim_v or self.head_dim,
            "batch": self.batch,
            "seqlen_q": max(self.lengths_q),
            "seqlen_k": max(self.cached) if self.ragged else self.slots,
            "heads": self.heads,
            "heads_k": self.heads_k,
            "softmax_scale": self.scale,
            "softcap": self.softcap,
            "alibi": self.alibi,
            "varlen": self.ragged,
            "page_size": self.page_size or None,
            "num_splits": self.num_splits,
        }


def rotate(x, cos, sin, positions, interleaved):
    """x (tokens, heads, size) in fp32, which holds the products of 16-bit values exactly."""
    x, pairs = x.float().clone(), cos.shape[1]
    cos, sin = cos[positions, None].float(), sin[positions, None].float()
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    first, second = (x[..., half].clone() for half in halves)
    x[..., halves[0]], x[..., halves[1]] = first * cos - second * sin, first * sin + second * cos
    return x


def rotary_tables(positions, rotary_dim, dtype):
    angles = torch.rand(positions, rotary_dim // 2, generator=torch.Generator().manual_seed(1)) * 2 * torch.pi
    return angles.cos().to(dtype), angles.sin().to(dtype)


def as_stored(values, dtype):
    """fp32 values as a cache of this dtype holds them."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype).float()


class Server:
    """A step's tensors. Every slot without a live key holds NaN, and so does a spare entry at either end of a cache.

    `arguments` are flash_attn_with_kvcache's, on the back end's device; `keys` and `values` model the pools in fp32.
    """

    def __init__(self, backend, step, seed=0):
        backend.require_case(step)
        self.step, self.device = step, backend.device
        self.dtype, self.stored = DTYPES[step.dtype], STORED[step.kv_dtype or step.dtype]
        self._generator = torch.Generator().manual_seed(seed)
        self._draw_options()
        self.keys, self.values = (self._draw_pool(size) for size in (step.head_dim, step.head_dim_v or step.head_dim))
        self.pools = [self._on_device(pool) for pool in (self.keys, self.values)]
        self.arguments = {name: self._moved(value) for name, value in self._host.items()}
        self.arguments["k_cache"], self.arguments["v_cache"] = (pool[1:-1] for pool in self.pools)

    def _normal(self, *shape):
        return torch.randn(shape, generator=self._generator)

    def _draw_options(self):
        step, batch = self.step, self.step.batch
        self.page = step.page_size or step.slots
        pages = step.slots // self.page
        self.entries = batch * pages + 2
        order = torch.randperm(self.entries, generator=self._generator).int()
        self.table = (order if step.page_size or step.indexed else order.sort().values)[:-2].view(batch, pages)
        tokens = (sum(step.len_q),) if step.ragged else (batch, step.len_q)
        host = self._host = {
            "q": (step.gain * self._normal(*tokens, step.heads, step.head_dim)).to(self.dtype),
            "cache_seqlens": torch.tensor(step.cached, dtype=torch.int32),
            "block_table": self.table if step.page_size else None,
            "cache_batch_idx": self.table[:, 0] if step.indexed else None,
            "cache_leftpad": torch.tensor(step.leftpad, dtype=torch.int32) if step.leftpad else None,
            "alibi_slopes": 0.2 * self._normal(batch, step.heads).abs() if step.alibi else None,
            "learnable_sink": 2 * self._normal(step.heads) if step.sink else None,
            "softmax_scale": step.scale,
            "causal": step.causal,
            "window_size": step.window,
            "attention_chunk": step.chunk,
            "softcap": step.softcap,
            "rotary_interleaved": step.interleaved,
            "num_splits": step.num_splits,
        }
        for name in ("k_descale", "v_descale"):
            host[name] = 0.02 + 0.01 * self._normal(batch, step.heads_k).abs() if step.descales else None
        if step.new:
            for name, size in (("k", step.head_dim), ("v", step.head_dim_v or step.head_dim)):
                host[name] = self._normal(batch, step.new, step.heads_k, size).to(self.dtype)
        if step.rotary_dim:
            host["rotary_cos"], host["rotary_sin"] = rotary_tables(step.slots, step.rotary_dim, self.dtype)

    def _draw_pool(self, size):
        pool = torch.full((self.entries + 2, self.page, self.step.heads_k, size), torch.nan)
        for sequence, cached in enumerate(self.step.cached):
            place = self.place(sequence, self._first_key(sequence), cached)
            drawn = self._normal(len(place[0]), *pool.shape[2:]) * (40 if self.step.descales else 1)
            pool[place] = as_stored(drawn, self.stored)
        return pool

    def _on_device(self, pool):
        pool = pool.to(self.stored, copy=True).to(self.device)
        return pool.transpose(1, 2).contiguous().transpose(1, 2) if self.step.head_major else pool

    def _moved(self, value):
        return value.to(self.device, copy=True) if isinstance(value, torch.Tensor) else value

    def _first_key(self, sequence):
        return self.step.leftpad[sequence] if self.step.leftpad else 0

    def _descale(self, name, sequence):
        descale = self._host[f"{name}_descale"]
        return 1.0 if descale is None else descale[sequence, :, None]

    def _rotated(self, x, positions):
        if not self.step.rotary_dim:
            return x.float()
        return rotate(x, self._host["rotary_cos"], self._host["rotary_sin"], positions, self.step.interleaved)

    def place(self, sequence, begin, end):
        """Indexes a pool at these positions of a sequence."""
        positions = torch.arange(begin, max(begin, end))
        return self.table[sequence, positions // self.page].long() + 1, positions % self.page

    def with_kvcache(self, **changes):
        with poisoned_allocations():
            return flash_attn.flash_attn_with_kvcache(**self.arguments | changes, return_softmax_lse=True)

    def boundaries(self, lengths):
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.device)

    def unified_arguments(self):
        step, given = self.step, self.arguments
        shape = (*given["q"].shape[:2], given["v_cache"].shape[-1])
        shared = ("q", "softmax_scale", "causal", "window_size", "block_table", "softcap", "alibi_slopes")
        return {name: given[name] for name in (*shared, "attention_chunk", "k_descale", "v_descale")} | {
            "k": given["k_cache"],
            "v": given["v_cache"],
            "out": torch.full(shape, torch.nan, dtype=self.dtype, device=self.device),
            "cu_seqlens_q": self.boundaries(step.len_q),
            "max_seqlen_q": max(step.len_q),
            "seqused_k": given["cache_seqlens"],
            "max_seqlen_k": max(step.cached),
            "q_descale": None,
            "sinks": given["learnable_sink"],
        }

    def unified(self, **changes):
        with poisoned_allocations():
            return flash_attn.unified_attention(**self.unified_arguments() | changes)

    def model_append(self, sequences=None):
        """Writes the new tokens of these sequences to the model of the pools, as far as there is room."""
        step = self.step
        for sequence in (range(step.batch) if sequences is None else sequences) if step.new else ():
            begin = step.cached[sequence]
            end = min(begin + step.new, step.slots)
            keys = self._rotated(self._host["k"][sequence, : end - begin], torch.arange(begin, end))
            values = self._host["v"][sequence, : end - begin].float()
            for name, pool, rows in (("k", self.keys, keys), ("v", self.values, values)):
                pool[self.place(sequence, begin, end)] = as_stored(rows / self._descale(name, sequence), self.stored)

    def cache_faults(self):
        """Compares every slot with the model: exactly, but for the last bit of a rotation in fp32."""
        slack = 1e-6 if self.dtype == torch.float32 and self.step.rotary_dim else 0
        for name, pool, expected in zip("kv", self.pools, (self.keys, self.values), strict=True):
            actual = pool.cpu().float()
            wrong = ~torch.isclose(actual, expected, rtol=0, atol=slack, equal_nan=True)
            yield wrong.any() and f"{name}_cache: {compare.locate(wrong, actual, expected)}"

    def _reference(self, sequence, q, rounding):
        step, host = self.step, self._host
        if step.rotary_dim:
            advance = torch.arange(len(q)) * (step.causal or step.window != (-1, -1) or step.chunk > 0)
            q = self._rotated(q, step.cached[sequence] + advance).to(self.dtype)
        place = self.place(sequence, self._first_key(sequence), min(step.cached[sequence] + step.new, step.slots))
        k, v = (
            pool[place].double() * self._descale(name, sequence)
            for name, pool in (("k", self.keys), ("v", self.values))
        )
        slopes = host["alibi_slopes"][sequence] if step.alibi else None
        options = {"scale": step.scale, "causal": step.causal, "window": step.window, "softcap": step.softcap}
        options["chunk"] = step.chunk
        out, lse = oracle.attention(
            q[None], k[None], v[None], **options, slopes=slopes, sink=host["learnable_sink"], rounding=rounding
        )
        return out[0], lse[0]

    def result_faults(self, out, lse=None, sequences=None):
        """Compares the results of these sequences with attention over the model of the pools."""
        step = self.step
        queries, outs = (x.split(step.len_q) if step.ragged else x for x in (self._host["q"], out))
        chosen = range(step.batch) if sequences is None else sequences
        exact, plain = ([self._reference(b, queries[b], rounding) for b in chosen] for rounding in (None, self.dtype))
        expected = (torch.cat([result[0] for result in results]) for results in (exact, plain))
        yield compare.accuracy_fault("out", torch.cat([outs[b] for b in chosen]), *expected, compare.OUTPUT_FACTOR)
        if lse is not None:
            lses = lse.split(step.len_q, dim=1) if step.ragged else lse
            actual, wanted = torch.cat([lses[b] for b in chosen], 1), torch.cat([result[1] for result in exact], 1)
            yield compare.lse_fault(actual, wanted, step.softcap)

    def verify(self, out, lse=None, sequences=None):
        __tracebackhide__ = True
        compare.report(*self.cache_faults(), *self.result_faults(out, lse, sequences), context=repr(self.step))


def check(backend, step):
    """Runs a step, through unified_attention if it is ragged, and checks the caches and the results."""
    __tracebackhide__ = True
    server = Server(backend, step)
    results = (server.unified(),) if step.ragged else server.with_kvcache()
    server.model_append()
    server.verify(*results)
