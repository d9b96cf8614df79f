"""The collectives of tensor parallelism. All of them join or split tensors along dimension 0.

The `_raw` forms have no gradient. They return (result, handle), where the handle is None unless async_op is set.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def all_gather_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    whole = input_.new_empty((dist.get_world_size(process_group) * input_.shape[0], *input_.shape[1:]))
    return whole, dist.all_gather_into_tensor(whole, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    ranks = dist.get_world_size(process_group)
    if input_.shape[0] % ranks:
        raise RuntimeError(f"input_ has shape {tuple(input_.shape)}; {ranks} ranks cannot share dimension 0 evenly")
    share = input_.new_empty((input_.shape[0] // ranks, *input_.shape[1:]))
    return share, dist.reduce_scatter_tensor(share, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """The sum overwrites a contiguous input."""
    total = input_.contiguous()
    return total, dist.all_reduce(total, group=process_group, async_op=async_op)


class AllGatherFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input_: Tensor, process_group: Any) -> Tensor:
        ctx.group = process_group
        return all_gather_raw(input_, process_group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter(gradient, ctx.group), None


class ReduceScatterFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input_: Tensor, process_group: Any) -> Tensor:
        ctx.group = process_group
        return reduce_scatter_raw(input_, process_group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_gather(gradient, ctx.group), None


class AllReduceFunc(torch.autograd.Function):
    """all_reduce without its copy: the sum overwrites a contiguous input."""

    @staticmethod
    def forward(ctx: Any, input_: Tensor, process_group: Any) -> Tensor:
        total, _ = all_reduce_raw(input_, process_group)
        if total is input_:
            ctx.mark_dirty(input_)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    """Every rank's tensor, joined. A rank's gradient is the sum of all ranks' for its rows."""
    return AllGatherFunc.apply(input_, process_group)


def reduce_scatter(input_: Tensor, process_group: Any) -> Tensor:
    """This rank's share of the rows of the sum over ranks."""
    return ReduceScatterFunc.apply(input_, process_group)


def all_reduce(input_: Tensor, process_group: Any) -> Tensor:
    """The sum over ranks. The gradient passes through, since all ranks go on to compute the same loss from it."""
    return AllReduceFunc.apply(input_.clone(memory_format=torch.contiguous_format), process_group)


def _sum_partials(partial: Tensor, process_group: Any, sequence_parallel: bool) -> Tensor:
    """How a sharded layer ends. `partial` must be a temporary, since it may be overwritten."""
    return (ReduceScatterFunc if sequence_parallel else AllReduceFunc).apply(partial, process_group)


def _mark_parameters(module: nn.Module, mark: str) -> None:
    # Clients read the marks on parameters. But to_empty, deepcopy and load_state_dict(assign=True) make new
    # parameters without them, so the owning module keeps a record too.
    for owner in module.modules():
        vars(owner).setdefault("_parameter_marks", set()).add(mark)
    for parameter in module.parameters():
        setattr(parameter, mark, True)


def _marked_parameters(model: nn.Module, mark: str) -> list[nn.Parameter]:
    """In the order of their names, which all ranks agree on."""
    found = []
    for name, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
        owner = model.get_submodule(name.rpartition(".")[0])
        if getattr(parameter, mark, False) or mark in vars(owner).get("_parameter_marks", ()):
            found.append(parameter)
    return found


@torch.no_grad()
def sync_shared_params(model: nn.Module, process_group: Any) -> None:
    """Gives all ranks the first rank's values of the parameters marked `_shared_params`."""
    for parameter in _marked_parameters(model, "_shared_params"):
        dist.broadcast(parameter, group=process_group, group_src=0)


@torch.no_grad()
def allreduce_sequence_parallel_grad(model: nn.Module, process_group: Any) -> None:
    """Sums over ranks the gradients of the parameters marked `_sequence_parallel`, which each saw only some tokens."""
    gradients = [each.grad for each in _marked_parameters(model, "_sequence_parallel") if each.grad is not None]
    if gradients:
        totals, _ = all_reduce_raw(torch.cat([gradient.flatten() for gradient in gradients]), process_group)
        for gradient, total in zip(gradients, totals.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(total.view(gradient.shape))


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """A rank's share of `dim`, when blocks of `multiple_of` are dealt out to the ranks in turn."""
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of
