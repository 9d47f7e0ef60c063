"""Op types that train on a few of very many classes: by sampling them, or along a tree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lodflow_core import dtypes
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError
from lodflow_core.host import require
from lodflow_core.ir import Dim
from lodflow_core.primitives import (
    along_last_axis,
    as_tensor,
    iota,
    narrow,
    require_float,
    require_integer,
    require_shape,
    reshaped,
    stretch,
    take,
)
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import operator
from lodflow_fluid.operators._dense import (
    as_matrix,
    bare,
    checked_labels,
    flat,
    require_axes,
    require_one_dtype,
    rows_of,
)
from lodflow_fluid.operators.randomness import fine_uniform
from lodflow_ops import functional as ops


def _label_rows(op_name: str, label: Tensor, rows: Dim, classes: Dim) -> Tensor:
    """[rows, labels a row]"""
    labels = as_matrix(checked_labels(op_name, label, classes), 1)
    require_shape(
        op_name, "the label", labels, (rows, labels.shape[1]), "give labels for each row."
    )
    return labels


def _scores(op_name: str, x: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For each row of `x`, its products with the weight's rows at `ids` [rows, n]; 0 at -1."""
    require_one_dtype(op_name, require_float(op_name, x), weight, bias)
    require_shape(
        op_name, "the input", x, (ids.shape[0], weight.shape[1]), "give the layer's width."
    )
    scores = ops.sum(take(weight, ids) * ops.unsqueeze(bare(x), 1), 2)
    if bias is None:
        return scores
    require_shape(op_name, "the bias", bias, (weight.shape[0], 1), "give one bias for each class.")
    return scores + reshaped(take(bias, ids), ids.shape)


def _log_uniform_probability(ids: Tensor, classes: Dim) -> Tensor:
    """The probability of each id under the log-uniform (Zipf-like) distribution."""
    span = ops.log(ops.cast(classes, dtypes.FLOAT64))
    return ops.log1p(1 / (ops.cast(ids, dtypes.FLOAT64) + 1)) / span


