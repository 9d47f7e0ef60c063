"""Losses."""

from __future__ import annotations

import math
from typing import Any

from lodflow_core import dtypes
from lodflow_core.autodiff import fused_compound
from lodflow_core.base import one_of, real_number, whole_number
from lodflow_core.dispatch import replayed
from lodflow_core.errors import ArgumentError, ShapeError, api
from lodflow_core.host import merge_lods, product
from lodflow_core.ir import identical
from lodflow_core.primitives import (
    RangeReport,
    as_tensor,
    cast,
    checked_ids,
    exp,
    iota,
    log,
    mean,
    ones_like,
    operand,
    operands,
    peak,
    require_float,
    require_integer,
    require_shape,
    reshaped,
    square,
    squeeze,
    stretchable,
    subject,
    sum,
    take,
    unsqueeze,
    where,
    wide_decomposition,
    widened,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_ops.activations import log_softmax_rows, softplus
from lodflow_ops.labels import require_logits

_REDUCTIONS = ("mean", "sum", "none")


def reduced(op_name: str, losses: Tensor, reduction: str, like: Tensor) -> Tensor:
    """Apply `reduction` to `losses`, and cast the result to the dtype of `like`."""
    if one_of(op_name, "reduction", reduction, _REDUCTIONS) != "none":
        losses = mean(losses) if reduction == "mean" else sum(losses)
    return cast(losses, like.dtype)


def log_total(x: Tensor, axis: int) -> Tensor:
    """`logsumexp` whose gradient is zero, not NaN, where every term is -inf."""
    top = peak(x, (axis,))
    total = sum(exp(x - top), axis, keepdims=True)
    is_nothing = total == 0
    return squeeze(where(is_nothing, -math.inf, log(where(is_nothing, 1, total)) + top), axis)


@fused_compound("softmax_cross_entropy")
def softmax_cross_entropy(logits: Tensor, labels: Tensor, *, smoothing: float) -> Tensor:
    """logits [rows, classes] and int64 labels [rows] give [rows]; 0 where a label is negative."""
    return Tensor.spec(logits.dtype, logits.shape[:1])


@wide_decomposition(softmax_cross_entropy)
def _negative_log_likelihood(logits: Tensor, labels: Tensor, *, smoothing: float) -> Tensor:
    counted = unsqueeze(labels >= 0, 1)
    log_probs = log_softmax_rows(where(counted, logits, 0))
    losses = sum(where(unsqueeze(labels, 1) == iota(logits.shape[1]), -log_probs, 0), 1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * mean(where(counted, log_probs, 0), 1)
    return losses


def _expected_surprise(logits: Tensor, shares: Tensor) -> Tensor:
    """-sum(shares * log softmax(logits)) of each row. A class of share 0 may be impossible."""
    log_probs = log_softmax_rows(logits)
    return -sum(shares * where((shares == 0) & (log_probs == -math.inf), 0, log_probs), 1)


def _hard_losses(
    logits: Tensor, labels: Tensor, weight: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    """The loss of each row, and its label's weight. Labels of -1 are ignored."""
    if weight is None:
        return softmax_cross_entropy(logits, labels, smoothing=smoothing), None
    weights = take(weight, labels)
    losses = weights * softmax_cross_entropy(logits, labels, smoothing=0.0)
    if smoothing:
        counted = unsqueeze(labels >= 0, 1)
        even = _expected_surprise(where(counted, logits, 0), where(counted, weight, 0))
        losses = (1 - smoothing) * losses + smoothing * even / logits.shape[1]
    return losses, weights


def _checked_labels(
    op_name: str, logits: Tensor, labels: Tensor, ignore_index: int | None
) -> Tensor:
    """Integer labels as int64 [rows], with -1 for those that are ignored."""
    labels, lead = require_integer(op_name, labels, "the labels"), logits.shape[:-1]
    fix = (
        "give one label for each row of logits; for one label a sequence, pool the sequences first."
    )
    wanted = (*lead, 1) if labels.ndim == logits.ndim else lead
    require_shape(op_name, "the array of labels", labels, wanted, fix)
    report = RangeReport(
        op_name,
        "label",
        "the {limit} classes of the logits",
        subject(labels, "the labels"),
        "number the classes from 0, give the last layer one output a class, or set ignore_index.",
    )
    ids = checked_ids(labels, logits.shape[-1], report, ignore=ignore_index)
    return reshaped(ids, (product(lead),))


def _like(op_name: str, value: Any, like: Tensor) -> Tensor:
    """Class weights in the type of `like`, whatever type they have."""
    if isinstance(value, Tensor):
        return cast(value, like.dtype)
    return operand(op_name, value, like.dtype)


@api
def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(logits)[label], for `logits` [..., classes] and integer `labels` [...].

    Labels may also be [..., 1], or soft: floats [..., classes] with each class's probability.
    Those equal to `ignore_index` count neither in the sum nor in the mean, which is 0 if nothing
    counts. `reduction="none"` gives [...], with the LoD.

    `weight` [classes] scales each class's term. As in PyTorch, the mean then divides by the sum of
    the labels' weights, or for soft labels by their number.
    """
    op_name = "cross_entropy"
    logits = require_float(op_name, logits, "the logits")
    labels = as_tensor(op_name, labels, dense=logits.ndim > 2 and logits.lod is None)
    label_smoothing = real_number(op_name, "label_smoothing", label_smoothing, 0, 1)
    one_of(op_name, "reduction", reduction, _REDUCTIONS)
    require_logits(op_name, logits, "softmax")
    return _cross_entropy(logits, labels, weight, reduction, ignore_index, label_smoothing)


@replayed
def _cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Any,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
) -> Tensor:
    op_name = "cross_entropy"
    is_column = logits.lod is not None and identical(logits.shape[-1], 1)
    if logits.ndim <= (logits.lod is not None) or is_column:
        raise ShapeError(
            f"{op_name}: the logits have the shape {logits.shape}, but [rows, classes] is needed.",
            "To pick one row of each sequence, give ops.sequence_pad(scores, -math.inf) of scores "
            "[rows]."
            if logits.lod is not None
            else "",
            fix="give a score a class; for one score a row, use binary_cross_entropy_with_logits.",
        )
    lead, classes = logits.shape[:-1], logits.shape[-1]
    lod = merge_lods(op_name, logits.lod, labels.lod) if lead else None
    if ignore_index is not None:
        ignore_index = whole_number(op_name, "ignore_index", ignore_index, None)
    rows = reshaped(widened(logits), (product(lead), classes))
    if weight is not None:
        weight = _like(op_name, weight, rows)
        require_shape(op_name, "the weight", weight, (classes,), "give one weight for each class.")
        weight = view(weight, (classes,), None)
    counts = None
    is_soft = dtypes.is_float(labels.dtype) and labels.ndim == logits.ndim
    if is_soft and not identical(labels.shape[-1], 1):
        if ignore_index is not None:
            raise ArgumentError(
                f"{op_name}: ignore_index is set, but the labels are probabilities.",
                fix="give integer labels, or leave ignore_index out.",
            )
        fix = "give a probability for each class, or integer labels."
        require_shape(op_name, "the array of soft labels", labels, logits.shape, fix)
        shares = reshaped(cast(labels, rows.dtype), rows.shape)
        if label_smoothing:
            shares = (1 - label_smoothing) * shares + label_smoothing * ones_like(shares) / classes
        losses = _expected_surprise(rows, shares if weight is None else shares * weight)
    else:
        flat = _checked_labels(op_name, logits, labels, ignore_index)
        losses, counts = _hard_losses(rows, flat, weight, label_smoothing)
        counts = flat >= 0 if counts is None and ignore_index is not None else counts
    if counts is not None and reduction == "mean":
        total = cast(sum(counts), losses.dtype)
        return cast(sum(losses) / where(total == 0, 1, total), logits.dtype)
    losses = reshaped(losses, lead, lod) if reduction == "none" else losses
    return reduced(op_name, losses, reduction, logits)


def _paired(op_name: str, predictions: Any, targets: Any) -> list[Tensor]:
    pair = operands(op_name, require_float(op_name, predictions), targets)
    merge_lods(op_name, pair[0].lod, pair[1].lod)
    fix = "give one target for each prediction; x[..., None] adds an axis and x[..., 0] drops one."
    require_shape(op_name, "the array of targets", pair[1], pair[0].shape, fix)
    return pair


@replayed
def mse_loss(predictions: Any, targets: Any, *, reduction: str = "mean") -> Tensor:
    """The squared difference of two tensors of one shape; they never broadcast."""
    predictions, targets = _paired("mse_loss", predictions, targets)
    losses = square(widened(predictions) - widened(targets))
    return reduced("mse_loss", losses, reduction, predictions)


@api
def binary_cross_entropy_with_logits(
    logits: Any, targets: Any, *, pos_weight: Any = None, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of sigmoid(`logits`) against `targets` from 0 to 1, of the same shape.

    `pos_weight`, one number or one for each class [classes], scales the term of positive targets.
    """
    op_name = "binary_cross_entropy_with_logits"
    logits, targets = _paired(op_name, logits, targets)
    require_logits(op_name, logits, "sigmoid")
    return _binary_cross_entropy(op_name, logits, targets, pos_weight, reduction)


@replayed
def _binary_cross_entropy(
    op_name: str, logits: Tensor, targets: Tensor, pos_weight: Any, reduction: str
) -> Tensor:
    wide, targets = widened(logits), widened(targets)
    if pos_weight is None:
        return reduced(op_name, softplus(wide) - wide * targets, reduction, logits)
    pos_weight = stretchable(op_name, "pos_weight", _like(op_name, pos_weight, wide), wide)
    losses = pos_weight * targets * softplus(-wide) + (1 - targets) * softplus(wide)
    return reduced(op_name, losses, reduction, logits)
