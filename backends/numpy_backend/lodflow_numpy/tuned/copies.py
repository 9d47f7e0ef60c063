"""Ops that only move values: a threaded `concat`, and a fast `broadcast_to` for scalars."""

from __future__ import annotations

import numpy as np

from lodflow_numpy.tuned import arrays, elementwise, memory
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.table import KERNELS, is_float

_MIN_WIDTH = 8  # narrower rows would not fill a vector


@KERNELS.add("concat", accepts=is_float)
def concat(*parts: Array, axis: int) -> Array:
    first = parts[0]
    if axis == 0 or first.nbytes < 4 * memory.MIN_BYTES:
        return np.concatenate(parts, axis)
    size = sum(part.shape[axis] for part in parts)
    out = arrays.empty((*first.shape[:axis], size, *first.shape[axis + 1 :]), first.dtype)
    if first.ndim > 2 or min(part.shape[1] for part in parts) < _MIN_WIDTH:
        return np.concatenate(parts, axis, out=out)
    start = 0
    for part in parts:
        elementwise.copy(part, out[:, start : (start := start + part.shape[1])])
    return out


@KERNELS.add("broadcast_to")
def broadcast_to(x: Array, *shape: int) -> Array:
    if x.size != 1 or x.ndim > len(shape):
        return np.broadcast_to(x, shape)
    view = np.ndarray(shape, x.dtype, np.array(x), 0, (0,) * len(shape))  # the gradient of a sum
    view.setflags(write=False)
    return view
