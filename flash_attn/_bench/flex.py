"""Block masks and score functions as benchmark cases, beside compiled FlexAttention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from flash_attn._api.flex import flex_attention
from flash_attn._bench.contest import Contender, Contenders, ContestRow

Function = Callable[..., Tensor]
BLOCK, DISTANCES, CAP = 128, 32, 30.0
CHECKED_ROWS = 1024  # At a time.


@dataclass(frozen=True)
class FlexCase:
    mask: str
    score: str
    length: int
    heads: int

    has_backward: ClassVar[bool] = True
    head_dim: ClassVar[int] = 128

    def label(self) -> str:
        return f"1x{self.length}x{self.heads}x{self.head_dim} {self.score or self.mask}"

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders:
        """Both rates count the blocks that are not empty."""
        inputs = FlexInputs(self, dtype, device, backward)

        def compiled() -> Contender:
            from torch.nn.attention import flex_attention as pytorchs

            torch.compiler.reset()  # Past its limit on recompilations, torch would fall back to eager code.
            return inputs.contender(torch.compile(pytorchs.flex_attention, dynamic=False))

        return {"ours": lambda: inputs.contender(flex_attention), "flex": compiled}


def _mask_mod(case: FlexCase, device: torch.device) -> Function:
    generator, length = torch.Generator().manual_seed(0), case.length
    if case.mask == "documents":  # Eight of them, within a quarter of the same length.
        ends = (0.75 + torch.rand(8, generator=generator) / 2).cumsum(0)
        document = torch.bucketize(torch.arange(length), ends * length / ends[-1]).to(device, torch.int32)
        return lambda b, h, q, k: (document[q] == document[k]) & (k <= q)
    if case.mask == "prefix":
        return lambda b, h, q, k: (k < length * 3000 // 16384) | (k <= q)
    if case.mask == "neighbourhood":
        side = math.isqrt(length)
        return lambda b, h, q, k: (
            ((q // side - k // side).abs() <= side // 8) & ((q % side - k % side).abs() <= side // 8)
        )
    if case.mask == "20% of blocks":
        blocks = length // BLOCK
        chosen = ((torch.rand(case.heads, blocks, blocks, generator=generator) < 0.2) | torch.eye(blocks).bool()).to(
            device
        )
        return lambda b, h, q, k: chosen[h, q // BLOCK, k // BLOCK]
    return lambda b, h, q, k: k <= q


class FlexInputs:
    def __init__(self, case: FlexCase, dtype: torch.dtype, device: torch.device, backward: bool) -> None:
        from torch.nn.attention.flex_attention import create_block_mask

        self.case, self.backward = case, backward
        shape = 1, case.heads, case.length, case.head_dim
        *self.qkv, self.dout = (
            torch.randn(shape, dtype=dtype, device=device).requires_grad_(backward) for _ in range(4)
        )
        self.table = torch.randn(case.heads, DISTANCES, device=device, requires_grad=backward)
        self.leaves = [*self.qkv, self.table] if case.score == "learned table" else self.qkv
        self.mask_mod = _mask_mod(case, device)
        if case.mask == "20% of blocks":
            self.block_mask = self._whole_blocks(device)
        else:
            self.block_mask = create_block_mask(self.mask_mod, None, None, case.length, case.length, device)

    def _whole_blocks(self, device: torch.device) -> Any:
        """create_block_mask would evaluate every score of every head."""
        from torch.nn.attention.flex_attention import BlockMask

        starts = torch.arange(0, self.case.length, BLOCK, device=device)
        chosen = self.mask_mod(0, torch.arange(self.case.heads, device=device)[:, None, None], starts[:, None], starts)
        counts, indices = chosen.sum(-1)[None].int(), chosen.argsort(dim=-1, descending=True, stable=True)[None].int()
        return BlockMask.from_kv_blocks(torch.zeros_like(counts), indices, counts, indices, BLOCK, self.mask_mod)

    @property
    def score_mod(self) -> Function | None:
        heads, table = self.case.heads, self.table
        return {
            "ALiBi": lambda s, b, h, q, k: s + (k - q) * torch.exp2(-8.0 * (h + 1) / heads),
            "soft cap": lambda s, b, h, q, k: CAP * torch.tanh(s / CAP),
            "learned table": lambda s, b, h, q, k: s + table[h, (q - k).clamp(0, DISTANCES - 1)],
        }.get(self.case.score)

    def contender(self, attend: Function) -> Contender:
        listed = self.block_mask.kv_num_blocks + self.block_mask.full_kv_num_blocks
        scores = float(listed.sum()) * self.case.heads / listed.shape[1] * BLOCK**2
        amount, score_mod = scores * self.case.head_dim * (10 if self.backward else 4), self.score_mod
        if not self.backward:
            return Contender(lambda: [attend(*self.qkv, score_mod, self.block_mask)], amount, self.error)
        out = attend(*self.qkv, score_mod, self.block_mask)
        return Contender(
            lambda: torch.autograd.grad(out, self.leaves, self.dout, retain_graph=True), amount, self.error
        )

    @cached_property
    def _expected(self) -> Sequence[Tensor]:
        """The last head's results, in fp32."""
        q, k, v = (x[0, -1].detach().float().requires_grad_(self.backward) for x in self.qkv)
        keys = torch.arange(len(k), device=q.device)
        head, outs = keys.new_full((1, 1), self.case.heads - 1), []
        for rows in keys.split(CHECKED_ROWS):
            place = 0, head, rows[:, None], keys
            scores = q[rows] @ k.T * self.case.head_dim**-0.5
            scores = self.score_mod(scores, *place) if self.score_mod else scores
            out = scores.masked_fill(~self.mask_mod(*place), -torch.inf).softmax(-1) @ v
            outs.append(out.detach())
            if self.backward:
                out.backward(self.dout[0, -1, rows].detach().float())
        if not self.backward:
            return [torch.cat(outs)]
        gradients = [x.grad for x in (q, k, v) if x.grad is not None]
        return gradients if self.table.grad is None else [*gradients, self.table.grad[-1]]

    def error(self, results: Sequence[Tensor]) -> float:
        if not all(result.isfinite().all() for result in results):
            return math.inf
        last_heads = [result[0, -1] if result.dim() == 4 else result[-1] for result in results]
        return max(float((x - y).norm() / y.norm()) for x, y in zip(last_heads, self._expected, strict=True))


def _sizes(gpu: bool) -> tuple[int, int]:
    return (16384, 16) if gpu else (1024, 2)


def block_rows(gpu: bool) -> list[ContestRow]:
    masks = "documents", "prefix", "neighbourhood", "20% of blocks"
    return [ContestRow(FlexCase(mask, "", *_sizes(gpu))) for mask in masks]


def score_rows(gpu: bool) -> list[ContestRow]:
    return [ContestRow(FlexCase("causal", score, *_sizes(gpu))) for score in ("ALiBi", "soft cap", "learned table")]
