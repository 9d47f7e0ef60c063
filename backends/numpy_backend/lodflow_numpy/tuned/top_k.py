"""Top-k selection by insertion, without sorting the whole row."""

from __future__ import annotations

from lodflow_core.compiler import Tensor
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Floats, Ints
from lodflow_numpy.tuned.table import KERNELS, is_float

# Insertion costs up to this many moves an element, which is about what a whole sort does.
_MAX_KEPT = 64


@inlined
def _precedes(first: float, second: float) -> bool:
    return first < second or (second != second and first == first)  # NaN goes last


@Loop
def _select(begin: int, end: int, width: int, count: int, x: Floats, out: Ints) -> None:
    for row in range(begin, end):
        values, kept = x + row * width, out + row * count
        worst = values[0]
        for column in range(width):
            value = values[column]
            if column >= count and not _precedes(value, worst):
                continue
            at = min(column, count - 1)
            while at > 0 and _precedes(value, values[kept[at - 1]]):
                kept[at] = kept[at - 1]
                at -= 1
            kept[at] = column
            worst = values[kept[min(column, count - 1)]]


def _keeps_few(x: Tensor, *, count: int) -> bool:
    return is_float(x) and 0 < count <= _MAX_KEPT


@KERNELS.add("least_places", accepts=_keeps_few)
def least_places(x: Array, *, count: int) -> Array:
    *lead, width = x.shape
    if count > width:
        raise ValueError(f"A kernel was asked for {count} of {width} elements.")
    x, out = arrays.dense(x, x.dtype), arrays.empty((*lead, count), arrays.INT64)
    work = x.size * threads.STREAMED
    threads.run_range(_select[x.dtype], out.size // count, work, width, count, x, out)
    return out
