"""Feed-forward layers: fc2(activation(fc1(x))). With return_residual, the result is that and x."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flash_attn.ops._linear import ColumnParallelLinear, Device, RowParallelLinear
from flash_attn.ops.activations import swiglu
from flash_attn.ops.fused_dense import FusedMLP as FusedMLP
from flash_attn.ops.fused_dense import ParallelFusedMLP as ParallelFusedMLP

Activation = Callable[[Tensor], Tensor]


class _FeedForward(nn.Module):
    def __init__(self, fc1: nn.Linear, activation: Activation, fc2: nn.Linear, return_residual: bool = False) -> None:
        super().__init__()
        if not callable(activation):
            raise RuntimeError(f"activation is {activation!r}; it must be a function or a module")
        self.fc1, self.activation, self.fc2, self.return_residual = fc1, activation, fc2, return_residual

    def _activate(self, hidden: Tensor) -> Tensor:
        return self.activation(hidden)

    def forward(self, x: Tensor) -> Any:
        out = self.fc2(self._activate(self.fc1(x)))
        return (out, x) if self.return_residual else out


class _GatedFeedForward(_FeedForward):
    def _activate(self, hidden: Tensor) -> Tensor:
        if self.activation is F.sigmoid:
            return F.glu(hidden)
        values, gates = hidden.chunk(2, -1)
        return swiglu(gates, values) if self.activation is F.silu else values * self.activation(gates)


def _gated_width(in_features: int, hidden_features: int | None, multiple_of: int) -> int:
    if multiple_of < 1:
        raise RuntimeError(f"multiple_of is {multiple_of}; it must be positive")
    width = hidden_features or 8 * in_features // 3  # As many parameters as an ungated layer four times as wide.
    return width + -width % multiple_of


class Mlp(_FeedForward):
    """By default the hidden layer is four times as wide as the input."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Activation = F.gelu,
        bias1: bool = True,
        bias2: bool = True,
        return_residual: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        fc1 = nn.Linear(in_features, hidden_features or 4 * in_features, bias1, device, dtype)
        fc2 = nn.Linear(fc1.out_features, out_features or in_features, bias2, device, dtype)
        super().__init__(fc1, activation, fc2, return_residual)


class ParallelMLP(_FeedForward):
    """Mlp with its hidden features sharded over process_group."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Activation = F.gelu,
        process_group: Any = None,
        sequence_parallel: bool = True,
        bias1: bool = True,
        bias2: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        hidden, rest = hidden_features or 4 * in_features, (sequence_parallel, 1, device, dtype)
        fc1 = ColumnParallelLinear(in_features, hidden, process_group, bias1, *rest)
        fc2 = RowParallelLinear(hidden, out_features or in_features, process_group, bias2, *rest)
        super().__init__(fc1, activation, fc2)


class GatedMlp(_GatedFeedForward):
    """The first half of fc1's output is multiplied by the activation of the second half. F.silu gives SwiGLU.

    hidden_features is the width of a half, by default 8/3 of the input's. It is rounded up to multiple_of.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Activation = F.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        return_residual: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        hidden = _gated_width(in_features, hidden_features, multiple_of)
        fc1 = nn.Linear(in_features, 2 * hidden, bias1, device, dtype)
        fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)
        super().__init__(fc1, activation, fc2, return_residual)


class ParallelGatedMlp(_GatedFeedForward):
    """GatedMlp with its hidden features sharded over process_group. A rank's fc1 holds its values, then its gates."""

    def __init__(
        self,
        in_features: int,
        process_group: Any,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Activation = F.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        sequence_parallel: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        hidden, outputs = _gated_width(in_features, hidden_features, multiple_of), out_features or in_features
        # Features are dealt out in pairs, so that a value and its gate share a rank even when the split is uneven.
        fc1 = ColumnParallelLinear(in_features, 2 * hidden, process_group, bias1, sequence_parallel, 2, device, dtype)
        fc2 = RowParallelLinear(hidden, outputs, process_group, bias2, sequence_parallel, 1, device, dtype)
        super().__init__(fc1, activation, fc2)
