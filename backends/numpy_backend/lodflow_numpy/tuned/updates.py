"""Optimizer updates, in place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.indexing import coalesced, has_frequent, take
from lodflow_numpy.tuned.jit.compiler import Loop, inlined
from lodflow_numpy.tuned.jit.extension import Floats, Floatx, Ints, is_given, lanes
from lodflow_numpy.tuned.jit.maths import sqrt
from lodflow_numpy.tuned.jit.vectors import flushed, load, prefetch, splat, store
from lodflow_numpy.tuned.table import KERNELS, is_float, negligible

_MAX_TINY = 4096  # elements; up to here, splitting the work costs more than doing it
_PREFETCH_ROWS = 8  # the prefetch distance, since a table does not fit the caches
_OPTIONS = {"accepts": is_float, "in_place": True}


def _state(*parts: Array) -> tuple[Array, ...]:
    dtype, shape = parts[0].dtype, parts[0].shape
    return tuple([arrays.writable(each, dtype, shape) for each in parts])


def _sparse(parameter: Array, ids: Array, rows: Array) -> tuple[int, int, Array, Array]:
    """A row's width, and the count, ids and rows of a sparse gradient."""
    ids, rows = coalesced(ids, rows)
    ids, row_shape = arrays.dense(ids, INT64), parameter.shape[1:]
    rows = arrays.dense(rows, parameter.dtype, (ids.size, *row_shape))
    return math.prod(row_shape), ids.size, ids, rows


@Loop
def _sgd(begin: int, end: int, parameter: Floats, gradient: Floats, rate: float) -> None:
    for at in range(begin, end, lanes(parameter)):
        left = end - at
        store(parameter + at, left, load(parameter + at, left) - rate * load(gradient + at, left))


@KERNELS.add("sgd", **_OPTIONS)
def sgd(parameter: Array, gradient: Array, rate: Array) -> Array:
    dtype, size = parameter.dtype, parameter.size
    if size <= _MAX_TINY and parameter.flags.carray and type(parameter) is np.ndarray:
        _sgd[dtype](0, size, parameter, arrays.dense(gradient, dtype, parameter.shape), float(rate))
        return parameter
    parameter = arrays.writable(parameter, dtype, parameter.shape)
    gradient = arrays.dense(gradient, dtype, parameter.shape)
    threads.run_range(_sgd[dtype], size, size * threads.STREAMED, parameter, gradient, float(rate))
    return parameter


# fmt: off
@Loop
def _sgd_rows(
    begin: int, end: int, own: Ints, parameter: Floats,
    width: int, count: int, ids: Ints, rows: Floats, places: Ints, height: int, rate: float,
) -> None:
    """The gradient's rows are `take(rows, places)`, if `places` is given. `own` is scratch."""
    found = 0
    for place in range(count):  # without a branch, which the processor could not guess
        own[found] = place
        found += (begin <= ids[place]) & (ids[place] < end)
    for number in range(found):
        place, later = own[number], own[min(number + _PREFETCH_ROWS, found - 1)]
        row = min(places[place], height - 1) if is_given(places) else place
        target, ahead = parameter + ids[place] * width, parameter + ids[later] * width
        for at in range(0, width, lanes(parameter)):
            prefetch(ahead + at)
            left = width - at
            grad = load(rows + (max(row, 0) * width + at), left if row >= 0 else 0)
            store(target + at, left, load(target + at, left) - rate * grad)
# fmt: on


def _step_rows(parameter: Array, width: int, count: int, *rest: Any) -> Array:
    (parameter,), loop = _state(parameter), _sgd_rows[parameter.dtype]
    spans = threads.spans(len(parameter), count * width * threads.STREAMED)
    problem = parameter, width, count, *rest
    threads.run_calls(loop, [(*span, arrays.empty((count,), INT64), *problem) for span in spans])
    return parameter


@KERNELS.add("sgd_rows", **_OPTIONS)
def sgd_rows(parameter: Array, ids: Array, rows: Array, rate: Array) -> Array:
    return _step_rows(parameter, *_sparse(parameter, ids, rows), None, 0, float(rate))


def _takes_whole_rows(parameter: Any, ids: Any, rows: Any, places: Any, rate: Any) -> bool:
    return is_float(parameter) and ids.ndim == places.ndim == 1


@KERNELS.fuse("take", "sgd_rows", at=2, accepts=_takes_whole_rows, in_place=True)
def sgd_taken_rows(parameter: Array, ids: Array, rows: Array, places: Array, rate: Array) -> Array:
    """For pooled embeddings, whose gradient repeats one row for each sequence."""
    if has_frequent(ids := arrays.dense(ids, INT64)):
        return sgd_rows(parameter, ids, take(rows, places), rate)
    row_shape, places = parameter.shape[1:], arrays.dense(places, INT64, ids.shape)
    gradient = ids, arrays.dense(rows, parameter.dtype, (len(rows), *row_shape)), places, len(rows)
    return _step_rows(parameter, math.prod(row_shape), ids.size, *gradient, float(rate))


# fmt: off
@Loop
def _momentum(
    begin: int, end: int, parameter: Floats, velocity: Floats, gradient: Floats,
    rate: float, decay: float, nesterov: int, least: float,
) -> None:
    for at in range(begin, end, lanes(parameter)):
        left = end - at
        grad = load(gradient + at, left)
        speed = flushed(decay * load(velocity + at, left) + grad, least)
        store(velocity + at, left, speed)
        move = grad + decay * speed if nesterov else speed
        store(parameter + at, left, load(parameter + at, left) - rate * move)
