"""Recurrences and losses: the compounds that backends most often replace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow import ops
from lodflow_conformance.cases.elementwise import sigmoid
from lodflow_conformance.cases.reductions import log_softmax
from lodflow_conformance.packed import Array, Packed, keeping_lod, rows_of, stacked, with_values
from lodflow_conformance.records import Case


def _recur(cell: Callable[..., Array], gates: Packed, initial: Array, reverse: bool) -> Any:
    """The states at every row and the final ones, for `state = cell(state, row)`."""
    states, finals = [], []
    for rows, state in zip(gates.sequences(), initial, strict=True):
        visited = [state := cell(state, row) for row in (rows[::-1] if reverse else rows)]
        states += visited[::-1] if reverse else visited
        finals.append(state)
    return stacked(states, initial.shape[1:]), stacked(finals, initial.shape[1:])


def _gru(
    gates: Packed, weight: Array, bias: Any = 0, initial: Any = 0, reverse: Any = False
) -> Any:
    def cell(hidden: Array, row: Array) -> Array:
        given, own = np.split(row, 3), np.split(hidden @ weight + bias, 3)
        reset, update = sigmoid(given[0] + own[0]), sigmoid(given[1] + own[1])
        return (1 - update) * np.tanh(given[2] + reset * own[2]) + update * hidden

    start = np.zeros((len(gates.items()), len(weight))) + initial
    states, finals = _recur(cell, gates, start, reverse)
    return gates.with_rows(states), gates.outside(-1, finals)


def _lstm(gates: Packed, weight: Array, *initial: Array, reverse: bool = False) -> Any:
    def cell(state: Array, row: Array) -> Array:
        enter, forget, candidate, output = np.split(row + state[0] @ weight, 4)
        memory = sigmoid(forget) * state[1] + sigmoid(enter) * np.tanh(candidate)
        return np.array([sigmoid(output) * np.tanh(memory), memory])

    start = np.stack(initial, 1) if initial else np.zeros((len(gates.items()), 2, len(weight)))
    states, finals = _recur(cell, gates, start, reverse)
    return gates.with_rows(states[:, 0]), [gates.outside(-1, finals[:, at]) for at in (0, 1)]


def _reduced(losses: Any, reduction: str, count: int | None = None) -> Any:
    values = rows_of(losses)
    count = values.size if count is None else count
    return {"none": losses, "sum": values.sum(), "mean": values.sum() / max(count, 1)}[reduction]


def _cross_entropy(
    logits: Any,
    labels: Any,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Any:
    losses = np.zeros(rows_of(logits).shape[:-1])
    classes = rows_of(labels).reshape(losses.shape)
    counted = [at for at in np.ndindex(losses.shape) if classes[at] != ignore_index]
    for at in counted:
        surprises = -log_softmax(rows_of(logits)[at])
        losses[at] = (1 - label_smoothing) * surprises[classes[at]]
        losses[at] += label_smoothing * surprises.mean() if label_smoothing else 0
    return _reduced(with_values(logits, losses), reduction, len(counted))


def _weighted_cross_entropy(
    logits: Packed, labels: Packed, weight: Array, reduction: str, smoothing: float = 0.1
) -> Any:
    """Labels are soft, or integers of which 0 is ignored."""
    classes, is_soft = len(weight), labels.rows.ndim == 2
    shares = labels.rows if is_soft else np.eye(classes)[labels.rows]
    counted = np.ones(len(shares)) if is_soft else labels.rows != 0
    terms = ((1 - smoothing) * shares + smoothing / classes) * weight * -log_softmax(logits.rows)
    losses = counted * terms.sum(1)
    if reduction == "mean":
        return losses.sum() / ((counted * (1 if is_soft else shares @ weight)).sum() or 1)
    return _reduced(logits.with_rows(losses), reduction)


def _loss_case(name: str, inputs: Any, op: Any, reference: Any, **options: Any) -> Case:
    return Case(
        name,
        inputs,
        lambda *xs: [op(*xs, reduction=each, **options) for each in ("mean", "sum", "none")],
        lambda *xs: [reference(*xs, each, **options) for each in ("mean", "sum", "none")],
    )


_squared_error = keeping_lod(lambda x, y: (x - y) ** 2)
_binary_error = keeping_lod(
    lambda x, y, w=1: w * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x)
)


def _with_nan(x: Packed) -> Packed:
    rows = x.rows.copy()
    rows[1:2] = np.nan
    return x.with_rows(rows)


CASES = [
    Case(
        "gru",
        lambda d: (
            *(d.sequences(3 * 19), d.floats(19, 3 * 19, scale=0.3)),
            *(d.floats(3 * 19), d.floats(d.count(), 19)),
        ),
        ops.gru,
        _gru,
    ),
    Case(
        "gru/reverse_without_bias_or_state",
        lambda d: (d.sequences(3 * 5, depth=2), d.floats(5, 3 * 5, scale=0.5)),
        lambda gates, weight: ops.gru(gates, weight, reverse=True),
        lambda gates, weight: _gru(gates, weight, reverse=True),
    ),
    Case(
        "gru/wide_final_state_only",
        lambda d: (d.sequences(3 * 67), d.floats(67, 3 * 67, scale=0.1), d.floats(d.count(), 67)),
        lambda gates, weight, start: ops.gru(gates, weight, initial=start, reverse=True)[1],
        lambda gates, weight, start: _gru(gates, weight, initial=start, reverse=True)[1],
    ),
    Case(
        "gru/nan_stays_in_its_sequence",
        lambda d: (_with_nan(d.sequences(3 * 5, scale=50)), d.floats(5, 3 * 5, scale=0.5)),
        ops.gru,
        _gru,
        gradient=False,
    ),
    Case(
        "lstm",
        lambda d: (
            *(d.sequences(4 * 19), d.floats(19, 4 * 19, scale=0.3)),
            *(d.floats(d.count(), 19), d.floats(d.count(), 19)),
        ),
        lambda gates, weight, *start: ops.lstm(gates, weight, start),
        _lstm,
    ),
    Case(
        "lstm/reverse_without_state",
        lambda d: (d.sequences(4 * 5, depth=2), d.floats(5, 4 * 5, scale=0.5)),
        lambda gates, weight: ops.lstm(gates, weight, reverse=True),
        lambda gates, weight: _lstm(gates, weight, reverse=True),
    ),
    Case(
        "lstm/wide_hidden_states_only",
        lambda d: (d.sequences(4 * 67), d.floats(67, 4 * 67, scale=0.1)),
        lambda gates, weight: ops.lstm(gates, weight)[0],
        lambda gates, weight: _lstm(gates, weight)[0],
    ),
    Case(
        "lstm/final_cell_only",
        lambda d: (d.sequences(4 * 5), d.floats(5, 4 * 5, scale=0.5)),
        lambda gates, weight: ops.lstm(gates, weight)[1][1],
        lambda gates, weight: _lstm(gates, weight)[1][1],
    ),
    Case(
        "lstm/nan_stays_in_its_sequence",
        lambda d: (_with_nan(d.sequences(4 * 5, scale=50)), d.floats(5, 4 * 5, scale=0.5)),
        ops.lstm,
        _lstm,
        gradient=False,
    ),
    _loss_case(
        "cross_entropy",
        lambda d: (d.sequences(67, scale=3), d.ids(0, 67)),
        ops.cross_entropy,
        _cross_entropy,
    ),
    _loss_case(
        "cross_entropy/ignored_and_smoothed",
        lambda d: (d.sequences(5, depth=2), d.ids(-1, 3, 1, depth=2, dtype="int32")),
        ops.cross_entropy,
        _cross_entropy,
        ignore_index=-1,
        label_smoothing=0.1,
    ),
    _loss_case(
        "cross_entropy/padded",
        lambda d: (d.floats(d.count(), 2, 5), d.integers(0, 3, d.count(), 2)),
        ops.cross_entropy,
        _cross_entropy,
        ignore_index=0,
    ),
    _loss_case(
        "cross_entropy/one_vector",
        lambda d: (d.floats(5), np.array([3])),
        ops.cross_entropy,
        _cross_entropy,
    ),
    _loss_case(
        "cross_entropy/masked_classes_and_ignored_nan",
        lambda d: (
            np.array([[0, -np.inf, 1], [np.nan, 0, 0], [200, -200, 199]]),
            np.array([2, 9, 1]),
        ),
        ops.cross_entropy,
        _cross_entropy,
        ignore_index=9,
    ),
    _loss_case(
        "cross_entropy/class_weights",
        lambda d: (d.sequences(5), d.ids(0, 5), d.floats(5, positive=True)),
        lambda x, y, weight, reduction: ops.cross_entropy(
            x, y, weight=weight, reduction=reduction, ignore_index=0, label_smoothing=0.1
        ),
        _weighted_cross_entropy,
    ),
    _loss_case(
        "cross_entropy/soft_labels",
        lambda d: (d.sequences(5), d.sequences(5, positive=True), d.floats(5, positive=True)),
        lambda x, y, weight, reduction: ops.cross_entropy(
            x, y, weight=weight, reduction=reduction, label_smoothing=0.1
        ),
        _weighted_cross_entropy,
    ),
    _loss_case(
        "mse_loss",
        lambda d: (d.sequences(5), d.sequences(5)),
        ops.mse_loss,
        lambda x, y, reduction: _reduced(_squared_error(x, y), reduction),
    ),
    _loss_case(
        "binary_cross_entropy_with_logits",
        lambda d: (d.sequences(5, scale=4), d.floats(d.rows, 5, positive=True) % 1),
        ops.binary_cross_entropy_with_logits,
        lambda x, y, reduction: _reduced(_binary_error(x, y), reduction),
    ),
    _loss_case(
        "binary_cross_entropy_with_logits/pos_weight",
        lambda d: (d.sequences(5, scale=4), d.floats(d.rows, 5, positive=True) % 1, d.floats(5)),
        lambda x, y, weight, reduction: ops.binary_cross_entropy_with_logits(
            x, y, pos_weight=weight, reduction=reduction
        ),
        lambda x, y, weight, reduction: _reduced(_binary_error(x, y, weight), reduction),
    ),
    _loss_case(
        "binary_cross_entropy_with_logits/extreme",
        lambda d: (np.array([200.0, -200, 0, 200]), np.array([0, 1, 1, 1])),
        ops.binary_cross_entropy_with_logits,
        lambda x, y, reduction: _reduced(_binary_error(x, y), reduction),
    ),
]
