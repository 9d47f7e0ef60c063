"""`uniform` and `dropout`, bit for bit as the plain kernels give them."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, lanes
from lodflow_numpy.tuned.jit.random_bits import stream_of, uniform_at
from lodflow_numpy.tuned.jit.vectors import load, store, where
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float


def dropout_settings(key: Any, rate: float) -> tuple[int, float, float]:
    """The random stream, the least number that keeps an element, and the scale of those kept."""
    return stream_of(key), float(np.float32(rate)), 1 / (1 - rate) if rate < 1 else 0.0


@Loop
def _draw(begin: int, end: int, stream: int, out: Floats) -> None:
    for at in range(begin, end, lanes(out)):
        store(out + at, end - at, uniform_at(out, stream, at))


@KERNELS.add("uniform")
def uniform(key: Array, *shape: int) -> Array:
    out = arrays.empty(shape, FLOAT32)
    threads.run_range(_draw[FLOAT32], out.size, out.size * threads.STREAMED, stream_of(key), out)
    return out


@Loop
def _drop(
    begin: int, end: int, x: Floats, stream: int, rate: float, scale: float, out: Floats
) -> None:
    for at in range(begin, end, lanes(x)):
        is_kept = uniform_at(x, stream, at) >= rate
        store(out + at, end - at, where(is_kept, load(x + at, end - at) * scale, 0.0))


@KERNELS.add("dropout", accepts=is_float)
def dropout(x: Array, key: Array, *, rate: float) -> Array:
    x, out = arrays.dense(x, x.dtype), arrays.empty(x.shape, x.dtype)
    work = x.size * threads.STREAMED
    threads.run_range(_drop[x.dtype], x.size, work, x, *dropout_settings(key, rate), out)
    return out
