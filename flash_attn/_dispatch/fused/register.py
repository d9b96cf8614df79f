"""What every fused op needs beside its kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from flash_attn._dispatch.library import registry
from flash_attn._dispatch.no_gradient import register_no_gradient

NO_SECOND_DERIVATIVE = "flash_attn's fused ops have no double backward: their gradients cannot be differentiated again"


def _map_by_loop(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    """Exact for every option: mapped weights, and gradients that are summed over rows, cannot fold into the rows."""

    def sample(index: int, value: Any, dim: Any) -> Any:
        if isinstance(value, list):
            return [sample(index, *pair) for pair in zip(value, dim, strict=True)]
        return value if dim is None else value.select(dim, index)

    def stacked(*results: Tensor | None) -> Tensor | None:
        return None if results[0] is None else torch.stack(results)  # type: ignore[arg-type]

    results = pytree.tree_map(stacked, *[op(*sample(i, list(arguments), dims)) for i in range(info.batch_size)])
    return results, pytree.tree_map(lambda result: None if result is None else 0, results)


def register(op: Any, fake: Callable[..., Any]) -> None:
    torch.library.register_fake(op, fake, lib=registry)
    torch.library.register_vmap(op, partial(_map_by_loop, op), lib=registry)


def register_backward(op: Any, fake: Callable[..., Any]) -> None:
    register(op, fake)
    register_no_gradient(op, NO_SECOND_DERIVATIVE)


def new_result(like: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    """A contiguous tensor of the same shape, if there is a dtype for it."""
    return None if dtype is None else like.new_empty(like.shape, dtype=dtype)