# fmt: on


@KERNELS.add("momentum", **_OPTIONS)
def momentum(
    parameter: Array, velocity: Array, gradient: Array, rate: Array, *, decay: float, nesterov: bool
) -> tuple[Array, ...]:
    state, dtype, size = _state(parameter, velocity), parameter.dtype, parameter.size
    gradient = arrays.dense(gradient, dtype, parameter.shape)
    settings = float(rate), decay, nesterov, negligible(dtype)
    threads.run_range(_momentum[dtype], size, size * threads.STREAMED, *state, gradient, *settings)
    return state


def _adam_settings(
    dtype: np.dtype,
    rate: Array,
    step: Array,
    *,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
) -> Array:
    """The numbers that `_adam_step` unpacks."""
    count = np.float64(step)  # a NumPy scalar, so that a division by zero cannot raise
    step_size, unbias = float(rate) / (1 - beta1**count), (1 - beta2**count) ** -0.5
    # The moments of a row that gets no gradient decay into denormals, so flush them. With a tiny
    # epsilon they must stay, or the step would divide by zero.
    least = negligible(dtype) if epsilon > 1e-12 else 0.0
    shrink = 1 - float(rate) * weight_decay
    numbers = (beta1, 1 - beta1, beta2, 1 - beta2, step_size, unbias, epsilon, shrink)
    return np.array((*numbers, least, least * 1e-6), dtype)


@inlined
def _adam_step(
    parameter: Floats, mean: Floats, square: Floats, left: int, grad: Floatx, settings: Any
) -> None:
    beta1, gain1, beta2, gain2, step_size, unbias, epsilon, shrink, least, least_square = settings
    first = flushed(beta1 * load(mean, left) + gain1 * grad, least)
    second = flushed(beta2 * load(square, left) + gain2 * (grad * grad), least_square)
    store(mean, left, first)
    store(square, left, second)
    move = first / (sqrt(second) * unbias + epsilon)
    store(parameter, left, load(parameter, left) * shrink - step_size * move)


@inlined
def _in_registers(x: Floats) -> tuple[float, ...]:
    return x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9]


# fmt: off
@Loop
def _adam(
    begin: int, end: int, parameter: Floats, mean: Floats, square: Floats,
    gradient: Floats, numbers: Floats,
) -> None:
    settings = _in_registers(numbers)
    for at in range(begin, end, lanes(parameter)):
        grad = load(gradient + at, end - at)
        _adam_step(parameter + at, mean + at, square + at, end - at, grad, settings)


@Loop
def _adam_rows(
    begin: int, end: int, parameter: Floats, mean: Floats, square: Floats,
    width: int, count: int, ids: Ints, rows: Floats, firsts: Ints, nexts: Ints, numbers: Floats,
) -> None:
    """`firsts` and `nexts` are built as a linked list of each id's positions, in order."""
    settings = _in_registers(numbers)
    for row in range(begin, end):
        firsts[row] = -1
    for place in range(count - 1, -1, -1):
        if begin <= ids[place] < end:
            nexts[place], firsts[ids[place]] = firsts[ids[place]], place
    for row in range(begin, end):
        for column in range(0, width, lanes(parameter)):
            left, grad, place = width - column, splat(parameter, 0.0), firsts[row]
            while place >= 0:
                grad += load(rows + (place * width + column), left)
                place = nexts[place]
            at = row * width + column
            _adam_step(parameter + at, mean + at, square + at, left, grad, settings)
# fmt: on


@KERNELS.add("adam", **_OPTIONS)
def adam(
    parameter: Array,
    mean: Array,
    square: Array,
    gradient: Array,
    rate: Array,
    step: Array,
    **settings: float,
) -> tuple[Array, ...]:
    state, dtype, size = _state(parameter, mean, square), parameter.dtype, parameter.size
    gradient = arrays.dense(gradient, dtype, parameter.shape)
    numbers, work = _adam_settings(dtype, rate, step, **settings), size * threads.TRANSCENDENTAL
    threads.run_range(_adam[dtype], size, work, *state, gradient, numbers)
    return state


@KERNELS.add("adam_rows", **_OPTIONS)
def adam_rows(
    parameter: Array,
    mean: Array,
    square: Array,
    ids: Array,
    rows: Array,
    rate: Array,
    step: Array,
    **settings: float,
) -> tuple[Array, ...]:
    state, dtype, height = _state(parameter, mean, square), parameter.dtype, len(parameter)
    gradient, work = _sparse(parameter, ids, rows), parameter.size * threads.TRANSCENDENTAL
    lists = arrays.empty((height,), INT64), arrays.empty((ids.size,), INT64)
    numbers = _adam_settings(dtype, rate, step, **settings)
    threads.run_range(_adam_rows[dtype], height, work, *state, *gradient, *lists, numbers)
    return state


@KERNELS.add("adam_rate", accepts=is_float)
def adam_rate(
    rate: Array, first: Array, second: Array, *, beta1: float, beta2: float
) -> tuple[Array, ...]:
    # Arithmetic on NumPy's scalars costs a tenth of that on its arrays.
    correction = np.sqrt(1 - second.flat[0]) / (1 - first.flat[0])
    return rate * correction, first * beta1, second * beta2
