"""The losses that Fluid keeps in `layers.nn`, and label smoothing."""

from __future__ import annotations

from lodflow.fluid._arguments import known_sizes, require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers.nn._lookups import one_hot
from lodflow.fluid.layers.nn._reductions import reduce_mean, reduce_sum
from lodflow_core.base import real_number
from lodflow_core.errors import api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike

__all__ = ["dice_loss", "label_smooth", "log_loss", "smooth_l1"]


@api
def label_smooth(
    label: Variable,
    prior_dist: Variable | None = None,
    epsilon: float = 0.1,
    dtype: VarTypeLike = "float32",
    name: str | None = None,
) -> Variable:
    """(1 - epsilon) * label + epsilon * prior_dist, which is uniform by default.

    As in Fluid, the result has the label's type whatever `dtype` declares.
    """
    attrs = {"epsilon": real_number("label_smooth", "epsilon", epsilon, 0, 1)}
    require_variable("label_smooth", "label", label).stop_gradient = True
    inputs = {"X": label, "PriorDist": prior_dist}
    return LayerHelper("label_smooth", name=name).emit("label_smooth", inputs, attrs, dtype=dtype)


@api
def log_loss(
    input: Variable, label: Variable, epsilon: float = 0.0001, name: str | None = None
) -> Variable:
    """The binary cross-entropy of chances [rows, 1], with `epsilon` inside each logarithm."""
    inputs = {"Predicted": input, "Labels": label}
    return LayerHelper("log_loss", name=name).emit("log_loss", inputs, {"epsilon": epsilon}, "Loss")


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
    return LayerHelper("smooth_l1_loss").emit(
        "smooth_l1_loss", inputs, {"sigma": sigma}, "Diff Out"
    )[1]


@api
def dice_loss(
    input: Variable, label: Variable, epsilon: float = 1e-05, name: str | None = None
) -> Variable:
    """The mean of 1 - each sample's overlap of chances [samples, ..., classes] and labels: [1]."""
    (classes,) = known_sizes(
        "dice_loss", require_variable("dice_loss", "the input", input), slice(-1, None)
    )
    wanted, axes = one_hot(label, classes), list(range(1, len(input.shape)))
    shared = reduce_sum(input * wanted, axes)
    total = reduce_sum(input, axes) + reduce_sum(wanted, axes)
    return reduce_mean(1 - shared * 2 / (total + epsilon), name=name)
