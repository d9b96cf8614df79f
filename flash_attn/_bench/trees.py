"""Speculative decoding as a benchmark case: a tree of draft tokens, beside a chain of as many."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_attn._api.serving import flash_attn_with_kvcache, unified_attention
from flash_attn._bench.contest import Contender, Contenders, ContestRow

DRAFTS, PAGE_SIZE = 16, 16


@dataclass(frozen=True)
class TreeCase:
    argument: str  # The one that carries the tree: "qq_bias" or "attn_mask".
    batch: int
    length: int  # Of each sequence, with its drafts.
    heads: int = 32
    heads_k: int = 8
    head_dim: int = 128

    has_backward: ClassVar[bool] = False

    def label(self) -> str:
        return f"{self.argument} {self.batch}x{DRAFTS}x{self.length} {self.heads}:{self.heads_k}x{self.head_dim}"

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders:
        inputs = TreeInputs(self, dtype, device)
        return {"ours": lambda: inputs.contender(tree=True), "ours/chain": lambda: inputs.contender(tree=False)}


class TreeInputs:
    def __init__(self, case: TreeCase, dtype: torch.dtype, device: torch.device) -> None:
        self.case, self.device = case, device
        with device:
            self.q = torch.randn(case.batch, DRAFTS, case.heads, case.head_dim, dtype=dtype)
            self.k, self.v = torch.randn(2, case.batch, case.length, case.heads_k, case.head_dim, dtype=dtype)
            self.lengths = torch.full((case.batch,), case.length, dtype=torch.int32)

    def contender(self, tree: bool) -> Contender:
        """In the tree, a token's parent is (token - 1) // 2."""
        visible = torch.ones(DRAFTS, self.case.length, dtype=torch.bool, device=self.device)
        drafts = visible[:, -DRAFTS:].copy_(torch.eye(DRAFTS))
        for token in range(1, DRAFTS):
            drafts[token] |= drafts[(token - 1) // 2 if tree else token - 1]

        def error(out: Tensor) -> float:
            q, k, v = (x[-1].transpose(0, 1).float() for x in (self.q, self.k, self.v))
            expected = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1)
            return float((out.view_as(self.q)[-1] - expected).norm() / expected.norm())

        call = self._unified if self.case.argument == "qq_bias" else self._cached
        return Contender(call(visible if tree else None), self.k.nbytes + self.v.nbytes, error, graphed=True)

    def _cached(self, visible: Tensor | None) -> Callable[[], Tensor]:
        mask = None if visible is None else visible.repeat(self.case.batch, 1, 1, 1)
        return lambda: flash_attn_with_kvcache(
            self.q, self.k, self.v, cache_seqlens=self.lengths, causal=True, attn_mask=mask
        )

    def _unified(self, visible: Tensor | None) -> Callable[[], Tensor]:
        case, q = self.case, self.q.flatten(0, 1)
        k, v = (x.view(-1, PAGE_SIZE, case.heads_k, case.head_dim) for x in (self.k, self.v))
        table = torch.arange(len(k), dtype=torch.int32, device=self.device).view(case.batch, -1)
        starts = torch.arange(case.batch + 1, dtype=torch.int32, device=self.device) * DRAFTS
        bias, out = None if visible is None else visible[:, -DRAFTS:].float().log(), torch.empty_like(q)
        return lambda: unified_attention(
            q, k, v, out, starts, DRAFTS, self.lengths, case.length, None, True, None, table, 0.0, None, None, None,
            qq_bias=bias,
        )  # fmt: skip


def rows(gpu: bool) -> list[ContestRow]:
    shapes = ((1, 8192), (8, 2048), (32, 8192), (4, 65536)) if gpu else ((2, 512),)
    return [ContestRow(TreeCase(argument, *shape)) for argument in ("qq_bias", "attn_mask") for shape in shapes]
