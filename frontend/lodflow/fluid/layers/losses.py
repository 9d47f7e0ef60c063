"""Losses. Most give one value a row, [rows, 1], for `mean` to reduce."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.framework import Variable, in_dygraph_mode
from lodflow.fluid.layers._building import Builder, known_sizes, variable
from lodflow.fluid.layers.activations import square
from lodflow.fluid.layers.arithmetic import elementwise_sub
from lodflow.fluid.layers.lookups import one_hot
from lodflow.fluid.layers.products import matmul
from lodflow.fluid.layers.reductions import reduce_mean, reduce_sum
from lodflow.fluid.layers.shapes import reshape
from lodflow.fluid.operators._dense import require_paired_rows
from lodflow_core.base import real_number
from lodflow_core.errors import api

__all__ = [
    "bpr_loss",
    "cross_entropy",
    "dice_loss",
    "huber_loss",
    "kldiv_loss",
    "label_smooth",
    "log_loss",
    "margin_rank_loss",
    "mse_loss",
    "npair_loss",
    "rank_loss",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1",
    "softmax_with_cross_entropy",
    "square_error_cost",
]


@api
def cross_entropy(
    input: Variable, label: Variable, soft_label: bool = False, ignore_index: int = -100
) -> Variable:
    """-log of the label's chance, for chances [..., classes] and labels [..., 1]: [..., 1].

    With `soft_label`, labels are distributions of the input's shape.
    """
    inputs, attrs = {"X": input, "Label": label}, {"ignore_index": ignore_index}
    if soft_label:
        return Builder("cross_entropy").emit(
            "cross_entropy", inputs, {**attrs, "soft_label": True}, "Y"
        )
    return Builder("cross_entropy2").emit("cross_entropy2", inputs, attrs, "Y XShape MatchX")[0]


@api
def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Any:
    """`cross_entropy` of the softmax along `axis`, which has size 1 in the labels and the loss.

    `return_softmax` gives (loss, softmax).
    """
    what, inputs = "softmax_with_cross_entropy", {"Logits": logits, "Label": label}
    attrs = {"soft_label": soft_label, "ignore_index": ignore_index, "axis": axis}
    attrs["numeric_stable_mode"] = numeric_stable_mode
    if in_dygraph_mode() and not return_softmax:
        return Builder(what).emit(what, inputs, attrs, "Loss")
    chances, loss = Builder(what).emit(what, inputs, attrs, "Softmax Loss")
    return (loss, chances) if return_softmax else loss


@api
def sigmoid_cross_entropy_with_logits(
    x: Variable,
    label: Variable,
    ignore_index: int = -100,
    name: str | None = None,
    normalize: bool = False,
) -> Variable:
    """The cross-entropy of sigmoid(x) against labels from 0 to 1, elementwise.

    `normalize` divides by the number of labels that are not `ignore_index`.
    """
    what, attrs = (
        "sigmoid_cross_entropy_with_logits",
        {"ignore_index": ignore_index, "normalize": normalize},
    )
    return Builder(what, name=name).emit(what, {"X": x, "Label": label}, attrs)


@api
def label_smooth(
    label: Variable,
    prior_dist: Variable | None = None,
    epsilon: float = 0.1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    """(1 - epsilon) * label + epsilon * prior_dist, which is uniform by default.

    As in Fluid, the result has the label's type whatever `dtype` declares.
    """
    attrs = {"epsilon": real_number("label_smooth", "epsilon", epsilon, 0, 1)}
    variable("label_smooth", "label", label).stop_gradient = True
    inputs = {"X": label, "PriorDist": prior_dist}
    return Builder("label_smooth", name=name).emit("label_smooth", inputs, attrs, dtype=dtype)


@api
def square_error_cost(input: Variable, label: Variable) -> Variable:
    """(input - label) ** 2, elementwise."""
    helper = Builder("square_error_cost")
    if in_dygraph_mode():  # a program's shapes are checked when it runs
        pair = (variable("square_error_cost", "an input", each)._read() for each in (input, label))  # type: ignore[attr-defined]
        require_paired_rows(*pair)
    return helper.emit("square", {"X": helper.emit("elementwise_sub", {"X": input, "Y": label})})


@api
def mse_loss(input: Variable, label: Variable) -> Variable:
    """The mean of `square_error_cost`: [1]."""
    return reduce_mean(square_error_cost(input, label))


@api
def log_loss(
    input: Variable, label: Variable, epsilon: float = 0.0001, name: str | None = None
) -> Variable:
    """The binary cross-entropy of chances [rows, 1], with `epsilon` inside each logarithm."""
    inputs = {"Predicted": input, "Labels": label}
    return Builder("log_loss", name=name).emit("log_loss", inputs, {"epsilon": epsilon}, "Loss")


@api
def kldiv_loss(
    x: Variable, target: Variable, reduction: str = "mean", name: str | None = None
) -> Variable:
    """target * (log(target) - x), reduced by "mean", "batchmean", "sum" or "none"."""
    inputs = {"X": x, "Target": target}
    return Builder("kldiv_loss", name=name).emit(
        "kldiv_loss", inputs, {"reduction": reduction}, "Loss"
    )


@api
def huber_loss(input: Variable, label: Variable, delta: float) -> Variable:
    """Half the squared error up to `delta`, and a straight line beyond it, elementwise."""
    inputs = {"X": input, "Y": label}
    return Builder("huber_loss").emit("huber_loss", inputs, {"delta": delta}, "Residual Out")[1]


@api
def smooth_l1(
    x: Variable,
    y: Variable,
    inside_weight: Variable | None = None,
    outside_weight: Variable | None = None,
    sigma: float | None = None,
) -> Variable:
    """Each row's sum of |x - y|, rounded off within 1 / sigma ** 2 of 0: [rows, 1]."""
    inputs = {"X": x, "Y": y, "InsideWeight": inside_weight, "OutsideWeight": outside_weight}
    return Builder("smooth_l1_loss").emit("smooth_l1_loss", inputs, {"sigma": sigma}, "Diff Out")[1]


