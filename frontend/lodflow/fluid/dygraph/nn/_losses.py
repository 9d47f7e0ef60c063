"""Losses. A `reduction` is "mean" or "sum", which give the shape [1], or "none"."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow.fluid.dygraph.nn._base import StandardLayer
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import flag, one_of, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lowering.paired_rows import require_paired_rows
from lodflow_fluid.var_types import VarTypeLike

_SAMPLERS = ("uniform", "log_uniform", "custom_dist")  # in the order of the op's codes


class _Reduced(StandardLayer):
    @api
    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = one_of(
            type(self).__name__, "reduction", reduction, ("mean", "sum", "none")
        )

    def _reduced(self, losses: Any) -> Any:
        if self.reduction == "none":
            return losses
        return self._op(f"reduce_{self.reduction}", {"X": losses}, reduce_all=True)

    def _difference(self, input: Any, label: Any) -> Any:
        self._shape_of(input), self._shape_of(label, "the label")
        if in_dygraph_mode():
            require_paired_rows(input._read(), label._read(), type(self).__name__)
        return self._op("elementwise_sub", {"X": input, "Y": label})


class MSELoss(_Reduced):
    """(input - label) ** 2."""

    @api
    def forward(self, input: Variable, label: Variable) -> Any:
        return self._reduced(self._op("square", {"X": self._difference(input, label)}))


class L1Loss(_Reduced):
    """|input - label|."""

    @api
    def forward(self, input: Variable, label: Variable) -> Any:
        return self._reduced(self._op("abs", {"X": self._difference(input, label)}))


def _as_variable(weight: Any) -> Any:
    return LayerHelper("assign").assign_value(weight) if isinstance(weight, np.ndarray) else weight


class BCELoss(_Reduced):
    """The binary cross entropy of probabilities, times `weight`. No logarithm is below -100."""

    @api
    def __init__(self, weight: Any = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.weight = weight

    @api
    def forward(self, input: Variable, label: Variable) -> Any:
        losses = self._op("bce_loss", {"X": input, "Label": label})
        if self.weight is not None:
            losses = self._op("elementwise_mul", {"X": losses, "Y": _as_variable(self.weight)})
        return self._reduced(losses)


class NLLLoss(_Reduced):
    """-weight[label] * input[label], of log-probabilities [batch, classes, ...].

    The labels are [batch, ...]. The mean divides by the weights of those that are not ignored.
    """

    @api
    def __init__(
        self, weight: Any = None, reduction: str = "mean", ignore_index: int = -100
    ) -> None:
        super().__init__(reduction)
        self.weight = weight
        self.ignore_index = whole_number("NLLLoss", "ignore_index", ignore_index, None)

    @api
    def forward(self, input: Variable, label: Variable) -> Any:
        inputs = {"X": input, "Label": label, "Weight": _as_variable(self.weight)}
        attrs = {"reduction": self.reduction, "ignore_index": self.ignore_index}
        return self._op("nll_loss", inputs, "Out", "Total_weight", **attrs)


class NCE(StandardLayer):
    """Noise-contrastive estimation, as `layers.nce`: [batch, dim] and labels to [batch, 1].

    As in Fluid, it has a bias only if `bias_attr` is given.
    """

    @api
    def __init__(
        self,
        num_total_classes: int,
        dim: int,
        sample_weight: Variable | None = None,
        param_attr: ParamAttrLike = None,
        bias_attr: ParamAttrLike = None,
        num_neg_samples: int | None = None,
        sampler: str = "uniform",
        custom_dist: Any = None,
        seed: int = 0,
        is_sparse: bool = False,
        dtype: VarTypeLike = "float32",
    ) -> None:
        super().__init__(dtype)
        classes = whole_number("NCE", "num_total_classes", num_total_classes, 2)
        self._sample_weight, self._chances = sample_weight, None
        self._attrs = {
            "num_total_classes": classes,
            "num_neg_samples": self._count(
                "num_neg_samples", 10 if num_neg_samples is None else num_neg_samples
            ),
            "sampler": _SAMPLERS.index(one_of("NCE", "sampler", sampler, _SAMPLERS)),
            "seed": whole_number("NCE", "seed", seed, None),
            "is_sparse": flag("NCE", "is_sparse", is_sparse),
        }
        if sampler == "custom_dist":
            if np.shape(custom_dist) != (classes,):
                raise ArgumentError(
                    f"NCE: custom_dist has the shape {np.shape(custom_dist)}.",
                    fix=f"give a probability for each of the {classes} classes.",
                )
            self._chances = LayerHelper("assign").assign_value(np.asarray(custom_dist, np.float32))
        self.weight = self._weight(param_attr, [classes, self._count("dim", dim)])
        self.bias = self._bias(bias_attr or False, [classes, 1])

    @api
    def forward(self, input: Variable, label: Variable, sample_weight: Any = None) -> Any:
        inputs = {
            "Input": input,
            "Label": label,
            "Weight": self.weight,
            "Bias": self.bias,
            "SampleWeight": self._sample_weight if sample_weight is None else sample_weight,
            "CustomDistProbs": self._chances,
        }
        costs = self._op("nce", inputs, "Cost", "SampleLogits SampleLabels", **self._attrs)
        return costs / (self._attrs["num_neg_samples"] + 1)
