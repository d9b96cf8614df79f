"""A traced mask or score function, as a list of scalar operations.

A program holds the function's structure alone. The tensors and numbers that the function reads travel beside it, so
they may change while the program, and whatever was compiled from it, stays the same. It has no text of the user's.
"""

import ctypes
import functools
import json
import struct
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# The types of values, in the order of promotion. Every floating dtype is computed in fp32.
BOOL, INT32, INT64, FLOAT = range(4)
DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32)
# What a captured tensor may hold.
STORED_DTYPES = (*DTYPES, torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16, torch.float64)

INDICES = ("batch", "head", "query", "key")
ARGUMENTS = (*INDICES, "score")
COMPARISONS = ("lt", "le", "eq", "ne")


def type_of(dtype: torch.dtype) -> int:
    return DTYPES.index(dtype) if dtype in DTYPES else FLOAT if dtype.is_floating_point else INT32


class Node(NamedTuple):
    """One operation on earlier nodes. Beside the elementwise ones, `op` may be:

    one of ARGUMENTS           an argument of the function
    constant                   `value` itself
    number                     the run-time number at place `value`
    load                       an element of the captured tensor at place `value`; the inputs are its indices
    channel                    the position in a vector of `value` elements. A node that depends on it is a vector.
    sum                        of a vector's `value` elements
    """

    op: str
    type: int
    inputs: tuple[int, ...] = ()
    value: int = 0


class Program(NamedTuple):
    nodes: tuple[Node, ...]
    stored: tuple[int, ...]  # Each captured tensor's place in STORED_DTYPES.
    result: int
    derivative: int | None = None  # Of the result by the score, if there will be a backward pass.
    learned: tuple[tuple[int, int], ...] = ()  # Loads that need a gradient, each with the result's derivative by it.

    def needed_for(self, results: Iterable[int]) -> list[int]:
        """Those nodes and all that they are computed from, in order."""
        needed = set(results)
        for index in reversed(range(len(self.nodes))):
            if index in needed:
                needed.update(self.nodes[index].inputs)
        return sorted(needed)

    def learned_tensors(self) -> list[int]:
        return sorted({self.nodes[load].value for load, _ in self.learned})


class Closure(NamedTuple):
    """A program with its run-time values, in the types that an op's schema allows."""

    text: str
    tensors: list[Tensor]
    numbers: list[int]  # A float is the bits of its fp32 value.

    @property
    def program(self) -> Program:
        return _parsed(self.text)


NO_FUNCTION = Closure("", [], [])


def to_text(program: Program) -> str:
    return json.dumps(program, separators=(",", ":"))


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> Program:
    nodes, stored, result, derivative, learned = json.loads(text)
    return Program(
        tuple(Node(op, int(kind), tuple(map(int, inputs)), int(value)) for op, kind, inputs, value in nodes),
        tuple(map(int, stored)),
        int(result),
        None if derivative is None else int(derivative),
        tuple((int(load), int(by_load)) for load, by_load in learned),
    )


def encode_number(number: float, kind: int) -> int:
    return struct.unpack("i", ctypes.c_float(number))[0] if kind == FLOAT else int(number)


def decode_number(word: int, kind: int) -> float:
    return struct.unpack("f", struct.pack("i", word))[0] if kind == FLOAT else bool(word) if kind == BOOL else word
