"""Registers a client's Triton launcher as an op."""

from collections.abc import Callable, Iterable
from typing import Any

import torch


def triton_op(
    name: str,
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mutates_args: str | Iterable[str],
    schema: str | None = None,
    allow_decomposition: bool = True,
) -> Callable[..., Any]:
    """torch.library.triton_op. With a schema, or without allow_decomposition, the compiler calls the op as it is."""

    def register(launcher: Callable[..., Any]) -> Any:
        if allow_decomposition and schema is None:
            return torch.library.triton_op(name, launcher, mutates_args=mutates_args)
        op = torch.library.custom_op(name, launcher, mutates_args=mutates_args, schema=schema)
        op.register_fake(launcher)
        return op

    return register if fn is None else register(fn)
