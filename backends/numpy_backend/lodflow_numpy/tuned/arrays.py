"""Arrays in the forms that compiled loops take. Loops check nothing, so these functions do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_core.backend import LoD
from lodflow_numpy.tuned import memory

Array = np.ndarray
Shape = tuple[int, ...]
INT64 = np.dtype(np.int64)


def empty(shape: Shape, dtype: np.dtype) -> Array:
    """An uninitialised array for a loop to write."""
    size = math.prod(shape) * dtype.itemsize
    return (
        np.empty(shape, dtype) if size < memory.MIN_BYTES else memory.allocate(shape, dtype, size)
    )


def zeros(shape: Shape, dtype: np.dtype) -> Array:
    result = empty(shape, dtype)
    result.fill(0)
    return result


def _misfit(x: Array, shape: Shape) -> ValueError:
    return ValueError(f"A kernel was given an array of shape {x.shape} in place of {shape}.")


def dense(x: Any, dtype: np.dtype, shape: Shape | None = None) -> Array:
    """`x` in C order, copied only if it must be."""
    x = np.asarray(x, dtype, "C")
    if shape is not None and x.shape != shape:
        raise _misfit(x, shape)
    return x


def optional(x: Any, dtype: np.dtype, shape: Shape) -> Array | None:
    return None if x is None else dense(x, dtype, shape)


def writable(x: Any, dtype: np.dtype, shape: Shape) -> Array:
    """State for a loop to update: `x` itself if possible, or else a copy."""
    x = dense(x, dtype, shape)
    return x if x.flags.writeable else x.copy()


def spaced_rows(x: Any, dtype: np.dtype, shape: Shape) -> tuple[Array, int]:
    """A matrix whose rows are each contiguous, and the elements from one row to the next."""
    if x.shape != shape:
        raise _misfit(x, shape)
    row, step = x.strides
    if step == dtype.itemsize and row % step == 0 and x.dtype == dtype:
        return x, row // step
    return dense(x, dtype), shape[1]


def cotangent_rows(x: Any, dtype: np.dtype, shape: Shape) -> tuple[Array, int]:
    """`spaced_rows` for a cotangent, where None stands for zeros."""
    return (np.zeros(shape[1], dtype), 0) if x is None else spaced_rows(x, dtype, shape)


def offsets_over(lod: LoD, rows: int) -> Array:
    """The offsets of the innermost sequences, which must cover exactly `rows`."""
    if lod.rows != rows:
        raise ValueError(f"A kernel was given {rows} rows with a LoD of {lod.rows}.")
    return lod.offsets[-1]
