"""The benchmark's tables. A CPU gets smaller problems of the same kinds."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from flash_attn._bench import masks, mla, scores, serving, trees
from flash_attn._bench.case import PRECISIONS, Case
from flash_attn._bench.contest import ContestRow
from flash_attn._bench.fused import FusedCase
from flash_attn._bench.host import LayerStack

Metric = Literal["flops", "bytes", "host", "memory"]


@dataclass(frozen=True)
class Row:
    """A case to race. With a baseline, the same contenders also run that plainer case, for comparison."""

    case: Case
    note: str = ""
    baseline: Case | None = None
    by_rate: bool = False  # The baseline is a different amount of work, so compare rates and not times.

    def label(self) -> str:
        return f"{self.case.label()} {self.note}".strip()


@dataclass(frozen=True)
class Suite:
    summary: str
    metric: Metric
    rows: Callable[[bool], Sequence[Row | ContestRow]]  # Of whether the device is a GPU.


def _square(batch: int, length: int, heads: int, heads_k: int, head_dim: int, causal: bool) -> Case:
    return Case(batch, length, length, heads, heads_k, head_dim, causal)


def _grid_case(gpu: bool, head_dim: int, causal: bool, length: int) -> Case:
    tokens, width = (32768, 2048) if gpu else (2048, 256)
    return _square(tokens // length, length, width // head_dim, width // head_dim, head_dim, causal)


def _grid(gpu: bool) -> list[Row]:
    head_dims, lengths = ((64, 128, 256), (1024, 4096, 16384)) if gpu else ((64, 128), (512, 2048))
    return [Row(_grid_case(gpu, *point)) for point in product(head_dims, (False, True), lengths)]


def _models(gpu: bool) -> list[Row]:
    shapes = [
        (4, 4096, 64, 8, 128, True),
        (5, 1900, 40, 8, 128, True),
        (2, 6000, 32, 32, 96, True),
        (2, 5000, 16, 8, 256, True),
        (128, 197, 12, 12, 64, False),
        (8, 1369, 16, 16, 80, False),
        (8, 1024, 16, 16, 72, False),
        (1, 17776, 30, 30, 64, False),
        (1, 4608, 24, 24, 128, False),
        (3, 3000, 28, 4, 128, True),
    ]
    if not gpu:
        shapes = [(-(-b // 8), min(s, 1500), max(2, h // hk), 1 + (h == hk), d, c) for b, s, h, hk, d, c in shapes]
    return [Row(_square(*shape)) for shape in shapes]


def _corners(gpu: bool) -> list[Row]:
    small_heads = [_square(16, 2048, 16, 16, 32, False), _square(2, 4096, 8, 8, 40, False)]
    crosses = [Case(1, 32760, 512, 12, 12, 128), Case(2, 4096, 77, 8, 8, 40), Case(8, 4096, 77, 10, 10, 64)]
    sharp = replace(_square(4, 8192, 16, 16, 128, True), sharpness=4)
    fp8 = [
        replace(_grid_case(True, *point), sharpness=4, precision="fp8_inputs")
        for point in ((128, False, 16384), (256, True, 4096))
    ]
    rows = [*map(Row, small_heads + crosses), Row(sharp, "q times 4"), *(Row(case, "FP8, q times 4") for case in fp8)]
    return rows if gpu else [replace(row, case=_shrunk(row.case)) for row in rows]


def _shrunk(case: Case) -> Case:
    return replace(
        case, batch=1, heads=2, heads_k=2, seqlen_q=min(case.seqlen_q, 2048), seqlen_k=min(case.seqlen_k, 2048)
    )


def _features(gpu: bool) -> list[Row]:
    medium, long, window = (4096, 16384, 1024) if gpu else (1024, 2048, 128)
    plain, plain_long = (_grid_case(gpu, 128, True, length) for length in (medium, long))
    draw = random.Random(0)
    lengths = (32, medium, *(draw.randint(32, medium) for _ in range(14 if gpu else 2)))
    ragged = replace(_square(len(lengths), medium, *((32, 8) if gpu else (4, 1)), 128, True), lengths=lengths)
    return [
        Row(replace(plain, lengths=(medium,) * plain.batch), "varlen", plain),
        Row(ragged, "ragged", plain, by_rate=True),
        Row(replace(plain_long, window=window), f"window {window}", plain_long),
        Row(replace(plain_long, deterministic=True), "deterministic", plain_long),
        Row(replace(plain, softcap=30.0), "soft cap", plain),
        Row(replace(plain, alibi=True), "ALiBi", plain),
        Row(replace(plain, dropout=0.1), "dropout 0.1", plain),
    ]


def _low_precision(gpu: bool) -> list[Row]:
    head_dims, lengths = ((128, 256), (4096, 16384)) if gpu else ((128,), (2048,))
    cases = [_grid_case(gpu, *point) for point in product(head_dims, (False, True), lengths)]
    return [Row(replace(case, precision=precision), precision, case) for precision in PRECISIONS for case in cases]


def _decode(gpu: bool) -> list[Row]:
    sizes = [(1, 4096), (1, 65536), (16, 4096), (16, 32768), (128, 4096)] if gpu else [(1, 4096), (8, 2048)]
    return [Row(Case(batch, 1, context, 32, 8, 128, causal=True, decode=True)) for batch, context in sizes]


def _cache(gpu: bool) -> list[Row]:
    cases = [row.case for row in _decode(gpu)]
    return [
        *(Row(replace(case, page_size=16), "pages of 16", case) for case in cases),
        *(Row(replace(case, seqlen_q=4), "four tokens", case) for case in cases),
        *(Row(replace(case, fp8_cache=True), "FP8 cache", case) for case in cases),
    ]


def _host(gpu: bool) -> list[Row | ContestRow]:
    length, heads = (128, 8) if gpu else (2, 1)
    stacks = [ContestRow(LayerStack(layers, length, heads, 64)) for layers in (1, 16)]
    return [Row(_square(1, length, heads, heads, 64, True)), *stacks]


def _memory(gpu: bool) -> list[Row]:
    cases = [_square(1, length, 4, 4, 128, True) for length in ((4096, 40960) if gpu else (512, 5120))]
    return [*map(Row, cases), *(Row(replace(case, deterministic=True), "deterministic") for case in cases)]


def _fused(gpu: bool) -> list[ContestRow]:
    norms = (8, 17, 33, 64, 65, 128, 768, 1152, 2051, 4096, 4099, 8192, 18432, 32768, 50257, 65536, 262144)
    widths = {
        "cross-entropy": (8, 17, 33, 65, 128, 4099, 32000, 50257, 128256, 262144),
        "RMS norm": norms,
        "layer norm": norms,
        "RMS norm, fp32 residual": (768, 4096, 16384),
        "SwiGLU": (8, 17, 65, 128, 2730, 14336),
        "merge": (8, 16, 33, 64, 65, 72, 128, 256),
    }
    elements = 1 << (28 if gpu else 22)
    return [ContestRow(FusedCase(op, elements // width, width)) for op in widths for width in widths[op]]


def _wide(gpu: bool) -> list[Row | ContestRow]:
    length, heads = (8192, 16) if gpu else (512, 2)
    training = _square(1, length, heads, heads, 512, False), _square(1, length, heads, max(heads // 8, 1), 512, True)
    return [*map(Row, training), *mla.rows(gpu)]


SUITES = {
    "grid": Suite("head sizes, masks and lengths at a constant number of tokens", "flops", _grid),
    "models": Suite("shapes of real models", "flops", _models),
    "corners": Suite("small heads, cross-attention to few keys, and sharp attention", "flops", _corners),
    "features": Suite(
        "varlen, window, determinism, soft cap, ALiBi and dropout beside the plain call", "flops", _features
    ),
    "low-precision": Suite("FP8 inputs, FP8 training and Sage beside the 16-bit call", "flops", _low_precision),
    "masks": Suite("biases, boolean masks and block masks", "flops", masks.rows),
    "decode": Suite("one token over a KV cache", "bytes", _decode),
    "cache": Suite("pages, four tokens and an FP8 cache beside plain decoding", "bytes", _cache),
    "serving": Suite("drafts, chunks, mixed and short batches, and a shared card", "flops", serving.rows),
    "trees": Suite("a tree of 16 draft tokens beside a chain of as many", "bytes", trees.rows),
    "scores": Suite("flex_attention with three score functions", "flops", scores.rows),
    "wide": Suite("head size 512, MLA decoding and top-k keys", "flops", _wide),
    "fused": Suite("cross-entropy, the norms, SwiGLU and merging, beside plain PyTorch", "bytes", _fused),
    "host": Suite("the time that one small call keeps the host busy", "host", _host),
    "memory": Suite("peak memory at one length and at ten times that length", "memory", _memory),
}
