"""The fused ops as benchmark cases: their inputs, the same in plain PyTorch, and the bytes that must move."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from flash_attn._api.merge import merge_attention
from flash_attn._bench.contest import Contender, Contenders
from flash_attn.ops.activations import swiglu
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.ops.triton.layer_norm import layer_norm_fn, rms_norm_fn

Function = Callable[..., Sequence[Tensor]]
EPS = 1e-5
MERGED_HEADS = 32
CHECKED_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Op:
    ours: Function
    plain: Function
    by_row: Callable[..., list[Tensor]]  # Of (normal, rows, width): the inputs that have a slice for each row.
    parameters: int = 0  # How many vectors of the row's width follow them.
    first_read_again: int = 0  # The backward pass reads as much as the former hold from this one on.


def _plain_add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.rms_norm(total.to(x.dtype), weight.shape, weight, EPS), total


def _merged(first: Tensor, second: Tensor, first_lse: Tensor, second_lse: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = merge_attention((first, second), (first_lse.T, second_lse.T))
    return out, lse.T


def _plain_merged(first: Tensor, second: Tensor, first_lse: Tensor, second_lse: Tensor) -> tuple[Tensor, Tensor]:
    share = (second_lse - first_lse).sigmoid()[..., None]
    return first.lerp(second, share.to(first.dtype)), first_lse.logaddexp(second_lse)


def _merge_inputs(normal: Callable[..., Tensor], rows: int, width: int) -> list[Tensor]:
    tokens = -(-rows // MERGED_HEADS)
    lses = [normal(MERGED_HEADS, tokens, dtype=torch.float32).T for _ in range(2)]
    return [normal(tokens, MERGED_HEADS, width), normal(tokens, MERGED_HEADS, width), *lses]


OPS = {
    "cross-entropy": Op(
        lambda logits, labels: cross_entropy_loss(logits, labels)[:1],
        lambda logits, labels: [F.cross_entropy(logits.float(), labels, reduction="none")],
        lambda normal, rows, width: [x := normal(rows, width), torch.randint(width, (rows,), device=x.device)],
    ),
    "RMS norm": Op(
        lambda x, weight: [rms_norm_fn(x, weight, None, eps=EPS)],
        lambda x, weight: [F.rms_norm(x, weight.shape, weight, EPS)],
        lambda normal, rows, width: [normal(rows, width)],
        parameters=1,
    ),
    "layer norm": Op(
        lambda x, weight, bias: [layer_norm_fn(x, weight, bias, eps=EPS)],
        lambda x, weight, bias: [F.layer_norm(x, weight.shape, weight, bias, EPS)],
        lambda normal, rows, width: [normal(rows, width)],
        parameters=2,
    ),
    "RMS norm, fp32 residual": Op(
        lambda x, residual, weight: rms_norm_fn(x, weight, None, residual, eps=EPS, prenorm=True),
        _plain_add_and_norm,
        lambda normal, rows, width: [normal(rows, width), normal(rows, width, dtype=torch.float32)],
        parameters=1,
        first_read_again=1,
    ),
    "SwiGLU": Op(
        lambda x, y: [swiglu(x, y)],
        lambda x, y: [F.silu(x) * y],
        lambda normal, rows, width: list(normal(rows, 2 * width).chunk(2, 1)),
    ),
    "merge": Op(_merged, _plain_merged, _merge_inputs),
}


@dataclass(frozen=True)
class FusedCase:
    op: str  # A key of OPS.
    rows: int
    width: int

    has_backward: ClassVar[bool] = True
    head_dim: ClassVar[None] = None

    def label(self) -> str:
        return f"{self.op} {self.rows}x{self.width}"

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders:
        """Both rates count the bytes that ours must move."""
        inputs = FusedInputs(self, dtype, device, backward)
        amount = inputs.moved_bytes(inputs.work(inputs.op.ours)())
        return {
            "ours": lambda: Contender(inputs.work(inputs.op.ours), amount, inputs.error),
            "pytorch": lambda: Contender(inputs.work(inputs.op.plain), amount, inputs.error),
        }


class FusedInputs:
    def __init__(self, case: FusedCase, dtype: torch.dtype, device: torch.device, backward: bool) -> None:
        self.op, self.backward = OPS[case.op], backward
        normal = partial(torch.randn, dtype=dtype, device=device)
        self.by_row = self.op.by_row(normal, case.rows, case.width)
        self.parameters = [normal(case.width) for _ in range(self.op.parameters)]
        self.douts = [torch.randn_like(out) for out in self.op.ours(*self.by_row, *self.parameters)]

    def work(self, function: Function) -> Callable[[], Sequence[Tensor]]:
        """One pass of `function`, which returns its results or the gradients."""
        return self._pass(function, [*self.by_row, *self.parameters], self.douts)

    def moved_bytes(self, results: Sequence[Tensor]) -> int:
        """Each tensor that the pass reads or writes, once."""
        read = [*self.by_row[self.op.first_read_again :], *self.douts] if self.backward else self.by_row
        return _bytes([*read, *self.parameters]) + _bytes({result.data_ptr(): result for result in results}.values())

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest relative error of any result against plain PyTorch in fp32, over all the rows."""
        step = max(CHECKED_AT_ONCE // self.by_row[0][0].numel(), 1)
        shared = len(self.parameters) if self.backward else 0
        sums = [torch.zeros_like(result, dtype=torch.float32) for result in results[len(results) - shared :]]
        squares = results[0].new_zeros((len(results), 2), dtype=torch.float32)

        def compare(index: int, actual: Tensor, expected: Tensor) -> None:
            squares[index] += torch.stack(((actual.detach() - expected).square().sum(), expected.square().sum()))

        for first in range(0, len(self.by_row[0]), step):
            rows = slice(first, first + step)
            inputs = [_widened(x) for x in (*(x[rows] for x in self.by_row), *self.parameters)]
            expected = self._pass(self.op.plain, inputs, [dout[rows].float() for dout in self.douts])()
            for index in range(len(results) - shared):
                compare(index, results[index][rows], expected[index])
            sums = [total + part for total, part in zip(sums, expected[len(results) - shared :], strict=True)]
        for index, total in enumerate(sums, len(results) - shared):
            compare(index, results[index], total)
        return float((squares[:, 0] / squares[:, 1]).sqrt().nan_to_num(torch.inf).max())

    def _pass(self, function: Function, inputs: list[Tensor], douts: list[Tensor]) -> Callable[[], Sequence[Tensor]]:
        if not self.backward:
            return lambda: function(*inputs)
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
        outs, leaves = function(*inputs), [x for x in inputs if x.requires_grad]
        return lambda: torch.autograd.grad(outs, leaves, douts, retain_graph=True)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
