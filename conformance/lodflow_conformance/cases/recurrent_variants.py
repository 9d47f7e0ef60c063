"""The GRU that resets its state before projecting it, and the LSTM with peepholes."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow import ops
from lodflow.errors import ShapeError
from lodflow_conformance.cases.elementwise import sigmoid
from lodflow_conformance.cases.fused import _recur, _with_nan
from lodflow_conformance.packed import Array, Packed, keeping_lod
from lodflow_conformance.records import Case, ErrorCase
from lodflow_ops.recurrent_variants import candidate_first_lstm, regroup_gates, update_first_gru


def _classic_gru(gates: Packed, weight: Array, initial: Any = 0, reverse: bool = False) -> Any:
    def cell(hidden: Array, row: Array) -> Array:
        given, own = np.split(row, 3), np.split(weight, 3, 1)
        reset, update = sigmoid(given[0] + hidden @ own[0]), sigmoid(given[1] + hidden @ own[1])
        return (1 - update) * np.tanh(given[2] + (reset * hidden) @ own[2]) + update * hidden

    start = np.zeros((len(gates.items()), len(weight))) + initial
    states, finals = _recur(cell, gates, start, reverse)
    return gates.with_rows(states), gates.outside(-1, finals)


def _peephole_lstm(
    gates: Packed, weight: Array, peepholes: Array, *initial: Array, reverse: bool = False
) -> Any:
    def cell(state: Array, row: Array) -> Array:
        enter, forget, candidate, output = np.split(row + state[0] @ weight, 4)
        memory = sigmoid(forget + peepholes[1] * state[1]) * state[1]
        memory += sigmoid(enter + peepholes[0] * state[1]) * np.tanh(candidate)
        return np.array([sigmoid(output + peepholes[2] * memory) * np.tanh(memory), memory])

    start = np.stack(initial, 1) if initial else np.zeros((len(gates.items()), 2, len(weight)))
    states, finals = _recur(cell, gates, start, reverse)
    return (
        [gates.with_rows(states[:, at]) for at in (0, 1)],
        [gates.outside(-1, finals[:, at]) for at in (0, 1)],
    )


def _update_first_gru(gates: Packed, *parameters: Any, keeps: bool) -> Packed:
    for_gates, for_candidate, bias, initial = parameters

    def cell(hidden: Array, row: Array) -> Array:
        given, own = np.split(row + bias, 3), np.split(hidden @ for_gates, 2)
        update, reset = sigmoid(given[0] + own[0]), sigmoid(given[1] + own[1])
        kept = update if keeps else 1 - update
        return kept * hidden + (1 - kept) * np.tanh(given[2] + (reset * hidden) @ for_candidate)

    start = np.zeros((len(gates.items()), len(for_gates))) + initial
    return gates.with_rows(_recur(cell, gates, start, reverse=keeps)[0])


def _candidate_first_lstm(
    gates: Packed, weight: Array, bias: Any, *rest: Any, **options: Any
) -> Any:
    order = np.arange(weight.shape[1]).reshape(4, -1)[[1, 2, 0, 3]].ravel()
    gates = gates.with_rows((gates.rows + bias)[:, order])
    return _peephole_lstm(gates, weight[:, order], *rest, **options)[0]


CASES = [
    Case(
        "classic_gru",
        lambda d: (d.sequences(3 * 19), d.floats(19, 3 * 19, scale=0.3), d.floats(d.count(), 19)),
        ops.classic_gru,
        _classic_gru,
    ),
    Case(
        "classic_gru/reverse_without_state",
        lambda d: (d.sequences(3 * 5, depth=2), d.floats(5, 3 * 5, scale=0.5)),
        lambda gates, weight: ops.classic_gru(gates, weight, reverse=True),
        lambda gates, weight: _classic_gru(gates, weight, reverse=True),
    ),
    Case(
        "classic_gru/wide_final_state_only",
        lambda d: (d.sequences(3 * 67), d.floats(67, 3 * 67, scale=0.1), d.floats(d.count(), 67)),
        lambda gates, weight, start: ops.classic_gru(gates, weight, start, reverse=True)[1],
        lambda gates, weight, start: _classic_gru(gates, weight, start, reverse=True)[1],
    ),
    Case(
        "classic_gru/nan_stays_in_its_sequence",
        lambda d: (_with_nan(d.sequences(3 * 5, scale=50)), d.floats(5, 3 * 5, scale=0.5)),
        ops.classic_gru,
        _classic_gru,
        gradient=False,
    ),
    Case(
        "peephole_lstm",
        lambda d: (
            *(d.sequences(4 * 19), d.floats(19, 4 * 19, scale=0.3), d.floats(3, 19, scale=0.5)),
            *(d.floats(d.count(), 19), d.floats(d.count(), 19)),
        ),
        lambda gates, weight, peepholes, *start: ops.peephole_lstm(gates, weight, peepholes, start),
        _peephole_lstm,
    ),
    Case(
        "peephole_lstm/reverse_without_state",
        lambda d: (d.sequences(4 * 5, depth=2), d.floats(5, 4 * 5, scale=0.5), d.floats(3, 5)),
        lambda *xs: ops.peephole_lstm(*xs, reverse=True),
        lambda *xs: _peephole_lstm(*xs, reverse=True),
    ),
    Case(
        "peephole_lstm/wide_hidden_states_only",
        lambda d: (d.sequences(4 * 67), d.floats(67, 4 * 67, scale=0.1), d.floats(3, 67) / 2),
        lambda *xs: ops.peephole_lstm(*xs)[0][0],
        lambda *xs: _peephole_lstm(*xs)[0][0],
    ),
    Case(
        "peephole_lstm/cell_states_only",
        lambda d: (d.sequences(4 * 5), d.floats(5, 4 * 5, scale=0.5), d.floats(3, 5)),
        lambda *xs: ops.peephole_lstm(*xs)[0][1],
        lambda *xs: _peephole_lstm(*xs)[0][1],
    ),
    Case(
        "peephole_lstm/nan_stays_in_its_sequence",
        lambda d: (_with_nan(d.sequences(4 * 5, scale=50)), d.floats(5, 20) / 2, d.floats(3, 5)),
        ops.peephole_lstm,
        _peephole_lstm,
        gradient=False,
    ),
    Case(
        "update_first_gru",
        lambda d: (
            *(d.sequences(3 * 19), d.floats(19, 2 * 19, scale=0.3), d.floats(19, 19, scale=0.3)),
            *(d.floats(3 * 19), d.floats(d.count(), 19)),
        ),
        lambda x, *rest: update_first_gru(x, *rest, x.lod, reverse=False, keeps=False),
        lambda *xs: _update_first_gru(*xs, keeps=False),
    ),
    Case(
        "update_first_gru/reverse_keeping_without_bias_or_state",
        lambda d: (d.sequences(3 * 5), d.floats(5, 2 * 5, scale=0.5), d.floats(5, 5, scale=0.5)),
        lambda x, *rest: update_first_gru(x, *rest, None, None, x.lod, reverse=True, keeps=True),
        lambda *xs: _update_first_gru(*xs, 0, 0, keeps=True),
    ),
    Case(
        "candidate_first_lstm",
        lambda d: (
            *(d.sequences(4 * 19), d.floats(19, 4 * 19, scale=0.3), d.floats(4 * 19)),
            *(d.floats(3, 19, scale=0.5), d.floats(d.count(), 19), d.floats(d.count(), 19)),
        ),
        lambda x, *rest: candidate_first_lstm(x, *rest, x.lod, reverse=False),
        _candidate_first_lstm,
    ),
    Case(
        "candidate_first_lstm/reverse_with_weight_alone",
        lambda d: (d.sequences(4 * 5), d.floats(5, 4 * 5, scale=0.5)),
        lambda x, weight: candidate_first_lstm(x, weight, *[None] * 4, x.lod, reverse=True),
        lambda *xs: _candidate_first_lstm(*xs, 0, np.zeros((3, 5)), reverse=True),
    ),
    Case(
        "regroup_gates",
        lambda d: (d.sequences(3 * 19), d.floats(3 * 19)),
        lambda x, bias: regroup_gates(x, bias, order=(2, 0, 1), signs=(1, -1, 1)),
        keeping_lod(lambda x, bias: np.roll(x + bias, 19, 1) * np.repeat([1, -1, 1], 19)),
    ),
    Case(
        "regroup_gates/weight",
        lambda d: d.floats(5, 2 * 5),
        lambda x: regroup_gates(x, None, order=(1, 0), signs=(1, 1)),
        lambda x: np.roll(x, 5, 1),
    ),
    ErrorCase(
        "classic_gru/gates_of_another_width",
        (Packed(np.zeros((3, 9)), [[1, 2]]), np.zeros((2, 6))),
        lambda gates, weight: ops.classic_gru(gates, weight),
        ShapeError,
        "classic_gru: ... has the shape (3, 9), but (3, 6) is needed",
    ),
    ErrorCase(
        "peephole_lstm/too_few_peepholes",
        (Packed(np.zeros((3, 8)), [[1, 2]]), np.zeros((2, 8)), np.zeros((2, 2))),
        lambda gates, weight, peepholes: ops.peephole_lstm(gates, weight, peepholes),
        ShapeError,
        "peephole_lstm: ... has the shape (2, 2), but (3, 2) is needed",
    ),
]