@operator("nce", outputs="Cost SampleLogits SampleLabels")
def _nce(
    Input: Tensor,
    Label: Tensor,
    Weight: Tensor,
    Bias: Tensor | None = None,
    SampleWeight: Tensor | None = None,
    CustomDistProbs: Tensor | None = None,
    CustomDistAlias: Tensor | None = None,
    CustomDistAliasProbs: Tensor | None = None,
    *,
    num_total_classes: int = 0,
    num_neg_samples: int = 10,
    sampler: int = 0,
    seed: int = 0,
    is_sparse: bool = False,
    custom_neg_classes: Sequence[int] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    require_axes("nce", Input, "rows", "width")
    rows, classes = Input.shape[0], whole_number("nce", "num_total_classes", num_total_classes, 2)
    require_shape("nce", "the weight", Weight, (classes, Weight.shape[-1]), "give a row a class.")
    labels = _label_rows("nce", Label, rows, classes)
    shape = (rows, whole_number("nce", "num_neg_samples", num_neg_samples, 1))
    if sampler not in (0, 1, 2) or (sampler == 2 and CustomDistProbs is None):
        raise ArgumentError(
            "nce: the sampler is unknown or lacks its table.", fix="use layers.nce."
        )
    if custom_neg_classes:
        given = checked_labels("nce", as_tensor("nce", list(custom_neg_classes)), classes)
        noise = ops.broadcast_to(given, shape)
    else:
        drawn = fine_uniform(shape, seed)
        if sampler == 2:
            assert CustomDistProbs is not None
            noise = _drawn_from(CustomDistProbs, drawn)
        else:
            places = ops.exp(drawn * math.log(classes)) - 1 if sampler else drawn * classes
            noise = ops.cast(places, dtypes.INT64)
        noise = ops.minimum(noise, classes - 1)
    samples = ops.concat([labels, noise], 1)
    chances: Any = 1 / classes
    if sampler == 1:
        chances = ops.cast(_log_uniform_probability(samples, classes), Input.dtype)
    elif sampler == 2:
        chances = ops.cast(take(ops.stop_gradient(CustomDistProbs), samples), Input.dtype)
    scores = _scores("nce", Input, samples, Weight, Bias)
    odds, expected = ops.sigmoid(scores), chances * num_neg_samples
    is_true = iota(samples.shape[1]) < labels.shape[1]
    own = ops.where(is_true, -ops.softplus(-scores), ops.log(ops.zeros_like(odds) + expected))
    costs = ops.sum(ops.log(odds + expected) - own, 1, keepdims=True)
    if SampleWeight is not None:
        require_shape("nce", "sample_weight", SampleWeight, (rows, 1), "give one for each row.")
        costs = costs * ops.stop_gradient(bare(SampleWeight))
    return costs, odds, samples


def _drawn_from(chances: Tensor, drawn: Tensor) -> Tensor:
    """The class for each uniform number in `drawn`, by bisection of the cumulative distribution."""
    ends = ops.cumsum(ops.cast(ops.stop_gradient(flat(chances)), dtypes.FLOAT64))
    count = int(ends.shape[0])
    target, passed = drawn * ends[count - 1], ops.zeros(drawn.shape, dtypes.INT64)
    for bit in reversed(range(count.bit_length())):
        further = ops.minimum(passed + (1 << bit), count)
        passed = ops.where(take(ends, further - 1) <= target, further, passed)
    return passed


@operator("hierarchical_sigmoid", outputs="Out PreOut W_Out")
def _hierarchical_sigmoid(
    X: Tensor,
    W: Tensor,
    Label: Tensor,
    PathTable: Tensor | None = None,
    PathCode: Tensor | None = None,
    Bias: Tensor | None = None,
    *,
    num_classes: int = 2,
    is_sparse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    op_name = "hsigmoid"
    require_axes(op_name, X, "rows", "width")
    if PathTable is None or PathCode is None:
        classes = whole_number(op_name, "num_classes", num_classes, 2)
        require_shape(op_name, "the weight", W, (classes - 1, W.shape[-1]), "give a row a node.")
        leaves = _label_rows(op_name, Label, X.shape[0], classes) + classes
        require_shape(op_name, "the label", leaves, (X.shape[0], 1), "give one class for each row.")
        ancestors = leaves // [1 << level for level in range((classes - 1).bit_length())]
        nodes, turns = ancestors // 2 - 1, ancestors % 2
    else:
        require_axes(op_name, PathTable, "rows", "depth", role="path_table")
        require_shape(op_name, "path_code", PathCode, PathTable.shape, "give a code for each node.")
        table = bare(require_integer(op_name, PathTable, "path_table"))
        has_ended = ops.cumsum(table < 0, 1) > 0
        nodes = checked_labels(op_name, ops.where(has_ended, -1, table), W.shape[0], -1)
        turns = bare(PathCode)
    # As in Fluid, each place past the end of a path adds the constant log 2.
    scores = ops.clip(_scores(op_name, X, nodes, W, Bias), -40, 40)
    smooth = ops.softplus(scores)
    costs = ops.sum(smooth - ops.where(turns != 0, scores, 0), 1, keepdims=True)
    return rows_of(X, costs), smooth, W


def _distinct_samples(classes: Dim, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """`count` different classes from the log-uniform law, and how many draws that took.

    Each class first turns up after an exponential wait, so the earliest ones are the sample.
    """
    require(
        classes >= count,
        lambda: ArgumentError(
            f"sampled_softmax_with_cross_entropy: {count} samples exceed the {classes} classes.",
            fix="lower num_samples, or use layers.softmax_with_cross_entropy.",
        ),
    )
    rates = _log_uniform_probability(iota(classes), classes + 1)
    waits = -ops.log1p(-fine_uniform((classes,), seed)) / rates
    chosen = narrow(ops.argsort(waits), 0, count, axis=0)
    return chosen, ops.maximum(ops.max(take(waits, chosen)), count)


@operator(
    "sample_logits", outputs="Samples Probabilities SampledLogits SampledLabels LogitsDim LabelsDim"
)
def _sample_logits(
    Logits: Tensor,
    Labels: Tensor,
    CustomizedSamples: Tensor | None = None,
    CustomizedProbabilities: Tensor | None = None,
    *,
    use_customized_samples: bool = False,
    uniq: bool = True,
    remove_accidental_hits: bool = True,
    num_samples: int = 1,
    seed: int = 0,
) -> dict[str, Tensor]:
    op_name = "sampled_softmax_with_cross_entropy"
    require_axes(op_name, require_float(op_name, Logits), "rows", "classes", role="the logits")
    rows, classes = Logits.shape
    labels = _label_rows(op_name, Labels, rows, classes)
    true_count = labels.shape[1]
    shape = (rows, true_count + whole_number(op_name, "num_samples", num_samples, 1))
    if not use_customized_samples:
        noise, draws = _distinct_samples(classes, num_samples, seed)
        samples = ops.concat([labels, stretch(noise, (rows, num_samples))], 1)
        chances = 1 - ops.exp(-draws * _log_uniform_probability(samples, classes + 1))
    elif CustomizedSamples is None or CustomizedProbabilities is None:
        raise ArgumentError(
            f"{op_name}: use_customized_samples is set, but the samples or their "
            "chances are missing.",
            fix="give customized_samples and customized_probabilities.",
        )
    else:
        for given in (CustomizedSamples, CustomizedProbabilities):
            require_shape(op_name, "a customized input", given, shape, "put the true labels first.")
        samples = checked_labels(op_name, CustomizedSamples, classes)
        chances = ops.stop_gradient(bare(CustomizedProbabilities))
    chances = ops.cast(chances, Logits.dtype)
    scores = along_last_axis(bare(Logits), samples) - ops.log(chances)
    if remove_accidental_hits:
        is_label = ops.any(ops.unsqueeze(samples, 2) == ops.unsqueeze(labels, 1), 2)
        scores = ops.where(is_label & (iota(shape[1]) >= true_count), -1e20, scores)
    return {
        "Samples": samples,
        "Probabilities": chances,
        "SampledLogits": scores,
        "SampledLabels": stretch(iota(true_count), labels.shape),
    }
