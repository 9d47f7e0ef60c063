"""Elementwise functions that NumPy lacks, or computes in several passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from lodflow_core.compiler import Tensor, same_shape
from lodflow_numpy.tuned import arrays, elementwise, threads
from lodflow_numpy.tuned.arrays import Array
from lodflow_numpy.tuned.jit import maths
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, is_given, lanes
from lodflow_numpy.tuned.jit.vectors import load, store, where
from lodflow_numpy.tuned.table import FLOAT32, KERNELS, is_float
from lodflow_numpy.tuned.tape import ROWS, Matrix, Tape, link, per_row
from lodflow_ops.activations import GELU_CUBIC, GELU_SLOPE

_ROOT_HALF, _NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


def _mapped(loop: Loop, cost: int, *inputs: Array) -> Array:
    dtype, shape = inputs[0].dtype, inputs[0].shape
    out, operands = arrays.empty(shape, dtype), [arrays.dense(x, dtype, shape) for x in inputs]
    threads.run_range(loop[dtype], out.size, out.size * cost, *operands, out)
    return out


@Loop
def _relu(begin: int, end: int, x: Floats, out: Floats) -> None:
    for at in range(begin, end, lanes(x)):
        value = load(x + at, end - at)
        store(out + at, end - at, where(value <= 0.0, 0.0, value))


@KERNELS.add("relu", accepts=is_float)
def relu(x: Array) -> Array:
    return _mapped(_relu, threads.STREAMED, x)


@Loop
def _relu_backward(begin: int, end: int, g: Floats, y: Floats, out: Floats) -> None:
    for at in range(begin, end, lanes(g)):
        store(out + at, end - at, where(load(y + at, end - at) > 0.0, load(g + at, end - at), 0.0))


@KERNELS.add("relu_backward", accepts=is_float)
def relu_backward(g: Array, y: Array) -> Array:
    return _mapped(_relu_backward, threads.STREAMED, g, y)


@Loop
def _erf(begin: int, end: int, x: Floats, out: Floats) -> None:
    for at in range(begin, end, lanes(x)):
        store(out + at, end - at, maths.erf(load(x + at, end - at)))


@KERNELS.add("erf", accepts=is_float)
def erf(x: Array) -> Array:
    return _mapped(_erf, threads.TRANSCENDENTAL, x)


@Loop
def _gelu(begin: int, end: int, x: Floats, out: Floats) -> None:
    rest = end - (end - begin) % (maths.TOGETHER * lanes(x))
    for at in range(begin, rest, maths.TOGETHER * lanes(x)):
        maths.store_gelu(out + at, x + at)
    for at in range(rest, end, lanes(x)):
        store(out + at, end - at, maths.gelu(load(x + at, end - at)))


@Loop
def _gelu_backward(begin: int, end: int, g: Floats, x: Floats, out: Floats) -> None:
    for at in range(begin, end, lanes(x)):
        value = load(x + at, end - at)
        below = 0.5 * (1.0 + maths.erf(value * _ROOT_HALF))
        density = _NORMAL_PEAK * maths.exp(-0.5 * value * value)
        store(out + at, end - at, load(g + at, end - at) * (below + value * density))


def _gelu_gradient(
    loop: Loop,
    saved: None,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
) -> tuple[Array]:
    return (_mapped(loop, 2 * threads.TRANSCENDENTAL, cotangents[0], inputs[0]),)


@KERNELS.add("gelu", accepts=is_float, gradient=partial(_gelu_gradient, _gelu_backward))
def gelu(x: Array, *, save: bool) -> tuple[Array, None]:
    return _mapped(_gelu, threads.TRANSCENDENTAL, x), None


@Loop
def _gelu_tanh(begin: int, end: int, x: Floats, out: Floats) -> None:
    for at in range(begin, end, lanes(x)):
        value = load(x + at, end - at)
        gate = maths.sigmoid(value * (GELU_SLOPE + GELU_CUBIC * value * value))
        store(out + at, end - at, value * gate)


@Loop
def _gelu_tanh_backward(begin: int, end: int, g: Floats, x: Floats, out: Floats) -> None:
    for at in range(begin, end, lanes(x)):
        value = load(x + at, end - at)
        cubic = GELU_CUBIC * value * value
        gate = maths.sigmoid(value * (GELU_SLOPE + cubic))
        slope = gate + gate * (1.0 - gate) * value * (GELU_SLOPE + 3.0 * cubic)
        store(out + at, end - at, load(g + at, end - at) * slope)


@KERNELS.add("gelu_tanh", accepts=is_float, gradient=partial(_gelu_gradient, _gelu_tanh_backward))
def gelu_tanh(x: Array, *, save: bool) -> tuple[Array, None]:
    return _mapped(_gelu_tanh, threads.TRANSCENDENTAL, x), None


@Loop
def _gated_silu(
    begin: int, end: int, width: int, x: Floats, x_row: int, y: Floats, y_row: int, out: Floats
) -> None:
    for row in range(begin, end):
        for at in range(0, width, lanes(x)):
            value = load(x + (row * x_row + at), width - at)
            value *= maths.sigmoid(value)
            if is_given(y):
                value *= load(y + (row * y_row + at), width - at)
            store(out + (row * width + at), width - at, value)


def _are_like_matrices(x: Tensor, *others: Tensor) -> bool:
    is_alike = all(y.dtype == x.dtype and same_shape(y.shape, x.shape) for y in others)
    return x.dtype == FLOAT32 and x.ndim == 2 and is_alike


@KERNELS.add("silu", accepts=_are_like_matrices)
@KERNELS.fuse("silu", "multiply", accepts=_are_like_matrices)
def gated_silu(x: Array, y: Array | None = None) -> Array:
    """The two are usually the halves of one product's rows, and are read where they lie."""
    dtype, shape = x.dtype, x.shape
    out, other = (
        arrays.empty(shape, dtype),
        (None, 0) if y is None else arrays.spaced_rows(y, dtype, shape),
    )
    threads.run_range(
        *(_gated_silu[dtype], len(x), x.size * threads.TRANSCENDENTAL, shape[1]),
        *(*arrays.spaced_rows(x, dtype, shape), *other, out),
    )
    return out


@link("silu", "m")
@link("silu+multiply", "m")
def _write_gated_silu(tape: Tape, x: Matrix, y: Matrix | None = None) -> Matrix:
    out, work = tape.new(x.width), per_row(x.width * threads.TRANSCENDENTAL)
    other = (None, 0) if y is None else y.spaced
    tape.split(_gated_silu[FLOAT32], ROWS, work, x.width, *x.spaced, *other, out)
    return out


def _write_mapped(loop: Loop, cost: int, tape: Tape, x: Matrix) -> Matrix:
    out, work = tape.new(x.width), per_row(x.width * cost)
    tape.split(loop[FLOAT32], per_row(x.width), work, elementwise.dense(tape, x), out)
    return out


link("relu", "m")(partial(_write_mapped, _relu, threads.STREAMED))
link("gelu", "m")(partial(_write_mapped, _gelu, threads.TRANSCENDENTAL))
link("gelu_tanh", "m")(partial(_write_mapped, _gelu_tanh, threads.TRANSCENDENTAL))
