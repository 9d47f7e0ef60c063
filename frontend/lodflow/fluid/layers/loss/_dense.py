"""Losses. Most give one value a row, [rows, 1], for `mean` to reduce."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers.nn._arithmetic import elementwise_sub
from lodflow.fluid.layers.nn._products import matmul
from lodflow.fluid.layers.nn._reductions import reduce_mean, reduce_sum
from lodflow.fluid.layers.nn._shapes import reshape
from lodflow.fluid.layers.ops import square
from lodflow_core.errors import api
from lodflow_fluid.eager.tracer import require_eager
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lowering.paired_rows import require_paired_rows

__all__ = [
    "bpr_loss",
    "cross_entropy",
    "huber_loss",
    "kldiv_loss",
    "margin_rank_loss",
    "mse_loss",
    "npair_loss",
    "rank_loss",
    "sigmoid_cross_entropy_with_logits",
    "softmax_with_cross_entropy",
    "square_error_cost",
]


@replayed_layer
def cross_entropy(
    input: Variable, label: Variable, soft_label: bool = False, ignore_index: int = -100
) -> Variable:
    """-log of the label's chance, for chances [..., classes] and labels [..., 1]: [..., 1].

    With `soft_label`, labels are distributions of the input's shape.
    """
    inputs, attrs = {"X": input, "Label": label}, {"ignore_index": ignore_index}
    if soft_label:
        return LayerHelper("cross_entropy").emit(
            "cross_entropy", inputs, {**attrs, "soft_label": True}, "Y"
        )
    return LayerHelper("cross_entropy2").emit("cross_entropy2", inputs, attrs, "Y XShape MatchX")[0]


@replayed_layer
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
    op_name, inputs = "softmax_with_cross_entropy", {"Logits": logits, "Label": label}
    attrs = {"soft_label": soft_label, "ignore_index": ignore_index, "axis": axis}
    attrs["numeric_stable_mode"] = numeric_stable_mode
    if in_dygraph_mode() and not return_softmax:
        return LayerHelper(op_name).emit(op_name, inputs, attrs, "Loss")
    chances, loss = LayerHelper(op_name).emit(op_name, inputs, attrs, "Softmax Loss")
    return (loss, chances) if return_softmax else loss


@replayed_layer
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
    op_name, attrs = (
        "sigmoid_cross_entropy_with_logits",
        {"ignore_index": ignore_index, "normalize": normalize},
    )
    return LayerHelper(op_name, name=name).emit(op_name, {"X": x, "Label": label}, attrs)


@replayed_layer
def square_error_cost(input: Variable, label: Variable) -> Variable:
    """(input - label) ** 2, elementwise."""
    helper = LayerHelper("square_error_cost")
    if in_dygraph_mode():  # a program's shapes are checked when it runs
        pair = (require_eager("square_error_cost: an input", x)._read() for x in (input, label))
        require_paired_rows(*pair)
    return helper.emit("square", {"X": helper.emit("elementwise_sub", {"X": input, "Y": label})})


@api
def mse_loss(input: Variable, label: Variable) -> Variable:
    """The mean of `square_error_cost`: [1]."""
    return reduce_mean(square_error_cost(input, label))


@api
def kldiv_loss(
    x: Variable, target: Variable, reduction: str = "mean", name: str | None = None
) -> Variable:
    """target * (log(target) - x), reduced by "mean", "batchmean", "sum" or "none"."""
    inputs = {"X": x, "Target": target}
    return LayerHelper("kldiv_loss", name=name).emit(
        "kldiv_loss", inputs, {"reduction": reduction}, "Loss"
    )


@api
def huber_loss(input: Variable, label: Variable, delta: float) -> Variable:
    """Half the squared error up to `delta`, and a straight line beyond it, elementwise."""
    inputs = {"X": input, "Y": label}
    return LayerHelper("huber_loss").emit("huber_loss", inputs, {"delta": delta}, "Residual Out")[1]


@api
def rank_loss(
    label: Variable, left: Variable, right: Variable, name: str | None = None
) -> Variable:
    """RankNet's loss, where `label` is the chance that `left` ranks above `right`: [rows, 1]."""
    inputs = {"Left": left, "Right": right, "Label": label}
    return LayerHelper("rank_loss", name=name).emit("rank_loss", inputs)


@api
def margin_rank_loss(
    label: Variable, left: Variable, right: Variable, margin: float = 0.1, name: str | None = None
) -> Variable:
    """max(0, margin - label * (left - right)), for labels of 1 or -1: [rows, 1]."""
    op_name, inputs = "margin_rank_loss", {"X1": left, "X2": right, "Label": label}
    return LayerHelper(op_name, name=name).emit(
        op_name, inputs, {"margin": margin}, "Out Activated"
    )[0]


@api
def bpr_loss(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """The mean of -log sigmoid(the label's score - another class's): [rows, 1]."""
    return LayerHelper("bpr_loss", name=name).emit(
        "bpr_loss", {"X": input, "Label": label}, outputs="Y"
    )


@api
def npair_loss(
    anchor: Variable, positive: Variable, labels: Variable, l2_reg: float = 0.002
) -> Variable:
    """The N-pair loss of embeddings [pairs, width] with `labels` [pairs]: [1]."""
    gaps = elementwise_sub(reshape(labels, [-1, 1]), reshape(labels, [1, -1]))
    alike = (gaps == 0).astype(require_variable("npair_loss", "anchor", anchor).dtype)
    targets = alike / reduce_sum(alike, 1, keep_dim=True)
    lengths = [reduce_mean(reduce_sum(square(x), 1)) for x in (anchor, positive)]
    losses = softmax_with_cross_entropy(matmul(anchor, positive, transpose_y=True), targets, True)
    return (lengths[0] + lengths[1]) * (0.25 * l2_reg) + reduce_mean(losses)
