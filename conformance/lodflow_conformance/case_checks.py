"""Running a `Case`: eagerly and compiled, in both precisions, with its gradient."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import lodflow as lf
from lodflow_conformance.batches import LARGER, MIXED, NO_SEQUENCES, Batch, Draw
from lodflow_conformance.comparison import (
    as_tensor,
    expect_close,
    expect_type,
    flattened,
    in_precision,
    is_float,
)
from lodflow_conformance.expectations import expect, expect_equal
from lodflow_conformance.generator import SEED
from lodflow_conformance.packed import Array, rows_of, with_values
from lodflow_conformance.records import Case, Check

_STEP = 1e-6
_DIRECTIONS = 2
_GRADIENT_TOLERANCES = {"float64": 1e-6, "float32": 1e-4}
_EAGER_SHARE_OF_SAMPLE = 6  # one op in this many also has an eager check in the sample


@dataclass(frozen=True)
class _Expected:
    """What the reference says about one batch. The loss is the outputs' weighted sum."""

    inputs: list[Any]
    outputs: list[Any]
    weights: dict[int, Array]  # by output
    slopes: dict[int, list[tuple[Array, float]]]  # by input: directions, and the loss's slopes


def _inputs(case: Case, batch: Batch) -> tuple[list[Any], Draw]:
    draw = Draw(batch, case.name)
    return flattened(case.inputs(draw)), draw


@functools.cache
def _expected(case: Case, batch: Batch) -> _Expected:
    inputs, draw = _inputs(case, batch)

    def reference(values: Sequence[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            return flattened(case.reference(*values))

    outputs = reference(inputs)
    weights = {at: draw.floats(*rows_of(y).shape) for at, y in enumerate(outputs) if is_float(y)}
    moving = [at for at, x in enumerate(inputs) if is_float(x) and case.gradient and weights]

    def slope(at: int, direction: Array) -> tuple[Array, float]:
        ahead, behind = (
            reference([*inputs[:at], with_values(inputs[at], moved), *inputs[at + 1 :]])
            for moved in (rows_of(inputs[at]) + step * direction for step in (_STEP, -_STEP))
        )
        rise = sum(np.sum(w * (rows_of(ahead[y]) - rows_of(behind[y]))) for y, w in weights.items())
        return direction, float(rise) / (2 * _STEP)

    slopes = {
        at: [slope(at, draw.floats(*rows_of(inputs[at]).shape)) for _ in range(_DIRECTIONS)]
        for at in moving
    }
    return _Expected(inputs, outputs, weights if moving else {}, slopes)


def _with_gradients(case: Case) -> Callable[..., Any]:
    def run(inputs: Sequence[lf.Tensor], weights: dict[int, lf.Tensor]) -> Any:
        outputs = flattened(case.call(*inputs))
        if not weights:
            return outputs, []
        first, *rest = ((outputs[at] * weight).sum() for at, weight in weights.items())
        loss = sum((term.astype(first.dtype) for term in rest), first)
        return outputs, lf.grad(loss, [x for x in inputs if x.requires_grad])

    return run


def _check_batch(
    case: Case, run: Callable[..., Any], batch: Batch, dtype: str, gradient: bool = True
) -> None:
    expected = _expected(case, batch)
    slopes, weights = (expected.slopes, expected.weights) if gradient else ({}, {})
    given = [in_precision(x, dtype) for x in expected.inputs]
    wanted = [in_precision(y, dtype) for y in expected.outputs]
    inputs = [as_tensor(x, at in slopes) for at, x in enumerate(given)]
    lf.seed(SEED)
    outputs, gradients = run(
        inputs, {at: as_tensor(w.astype(rows_of(wanted[at]).dtype)) for at, w in weights.items()}
    )
    expect_equal(len(outputs), len(wanted))
    for at, pair in enumerate(zip(outputs, wanted, strict=True)):
        expect_close(f"output {at}", *pair, slack=0 if case.exact else case.slack)
    for at, found in zip(slopes, gradients, strict=True):
        label = f"the gradient of input {at}"
        values = expect_type(label, found, given[at]).astype(float)
        # Along a random normal direction, a gradient's error shows in proportion to its norm.
        tolerance = case.slack * _GRADIENT_TOLERANCES[dtype] * (1 + np.linalg.norm(values))
        for direction, slope in slopes[at]:
            ours = np.sum(values * direction)
            expect(
                np.isfinite(ours) and abs(ours - slope) <= tolerance,
                f"{label} gives the slope {ours:.8g}, but finite differences give {slope:.8g}",
            )
    for at, pair in enumerate(zip(inputs, given, strict=True)):
        expect_close(f"input {at}, after the call,", *pair, slack=0)


def _check(case: Case, compiled: bool, dtype: str, batches: Sequence[Batch]) -> None:
    run: Any = lf.compile(_with_gradients(case)) if compiled else _with_gradients(case)
    row_shapes = set()
    for batch in batches:
        expected = _expected(case, batch)
        try:
            if not compiled and expected.slopes:  # kernels may take another path for inference
                _check_batch(case, run, batch, dtype, gradient=False)
            _check_batch(case, run, batch, dtype)
        except Exception as error:
            error.add_note(f"It happened on the batch {batch.name!r}.")
            raise
        arguments = (*expected.inputs, *expected.weights.values())
        row_shapes.add(tuple(rows_of(x).shape[1:] for x in arguments))
    if compiled:
        expect(run.trace_count <= len(row_shapes), "it was traced again for other lengths")


def checks_of(case: Case, in_sample: bool) -> Iterator[Check]:
    """The checks of a case. Only some run on every batch, since each size costs a compilation."""
    inputs, draw = _inputs(case, MIXED)
    batches = case.batches if draw.depends_on_batch else (MIXED,)
    has_float32 = not case.exact and any(rows_of(x).dtype == np.float64 for x in inputs)
    in_eager_sample = in_sample and zlib.crc32(case.name.encode()) % _EAGER_SHARE_OF_SAMPLE == 0

    def check(mode: str, dtype: str, chosen: Sequence[Batch], sampled: bool) -> Check:
        name = f"{case.name}-{mode}-{dtype}" if has_float32 else f"{case.name}-{mode}"
        used = [batch for batch in batches if batch in chosen]
        return Check(name, lambda: _check(case, mode == "compiled", dtype, used), sampled)

    yield check("eager", "float64", (MIXED, NO_SEQUENCES), in_eager_sample)
    yield check("compiled", "float64", batches, in_sample and not has_float32)
    if has_float32:
        yield check("compiled", "float32", (MIXED, LARGER), in_sample)
        if in_sample:
            yield check("eager", "float32", (MIXED,), False)
