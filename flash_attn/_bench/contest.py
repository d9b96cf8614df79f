"""What a race needs of a case and of each contender, whatever is being computed."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch


@dataclass(frozen=True)
class Contender:
    """One way to run one pass of a case."""

    work: Callable[[], Any]
    amount: float  # The operations or bytes that the work counts for.
    error: Callable[[Any], float]  # Of what `work` returns, relative to a reference.
    tolerance: float | None = None  # By default, the dtype's.
    graphed: bool = False  # Timed as the replay of a CUDA graph, as servers run it.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # Entered outside the timed region.


# A contender is made only if it is to run, and raises if its library does not take the case. A name in PEERS runs when
# that peer is chosen. Any other name, such as "ours/dense" for a call of ours to compare with, always runs.
Contenders = Mapping[str, Callable[[], Contender]]


class Contest(Protocol):
    """A frozen dataclass for a case that brings its own inputs and contenders."""

    @property
    def has_backward(self) -> bool: ...

    @property
    def head_dim(self) -> int | None: ...

    def label(self) -> str: ...

    def contenders(self, dtype: torch.dtype, device: torch.device, backward: bool) -> Contenders: ...


@dataclass(frozen=True)
class ContestRow:
    case: Contest
    note: str = ""
    by_rate: bool = False  # The contenders do different amounts of work, so compare rates and not times.

    baseline: ClassVar[None] = None

    def label(self) -> str:
        return f"{self.case.label()} {self.note}".strip()
