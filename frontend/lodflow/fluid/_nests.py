"""Nested lists, tuples and dicts of variables. Unlike in core, a dict's keys go in sorted order."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lodflow_core.errors import ArgumentError, ArgumentTypeError, api


def convert_to_list(value: Any, n: int, name: str, dtype: type = int) -> list[Any]:
    """One value repeated, or `n` values, as a list."""
    kinds = (int, np.integer) if dtype is int else dtype
    values = list(value) if isinstance(value, list | tuple | np.ndarray) else [value] * n
    if len(values) != n or not all(isinstance(each, kinds) for each in values):
        raise ArgumentError(
            f"{name} is {reprlib.repr(value)}.", fix=f"give one {dtype.__name__}, or a list of {n}."
        )
    return [dtype(each) for each in values]


def is_sequence(seq: Any) -> bool:
    """Whether `seq` is a branch of a nest: a dict, or a sequence other than a string."""
    return isinstance(seq, dict | Sequence) and not isinstance(seq, str)


def _children(branch: Any) -> list[Any]:
    return [branch[key] for key in sorted(branch)] if isinstance(branch, dict) else list(branch)


def _refilled(nest: Any, leaves: Iterator[Any]) -> Any:
    if not is_sequence(nest):
        return next(leaves)
    children = [_refilled(child, leaves) for child in _children(nest)]
    if isinstance(nest, dict):
        by_key = dict(zip(sorted(nest), children, strict=True))
        return type(nest)((key, by_key[key]) for key in nest)
    return type(nest)(*children) if hasattr(nest, "_fields") else type(nest)(children)


def flatten(nest: Any) -> list[Any]:
    """The leaves of `nest`, in order."""
    if not is_sequence(nest):
        return [nest]
    return [leaf for child in _children(nest) for leaf in flatten(child)]


@api
def pack_sequence_as(structure: Any, flat_sequence: Sequence[Any]) -> Any:
    """The items of `flat_sequence` in the nesting of `structure`: the reverse of `flatten`."""
    if not is_sequence(flat_sequence):
        raise ArgumentTypeError(
            f"pack_sequence_as: flat_sequence is a {type(flat_sequence).__name__}.",
            fix="give a list.",
        )
    if len(flat_sequence) != (count := len(flatten(structure))):
        raise ArgumentError(
            f"pack_sequence_as: the structure has {count} leaves, but {len(flat_sequence)} items "
            "are given.",
            fix="give one item for each leaf.",
        )
    return _refilled(structure, iter(flat_sequence))


@api
def map_structure(func: Callable[..., Any], *structure: Any) -> Any:
    """`func` of the leaves that stand at the same place in each nest, nested like the first."""
    leaves = [flatten(nest) for nest in structure]
    return pack_sequence_as(structure[0], [func(*each) for each in zip(*leaves, strict=False)])


class _Blank:
    def __repr__(self) -> str:
        return "_"


def sketch(nest: Any) -> str:
    """The nesting alone, for messages: `[_, (_, _)]`."""
    return repr(map_structure(lambda leaf: _Blank(), nest))


def _difference(first: Any, second: Any, check_types: bool) -> type[Exception] | None:
    """The error that Fluid raises for the first place where two nests differ."""
    if not (is_sequence(first) and is_sequence(second)):
        return ArgumentError if is_sequence(first) or is_sequence(second) else None
    if check_types and type(first) is not type(second):
        return ArgumentTypeError
    if len(first) != len(second):
        return ArgumentError
    if check_types and isinstance(first, dict) and first.keys() != second.keys():
        return ArgumentError
    pairs = zip(_children(first), _children(second), strict=True)
    return next(filter(None, (_difference(*pair, check_types) for pair in pairs)), None)


@api
def assert_same_structure(nest1: Any, nest2: Any, check_types: bool = True) -> None:
    """Raise unless both are nested alike; with `check_types`, a list differs from a tuple."""
    error: Any = _difference(nest1, nest2, check_types)
    if error is not None:
        raise error(
            f"The structures {sketch(nest1)} and {sketch(nest2)} differ.", fix="nest both alike."
        )


def require_same_nesting(op_name: str, role: str, old: Any, new: Any) -> None:
    """Require a step's result to be nested as its input is. A list may stand for a tuple."""
    if _difference(old, new, check_types=False):
        raise ArgumentError(
            f"{op_name}: a step was given {role} nested as {sketch(old)}, but returned "
            f"{sketch(new)}.",
            fix=f"give initial {role} in the nesting that the step returns.",
        )
