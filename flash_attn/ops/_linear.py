"""Linear layers, whole or sharded over the ranks of a process group.

A sharded pair is a column-parallel layer, which gives each rank some of the output features, and then a row-parallel
one, which sums the ranks' partial results. With sequence_parallel, each rank holds only its share of dimension 0
outside the pair; without it, all ranks hold the whole.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from flash_attn.utils.distributed import (
    _sum_partials,
    all_gather_raw,
    all_reduce_raw,
    get_dim_for_local_rank,
    reduce_scatter_raw,
)

Device = torch.device | str | None


class _ColumnParallel(torch.autograd.Function):
    """Saves only this rank's share of x. In the backward pass, each collective overlaps one of the two GEMMs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Any, gather: bool) -> Tensor:
        ctx.group, ctx.gather = group, gather
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        whole = all_gather_raw(x, group)[0] if gather else x
        # For more than two dimensions linear() returns a view, which callers could not then modify in place.
        return F.linear(whole, weight, bias).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = dweight = dbias = gathering = reducing = None
        if x is not None and ctx.gather:
            x, gathering = all_gather_raw(x, ctx.group, async_op=True)
        if ctx.needs_input_grad[0]:
            reduce = reduce_scatter_raw if ctx.gather else all_reduce_raw
            dx, reducing = reduce(dout @ weight, ctx.group, async_op=True)
        rows = dout.reshape(-1, dout.shape[-1])
        if ctx.needs_input_grad[2]:
            dbias = rows.sum(0)
        if gathering is not None:
            gathering.wait()
        if x is not None:
            dweight = rows.T @ x.reshape(-1, x.shape[-1])
        if reducing is not None:
            reducing.wait()
        return dx, dweight, dbias, None, None


def fused_dense_func(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    return_residual: bool = False,
    process_group: Any = None,
    sequence_parallel: bool = True,
) -> Any:
    """F.linear, or with a process_group its column-parallel form. return_residual makes the result (out, x)."""
    if x.shape[-1:] != weight.shape[1:]:
        raise RuntimeError(f"x has shape {tuple(x.shape)}; its last dimension must be weight's, {weight.shape[-1]}")
    if process_group is None:
        out = F.linear(x, weight, bias)
    else:
        operands = [x, weight, bias]
        if torch.is_autocast_enabled(x.device.type):  # Cast first, so that the collectives move 16 bits.
            dtype = torch.get_autocast_dtype(x.device.type)
            operands = [None if each is None else each.to(dtype) for each in operands]
        out = _ColumnParallel.apply(*operands, process_group, sequence_parallel)
    return (out, x) if return_residual else out


class FusedDense(nn.Linear):
    """nn.Linear through fused_dense_func."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        return fused_dense_func(x, self.weight, self.bias, self.return_residual, process_group)


def _local_features(name: str, features: int, process_group: Any, multiple_of: int) -> int:
    if process_group is None:
        raise RuntimeError("process_group is None; a parallel layer needs one, such as torch.distributed.group.WORLD")
    ranks = dist.get_world_size(process_group)
    if multiple_of < 1 or features % multiple_of or features < ranks * multiple_of:
        raise ValueError(
            f"{name} is {features}; it must be a multiple of multiple_of, {multiple_of}, and give that many to each "
            f"of the {ranks} ranks"
        )
    return get_dim_for_local_rank(features, ranks, dist.get_rank(process_group), multiple_of)


class ColumnParallelLinear(nn.Linear):
    """Holds this rank's share of the output features, in blocks of multiple_of. The first ranks may get one more."""

    def __init__(
        self, in_features: int, out_features: int, process_group: Any, bias: bool = True,
        sequence_parallel: bool = True, multiple_of: int = 1, device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        share = _local_features("out_features", out_features, process_group, multiple_of)
        super().__init__(in_features, share, bias, device, dtype)
        self.process_group, self.sequence_parallel = process_group, sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return fused_dense_func(x, self.weight, self.bias, False, self.process_group, self.sequence_parallel)


class RowParallelLinear(nn.Linear):
    """Holds this rank's share of the input features. Only the first rank has the bias, so the sum counts it once."""

    def __init__(
        self, in_features: int, out_features: int, process_group: Any, bias: bool = True,
        sequence_parallel: bool = True, multiple_of: int = 1, device: Device = None, dtype: torch.dtype | None = None,
    ) -> None:  # fmt: skip
        share = _local_features("in_features", in_features, process_group, multiple_of)
        super().__init__(share, out_features, bias and dist.get_rank(process_group) == 0, device, dtype)
        self.process_group, self.sequence_parallel = process_group, sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return _sum_partials(fused_dense_func(x, self.weight, self.bias), self.process_group, self.sequence_parallel)
