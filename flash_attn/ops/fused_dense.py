"""Linear layers and two-layer MLPs that can recompute their activations. The GEMMs are PyTorch's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from flash_attn.ops._linear import ColumnParallelLinear, Device, RowParallelLinear, fused_dense_func
from flash_attn.ops._linear import FusedDense as FusedDense
from flash_attn.ops.activations import sqrelu_fwd
from flash_attn.utils.distributed import _sum_partials

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_approx": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "sqrelu": sqrelu_fwd,
}
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _check_options(activation: str, checkpoint_lvl: int, heuristic: int | str) -> None:
    if activation not in _ACTIVATIONS:
        raise RuntimeError(f"activation is {activation!r}; it must be one of {', '.join(_ACTIVATIONS)}")
    if checkpoint_lvl not in (0, 1, 2):
        raise RuntimeError(f"checkpoint_lvl is {checkpoint_lvl!r}; it must be 0, 1 or 2")
    if heuristic not in ("auto", -1, 0, 1, 2, 3, 4):
        raise RuntimeError(f"heuristic is {heuristic!r}; it must be 'auto', or from -1 to 4")


def fused_mlp_func(
    x: Tensor,
    weight1: Tensor,
    weight2: Tensor,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    activation: str = "gelu_approx",
    save_pre_act: bool = True,
    return_residual: bool = False,
    checkpoint_lvl: int = 0,
    heuristic: int | str = 0,
    process_group: Any = None,
    sequence_parallel: bool = True,
) -> Any:
    """linear(activation(linear(x, weight1, bias1)), weight2, bias2), or with return_residual that and x.

    Args:
        checkpoint_lvl: what the backward pass recomputes instead of saving: nothing (0), the activation (1), or the
            first linear layer as well (2). save_pre_act=False also means 2.
        heuristic: names a GEMM algorithm in upstream. It changes nothing here, where PyTorch chooses.
        process_group: makes the first layer column-parallel. The caller then sums the ranks' results.
    """
    _check_options(activation, checkpoint_lvl, heuristic)
    level = 0 if not torch.is_grad_enabled() else checkpoint_lvl if save_pre_act else 2

    # Recomputation stops at the last tensor that the backward pass needs, so the second GEMM never runs twice.
    def second_half(hidden: Tensor) -> Tensor:
        return F.linear(_ACTIVATIONS[activation](hidden), weight2, bias2)

    def both_halves(x: Tensor) -> Tensor:
        hidden = fused_dense_func(x, weight1, bias1, False, process_group, sequence_parallel)
        return _recomputed(second_half, hidden) if level == 1 else second_half(hidden)

    out = _recomputed(both_halves, x) if level == 2 else both_halves(x)
    return (out, x) if return_residual else out


class FusedDenseFunc:
    """For clients that call upstream's autograd class directly."""

    apply = staticmethod(fused_dense_func)


class FusedMLPFunc:
    """Likewise. Its apply() takes each bias right after its weight."""

    @staticmethod
    def apply(x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, *rest: Any) -> Any:
        return fused_mlp_func(x, weight1, weight2, bias1, *rest)


class _FusedMLP(nn.Module):
    fc1: nn.Linear
    fc2: nn.Linear

    def __init__(self, activation: str, checkpoint_lvl: int, heuristic: int | str) -> None:
        super().__init__()
        _check_options(activation, checkpoint_lvl, heuristic)
        self.activation, self.checkpoint_lvl, self.heuristic = activation, checkpoint_lvl, heuristic

    def _run(self, x: Tensor, process_group: Any, sequence_parallel: bool) -> Tensor:
        out = fused_mlp_func(
            x, self.fc1.weight, self.fc2.weight, self.fc1.bias, self.fc2.bias, self.activation,
            checkpoint_lvl=self.checkpoint_lvl, process_group=process_group, sequence_parallel=sequence_parallel,
        )  # fmt: skip
        return out if process_group is None else _sum_partials(out, process_group, sequence_parallel)


class FusedMLP(_FusedMLP):
    """fused_mlp_func with its parameters. The hidden layer is four times as wide as the input by default."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, checkpoint_lvl, heuristic)
        self.return_residual = return_residual
        self.fc1 = nn.Linear(in_features, hidden_features or 4 * in_features, bias1, device, dtype)
        self.fc2 = nn.Linear(self.fc1.out_features, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        """With a process_group, the parameters are one rank's shards, and x and the result are sequence-parallel."""
        out = self._run(x, process_group, True)
        return (out, x) if self.return_residual else out


class ParallelFusedMLP(_FusedMLP):
    """FusedMLP with its hidden features sharded over process_group."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: str = "gelu_approx",
        process_group: Any = None,
        bias1: bool = True,
        bias2: bool = True,
        sequence_parallel: bool = True,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, checkpoint_lvl, heuristic)
        self.process_group, self.sequence_parallel = process_group, sequence_parallel
        hidden, rest = hidden_features or 4 * in_features, (sequence_parallel, 1, device, dtype)
        self.fc1 = ColumnParallelLinear(in_features, hidden, process_group, bias1, *rest)
        self.fc2 = RowParallelLinear(hidden, out_features or in_features, process_group, bias2, *rest)

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, self.process_group, self.sequence_parallel)
