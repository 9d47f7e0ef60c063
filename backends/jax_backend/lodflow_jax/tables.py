"""Tables: host arrays that a kernel derives from LoDs, and gets padded as run-time data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.compiler import Op

Function = Callable[..., Any]


class Table(NamedTuple):
    """The description of a table. Each axis is bucketed, and the padding holds `fill`."""

    label: str  # names it in the reason for a compilation
    rank: int = 1
    fill: Any = -1
    dtype: Any = np.int32


class TableMaker(NamedTuple):
    forms: Callable[[Op], Sequence[Table]]
    make: Function  # (*host inputs, **attrs) -> one array a form; tensors arrive as None


def with_tables(make: Function, *forms: Table) -> Callable[[Function], Function]:
    """Give the decorated kernel `call.tables`."""

    def decorate(kernel: Function) -> Function:
        kernel.tables = TableMaker(lambda op: forms, make)  # type: ignore[attr-defined]
        return kernel

    return decorate


def padded(array: Any, shape: Sequence[int], dtype: Any, fill: Any = 0) -> np.ndarray:
    result = np.full(shape, fill, dtype)
    result[tuple(map(slice, np.shape(array)))] = array
    return result


def stacked(arrays: Sequence[np.ndarray], form: Table) -> np.ndarray:
    """One table for all steps of a loop, padded to the largest step's."""
    shape = np.max([(0,) * form.rank, *(array.shape for array in arrays)], axis=0).astype(int)
    result = np.full((len(arrays), *shape), form.fill, form.dtype)
    for step, array in enumerate(arrays):
        result[step][tuple(map(slice, array.shape))] = array
    return result
