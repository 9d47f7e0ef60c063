"""The op types behind dygraph's BCELoss and NLLLoss."""

from __future__ import annotations

from lodflow_core.base import one_of
from lodflow_core.errors import ShapeError
from lodflow_core.primitives import move_axis, require_float, require_shape, reshaped, take
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._dense import (
    bare,
    binary_labels,
    checked_labels,
    checked_probabilities,
    require_one_dtype,
)
from lodflow_ops import functional as ops

_LEAST_LOG = -100.0  # as in Fluid, so that a certain and wrong answer has a finite loss


def _floored_log(x: Tensor) -> Tensor:
    is_zero = x == 0
    logarithm = ops.log(ops.where(is_zero, 1.0, x))
    return ops.where(is_zero, _LEAST_LOG, ops.maximum(logarithm, _LEAST_LOG))


@operator("bce_loss")
def _bce_loss(X: Tensor, Label: Tensor) -> Tensor:
    require_one_dtype("BCELoss", require_float("BCELoss", X), Label)
    require_shape("BCELoss", "the label", Label, X.shape, "give one label for each probability.")
    x = checked_probabilities("BCELoss", X, 0, "apply layers.sigmoid first.")
    label = binary_labels("BCELoss", bare(Label), Label)
    return _floored_log(1 - x) * (label - 1) - _floored_log(x) * label


@operator("nll_loss", "Out Total_weight")
def _nll_loss(
    X: Tensor,
    Label: Tensor,
    Weight: Tensor | None = None,
    *,
    ignore_index: Long = -100,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    op_name, scores = "NLLLoss", bare(require_float("NLLLoss", X))
    if scores.ndim < 2:
        raise ShapeError(
            f"{op_name}: the input has the shape {X.shape}, but [batch, classes, ...] is needed.",
            fix="give log-probabilities, one row for each example.",
        )
    rows, classes, *rest = scores.shape
    fix = "give the shape of the input without its axis of classes."
    require_shape(op_name, "the label", Label, (rows, *rest), fix)
    weight = ops.ones((classes,), X.dtype) if Weight is None else bare(Weight)
    require_shape(op_name, "the weight", weight, (classes,), "give one for each class.")
    require_one_dtype(op_name, scores, weight)
    labels = checked_labels(op_name, Label, classes, ignore_index)
    places = ops.unsqueeze(ops.maximum(labels, 0), -1)
    picked = ops.gather_along(move_axis(scores, 1, scores.ndim - 1), places)
    weights = take(weight, labels)
    losses = ops.where(labels < 0, 0.0, -ops.squeeze(picked, -1) * weights)
    total = reshaped(ops.sum(weights), (1,))
    if one_of(op_name, "reduction", reduction, ("mean", "sum", "none")) == "none":
        return losses, total
    divisor = ops.where(total == 0, 1.0, total) if reduction == "mean" else 1.0
    return reshaped(ops.sum(losses), (1,)) / divisor, total
