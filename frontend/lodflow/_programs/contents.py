"""What a saved program consists of, and the limits of the format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lodflow_core.ir import Block
from lodflow_core.program import Input
from lodflow_core.tensor import Variable

MAX_TEXT_BYTES = 64 << 20
MAX_NESTING = 32  # of blocks in blocks, and of containers in a literal
MAX_AXES = 32
MAX_ELEMENTS = 1 << 40


@dataclass(frozen=True)
class Slot:
    """The place of an input among the arguments, or of a result among what is returned."""

    index: int


@dataclass
class Contents:
    """A program with its calling convention.

    The block takes the parts of each input and then each variable. It gives the results and then
    the new values of `written`.
    """

    arguments: dict[str, Any]  # by parameter: a nest of `Slot`s and of the values that were fixed
    returned: Any  # a nest of `Slot`s and plain values
    inputs: list[Input]
    variables: dict[str, Variable]
    written: list[str]
    block: Block

    @property
    def results(self) -> list[Any]:
        return self.block.results[: len(self.block.results) - len(self.written)]


class Leaf(NamedTuple):
    path: str
    value: Any


def is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def leaves_of(nest: Any, path: str) -> Iterator[Leaf]:
    """The leaves of a nest, each with the expression that reaches it."""
    if is_named_tuple(nest):
        for name, item in zip(nest._fields, nest, strict=True):
            yield from leaves_of(item, f"{path}.{name}")
    elif isinstance(nest, dict | list | tuple):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from leaves_of(item, f"{path}[{key!r}]")
    else:
        yield Leaf(path, nest)
