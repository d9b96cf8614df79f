"""Both passes of a stack of small calls, whose time is all on the host."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import flash_attn
from flash_attn._bench.contest import Contender, Contenders
from flash_attn._integrations import sdpa as switch

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@contextlib.contextmanager
def _switched() -> Iterator[None]:
    activation = switch._activate()  # torch 2.10 has no public way back.
    try:
        yield
    finally:
        activation.remove()


@dataclass(frozen=True)
class LayerStack:
    """In a model, many calls share the cost of starting autograd's engine."""

    layers: int
    length: int
    heads: int
    head_dim: int

    has_backward: ClassVar[bool] = False  # Its one row has both passes.

    def label(self) -> str:
        return (
            f"{self.layers} layer{'s' * (self.layers > 1)} of 1x{self.length}x{self.heads}x{self.head_dim}, both passes"
        )

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders:
        inputs = torch.randn(4, 1, self.length, self.heads, self.head_dim, dtype=dtype, device=device)
        heads_first = inputs.transpose(2, 3)
        sdpa = partial(scaled_dot_product_attention, is_causal=True)
        expected = self._work(sdpa, heads_first.float())()

        def contender(attend: Attend, inputs: Tensor, **options: Callable) -> Contender:
            def error(dv: Tensor) -> float:
                dv = dv if inputs is heads_first else dv.transpose(1, 2)
                return float((dv - expected).norm() / expected.norm())

            return Contender(self._work(attend, inputs), self.layers, error, **options)  # type: ignore[arg-type]

        return {
            "ours": partial(contender, partial(flash_attn.flash_attn_func, causal=True), inputs),
            "ours/switch": partial(contender, sdpa, heads_first, context=_switched),
            "pytorch": partial(contender, sdpa, heads_first),
        }

    def _work(self, attend: Attend, inputs: Tensor) -> Callable[[], Tensor]:
        q, k, v, dout = inputs
        leaves = [x.requires_grad_() for x in (q, k, v)]

        def both_passes() -> Tensor:
            out = v
            for _ in range(self.layers):
                out = attend(q, k, out)
            return torch.autograd.grad(out, leaves, dout)[2]

        return both_passes
