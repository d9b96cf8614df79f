"""What a server runs between decoding one token and a dense prefill, as benchmark cases."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

import flash_attn
from flash_attn import v3
from flash_attn._bench.contest import Contender, Contenders, ContestRow
from flash_attn._bench.peers import flash_attention_3
from flash_attn._integrations.sdpa.function import scaled_dot_product_attention

PAGE_SIZE = 16
CHECKED_QUERIES = 16
HEAD_START_CYCLES = 400_000
Request = tuple[int, int]  # Its queries and its keys.
Work = Callable[[], Tensor]


@dataclass(frozen=True)
class Batch:
    """`kind` names the call, and with it the contenders."""

    kind: Literal["cache", "FP8 cache", "mixed", "dense", "ragged", "shared card"]
    requests: tuple[Request, ...]
    heads: int = 32
    heads_k: int = 8
    head_dim: int = 128
    causal: bool = True
    empty: int = 0  # Ragged: sequences without tokens, after the others.
    held: int = 0  # Shared card: the multiprocessors that another stream holds.

    has_backward: ClassVar[bool] = False

    def label(self) -> str:
        runs = [(len(list(run)), *request) for request, run in groupby(self.requests)]
        lengths = [queries for queries, _ in self.requests]
        shape = " + ".join(f"{count}x{queries}:{keys}" for count, queries, keys in runs)
        shape = shape if len(runs) <= 3 else f"{len(lengths)}x{min(lengths)}..{max(lengths)}"
        notes = ["causal"] * self.causal + [f"{n} {name}" for name in ("empty", "held") if (n := getattr(self, name))]
        return " ".join([self.kind, shape, f"h{self.heads}:{self.heads_k} d{self.head_dim}", *notes])

    def flops(self) -> float:
        scores = sum(queries * (keys - self.causal * queries / 2) for queries, keys in self.requests)
        return 4 * self.heads * self.head_dim * scores

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders:
        inputs = _Inputs(self, dtype, device)
        makers: dict[str, dict[str, Callable[[], Work]]] = {
            "cache": {"ours": inputs.paged, "fa3": inputs.fa3},
            "FP8 cache": {"ours": partial(inputs.paged, torch.float8_e4m3fn), "ours/16-bit": inputs.paged},
            "mixed": {"ours": inputs.unified, "ours/apart": inputs.apart},
            "dense": {"ours": inputs.dense, "ours/switch": inputs.switched, "fa2": inputs.fa2, "fa3": inputs.fa3},
            "ragged": {"ours": partial(inputs.ragged, self.empty), "fa2": inputs.fa2, "fa3": inputs.fa3},
            "shared card": {"ours": inputs.dense, "ours/alone": inputs.dense},
        }
        chosen = makers[self.kind] | ({"ours/no empty": inputs.ragged} if self.empty else {})
        graphed = self.kind in ("cache", "FP8 cache", "mixed")

        def contender(name: str) -> Contender:
            made = Contender(chosen[name](), self.flops(), inputs.error, graphed=graphed)
            return replace(made, context=inputs.another_stream) if self.held and name == "ours" else made

        return {name: partial(contender, name) for name in chosen}


def _work(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Work:
    return partial(function, *arguments, **keywords)


class _Inputs:
    """The requests' tokens, end to end."""

    def __init__(self, batch: Batch, dtype: torch.dtype, device: torch.device) -> None:
        self.batch, self.device, self.causal = batch, device, batch.causal
        self.len_q, self.len_k = zip(*batch.requests, strict=True)
        self.q = torch.randn(sum(self.len_q), batch.heads, batch.head_dim, dtype=dtype, device=device)
        keys = torch.randn(2, sum(self.len_k), batch.heads_k, batch.head_dim, dtype=dtype, device=device)
        self.k, self.v = keys.to(torch.float8_e4m3fn).to(dtype) if batch.kind == "FP8 cache" else keys

    def error(self, out: Tensor) -> float:
        """Over the last queries of the first and the last request."""
        out, errors = out.reshape(self.q.shape), [0.0 if out.isfinite().all() else torch.inf]
        for index in (0, -1):
            q, actual = (x.split(self.len_q)[index][-CHECKED_QUERIES:].float() for x in (self.q, out))
            k, v = (x.split(self.len_k)[index].float() for x in (self.k, self.v))
            scores = torch.einsum("qhgd,khd->hgqk", q.unflatten(1, (k.shape[1], -1)), k) * q.shape[-1] ** -0.5
            if self.causal:
                scores += torch.full_like(scores[0, 0], -torch.inf).triu(len(k) - len(q) + 1)
            expected = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)
            errors.append(float((actual - expected).norm() / expected.norm()))
        return max(errors)

    def _int32(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _boundaries(self, lengths: Sequence[int], empty: int = 0) -> Tensor:
        return self._int32([0, *accumulate([*lengths, *[0] * empty])])

    def _batched(self) -> list[Tensor]:
        return [x.unflatten(0, (len(self.len_q), -1)) for x in (self.q, self.k, self.v)]

    def _ragged(self, empty: int = 0) -> tuple[Any, ...]:
        boundaries = (self._boundaries(lengths, empty) for lengths in (self.len_q, self.len_k))
        return self.q, self.k, self.v, *boundaries, max(self.len_q), max(self.len_k)

    @cached_property
    def _pages(self) -> tuple[Tensor, Tensor, Tensor]:
        """The two pools, shuffled, and the table."""
        order = torch.randperm(len(self.k) // PAGE_SIZE, device=self.device)
        rows = order.argsort().int().split([length // PAGE_SIZE for length in self.len_k])
        k, v = (x.unflatten(0, (-1, PAGE_SIZE))[order] for x in (self.k, self.v))
        return k, v, torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)

    def paged(self, stored: torch.dtype | None = None) -> Work:
        *pools, table = self._pages
        tensors = self._batched()[0], *(pool.to(stored or pool.dtype) for pool in pools)
        options = {"cache_seqlens": self._int32(self.len_k), "block_table": table, "causal": self.causal}
        return _work(flash_attn.flash_attn_with_kvcache, *tensors, **options)

    def unified(self, part: slice = slice(None), out: Tensor | None = None) -> Work:
        k, v, table = self._pages
        out = torch.empty_like(self.q) if out is None else out
        len_q, len_k, first = self.len_q[part], self.len_k[part], sum(self.len_q[: part.start or 0])
        rows = slice(first, first + sum(len_q))
        lengths = self._boundaries(len_q), max(len_q), self._int32(len_k), max(len_k)
        options = None, self.causal, (-1, -1), table[part], 0.0, None, None, None
        return _work(flash_attn.unified_attention, self.q[rows], k, v, out[rows], *lengths, *options)

    def apart(self) -> Work:
        """A call for each run of equal requests."""
        out, ends = torch.empty_like(self.q), list(accumulate(len(list(run)) for _, run in groupby(self.len_q)))
        calls = [self.unified(slice(begin, end), out) for begin, end in zip([0, *ends], ends, strict=False)]

        def work() -> Tensor:
            for call in calls:
                call()
            return out

        return work

    def dense(self) -> Work:
        return _work(flash_attn.flash_attn_func, *self._batched(), causal=self.causal)

    def ragged(self, empty: int = 0) -> Work:
        return _work(flash_attn.flash_attn_varlen_func, *self._ragged(empty), causal=self.causal)

    def switched(self) -> Work:
        q, k, v = (x.transpose(1, 2) for x in self._batched())
        return lambda: scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=True).transpose(1, 2)

    def fa2(self) -> Work:
        ragged = self.batch.kind == "ragged"
        arguments = self._ragged() if ragged else (*self._batched(), None, None, self.len_q[0], self.len_k[0])
        return lambda: torch.ops.aten._flash_attention_forward(*arguments, 0.0, self.causal, False)[0]

    def fa3(self) -> Work:
        module = flash_attention_3()
        if self.batch.kind == "ragged":
            return _work(module.flash_attn_varlen_func, *self._ragged(), causal=self.causal)
        if self.batch.kind == "dense":
            return _work(module.flash_attn_func, *self._batched(), causal=self.causal, num_splits=0)
        options = {"cache_seqlens": self._int32(self.len_k), "causal": self.causal}
        return _work(module.flash_attn_with_kvcache, *self._batched(), **options)

    @contextmanager
    def another_stream(self) -> Iterator[None]:
        """Meanwhile, another stream runs a call of about 20 ms on only so many multiprocessors."""
        if self.device.type != "cuda" or torch.cuda.get_device_capability(self.device) != (9, 0):
            raise NotImplementedError("needs Hopper, whose kernels can be kept to some of the multiprocessors")
        margin = torch.cuda.get_device_properties(self.device).multi_processor_count - self.batch.held
        tokens = self.q.new_zeros(1, 16384, self.batch.held, 128)
        own, other = torch.cuda.current_stream(self.device), torch.cuda.Stream(self.device)
        other.wait_stream(own)
        with torch.cuda.stream(other):
            v3.flash_attn_func(tokens, tokens, tokens, sm_margin=margin)
        torch.cuda._sleep(HEAD_START_CYCLES)
        yield
        own.wait_stream(other)


def _like(count: int, queries: int, keys: int) -> tuple[Request, ...]:
    return ((queries, keys),) * count


def rows(gpu: bool) -> list[ContestRow]:
    if not gpu:
        small = Batch("cache", _like(2, 8, 512), 4, 2)
        return [
            *(ContestRow(replace(small, kind=kind)) for kind in ("cache", "FP8 cache")),
            ContestRow(replace(small, kind="mixed", requests=_like(4, 1, 512) + _like(1, 64, 512))),
            ContestRow(replace(small, kind="dense", causal=False)),
            ContestRow(replace(small, kind="ragged", requests=_like(8, 32, 32), empty=64)),
        ]
    draw = random.Random(0).randint
    short = Batch("ragged", tuple((length, length) for length in (draw(32, 160) for _ in range(400))))
    dense = Batch("shared card", _like(8, 4096, 4096), 16, 16, causal=False)
    steps = (1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 256, 257, 511, 512)
    groups = {
        "table": [
            Batch("cache", _like(64, 1, 4096), 64, 1),
            Batch("cache", _like(32, 8, 8192), 64, 8),
            Batch("cache", _like(32, 32, 8192)),
            Batch("cache", _like(8, 128, 8192)),
            Batch("cache", _like(1, 512, 32768)),
            Batch("cache", _like(2, 2048, 16384)),
            Batch("cache", _like(2, 4096, 4096), 64, 8, 64),
        ],
        "prefill": [Batch("FP8 cache", _like(2, 2048, 16384)), Batch("FP8 cache", _like(1, 512, 32768))],
        "one call": [Batch("mixed", _like(64, 1, 8192) + _like(8, 8, 8192) + _like(1, 2048, 8192))],
        "few queries": [
            Batch("dense", _like(1, 64, 262144), 8, 1, 64, causal=False),
            Batch("dense", _like(1, 256, 50176), 1, 1, 256, causal=False),
        ],
        "short": [
            short,
            replace(short, empty=4096),
            Batch("ragged", _like(4096, 64, 64), 16, 16, 80, causal=False),
            Batch("dense", _like(2048, 16, 16), 16, 16, causal=False),
            Batch("ragged", _like(2048, 16, 16), 16, 16, causal=False),
        ],
        "two streams": [replace(dense, held=1), replace(dense, held=16), replace(dense, held=16, causal=True)],
        "steps": [Batch("cache", _like(8, queries, 8192)) for queries in steps],
    }
    return [ContestRow(batch, note) for note, batches in groups.items() for batch in batches]
