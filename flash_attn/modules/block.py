"""Transformer layers: a mixer, usually attention, and an MLP, with their dropout, residual additions and norms.

A pre-norm block leaves its last dropout and addition to the next block, where they can share a kernel with the first
norm. So it returns its branches' outputs and the residual stream apart, and the model adds the last block's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flash_attn.modules.mha import MHA
from flash_attn.modules.mlp import Mlp
from flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_fn
from flash_attn.utils.distributed import _mark_parameters

Factory = Callable[..., Any]


class StochasticDepth(nn.Module):
    """While training, zeroes each item of the batch with probability p and scales up the others."""

    mode = "row"

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        return x * nn.functional.dropout(x.new_ones((x.shape[0],) + (1,) * (x.dim() - 1)), self.p)


def _check_rates(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate <= 1:
            raise RuntimeError(f"{name} is {rate}; it must be from 0 to 1")


def _rate(dropout: Any) -> float:
    return dropout.p if dropout.training else 0.0


def _fused_norm(x: Tensor, norm: Any, **options: Any) -> Any:
    return layer_norm_fn(
        x, norm.weight, getattr(norm, "bias", None), eps=norm.eps, is_rms_norm=not isinstance(norm, nn.LayerNorm),
        zero_centered_weight=getattr(norm, "zero_centered_weight", False), **options,
    )  # fmt: skip


def _plain_norm(x: Tensor, norm: nn.Module) -> Tensor:
    weight = getattr(norm, "weight", None)
    return norm(x if weight is None else x.to(weight.dtype))


class _Block(nn.Module):
    mixer: Any
    dropout1: nn.Module
    norm1: Any
    norm2: Any

    def _configure(self, fused: bool, residual_in_fp32: bool, sequence_parallel: bool, shared: bool) -> None:
        self.fused_dropout_add_ln, self.residual_in_fp32 = fused, residual_in_fp32
        if fused and not isinstance(self.dropout1, nn.Dropout):
            raise RuntimeError("fused_dropout_add_ln needs dropout_cls to make an nn.Dropout")
        known = isinstance(self.norm1, (nn.LayerNorm, nn.RMSNorm, RMSNorm))
        if fused and not (known and self.norm1.weight is not None and self.norm1.eps is not None):
            raise RuntimeError("fused_dropout_add_ln needs norm_cls to make a LayerNorm or RMSNorm with weight and eps")
        for norm in (self.norm1, *([self.norm2] if hasattr(self, "norm2") else [])):
            if sequence_parallel:
                _mark_parameters(norm, "_sequence_parallel")
            if shared:
                _mark_parameters(norm, "_shared_params")

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


def _default_mixer(dim: int) -> MHA:
    return MHA(dim, num_heads=dim // 64)


class Block(_Block):
    """The mixer and then the MLP. An mlp_cls that makes nn.Identity leaves the second half out.

    Args:
        mixer_cls, mlp_cls, norm_cls: called with dim. The defaults are MHA with heads of size 64, and Mlp.
        prenorm: normalises the input of each half. Otherwise the sum after it is normalised, as in BERT.
        resid_dropout1, drop_path1: the dropout and stochastic depth before norm1; likewise for norm2.
        fused_dropout_add_ln: runs dropout, addition and norm as one kernel.
        return_residual: says that the mixer and the MLP of a post-norm block return (output, input).
        sequence_parallel, mark_shared_params: mark the norms' parameters for allreduce_sequence_parallel_grad and
            sync_shared_params.
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory | None = None,
        mlp_cls: Factory | None = None,
        norm_cls: Factory = nn.LayerNorm,
        dropout_cls: Factory = nn.Dropout,
        prenorm: bool = True,
        resid_dropout1: float = 0.0,
        resid_dropout2: float = 0.0,
        drop_path1: float = 0.0,
        drop_path2: float = 0.0,
        fused_dropout_add_ln: bool = False,
        return_residual: bool = False,
        residual_in_fp32: bool = False,
        sequence_parallel: bool = False,
        mark_shared_params: bool = False,
    ) -> None:
        super().__init__()
        _check_rates(resid_dropout1=resid_dropout1, resid_dropout2=resid_dropout2)
        _check_rates(drop_path1=drop_path1, drop_path2=drop_path2)
        if residual_in_fp32 and not prenorm:
            raise RuntimeError("residual_in_fp32 needs prenorm=True: a post-norm block has no residual stream")
        self.prenorm, self.return_residual = prenorm, return_residual
        self.mixer = (mixer_cls or _default_mixer)(dim)
        self.dropout1, self.drop_path1 = dropout_cls(resid_dropout1), StochasticDepth(drop_path1)
        self.norm1, self.mlp = norm_cls(dim), (mlp_cls or Mlp)(dim)
        if not isinstance(self.mlp, nn.Identity):
            self.dropout2, self.drop_path2 = dropout_cls(resid_dropout2), StochasticDepth(drop_path2)
            self.norm2 = norm_cls(dim)
        self._configure(fused_dropout_add_ln, residual_in_fp32, sequence_parallel, mark_shared_params)

    def _add_and_norm(self, layers: tuple[Any, Any, Any], x: Tensor, residual: Tensor | None) -> Any:
        """The normalised sum, and in a pre-norm block the sum as well."""
        dropout, drop_path, norm = layers
        if self.fused_dropout_add_ln:
            rowscale = drop_path(x.new_ones(x.shape[:-1])) if drop_path.training and drop_path.p > 0 else None
            stream = {"residual": residual, "prenorm": self.prenorm, "residual_in_fp32": self.residual_in_fp32}
            return _fused_norm(x, norm, dropout_p=_rate(dropout), rowscale=rowscale, **stream)
        total = drop_path(dropout(x))
        total = total if residual is None else total + residual
        out = _plain_norm(total, norm)
        return (out, total.float() if self.residual_in_fp32 else total) if self.prenorm else out

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        mixer_subset: Any = None,
        mixer_kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Pre-norm: from the previous block's (hidden_states, residual) to this one's. Post-norm: to hidden_states.

        mixer_subset keeps only those positions, as the queries of a cross-attention mixer.
        """
        mixer = partial(self.mixer, **mixer_kwargs or {})
        halves: list[Any] = [(mixer, (self.dropout1, self.drop_path1, self.norm1))]
        if not isinstance(self.mlp, nn.Identity):
            halves.append((self.mlp, (self.dropout2, self.drop_path2, self.norm2)))
        if not self.prenorm:
            if residual is not None or mixer_subset is not None:
                raise RuntimeError("residual and mixer_subset need prenorm=True")
            for branch, layers in halves:
                out = branch(hidden_states)
                out, skip = out if self.return_residual else (out, hidden_states)
                hidden_states = self._add_and_norm(layers, out, skip)
            return hidden_states
        for branch, layers in halves:
            normed, stream = self._add_and_norm(layers, hidden_states, residual)
            if branch is mixer and mixer_subset is not None:
                hidden_states, residual = mixer(normed, mixer_subset=mixer_subset), stream[:, mixer_subset]
            else:
                hidden_states, residual = branch(normed), stream
        return hidden_states, residual


class ParallelBlock(_Block):
    """A pre-norm block whose mixer and MLP read the same residual stream, as in GPT-J, GPT-NeoX and PaLM.

    With tied_norm they share norm1; otherwise the MLP has norm2. The other arguments are Block's.
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory | None = None,
        mlp_cls: Factory | None = None,
        norm_cls: Factory = nn.LayerNorm,
        dropout_cls: Factory = nn.Dropout,
        resid_dropout1: float = 0.0,
        resid_dropout2: float = 0.0,
        tied_norm: bool = False,
        fused_dropout_add_ln: bool = False,
        residual_in_fp32: bool = False,
        sequence_parallel: bool = False,
        mark_shared_params: bool = False,
    ) -> None:
        super().__init__()
        _check_rates(resid_dropout1=resid_dropout1, resid_dropout2=resid_dropout2)
        self.tied_norm = tied_norm
        self.mixer, self.dropout1 = (mixer_cls or _default_mixer)(dim), dropout_cls(resid_dropout1)
        self.norm1, self.mlp, self.dropout2 = norm_cls(dim), (mlp_cls or Mlp)(dim), dropout_cls(resid_dropout2)
        if not tied_norm:
            self.norm2 = norm_cls(dim)
        self._configure(fused_dropout_add_ln, residual_in_fp32, sequence_parallel, mark_shared_params)

    def _add_and_norm(self, x: Tensor, x1: Tensor | None, residual: Tensor | None) -> Any:
        """The sum under each norm, and then the sum."""
        if not self.fused_dropout_add_ln:
            total = self.dropout1(x) if residual is None else residual + self.dropout1(x)
            total = total if x1 is None else total + self.dropout2(x1)
            norms = [self.norm1] if self.tied_norm else [self.norm1, self.norm2]
            return *[_plain_norm(total, norm) for norm in norms], total.float() if self.residual_in_fp32 else total
        rate = _rate(self.dropout1)
        if x1 is not None and rate != _rate(self.dropout2):  # The kernel has one rate for both.
            x, x1, rate = self.dropout1(x), self.dropout2(x1), 0.0
        second = {} if self.tied_norm else {"weight1": self.norm2.weight, "bias1": getattr(self.norm2, "bias", None)}
        stream = {"residual": residual, "prenorm": True, "residual_in_fp32": self.residual_in_fp32}
        return _fused_norm(x, self.norm1, x1=x1, dropout_p=rate, **second, **stream)

    def forward(
        self,
        hidden_states1: Tensor,
        hidden_states2: Tensor | None = None,
        residual: Tensor | None = None,
        mixer_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From the previous block's mixer output, MLP output and residual stream to this one's."""
        *normed, stream = self._add_and_norm(hidden_states1, hidden_states2, residual)
        return self.mixer(normed[0], **mixer_kwargs or {}), self.mlp(normed[-1]), stream
