"""Layers that score predictions."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import warn_of_ignored
from lodflow.fluid.initializer import Constant
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers.nn._reductions import topk as top_classes
from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import api
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Trust, Variable

__all__ = ["accuracy", "auc"]


@api
def accuracy(
    input: Variable,
    label: Variable,
    k: Any = 1,
    correct: Variable | None = None,
    total: Variable | None = None,
) -> Variable:
    """The share of rows [rows, classes] whose label is among their `k` best: float32 [1].

    The counts of right rows and of all rows are written to `correct` and `total`, if given.
    """
    helper, (best, classes) = LayerHelper("accuracy"), top_classes(input, k)
    outputs = {"Accuracy": helper.temporary("float32")}
    for slot, given in (("Correct", correct), ("Total", total)):
        outputs[slot] = helper.temporary("int32") if given is None else given
    is_known = in_dygraph_mode() or input._trust > (Trust.DECLARED if input.is_data else 0)
    attrs = {"class_count": input.shape[-1]} if is_known and tuple(input.shape[-1:]) > (0,) else {}
    helper.write("accuracy", {"Out": best, "Indices": classes, "Label": label}, outputs, attrs)
    return outputs["Accuracy"]


@api
def auc(
    input: Variable,
    label: Variable,
    curve: str = "ROC",
    num_thresholds: int = 4095,
    topk: int = 1,
    slide_steps: int = 1,
) -> tuple[Variable, Variable, list[Variable]]:
    """The area under the ROC curve of chances [rows, 2] and labels [rows, 1].

    It returns the area over all batches so far, that over the last `slide_steps`, and the counts
    behind them: the recent positive and negative ones, then the overall ones.
    """
    one_of("auc", "curve", curve, ("ROC",))
    if topk != 1:
        warn_of_ignored("auc", "topk", "The curve is over all rows.")
    buckets = whole_number("auc", "num_thresholds", num_thresholds, 1) + 1
    window = [(1 + whole_number("auc", "slide_steps", slide_steps)) * buckets + 1]
    helper, counts = LayerHelper("auc"), []
    for shape in (window, window, [1, buckets], [1, buckets]):
        counts.append(helper.create_global_variable(True, dtype="int64", shape=shape))
        helper.set_variable_initializer(counts[-1], Constant(0.0, force_cpu=True))
    overall, recent = helper.temporary("float64"), helper.temporary("float64")
    for area, (positive, negative), steps in (
        (recent, counts[:2], slide_steps),
        (overall, counts[2:], 0),
    ):
        helper.write(
            "auc",
            {"Predict": input, "Label": label, "StatPos": positive, "StatNeg": negative},
            {"AUC": area, "StatPosOut": positive, "StatNegOut": negative},
            {"curve": curve, "num_thresholds": num_thresholds, "slide_steps": steps},
        )
    return overall, recent, counts
