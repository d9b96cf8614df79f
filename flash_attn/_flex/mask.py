"""A mask_mod in a form that can be evaluated on whole blocks: its program, or failing that the function under vmap."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from flash_attn._flex import capture
from flash_attn._flex.evaluate import evaluate
from flash_attn._flex.program import DTYPES, Closure


class MaskFunction(NamedTuple):
    # From batches and heads of shape (blocks, 1, 1), queries (blocks, rows, 1) and keys (blocks, 1, columns).
    evaluate: Callable[[Sequence[Tensor]], Tensor]
    reads_batch: bool
    reads_head: bool
    # Equal for functions that must give the same results. A function that reads a tensor has none: nothing on the host
    # can tell for certain that the tensor is unchanged.
    identity: Hashable | None = None


def from_closure(closure: Closure) -> MaskFunction | None:
    """None if it hides nothing."""
    if not closure.text:
        return None
    program = closure.program
    if program.nodes[program.result].op == "constant" and program.nodes[program.result].value:
        return None
    used = {program.nodes[index].op for index in program.needed_for([program.result])}
    identity = None if "load" in used else (closure.text, *closure.numbers)
    return MaskFunction(lambda indices: evaluate(closure, indices), "batch" in used, "head" in used, identity)


def from_function(mask_mod: Callable[..., Any], query: Tensor) -> MaskFunction | None:
    try:
        closure = capture.closure_of(capture.call("mask_mod", mask_mod, query))
    except Exception:  # If the function itself is at fault, vmap raises that again.
        return _under_vmap(mask_mod, query)
    # A program computes other dtypes in wider ones, which a comparison could notice.
    exact = all(tensor.dtype in DTYPES for tensor in closure.tensors)
    return from_closure(closure) if exact else _under_vmap(mask_mod, query)


def _under_vmap(mask_mod: Callable[..., Any], query: Tensor) -> MaskFunction:
    on_block = torch.vmap(torch.vmap(mask_mod, (None, None, None, 0)), (None, None, 0, None))

    def on_blocks(indices: Sequence[Tensor]) -> Tensor:
        batches, heads, queries, keys = indices
        with TransformGetItemToIndex():
            return torch.vmap(on_block)(batches[:, 0, 0], heads[:, 0, 0], queries[:, :, 0], keys[:, 0]).bool()

    # vmap expands a result along an axis that the function does not read.
    two, one = (query.new_zeros(shape, dtype=torch.int64) for shape in ((2,), (1,)))
    by_head = torch.vmap(lambda batch, head: on_block(batch, head, one, one), (None, 0))
    with TransformGetItemToIndex():
        probe = torch.vmap(by_head, (0, None))(two, two)
    return MaskFunction(on_blocks, probe.stride(0) != 0, probe.stride(1) != 0)
