"""Ops that only move values: a threaded `concat`, and a fast `broadcast_to` for scalars."""

from __future__ import annotations

import numpy as np

from lodflow_numpy.tuned import arrays, memory, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.table import KERNELS, is_float


@KERNELS.add("concat", accepts=is_float)
def concat(*parts: Array, axis: int) -> Array:
    first = parts[0]
    if axis == 0 or first.nbytes < 4 * memory.MIN_BYTES:
        return np.concatenate(parts, axis)
    if any(len(part) != len(first) for part in parts):
        raise ValueError("A kernel was asked to join arrays of unlike numbers of rows.")
    size = sum(part.shape[axis] for part in parts)
    out = arrays.empty((*first.shape[:axis], size, *first.shape[axis + 1 :]), first.dtype)

    def run(begin: int, end: int) -> None:
        np.concatenate([part[begin:end] for part in parts], axis, out=out[begin:end])

    threads.run_range(run, len(out), out.size * threads.STREAMED)
    return out


@KERNELS.add("broadcast_to")
def broadcast_to(x: Array, *shape: int) -> Array:
    if x.size != 1 or x.ndim > len(shape):
        return np.broadcast_to(x, shape)
    view = np.ndarray(shape, x.dtype, np.array(x), 0, (0,) * len(shape))  # the gradient of a sum
    view.setflags(write=False)
    return view
