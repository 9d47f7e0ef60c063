"""Softmax along the last axis, its logarithm, and the cross-entropy of logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow_numpy.tuned import arrays, threads
from lodflow_numpy.tuned.arrays import INT64, Array
from lodflow_numpy.tuned.jit.compiler import Loop
from lodflow_numpy.tuned.jit.extension import Floats, Ints, lanes
from lodflow_numpy.tuned.jit.maths import exp
from lodflow_numpy.tuned.jit.rows import clear, exponentiate, sum_above
from lodflow_numpy.tuned.jit.vectors import load, store
from lodflow_numpy.tuned.table import KERNELS, is_float


@Loop
def _softmax(begin: int, end: int, x: Floats, width: int, logarithm: int, out: Floats) -> None:
    for row in range(begin, end):
        source, target = x + row * width, out + row * width
        peak, total = exponentiate(source, width, 1.0, target)
        log_total = math.log(total) if logarithm else 0.0
        for at in range(0, width, lanes(x)):
            if logarithm:
                store(target + at, width - at, load(source + at, width - at) - peak - log_total)
            else:
                store(target + at, width - at, load(target + at, width - at) / total)


def _along_rows(x: Array, logarithm: bool) -> Array:
    dtype, out = x.dtype, arrays.empty(x.shape, x.dtype)
    rows, work = math.prod(x.shape[:-1]), x.size * threads.TRANSCENDENTAL
    threads.run_range(
        _softmax[dtype], rows, work, arrays.dense(x, dtype), x.shape[-1], logarithm, out
    )
    return out


@KERNELS.add("softmax", accepts=is_float)
def softmax(x: Array) -> Array:
    return _along_rows(x, logarithm=False)


@KERNELS.add("log_softmax", accepts=is_float)
def log_softmax(x: Array) -> Array:
    return _along_rows(x, logarithm=True)


# fmt: off
@Loop
def _losses(
    begin: int, end: int, logits: Floats, classes: int, labels: Ints, smoothing: float,
    scratch: Floats, saved: Floats, out: Floats,
) -> None:
    """A row of `saved` holds the maximum, and log(sum(exp(logit - maximum)))."""
    for row in range(begin, end):
        scores, loss = logits + row * classes, 0.0
        if 0 <= labels[row] < classes:
            peak, total = exponentiate(scores, classes, 1.0, scratch)
            log_total = math.log(total)
            saved[2 * row], saved[2 * row + 1] = peak, log_total
            loss = log_total - (scores[labels[row]] - peak)
            if smoothing:
                mean_loss = log_total - sum_above(scores, classes, peak) / classes
                loss = (1 - smoothing) * loss + smoothing * mean_loss
        out[row] = loss


@Loop
def _logit_gradients(
    begin: int, end: int, logits: Floats, classes: int, labels: Ints, smoothing: float,
    saved: Floats, d_losses: Floats, out: Floats,
) -> None:
    for row in range(begin, end):
        scores, target, d_loss = logits + row * classes, out + row * classes, d_losses[row]
        if not 0 <= labels[row] < classes:
            clear(target, classes)
            continue
        for at in range(0, classes, lanes(logits)):
            probs = exp(load(scores + at, classes - at) - saved[2 * row] - saved[2 * row + 1])
            store(target + at, classes - at, (probs - smoothing / classes) * d_loss)
        target[labels[row]] -= (1 - smoothing) * d_loss
# fmt: on


def _loop_arguments(logits: Array, labels: Array, smoothing: float) -> tuple[Any, ...]:
    rows, classes = logits.shape
    return (
        arrays.dense(logits, logits.dtype),
        classes,
        arrays.dense(labels, INT64, (rows,)),
        smoothing,
    )


def _gradient(
    saved: Array,
    inputs: Sequence[Any],
    outputs: Sequence[Array],
    cotangents: Sequence[Array],
    needs: Sequence[bool],
    *,
    smoothing: float,
) -> tuple[Array, None]:
    (logits, labels), dtype = inputs, saved.dtype
    rows, out = len(logits), arrays.empty(logits.shape, dtype)
    saved, d_losses = (
        arrays.dense(saved, dtype, (rows, 2)),
        arrays.dense(cotangents[0], dtype, (rows,)),
    )
    problem, work = _loop_arguments(logits, labels, smoothing), out.size * threads.TRANSCENDENTAL
    threads.run_range(_logit_gradients[dtype], rows, work, *problem, saved, d_losses, out)
    return out, None


@KERNELS.add("softmax_cross_entropy", accepts=is_float, gradient=_gradient)
def softmax_cross_entropy(
    logits: Array, labels: Array, *, smoothing: float, save: bool
) -> tuple[Array, Array]:
    dtype, (rows, classes), problem = (
        logits.dtype,
        logits.shape,
        _loop_arguments(logits, labels, smoothing),
    )
    loop, saved, out = _losses[dtype], arrays.empty((rows, 2), dtype), arrays.empty((rows,), dtype)

    spans = threads.spans(rows, logits.size * threads.TRANSCENDENTAL)
    calls = [(*span, *problem, arrays.empty((classes,), dtype), saved, out) for span in spans]
    threads.run_calls(loop, calls)
    return out, saved
