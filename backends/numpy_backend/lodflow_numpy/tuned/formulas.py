"""Trees of elementwise ops in one threaded pass, by an interpreter that works on short runs.

Nothing is compiled for a particular formula. The inner values of a run stay in the first-level
cache, and each term is rounded as if it had run alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import Formula, Term
from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array, Shape
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, lanes
from lodflow_numpy.tuned.jit.maths import sigmoid, sqrt, tanh
from lodflow_numpy.tuned.jit.vectors import load, splat, store, where
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float

_OPS = (
    *("add", "subtract", "multiply", "divide", "relu_backward"),
    *("negative", "abs", "sqrt", "relu", "tanh", "sigmoid"),
)
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _RELU_BACKWARD, _NEGATIVE, _ABS, _SQRT, _RELU, _TANH = range(
    10
)
_OPERANDS = 8
_RUN = 256  # elements
_MIN_WIDTH = 16  # narrower rows are not worth looping over
MIN_ELEMENTS = 1 << 15  # below this, NumPy is faster than entering the loop


# fmt: off
@Loop
def _evaluate(
    begin: int, end: int, scratch: Floats, width: int, count: int, code: Ints,
    given: int, strides: Ints,
    x0: Floats, x1: Floats, x2: Floats, x3: Floats, x4: Floats, x5: Floats, x6: Floats, x7: Floats,
    out: Floats,
) -> None:
    """Evaluate the formula for the elements from `begin` to `end`.

    `code` holds an op and two inputs for each term. `strides` holds each operand's row stride and
    its column stride, which is 0 or 1. `scratch` has one run for each operand and term.
    """
    operands, whole, start = (x0, x1, x2, x3, x4, x5, x6, x7), lanes(out), begin
    while start < end:
        row, column = start // width, start % width
        size = min(_RUN, width - column, end - start)
        for number in range(given):
            if strides[2 * number + 1] == 0 and (start == begin or strides[2 * number] != 0):
                repeated = splat(out, operands[number][row * strides[2 * number]])
                for at in range(0, min(_RUN, width), whole):
                    store(scratch + (number * _RUN + at), whole, repeated)
        for term in range(count):
            op, first, second = code[3 * term], code[3 * term + 1], code[3 * term + 2]
            a, b = scratch + first * _RUN, scratch + second * _RUN
            if first < given and strides[2 * first + 1] != 0:
                a = operands[first] + (row * strides[2 * first] + column)
            if second < given and strides[2 * second + 1] != 0:
                b = operands[second] + (row * strides[2 * second] + column)
            target = out + start if term == count - 1 else scratch + (given + term) * _RUN
            for at in range(0, size, whole):
                x, y = load(a + at, size - at), load(b + at, size - at)
                if op == _ADD:
                    x = x + y
                elif op == _SUBTRACT:
                    x = x - y
                elif op == _MULTIPLY:
                    x = x * y
                elif op == _DIVIDE:
                    x = x / y
                elif op == _RELU_BACKWARD:
                    x = where(y > 0.0, x, 0.0)
                elif op == _NEGATIVE:
                    x = -x
                elif op == _ABS:
                    x = abs(x)
                elif op == _SQRT:
                    x = sqrt(x)
                elif op == _RELU:
                    x = where(x <= 0.0, 0.0, x)
                elif op == _TANH:
                    x = tanh(x)
                else:
                    x = sigmoid(x)
                store(target + at, size - at, x)
        start += size
# fmt: on


def _stride_over(sizes: Shape, strides: Shape) -> int | None:
    """The one stride in bytes that walks all these axes, if there is one."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size != 1]
    is_even = all(axes[at - 1][1] == math.prod(axes[at]) for at in range(1, len(axes)))
    return (axes[-1][1] if axes else 0) if is_even else None


def _as_matrices(operands: Sequence[Any], shape: Shape, item: int) -> tuple[int, list[int]] | None:
    """The widest rows in which every operand is contiguous or constant, and their strides."""
    if all(x.size == 1 or (x.shape == shape and x.flags.c_contiguous) for x in operands):
        return math.prod(shape), [each for x in operands for each in (0, x.size > 1)]
    stretched = [np.broadcast_to(x, shape).strides for x in operands]
    for cut in range(len(shape)):
        if (width := math.prod(shape[cut:])) < _MIN_WIDTH:
            break
        found: list[int] = []
        for strides in stretched:
            row = _stride_over(shape[:cut], strides[:cut])
            column = _stride_over(shape[cut:], strides[cut:])
            if row is None or row % item or column is None or column not in (0, item):
                break
            found += row // item, column // item
        else:
            return width, found
    return None


def _build(terms: Sequence[Term], dtype: np.dtype) -> Callable[..., Array]:
    code = np.array([(_OPS.index(x.op), x.inputs[0], x.inputs[-1]) for x in terms], INT64)
    is_slow = code[:, 0] >= _TANH
    cost = threads.STREAMED + len(terms) + threads.TRANSCENDENTAL * int(is_slow.sum())
    calls = [(x.run, x.inputs[0], x.inputs[1] if x.inputs[1:] else None) for x in terms]

    fewest = MIN_ELEMENTS // 4 if is_slow.any() else MIN_ELEMENTS

    def term_by_term(*operands: Any) -> Array:
        values = list(operands)
        for run, first, second in calls:
            values.append(
                run(values[first]) if second is None else run(values[first], values[second])
            )
        return values[-1]

    if len(terms) == 1 and terms[0].inputs in ((0,), (0, 1)):
        term_by_term = terms[0].run

    def evaluate(*operands: Any) -> Array:
        for x in operands:
            if x.size >= fewest:
                return in_one_pass(operands)
        return term_by_term(*operands)

    def in_one_pass(operands: Sequence[Any]) -> Array:
        given = [np.asarray(x, dtype) for x in operands]
        shape = np.broadcast(*given).shape
        if (matrices := _as_matrices(given, shape, dtype.itemsize)) is None:
            return term_by_term(*operands)
        (width, strides), loop, out = matrices, _evaluate[dtype], arrays.empty(shape, dtype)
        problem = width, len(terms), code, len(given), np.array(strides, INT64), *given

        absent, scratch = [None] * (_OPERANDS - len(given)), ((len(given) + len(terms)) * _RUN,)
        spans = threads.spans(out.size, out.size * cost, _RUN)
        calls = [(*span, arrays.empty(scratch, dtype), *problem, *absent, out) for span in spans]
        threads.run_calls(loop, calls)
        return out

    return evaluate


def _accepts(name: str, output: Any, *inputs: Any) -> bool:
    if name not in _OPS or not is_float(output) or any(x.dtype != output.dtype for x in inputs):
        return False
    if name in ("tanh", "sigmoid") and output.dtype != FLOAT32:  # NumPy's are vectorised
        return False
    is_known = all(isinstance(size, int) for size in output.shape)
    return not is_known or math.prod(output.shape) >= MIN_ELEMENTS


KERNELS.formula = Formula(_accepts, _build, _OPERANDS)
