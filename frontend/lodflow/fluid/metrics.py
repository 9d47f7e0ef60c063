"""Metrics that add up fetched results on the host, batch by batch."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from lodflow.fluid._unsupported import unsupported
from lodflow_core.base import one_of, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, ShapeError, api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.results import as_result

__all__ = [
    "Accuracy",
    "Auc",
    "ChunkEvaluator",
    "CompositeMetric",
    "DetectionMAP",
    "EditDistance",
    "MetricBase",
    "Precision",
    "Recall",
]

DetectionMAP = unsupported("metrics.DetectionMAP", "it needs the detection ops")


def as_numbers(op_name: str, name: str, value: Any) -> Any:
    """A number as it is, and anything else as an array."""
    if isinstance(value, int | float | np.number):
        return value
    is_static = isinstance(value, Variable) and not hasattr(value, "__array__")
    try:
        array = None if is_static else np.asarray(value)
    except ValueError:
        array = None
    if array is None or array.dtype.kind not in "biuf":
        raise ArgumentTypeError(
            f"{op_name}: {name} is a {type(value).__name__}, not a number or an array of numbers.",
            fix="pass the value that Executor.run fetched for it.",
        )
    return as_result(array)


def as_number(op_name: str, name: str, value: Any) -> Any:
    value = as_numbers(op_name, name, value)
    if np.size(value) != 1:
        raise ShapeError(
            f"{op_name}: {name} has the shape {value.shape}, but it must be one number.",
            fix="add up or average the values of several devices first.",
        )
    return value


def _with_labels(op_name: str, preds: np.ndarray, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    labels = np.asarray(as_numbers(op_name, "labels", labels))
    if preds.size != labels.size:
        raise ShapeError(
            f"{op_name}: there are {preds.size} predictions for {labels.size} labels.",
            fix="give one of each for every sample.",
        )
    return preds.reshape(-1), labels.reshape(-1)


def _require_labels(op_name: str, labels: np.ndarray, is_valid: Any, wanted: str) -> None:
    if not is_valid.all():
        raise ArgumentError(
            f"{op_name}: a label is {labels[~is_valid][0]:g}, but labels must be {wanted}.",
            fix="pass the predictions first, then the labels, with 1 for the positive class and 0 "
            "for the other.",
        )


def _decisions(op_name: str, preds: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    scores, truth = _with_labels(
        op_name, np.asarray(as_numbers(op_name, "preds", preds)) + 0, labels
    )
    rounded = np.rint(scores)
    # Whole numbers are predicted classes, and a regression's output may stray a little.
    if (rounded != scores).any() and (outside := (rounded != 0) & (rounded != 1)).any():
        raise ArgumentError(
            f"{op_name}: the prediction {scores[outside][0]:g} is not a probability.",
            fix="apply sigmoid first, or pass the predicted classes.",
        )
    _require_labels(op_name, truth, truth % 1 == 0, "whole numbers")
    return np.asarray(rounded == 1), truth == 1


def _ratio(part: Any, whole: Any) -> Any:
    return part / whole if whole else 0.0


def _no_data(name: str) -> ArgumentError:
    return ArgumentError(f"This {name} has seen no samples yet.", fix="call update before eval.")


class MetricBase:
    """A base class: define `update` and `eval`. Attributes without a leading _ are its state."""

    def __init__(self, name: str | None = None) -> None:
        self._name = type(self).__name__ if name is None else str(name)

    def __str__(self) -> str:
        return self._name

    def _states(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def reset(self) -> None:
        """Set numbers and arrays in the state to zero, and anything else to None."""
        for name, value in self._states().items():
            if isinstance(value, np.ndarray | np.generic):
                setattr(self, name, np.zeros_like(value))
            else:
                setattr(self, name, type(value)() if isinstance(value, int | float) else None)

    def get_config(self) -> dict[str, Any]:
        """The name, and a copy of the state."""
        return {"name": self._name, "states": copy.deepcopy(self._states())}

    def update(self, *values: Any, **named: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define update.")

    def eval(self) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define eval.")


class CompositeMetric(MetricBase):
    """Several metrics that take the same predictions and labels."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._metrics: list[MetricBase] = []

    @api
    def add_metric(self, metric: MetricBase) -> None:
        if not isinstance(metric, MetricBase):
            raise ArgumentError(
                f"add_metric: {metric!r:.60} is not a metric.",
                fix="pass an instance, such as fluid.metrics.Precision().",
            )
        self._metrics.append(metric)

    @api
    def update(self, preds: Any, labels: Any) -> None:
        for metric in self._metrics:
            metric.update(preds, labels)

    def reset(self) -> None:
        for metric in self._metrics:
            metric.reset()

    @api
    def eval(self) -> list[Any]:
        return [metric.eval() for metric in self._metrics]


class Precision(MetricBase):
    """Of the samples predicted to be 1, the share whose label is 1."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.tp = self.fp = 0

    @api
    def update(self, preds: Any, labels: Any) -> None:
        """Count probabilities [samples, 1], which are rounded, against labels [samples, 1]."""
        predicted, actual = _decisions("Precision.update", preds, labels)
        self.tp += int(np.sum(predicted & actual))
        self.fp += int(np.sum(predicted & ~actual))

    def eval(self) -> float:
        return _ratio(self.tp, self.tp + self.fp)


class Recall(MetricBase):
    """Of the samples whose label is 1, the share predicted to be 1."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.tp = self.fn = 0

    @api
    def update(self, preds: Any, labels: Any) -> None:
        """Count probabilities [samples, 1], which are rounded, against labels [samples, 1]."""
        predicted, actual = _decisions("Recall.update", preds, labels)
        self.tp += int(np.sum(predicted & actual))
        self.fn += int(np.sum(~predicted & actual))

    def eval(self) -> float:
        return _ratio(self.tp, self.tp + self.fn)


