"""The options of an attention call, as the library's table has them. csrc/host/args/option_table.h explains it."""

import ast
from collections import namedtuple
from collections.abc import Iterable
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from flash_attn._dispatch.library import option_table


class Option(NamedTuple):
    """A row of the table."""

    name: str
    schema_type: str
    default: Any
    axes: str
    gradient: str
    feature: int


TABLE = tuple(
    Option(name, schema_type, ast.literal_eval(default), axes, gradient, int(feature))
    for name, schema_type, default, axes, gradient, feature in option_table()
)
DEFAULTS = tuple(option.default for option in TABLE)
TENSOR_PLACES = tuple(place for place, option in enumerate(TABLE) if option.schema_type == "Tensor?")
_LATER = [option.name for option in TABLE].index("seqused_k") + 1
_LATER_DEFAULTS = DEFAULTS[_LATER:]

if TYPE_CHECKING:

    class Options(tuple[Any, ...]):
        _fields: tuple[str, ...]

        def __new__(cls, *values: Any, **named: Any) -> "Options": ...
        def __getattr__(self, name: str) -> Any: ...

else:
    # In the ops' order, with defaults: the dispatcher drops trailing arguments that have theirs.
    Options = namedtuple("Options", [option.name for option in TABLE], defaults=DEFAULTS)


def schema(options: Iterable[Option] = TABLE) -> str:
    return ", ".join(f"{option.schema_type} {option.name}={option.default}" for option in options)


def given_tensors(options: Options) -> list[int]:
    """The places of the tensors among the options."""
    return [place for place in TENSOR_PLACES if options[place] is not None]


def trimmed(options: Options) -> tuple[Any, ...]:
    """Without the options after seqused_k, if those have their defaults: the dispatcher takes time to parse each."""
    if not torch.compiler.is_dynamo_compiling() and all(map(is_, options[_LATER:], _LATER_DEFAULTS)):
        return options[:_LATER]
    return options


def replaced(options: Options, changes: Iterable[tuple[int, Any]]) -> Options:
    """The options with other values in some places."""
    values = list(options)
    for place, value in changes:
        values[place] = value
    return Options(*values)


def operand_axes(options: Options) -> tuple[str, str, str]:
    """The axes of q and out, of k and v, and of the LSE, in the table's letters. s is a row and d a channel."""
    batch = "b" if options.cu_seqlens_q is None else ""
    pooled = options.block_table is not None or options.cache_batch_idx is not None
    return f"{batch}shd", f"{'p' if pooled else batch}skd", f"{batch}hs"
