"""Tells autograd that a Function has overwritten its input, where `mark_dirty` would be refused.

Clients rotate leaves in place, and the parts that `unbind` or `split` made of one projection. Autograd refuses all such
parts once their shared version has moved. So for them it moves only during the backward pass, from the overwriting
node on. Nodes run newest first, so exactly those that saved a value before the change find it stale.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta  # type: ignore[attr-defined]


class Overwrite:
    """Made in forward(), after x has changed."""

    def __init__(self, x: Tensor) -> None:
        self._passed = False
        self._version: Tensor | None = None
        if x._is_view() and _get_creation_meta(x) != CreationMeta.DEFAULT and x.requires_grad:
            self._version = x.detach()
            self._version.data = x.new_empty(0)  # It shares x's version, and holds none of its memory.
        else:
            torch.autograd.graph.increment_version(x)

    def alias(self, x: Tensor) -> Tensor:
        """What forward() returns. x itself would become a view that no change of a sibling may follow."""
        return x.detach() if self._version is None else x.data

    def guard(self, x: Tensor) -> None:
        """After forward(): x's own history lacks the change, so a gradient must not reach it by another way alone."""
        if x.grad_fn is not None:
            place = x.output_nr
            x.grad_fn.register_prehook(lambda gradients: self._check(gradients, place))

    def pass_through(self) -> None:
        """Called in backward()."""
        self._passed = True
        if (version := self._version) is not None:
            torch.autograd.graph.increment_version(version)
            # The graph may be kept for another pass.
            torch.autograd.Variable._execution_engine.queue_callback(
                lambda: torch._C._autograd._unsafe_set_version_counter((version,), (version._version - 1,))
            )

    def _check(self, gradients: Sequence[Tensor | None], place: int) -> None:
        if gradients[place] is not None and not self._passed:
            raise RuntimeError(
                "a tensor on the way of this gradient has been modified by an inplace operation, a rotary embedding, "
                "whose result is not used; go on with the tensor that it returns, or pass inplace=False"
            )
