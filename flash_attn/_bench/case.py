"""One attention problem: its shape, the work that it counts, and random inputs for it."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from flash_attn._api.explain import SCHEMES, Explanation, arch_of, explain, native_fp8

# Inputs that already are FP8, and the schemes that quantize inside the timed call.
PRECISIONS = ("fp8_inputs", *SCHEMES)
DESCALE = 1 / 32  # Normal data then fills the upper part of either E4M3 range.


@dataclass(frozen=True)
class Case:
    batch: int
    seqlen_q: int
    seqlen_k: int
    heads: int
    heads_k: int
    head_dim: int
    causal: bool = False
    lengths: tuple[int, ...] = ()  # A packed batch of self-attention sequences; the seqlens are then their maximum.
    window: int = 0  # How many keys each query of a causal case sees, itself included.
    softcap: float = 0.0
    alibi: bool = False
    dropout: float = 0.0
    deterministic: bool = False
    decode: bool = False  # K and V are a cache.
    page_size: int = 0
    fp8_cache: bool = False
    precision: str = ""  # One of PRECISIONS.
    sharpness: int = 1  # A factor on q. With larger scores, the rows' maxima keep rising.

    @property
    def quantization(self) -> str | None:
        return self.precision if self.precision in SCHEMES else None

    @property
    def has_backward(self) -> bool:
        return not self.decode and self.precision in ("", "fp8")

    def features(self) -> list[str]:
        """What the case has beyond dense attention with or without a causal mask."""
        names = ("lengths", "window", "softcap", "alibi", "dropout", "deterministic", "page_size", "fp8_cache")
        return [name for name in names if getattr(self, name)] + ([self.precision] if self.precision else [])

    def plan(self, arch: str, dtype: torch.dtype, backward: bool) -> Explanation:
        """The planner's answer for the dense call of this shape and precision."""
        names = ("batch", "seqlen_q", "seqlen_k", "heads", "heads_k", "head_dim", "causal", "quantization")
        dtype = native_fp8(arch) if self.precision == "fp8_inputs" else dtype
        return explain(arch, dtype=dtype, backward=backward, **{name: getattr(self, name) for name in names})

    def label(self) -> str:
        length = self.seqlen_q if self.seqlen_q == self.seqlen_k else f"{self.seqlen_q}:{self.seqlen_k}"
        mask = "" if self.decode else " causal" if self.causal else " full"
        return f"{self.batch}x{length}x{self.heads}:{self.heads_k}x{self.head_dim}{mask}"

    def flops(self, backward: bool) -> float:
        """Four operations for each score and channel, with half of a causal square; 2.5 times that in the backward."""
        sequences = [(length, length) for length in self.lengths] or [(self.seqlen_q, self.seqlen_k)] * self.batch
        scores = sum(self._visible_area(*sequence) for sequence in sequences)
        return 4 * scores * self.heads * self.head_dim * (2.5 if backward else 1.0)

    def cache_bytes(self, dtype: torch.dtype) -> int:
        return 2 * self.batch * self.seqlen_k * self.heads_k * self.head_dim * (1 if self.fp8_cache else dtype.itemsize)

    def _visible_area(self, queries: int, keys: int) -> float:
        def below_diagonal(columns: int) -> float:
            rows = max(0, min(queries, columns))
            return rows * (columns - rows / 2)

        if not self.causal:
            return queries * keys
        return below_diagonal(keys) - (below_diagonal(keys - self.window) if self.window else 0)


class Inputs:
    """Normal random tensors in flash-attn's layout, which every contender on the case shares."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device, backward: bool) -> None:
        self.case, self.backward = case, backward
        generator = torch.Generator(device).manual_seed(0)

        def random(length: int, heads: int) -> torch.Tensor:
            tokens = (sum(case.lengths),) if case.lengths else (case.batch, length)
            return torch.randn(*tokens, heads, case.head_dim, dtype=dtype, device=device, generator=generator)

        self.q = random(case.seqlen_q, case.heads).mul_(case.sharpness).requires_grad_(backward)
        self.k = random(case.seqlen_k, case.heads_k).requires_grad_(backward)
        self.v = random(case.seqlen_k, case.heads_k).requires_grad_(backward)
        self.dout = random(case.seqlen_q, case.heads)
        self.offsets = [0, *accumulate(case.lengths)]
        self.slopes = torch.logspace(-8 / case.heads, -8, case.heads, base=2, device=device) if case.alibi else None
        self.dtype, self.arch = dtype, arch_of(device)
        self.stored_in_fp8 = "qkv" if case.precision == "fp8_inputs" else "kv" if case.fp8_cache else ""
        for name in self.stored_in_fp8:
            setattr(self, name, (getattr(self, name) / self.descale_of(name)).to(native_fp8(self.arch)))

    def descale_of(self, name: str) -> float:
        return DESCALE * (self.case.sharpness if name == "q" else 1) if name in self.stored_in_fp8 else 1.0

    def descales(self) -> dict[str, torch.Tensor]:
        shape, device = (self.case.batch, self.case.heads_k), self.q.device
        return {f"{x}_descale": torch.full(shape, self.descale_of(x), device=device) for x in self.stored_in_fp8}

    def int32(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.q.device)

    def sequence(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        """One sequence of a dense or packed tensor, as (length, heads, head_dim)."""
        return tensor[self.offsets[index] : self.offsets[index + 1]] if self.case.lengths else tensor[index]

    def paged(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """K and V scattered over shuffled pages, and their block table."""
        case = self.case
        order = torch.randperm(case.batch * case.seqlen_k // case.page_size, device=self.q.device)
        k, v = (x.view(-1, case.page_size, case.heads_k, case.head_dim)[order] for x in (self.k, self.v))
        return k, v, order.argsort().view(case.batch, -1).int()
