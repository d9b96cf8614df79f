"""Attention on DTensors. Sequences and heads are independent, so each rank attends to its own shard of them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from flash_attn._dispatch.options import TABLE, Options, given_tensors, operand_axes, replaced


class _Split:
    """What each dimension of the mesh divides: the batch, the heads, or nothing. It follows q wherever that is even."""

    def __init__(self, q: DTensor, heads_k: int, dense: bool) -> None:
        self.mesh = q.device_mesh
        self.axes: list[str] = []
        batch, heads = q.shape[0], q.shape[-2]
        # A lone KV head is shared by all ranks.
        heads, head_axes = (heads, "h") if heads_k == 1 else (heads_k, "hk")
        for dim, placement in enumerate(q.placements):
            ranks, axes = self.mesh.size(dim), ""
            if dense and placement == Shard(0) and batch % ranks == 0:
                batch, axes = batch // ranks, "b"
            elif placement == Shard(q.dim() - 2) and heads % ranks == 0:
                heads, axes = heads // ranks, head_axes
            self.axes.append(axes)

    def placements(self, axes: str, whole: Placement) -> list[Placement]:
        """Of a tensor with these axes. It is `whole` on the ranks that divide an axis that it lacks."""
        return [
            next((Shard(dim) for dim, axis in enumerate(axes) if axis in divided), whole if divided else Replicate())
            for divided in self.axes
        ]

    def local(self, tensor: Tensor, axes: str) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        tensor = tensor.redistribute(self.mesh, self.placements(axes, Replicate()))
        return tensor.to_local(grad_placements=self.placements(axes, Partial()))

    def joined(self, tensor: Tensor, axes: str) -> Tensor:
        return DTensor.from_local(tensor, self.mesh, self.placements(axes, Replicate()))

    def seed(self, rng_state: Tensor) -> Tensor:
        """Replicas of a shard drop the same scores, and different shards drop independently."""
        shard = 0
        for dim, divided in enumerate(self.axes):
            shard = shard * self.mesh.size(dim) + (self.mesh.get_local_rank(dim) if divided else 0)
        return distribute_tensor(rng_state, self.mesh).to_local() + shard


def _option_axes(tensor: Tensor, axes: str) -> str:
    """An option broadcasts along the leading axes that it lacks, and along those of size 1."""
    sizes = reversed(tensor.shape)
    own = [axis if size > 1 else "_" for axis, size in zip(reversed(axes), sizes, strict=False)]
    return "".join(reversed(own))


def run_on_shards(run: Callable[..., Any], inputs: Sequence[Any], options: Options, return_attn_probs: bool) -> Any:
    """run(inputs, options, return_attn_probs) on each rank's shards. Plain tensors among the options are replicated."""
    if not all(isinstance(tensor, DTensor) and tensor.device_mesh == inputs[0].device_mesh for tensor in inputs):
        raise RuntimeError("q, k and v must all be DTensors on one mesh, or none of them")
    q_axes, k_axes, lse_axes = operand_axes(options)
    split = _Split(inputs[0], inputs[-1].shape[-2], dense=options.cu_seqlens_q is None)
    axes = [q_axes, k_axes, k_axes][: len(inputs)]
    if len(inputs) < 3:
        axes[-1] = f"{axes[-1][:-2]}_{axes[-1][-2:]}"
    shards = [split.local(tensor, own) for tensor, own in zip(inputs, axes, strict=True)]
    tensors = [(place, options[place]) for place in given_tensors(options)]
    local = replaced(options, [(place, split.local(x, _option_axes(x, TABLE[place].axes))) for place, x in tensors])
    if options.rng_state is not None:
        local = local._replace(rng_state=split.seed(options.rng_state))
    if not return_attn_probs:
        return split.joined(run(shards, local, False), q_axes)
    out, lse, mask = run(shards, local, True)
    return split.joined(out, q_axes), split.joined(lse, lse_axes), split.joined(mask, "bh" if mask.dim() == 4 else "")