class Accuracy(MetricBase):
    """The mean of the batches' accuracies, weighted by their sizes."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.value: Any = 0.0
        self.weight: Any = 0.0

    @api
    def update(self, value: Any, weight: Any) -> None:
        value = as_numbers("Accuracy.update", "value", value)
        weight = as_number("Accuracy.update", "weight", weight)
        if weight < 0:
            raise ArgumentError(f"Accuracy.update: weight is {weight}.", fix="give a batch's size.")
        self.value, self.weight = self.value + value * weight, self.weight + weight

    @api
    def eval(self) -> Any:
        if self.weight == 0:
            raise _no_data("Accuracy")
        return self.value / self.weight


def chunk_scores(inferred: Any, labelled: Any, correct: Any) -> tuple[Any, Any, Any]:
    """Precision, recall and F1 from counts of chunks."""
    precision, recall = _ratio(correct, inferred), _ratio(correct, labelled)
    return precision, recall, _ratio(2 * precision * recall, precision + recall)


class ChunkEvaluator(MetricBase):
    """Precision, recall and F1 from the counts that `layers.chunk_eval` gives."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.num_infer_chunks = self.num_label_chunks = self.num_correct_chunks = 0

    @api
    def update(self, num_infer_chunks: Any, num_label_chunks: Any, num_correct_chunks: Any) -> None:
        inferred, labelled, correct = (
            as_number("ChunkEvaluator.update", "a count", count)
            for count in (num_infer_chunks, num_label_chunks, num_correct_chunks)
        )
        if correct > min(inferred, labelled):
            raise ArgumentError(
                f"ChunkEvaluator.update: {correct} chunks are right, of {inferred} inferred and "
                f"{labelled} labelled.",
                fix="pass the inferred, the labelled and the correct count, in this order.",
            )
        self.num_infer_chunks = self.num_infer_chunks + inferred
        self.num_label_chunks = self.num_label_chunks + labelled
        self.num_correct_chunks = self.num_correct_chunks + correct

    def eval(self) -> tuple[Any, Any, Any]:
        return chunk_scores(self.num_infer_chunks, self.num_label_chunks, self.num_correct_chunks)


class EditDistance(MetricBase):
    """The mean edit distance, and the share of sequences that have any error."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.total_distance: Any = 0.0
        self.seq_num = self.instance_error = 0

    @api
    def update(self, distances: Any, seq_num: Any) -> None:
        """Add the two results of `layers.edit_distance`: [sequences, 1], and their number."""
        distances = np.asarray(as_numbers("EditDistance.update", "distances", distances))
        count = as_number("EditDistance.update", "seq_num", seq_num)
        self.total_distance = self.total_distance + float(distances.sum())
        self.instance_error = self.instance_error + count - int(np.sum(distances == 0))
        self.seq_num = self.seq_num + count

    @api
    def eval(self) -> tuple[Any, Any]:
        if self.seq_num == 0:
            raise _no_data("EditDistance")
        return self.total_distance / self.seq_num, self.instance_error / self.seq_num


class Auc(MetricBase):
    """The area under the "ROC" or the precision-recall ("PR") curve, over binned scores."""

    @api
    def __init__(
        self, name: str | None = None, curve: str = "ROC", num_thresholds: int = 4095
    ) -> None:
        super().__init__(name)
        self._curve = one_of("Auc", "curve", curve, ("ROC", "PR"))
        self._num_thresholds = whole_number("Auc", "num_thresholds", num_thresholds, 1)
        self.reset()

    def reset(self) -> None:
        self._stat_pos, self._stat_neg = np.zeros((2, self._num_thresholds + 1))

    @api
    def update(self, preds: Any, labels: Any) -> None:
        """Count probabilities [samples, 2], whose column 1 is used, against labels [samples, 1]."""
        preds = np.asarray(as_numbers("Auc.update", "preds", preds))
        if preds.ndim != 2 or preds.shape[1] < 2:
            raise ShapeError(
                f"Auc.update: preds has the shape {preds.shape}, but [samples, 2] is needed.",
                fix="for probabilities p [samples, 1], pass np.hstack([1 - p, p]).",
            )
        scores, labels = _with_labels("Auc.update", preds[:, 1].astype(np.float64), labels)
        _require_labels("Auc.update", labels, (labels == 0) | (labels == 1), "0 or 1")
        bins = scores * self._num_thresholds
        if (outside := ~((bins > -1) & (bins < self._num_thresholds + 1))).any():
            raise ArgumentError(
                f"Auc.update: the prediction {scores[outside][0]:g} is not a probability.",
                fix="apply softmax or sigmoid first.",
            )
        for counts, chosen in ((self._stat_pos, labels != 0), (self._stat_neg, labels == 0)):
            counts += np.bincount(bins[chosen].astype(np.int64), minlength=len(counts))

    @staticmethod
    def trapezoid_area(x1: Any, x2: Any, y1: Any, y2: Any) -> Any:
        return abs(x1 - x2) * (y1 + y2) / 2.0

    def eval(self) -> float:
        is_filled = (self._stat_pos + self._stat_neg) > 0
        hits, misses = (
            np.cumsum([0, *counts[is_filled][::-1]]) for counts in (self._stat_pos, self._stat_neg)
        )
        if self._curve == "ROC":
            return float(_ratio(np.trapezoid(hits, misses), hits[-1] * misses[-1]))
        precision = hits[1:] / (hits + misses)[1:]
        return (
            float(_ratio(np.trapezoid([*precision[:1], *precision], hits), hits[-1]))
            if hits[-1]
            else 0.0
        )
