"""Score functions under a causal block mask as benchmark cases, against compiled FlexAttention."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorchs

from flash_attn._api.flex import flex_attention
from flash_attn._bench.contest import Contender, Contenders, ContestRow
from flash_attn._bench.masks import MaskCase, MaskInputs

CAP, DISTANCES = 30.0, 32


@dataclass(frozen=True)
class ScoreCase(MaskCase):
    function: str = ""

    def label(self) -> str:
        return super().label().replace(self.kind, self.function)

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders:
        inputs = ScoreInputs(self, dtype, device, backward)

        def compiled() -> Contender:
            torch.compiler.reset()  # Past its limit on recompilations, torch would fall back to eager code.
            return inputs.race(torch.compile(pytorchs.flex_attention, dynamic=False))

        return {"ours": lambda: inputs.race(flex_attention), "flex": compiled}


class ScoreInputs(MaskInputs):
    def __init__(self, case: ScoreCase, dtype: torch.dtype, device: torch.device, backward: bool) -> None:
        super().__init__(case, dtype, device, backward)
        self.function = case.function
        self.table = torch.randn(1, case.heads, DISTANCES, device=device)
        if case.function == "learned table":
            self.leaves.append(self.table.requires_grad_(backward))

    def score_mod(self) -> Callable[..., Tensor]:
        heads, table = self.case.heads, self.table[0]
        return {
            "ALiBi": lambda s, b, h, q, k: s + (k - q) * torch.exp2(-8.0 * (h + 1) / heads),
            "soft cap": lambda s, b, h, q, k: CAP * torch.tanh(s / CAP),
            "learned table": lambda s, b, h, q, k: s + table[h, (q - k).clamp(0, DISTANCES - 1)],
        }[self.function]

    def race(self, attend: Callable[..., Tensor]) -> Contender:
        return self.contender(partial(attend, self.q, self.k, self.v, self.score_mod(), self.block_mask))

    def final_scores(self, scores: Tensor, place: Sequence[Tensor], learned: Sequence[Tensor]) -> Tensor:
        if learned:  # The gradient of an index takes minutes where nearly all scores read one element.
            distances = (place[2] - place[3]).clamp(0, DISTANCES - 1)
            scores = scores + learned[0].expand(len(distances), -1).gather(1, distances)
        else:
            scores = self.score_mod()(scores, *place)
        return scores.masked_fill(~self.rule(*place), -math.inf)


def rows(gpu: bool) -> list[ContestRow]:
    length, heads = (16384, 16) if gpu else (1024, 2)
    functions = "ALiBi", "soft cap", "learned table"
    return [ContestRow(ScoreCase("triangle", 1, length, heads, 128, function)) for function in functions]
