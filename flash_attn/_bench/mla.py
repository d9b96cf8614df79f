"""Multi-head latent attention as benchmark cases: decoding over pages, and prefill with each query's top keys."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from flash_attn._api.explain import arch_of, native_fp8
from flash_attn._api.serving import flash_attn_with_kvcache
from flash_attn._bench.contest import Contender, Contenders, ContestRow
from flash_attn._bench.peers import OURS, flash_attention_3

LATENT, WIDTH = 512, 576


@dataclass(frozen=True)
class MlaCase:
    batch: int
    queries: int
    keys: int
    heads: int
    page_size: int = 64
    top: int = 0  # Each query has its own list of so many keys. Otherwise the mask is causal.
    fp8_cache: bool = False

    has_backward: ClassVar[bool] = False
    head_dim: ClassVar[int] = WIDTH

    def label(self) -> str:
        cache = f"top {self.top}" if self.top else f"pages of {self.page_size}"
        return f"{self.batch}x{self.queries}:{self.keys}x{self.heads} {cache}{', FP8' * self.fp8_cache}"

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders:
        inputs = _Inputs(self, dtype, device)
        keys = self.top or self.keys - (self.queries - 1) / 2
        flops = 2 * (WIDTH + LATENT) * self.batch * self.queries * self.heads * keys

        def contender(prepare: Callable[[], Callable[[], Tensor]]) -> Contender:
            return Contender(prepare(), flops, inputs.error, graphed=True)

        calls = {OURS: inputs.ours, "flashmla": inputs.flash_mla, "fa3": inputs.fa3}
        return {name: partial(contender, prepare) for name, prepare in calls.items()}


class _Inputs:
    def __init__(self, case: MlaCase, dtype: torch.dtype, device: torch.device) -> None:
        self.case = case
        drawn: dict[str, Any] = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
        self.q = torch.randn(case.batch, case.queries, case.heads, WIDTH, dtype=dtype, **drawn)
        cache = torch.randn(case.batch, case.keys, 1, WIDTH, dtype=dtype, **drawn)
        self.cache = cache.to(native_fp8(arch_of(device))) if case.fp8_cache else cache
        self.lengths = torch.full((case.batch,), case.keys, dtype=torch.int32, device=device)
        order = torch.randperm(case.batch * case.keys // case.page_size, **drawn)
        self.pages = self.cache.view(-1, case.page_size, 1, WIDTH)[order]
        self.table = order.argsort().view(case.batch, -1).int()
        if case.top:
            self.lists = torch.rand(case.batch, case.queries, case.keys, **drawn).topk(case.top).indices.int()

    def ours(self) -> Callable[[], Tensor]:
        if self.case.top:
            cache = self.cache
            return partial(flash_attn_with_kvcache, self.q, cache, cache[..., :LATENT], gather_kv_indices=self.lists)
        options: dict[str, Any] = {"cache_seqlens": self.lengths, "block_table": self.table, "causal": True}
        return partial(flash_attn_with_kvcache, self.q, self.pages, self.pages[..., :LATENT], **options)

    def flash_mla(self) -> Callable[[], Tensor]:
        """SGLang's build, which keeps the kernels for Hopper under use_legacy."""
        module, case = importlib.import_module("flash_mla"), self.case
        if case.fp8_cache or case.page_size != 64 or (case.top and case.batch > 1):
            raise NotImplementedError("takes 16-bit pages of 64, or the top keys of one sequence")
        if case.top:
            operands = self.q[0], self.cache[0], self.lists[0, :, None], WIDTH**-0.5
            return lambda: module.flash_mla_sparse_fwd(*operands, use_legacy=True)[0][None]
        # The first call fills in the plan, which must outlive any graph that uses it.
        self.plan = module.get_mla_metadata()[0]
        arguments = self.q, self.pages, self.table, self.lengths, LATENT, self.plan
        return lambda: module.flash_mla_with_kvcache(*arguments, causal=True, use_legacy=True)[0]

    def fa3(self) -> Callable[[], Tensor]:
        """Over a contiguous cache, since PyPI's build has no pages."""
        if self.case.top or self.case.fp8_cache:
            raise NotImplementedError("takes neither lists of keys nor an FP8 latent cache")
        operands = self.q[..., LATENT:], self.cache[..., LATENT:], self.cache[..., :LATENT]
        options = {"qv": self.q[..., :LATENT], "cache_seqlens": self.lengths, "causal": True, "num_splits": 0}
        return partial(flash_attention_3().flash_attn_with_kvcache, *operands, **options)

    def error(self, out: Tensor) -> float:
        """Of the first and the last query, against attention in fp32."""
        if not out.isfinite().all():
            return math.inf
        errors = []
        for sequence, query in ((0, 0), (self.case.batch - 1, self.case.queries - 1)):
            keys = self.cache[sequence, :, 0].float()
            end = self.case.keys - self.case.queries + query + 1
            keys = keys[self.lists[sequence, query]] if self.case.top else keys[:end]
            exact = (self.q[sequence, query].float() @ keys.T * WIDTH**-0.5).softmax(-1) @ keys[:, :LATENT]
            errors.append(float((out[sequence, query] - exact).norm() / exact.norm()))
        return max(errors)


def rows(gpu: bool) -> list[ContestRow]:
    batch, keys, queries = (64, 8192, 4096) if gpu else (2, 512, 16)
    many_heads = MlaCase(batch, 1, keys, 128)
    long = MlaCase(max(batch // 16, 1), 1, 8 * keys, 64)
    groups = {
        "MLA": [replace(many_heads, heads=16), many_heads, replace(many_heads, queries=2), long],
        "top-k": [MlaCase(1, queries, 4 * keys, 128, top=keys // 4)],
        "other MLA": [
            replace(many_heads, page_size=1),
            replace(many_heads, fp8_cache=True),
            MlaCase(1, queries // 8, 4 * keys, 128),
        ],
    }
    return [ContestRow(case, note) for note, cases in groups.items() for case in cases]
