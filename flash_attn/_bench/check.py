"""Checks a result cheaply: all of it for NaN, and two whole (sequence, KV head) slices against fp32 attention."""

import math
from collections.abc import Sequence

import torch

from flash_attn._bench.case import Inputs

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}
PRECISION_TOLERANCES = {"fp8_inputs": 0.04, "fp8": 0.08, "sage": 0.045, "sage_mxfp4": 0.2}
DROPOUT_TOLERANCE = 3e-2
SCORES_AT_ONCE = 1 << 26


def tolerance_of(inputs: Inputs) -> float:
    exact = DROPOUT_TOLERANCE if inputs.case.dropout else TOLERANCES[inputs.dtype]
    return PRECISION_TOLERANCES.get(inputs.case.precision, exact)


class Checker:
    def __init__(self, inputs: Inputs) -> None:
        case = inputs.case
        self.inputs = inputs
        self.samples = sorted({(0, 0), (case.batch - 1, case.heads_k - 1)})
        self.expected = [torch.cat(parts) for parts in zip(*map(self._exact, self.samples), strict=True)]

    def error(self, results: Sequence[torch.Tensor]) -> float:
        """The largest relative error among `(out,)` or `(dq, dk, dv)`; infinite if any element is not finite."""
        errors = []
        for result, expected in zip(results, self.expected, strict=True):
            if not result.isfinite().all():
                return math.inf
            actual = torch.cat([self._slice(result, sample).flatten() for sample in self.samples])
            if self.inputs.case.dropout:
                # The mask is unknown, but its noise has mean zero: rows' projections on the exact rows average 1.
                rows, exact_rows = (x.view(-1, result.shape[-1]) for x in (actual, expected))
                projections = (rows * exact_rows).sum(-1) / exact_rows.square().sum(-1)
                errors.append(abs(float(projections.clamp(-2, 4).nanmean()) - 1))
            else:
                # The gradients of Q and K are exactly zero when there is a single key.
                errors.append(float((actual - expected).norm()) / (float(expected.norm()) or actual.numel()))
        return max(errors)

    def _slice(self, tensor: torch.Tensor, sample: tuple[int, int]) -> torch.Tensor:
        """The heads that belong to one KV head, as fp32 (heads, length, head_dim)."""
        sequence, head_k = sample
        group = tensor.shape[-2] // self.inputs.case.heads_k
        heads = self.inputs.sequence(tensor.detach(), sequence)[:, head_k * group : (head_k + 1) * group]
        return heads.transpose(0, 1).float().contiguous()

    def _exact(self, sample: tuple[int, int]) -> list[torch.Tensor]:
        inputs = self.inputs
        q, k, v = (self._slice(getattr(inputs, name), sample) * inputs.descale_of(name) for name in "qkv")
        k, v, dout = k[0], v[0], self._slice(inputs.dout, sample)
        leaves = [x.requires_grad_(inputs.backward) for x in (q, k, v)]
        group, queries, _ = q.shape
        slopes = None if inputs.slopes is None else inputs.slopes.view(-1, group)[sample[1]]
        step = max(1, SCORES_AT_ONCE // (group * len(k)))
        parts = []
        for start in range(0, queries, step):
            part = self._probabilities(q[:, start : start + step], k, start + len(k) - queries, slopes) @ v
            if inputs.backward:
                part.backward(dout[:, start : start + step])
            parts.append(part.detach())
        if inputs.backward:
            return [leaf.grad.flatten() for leaf in leaves if leaf.grad is not None]
        return [torch.cat(parts, dim=1).flatten()]

    def _probabilities(
        self, q: torch.Tensor, k: torch.Tensor, diagonal: int, slopes: torch.Tensor | None
    ) -> torch.Tensor:
        case = self.inputs.case
        scores = (q * case.head_dim**-0.5) @ k.T
        if case.softcap:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        rows, columns = (torch.arange(n, device=q.device, dtype=torch.int32) for n in scores.shape[1:])
        distance = rows[:, None] + diagonal - columns
        if slopes is not None:
            scores = scores - slopes[:, None, None] * distance.abs()
        if not case.causal:
            return scores.softmax(-1)
        hidden = (distance < 0) | (distance >= (case.window or len(k)))
        # A finite fill keeps NaN out of rows that see no key; the second fill makes them zero.
        return scores.masked_fill(hidden, -1e30).softmax(-1).masked_fill(hidden, 0)