@api
def rank_loss(
    label: Variable, left: Variable, right: Variable, name: str | None = None
) -> Variable:
    """RankNet's loss, where `label` is the chance that `left` ranks above `right`: [rows, 1]."""
    inputs = {"Left": left, "Right": right, "Label": label}
    return Builder("rank_loss", name=name).emit("rank_loss", inputs)


@api
def margin_rank_loss(
    label: Variable, left: Variable, right: Variable, margin: float = 0.1, name: str | None = None
) -> Variable:
    """max(0, margin - label * (left - right)), for labels of 1 or -1: [rows, 1]."""
    what, inputs = "margin_rank_loss", {"X1": left, "X2": right, "Label": label}
    return Builder(what, name=name).emit(what, inputs, {"margin": margin}, "Out Activated")[0]


@api
def bpr_loss(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """The mean of -log sigmoid(the label's score - another class's): [rows, 1]."""
    return Builder("bpr_loss", name=name).emit(
        "bpr_loss", {"X": input, "Label": label}, outputs="Y"
    )


@api
def dice_loss(
    input: Variable, label: Variable, epsilon: float = 1e-05, name: str | None = None
) -> Variable:
    """The mean of 1 - each sample's overlap of chances [samples, ..., classes] and labels: [1]."""
    (classes,) = known_sizes(
        "dice_loss", variable("dice_loss", "the input", input), slice(-1, None)
    )
    wanted, axes = one_hot(label, classes), list(range(1, len(input.shape)))
    shared = reduce_sum(input * wanted, axes)
    total = reduce_sum(input, axes) + reduce_sum(wanted, axes)
    return reduce_mean(1 - shared * 2 / (total + epsilon), name=name)


@api
def npair_loss(
    anchor: Variable, positive: Variable, labels: Variable, l2_reg: float = 0.002
) -> Variable:
    """The N-pair loss of embeddings [pairs, width] with `labels` [pairs]: [1]."""
    gaps = elementwise_sub(reshape(labels, [-1, 1]), reshape(labels, [1, -1]))
    alike = (gaps == 0).astype(variable("npair_loss", "anchor", anchor).dtype)
    targets = alike / reduce_sum(alike, 1, keep_dim=True)
    lengths = [reduce_mean(reduce_sum(square(x), 1)) for x in (anchor, positive)]
    losses = softmax_with_cross_entropy(matmul(anchor, positive, transpose_y=True), targets, True)
    return (lengths[0] + lengths[1]) * (0.25 * l2_reg) + reduce_mean(losses)
