"""Op types that score predictions: accuracy and the area under the ROC curve."""

from __future__ import annotations

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import ShapeError, plural
from lodflow_core.host import product, require, size_max
from lodflow_core.ir import Dim, identical
from lodflow_core.primitives import (
    iota,
    narrow,
    pad,
    require_float,
    require_integer,
    require_shape,
    reshaped,
    scatter_add,
    subject,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.host_tensors import as_host_tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import BadValueReport, bare, flat, refusing, require_axes
from lodflow_ops import functional as ops

_VOID_LABEL = 255  # marks a pixel without a class; negative labels mark gaps too


def _label_column(op_name: str, label: Tensor, rows: Dim) -> Tensor:
    require(
        (label.shape[0] == rows) & (product(label.shape[1:]) == 1),
        lambda: ShapeError(
            f"{op_name}: {subject(label, 'the label')} has the shape {label.shape}, but there are "
            f"{rows} rows of predictions.",
            fix="give one class for each row, as [rows, 1].",
        ),
    )
    return reshaped(require_integer(op_name, label, "the label"), (rows, 1))


@operator("accuracy", outputs="Accuracy Correct Total")
def _accuracy(
    Out: Tensor, Indices: Tensor, Label: Tensor, *, class_count: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`class_count` is lodflow's own attribute: the op sees only the best scores."""
    require_axes("accuracy", Indices, "rows", "classes")
    rows = Indices.shape[0]
    labels = _label_column("accuracy", Label, rows)
    if class_count:
        report = BadValueReport(
            "accuracy",
            f"a label above {class_count - 1}",
            f"but the scores have {plural(class_count, 'column')}, so it can never be predicted",
            subject(Label, "the label"),
            "number the classes from 0, and give a column for each; for one sigmoid output p, "
            "pass layers.concat([1 - p, p], 1).",
        )
        labels = refusing((labels >= class_count) & (labels != _VOID_LABEL), labels, report)
    hits = ops.any(bare(Indices) == labels, 1)
    correct = ops.sum(hits, keepdims=True)
    return (
        ops.cast(correct, dtypes.FLOAT32) / size_max(rows, 1),
        ops.cast(correct, "int32"),
        as_host_tensor([rows], np.dtype("int32")),
    )


def _tallied(state: Tensor, counts: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The new state, and the counts a bucket that it stands for.

    With a window of `steps` batches, the state holds each batch's counts in a ring, then their sum,
    then the number of batches seen.
    """
    buckets, old = counts.shape[0], flat(state)
    size = (steps + 1) * buckets + 1
    if steps or not identical(old.shape[0], buckets):
        fix = "keep num_thresholds and slide_steps."
        require_shape("auc", "the statistics", old, (size,), fix)
    if not steps:
        new = old + pad(counts, 0, old.shape[0], axis=0)
        return reshaped(new, state.shape), narrow(new, 0, buckets, axis=0)
    seen = narrow(old, size - 1, 1, axis=0)
    ring = reshaped(narrow(old, 0, steps * buckets, axis=0), (steps, buckets))
    ring = ops.where(reshaped(iota(steps) == seen % steps, (steps, 1)), counts, ring)
    totals = ops.sum(ring, 0)
    return reshaped(ops.concat([flat(ring), totals, seen + 1]), state.shape), totals


@operator("auc", outputs="AUC StatPosOut StatNegOut")
def _auc(
    Predict: Tensor,
    Label: Tensor,
    StatPos: Tensor,
    StatNeg: Tensor,
    *,
    curve: str = "ROC",
    num_thresholds: int = 8191,
    slide_steps: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    one_of("auc", "curve", curve, ("ROC",))
    whole_number("auc", "num_thresholds", num_thresholds, 1)
    whole_number("auc", "slide_steps", slide_steps)
    require_axes("auc", require_float("auc", Predict), "rows", "classes")
    rows, classes = Predict.shape
    require(
        (classes >= 1) & (classes <= 2),
        lambda: ShapeError(
            f"auc: {subject(Predict)} has {classes} columns.",
            fix="give the chances of two classes, or that of the positive class alone.",
        ),
    )
    chances = ops.stop_gradient(narrow(bare(Predict), classes - 1, 1, axis=1))
    fix = "apply layers.softmax or layers.sigmoid first."
    report = BadValueReport(
        "auc", "a number outside 0 to 1", "so it is not a probability", subject(Predict), fix
    )
    is_chance = (chances >= 0) & (chances <= 1)
    # A device reports a failed check only afterwards, so the buckets must be in range anyway.
    chances = refusing(~is_chance, ops.where(is_chance, chances, 0), report)
    buckets = flat(ops.cast(ops.minimum(chances, 1) * num_thresholds, dtypes.INT64))
    labels = flat(_label_column("auc", Label, rows))
    bad = labels > 1
    if not slide_steps:  # a negative label marks a gap, unless it stands for a 0 that never comes
        bad |= (labels < 0) & ops.any(labels == 1) & ~ops.any(labels == 0) & (ops.sum(StatNeg) == 0)
    fix = "label the positive class 1, and the other 0."
    report = BadValueReport(
        "auc", "neither 0 nor 1", "so it is not a binary label", subject(Label, "the label"), fix
    )
    labels = refusing(bad, labels, report)
    (new_positive, positive), (new_negative, negative) = (
        _tallied(
            state,
            scatter_add(ops.cast(chosen, state.dtype), buckets, num_thresholds + 1),
            slide_steps,
        )
        for state, chosen in ((StatPos, labels > 0), (StatNeg, labels == 0))
    )
    positive, negative = ops.cast(positive, dtypes.FLOAT64), ops.cast(negative, dtypes.FLOAT64)
    area = ops.sum(negative * (ops.cumsum(positive, reverse=True) - positive / 2), keepdims=True)
    return area / ops.maximum(ops.sum(positive) * ops.sum(negative), 1), new_positive, new_negative
