"""Sums, products and copies of matrices, for a tape and for `concat`."""

from __future__ import annotations

from functools import partial

from lodflow_core.compiler import Tensor
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, lanes
from lodflow_numpy.tuned.jit.vectors import load, store
from lodflow_numpy.tuned.table import FLOAT32
from lodflow_numpy.tuned.tape import ROWS, Matrix, Tape, link, per_row

_COPY, _ADD, _MULTIPLY = range(3)


# fmt: off
@Loop
def _combine(
    begin: int, end: int, op: int, width: int,
    x: Floats, x_row: int, y: Floats, y_row: int, out: Floats, out_row: int,
) -> None:
    for row in range(begin, end):
        for at in range(0, width, lanes(x)):
            result = load(x + (row * x_row + at), width - at)
            if op == _ADD:
                result += load(y + (row * y_row + at), width - at)
            elif op == _MULTIPLY:
                result *= load(y + (row * y_row + at), width - at)
            store(out + (row * out_row + at), width - at, result)
# fmt: on


def copy(x: Array, out: Array) -> None:
    """Copy a matrix into one whose rows are each contiguous."""
    source, target = (arrays.spaced_rows(each, out.dtype, out.shape) for each in (x, out))
    operands = _COPY, out.shape[1], *source, *source, *target
    threads.run_range(_combine[out.dtype], len(out), out.size * threads.STREAMED, *operands)


def _write(
    op: int, tape: Tape, x: Matrix, y: Matrix | None = None, *, out: Matrix | None = None
) -> Matrix:
    """A formula names an operand only once, so without `y` both are `x`."""
    out, work = out or tape.new(x.width), per_row(x.width * threads.STREAMED)
    tape.split(_combine[FLOAT32], ROWS, work, op, x.width, *x.spaced, *(y or x).spaced, *out.spaced)
    return out


def _have_one_width(*matrices: Tensor) -> bool:
    return matrices[0].shape[1] == matrices[-1].shape[1]


link("add", "m", _have_one_width)(partial(_write, _ADD))
link("multiply", "m", _have_one_width)(partial(_write, _MULTIPLY))


def dense(tape: Tape, x: Matrix) -> Matrix:
    """`x` with no gaps between its rows, copied only if it must be."""
    return x if x.spaced[1] == x.width else _write(_COPY, tape, x)


@link("concat", "m", lambda *parts, axis: axis == 1)
def _concat(tape: Tape, *parts: Matrix, axis: int) -> Matrix:
    out, start = tape.new(sum(part.width for part in parts)), 0
    for part in parts:
        _write(_COPY, tape, part, out=out.columns(start, part.width))
        start += part.width
    return out
