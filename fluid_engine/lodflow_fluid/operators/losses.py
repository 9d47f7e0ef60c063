"""Op types that compute losses. As in Fluid, labels get no gradient."""

from __future__ import annotations

from typing import Any

from lodflow_core.base import one_of
from lodflow_core.errors import ShapeError
from lodflow_core.host import product, require, size_max
from lodflow_core.ir import Shape, shapes_match
from lodflow_core.primitives import (
    along_last_axis,
    as_axis,
    iota,
    move_axis,
    replaced,
    require_float,
    require_shape,
    reshaped,
    subject,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import (
    MAX_CHANCE,
    BadValueReport,
    as_matrix,
    bare,
    binary_labels,
    checked_labels,
    checked_probabilities,
    flat,
    refusing,
    require_one_dtype,
    rows_of,
)
from lodflow_ops import functional as ops
from lodflow_ops.losses import softmax_cross_entropy

_SURPRISE_AT_ZERO = 1e20  # Fluid's stand-in for -log(0)


def _paired(op_name: str, x: Tensor, other: Tensor, role: str) -> Tensor:
    """`other` without its LoD, checked to have the type and shape of the floats `x`."""
    require_one_dtype(op_name, require_float(op_name, x), other)
    fix = f"give {role} the shape of the input; layers.reshape(x, [-1, 1]) makes a column."
    require_shape(op_name, role, other, x.shape, fix)
    return view(other, x.shape, None)


def _target(op_name: str, x: Tensor, label: Tensor) -> Tensor:
    return ops.stop_gradient(_paired(op_name, x, label, "the label"))


def _class_labels(op_name: str, x: Tensor, label: Tensor, axis: int, ignore: int | None) -> Tensor:
    """One label for each vector along `axis`, in the shape of `x` with size 1 at that axis."""
    wanted = replaced(x.shape, axis, 1)
    short: Shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    require(
        shapes_match(label.shape, wanted if label.ndim == x.ndim else short),
        lambda: ShapeError(
            f"{op_name}: {subject(label, 'the label')} has the shape {label.shape}, but scores of "
            f"shape {x.shape} need {wanted}.",
            fix="give one class for each row of scores (pool sequences first for one label each), "
            "or set soft_label=True for distributions.",
        ),
    )
    return reshaped(checked_labels(op_name, label, x.shape[axis], ignore), wanted)


def _surprise(x: Tensor, chances: Tensor) -> Tensor:
    """-log of `chances`, which are taken from `x`."""
    report = BadValueReport(
        "cross_entropy",
        "a negative number or one above 1",
        "so it is not a probability",
        subject(x),
        "give the last layer act='softmax', or use layers.softmax_with_cross_entropy on logits.",
    )
    chances = refusing((chances < 0) | (chances > MAX_CHANCE), chances, report)
    is_zero = chances == 0
    return ops.where(is_zero, _SURPRISE_AT_ZERO, -ops.log(ops.where(is_zero, 1, chances)))


def _hard_cross_entropy(X: Tensor, label: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The loss, and the chance of the label."""
    x = bare(require_float("cross_entropy", X))
    labels = _class_labels("cross_entropy", x, label, x.ndim - 1, ignore_index)
    picked = ops.where(labels < 0, 1, along_last_axis(x, ops.maximum(labels, 0)))
    losses = _surprise(X, picked)
    if label.ndim < x.ndim:
        losses = reshaped(losses, x.shape[:-1])
    return rows_of(X, losses) if x.ndim > 1 else losses, picked


@operator("cross_entropy2", outputs="Y XShape MatchX")
def _cross_entropy2(X: Tensor, Label: Tensor, *, ignore_index: int = -100) -> dict[str, Tensor]:
    losses, picked = _hard_cross_entropy(X, Label, ignore_index)
    return {"Y": losses, "MatchX": picked}


@operator("cross_entropy", outputs="Y")
def _cross_entropy(
    X: Tensor, Label: Tensor, *, soft_label: bool = False, ignore_index: int = -100
) -> Tensor:
    if not soft_label:
        return _hard_cross_entropy(X, Label, ignore_index)[0]
    return ops.sum(_surprise(X, X) * _target("cross_entropy", X, Label), X.ndim - 1, keepdims=True)


@operator("softmax_with_cross_entropy", outputs="Softmax Loss")
def _softmax_with_cross_entropy(
    Logits: Tensor,
    Label: Tensor,
    *,
    soft_label: bool = False,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Any, Tensor]:
    op_name = "softmax_with_cross_entropy"
    x = bare(require_float(op_name, Logits, "the logits"))
    axis, last = as_axis(op_name, axis, x.ndim), x.ndim - 1
    if soft_label:
        target = _target(op_name, x, Label)
        terms = ops.where(target == 0, 0, ops.log_softmax(x, axis)) * target  # 0 * -inf is 0 here
        losses = -ops.sum(terms, axis, keepdims=True)
    else:
        labels = _class_labels(op_name, x, Label, axis, ignore_index)
        rows = as_matrix(move_axis(x, axis, last), last)
        losses = reshaped(softmax_cross_entropy(rows, flat(labels), smoothing=0.0), labels.shape)
    return lambda: rows_of(Logits, ops.softmax(x, axis)), rows_of(
        Logits, losses
    ) if axis else losses


@operator("sigmoid_cross_entropy_with_logits")
def _sigmoid_cross_entropy(
    X: Tensor, Label: Tensor, *, normalize: bool = False, ignore_index: int = -100
) -> Tensor:
    op_name = "sigmoid_cross_entropy_with_logits"
    target = _target(op_name, X, Label)
    counted = target != ignore_index
    target = binary_labels(op_name, ops.where(counted, target, 0), Label)
    losses = ops.where(counted, ops.softplus(X) - X * target, 0)
    return losses / ops.cast(ops.maximum(ops.sum(counted), 1), X.dtype) if normalize else losses


@operator("log_loss", outputs="Loss")
def _log_loss(Predicted: Tensor, Labels: Tensor, *, epsilon: float = 1e-4) -> Tensor:
    target = binary_labels("log_loss", _target("log_loss", Predicted, Labels), Labels)
    fix = "give the last layer act='sigmoid', or use layers.sigmoid_cross_entropy_with_logits."
    x = checked_probabilities("log_loss", Predicted, epsilon, fix)
    return -target * ops.log(x + epsilon) - (1 - target) * ops.log(1 - x + epsilon)


@operator("kldiv_loss", outputs="Loss")
def _kldiv_loss(X: Tensor, Target: Tensor, *, reduction: str = "mean") -> Tensor:
    one_of("kldiv_loss", "reduction", reduction, ("mean", "sum", "batchmean", "none"))
    target = _target("kldiv_loss", X, Target)
    counted = target > 0
    losses = ops.where(counted, target * (ops.log(ops.where(counted, target, 1)) - bare(X)), 0)
    if reduction == "none":
        return losses
    count = {"sum": 1, "mean": product(X.shape), "batchmean": X.shape[0]}[reduction]
    return reshaped(ops.sum(losses) / size_max(count, 1), (1,))


def _huber(error: Tensor, delta: float) -> Tensor:
    return ops.where(abs(error) <= delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))


@operator("huber_loss", outputs="Residual Out")
def _huber_loss(X: Tensor, Y: Tensor, *, delta: float = 1.0) -> tuple[Tensor, Tensor]:
    residual = _paired("huber_loss", X, Y, "the label") - X
    return residual, _huber(residual, delta)


@operator("smooth_l1_loss", outputs="Diff Out")
def _smooth_l1_loss(
    X: Tensor,
    Y: Tensor,
    InsideWeight: Tensor | None = None,
    OutsideWeight: Tensor | None = None,
    *,
    sigma: float = 1.0,
) -> tuple[Tensor, Tensor]:
    def weighted(values: Tensor, weight: Tensor | None, role: str) -> Tensor:
        if weight is None:
            return values
        return values * ops.stop_gradient(_paired("smooth_l1", X, weight, role))

    error = weighted(bare(X) - _paired("smooth_l1", X, Y, "y"), InsideWeight, "inside_weight")
    losses = _huber(error, sigma**-2) * sigma**2 if sigma else ops.zeros_like(error)
    losses = weighted(losses, OutsideWeight, "outside_weight")
    return error, ops.sum(as_matrix(losses, 1), 1, keepdims=True)


def _in_rank(x: Tensor, rank: int) -> Tensor:
    """A vector as a column, or a column as a vector."""
    if x.ndim == rank:
        return x
    return ops.unsqueeze(bare(x), 1) if rank == 2 else ops.squeeze(bare(x), 1)


@operator("rank_loss")
def _rank_loss(Label: Tensor, Left: Tensor, Right: Tensor) -> Tensor:
    """Each input is [rows] or [rows, 1], and the result is shaped as the label."""
    if {Left.ndim, Right.ndim, Label.ndim} == {1, 2}:
        Left, Right = (_in_rank(each, Label.ndim) for each in (Left, Right))
    lead = bare(Left) - _paired("rank_loss", Left, Right, "right")
    return ops.softplus(lead) - _target("rank_loss", Left, Label) * lead


@operator("margin_rank_loss", outputs="Activated Out")
def _margin_rank_loss(
    X1: Tensor, X2: Tensor, Label: Tensor, *, margin: float = 0.0
) -> tuple[Tensor, Tensor]:
    lead = bare(X1) - _paired("margin_rank_loss", X1, X2, "right")
    losses = ops.relu(margin - _target("margin_rank_loss", X1, Label) * lead)
    return ops.cast(losses > 0, X1.dtype), losses


@operator("bpr_loss", outputs="Y")
def _bpr_loss(X: Tensor, Label: Tensor) -> Tensor:
    x, classes = bare(require_float("bpr_loss", X)), X.shape[-1]
    labels = _class_labels("bpr_loss", x, Label, x.ndim - 1, None)
    pairs = ops.where(labels == iota(classes), 0, ops.softplus(x - along_last_axis(x, labels)))
    return rows_of(X, ops.sum(pairs, -1, keepdims=True) / size_max(classes - 1, 1))


@operator("label_smooth")
def _label_smooth(X: Tensor, PriorDist: Tensor | None = None, *, epsilon: float = 0.0) -> Tensor:
    kept, classes = (1 - epsilon) * require_float("label_smooth", X), X.shape[-1]
    if PriorDist is None:
        return kept + epsilon / size_max(classes, 1)
    require_one_dtype("label_smooth", X, PriorDist)
    prior = flat(PriorDist)
    require_shape("label_smooth", "prior_dist", prior, (classes,), "give one chance a class.")
    return kept + epsilon * ops.stop_gradient(prior)
