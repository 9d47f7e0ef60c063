"""`scan`, against loops over one sequence at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow_conformance import generator
from lodflow_conformance.batches import Draw
from lodflow_conformance.cases.reductions import softmax
from lodflow_conformance.packed import Array, Packed, stacked
from lodflow_conformance.records import Case

_WIDTH = 5


def _rnn_inputs(draw: Draw, depth: int = 1, level: int = -1) -> tuple[Packed, Array, Array]:
    x = draw.sequences(_WIDTH, depth=depth)
    return x, draw.floats(draw.count(level), _WIDTH), draw.floats(_WIDTH, _WIDTH, scale=0.4)


def _cell(weight: lf.Tensor) -> Callable[..., Any]:
    def step(state: lf.Tensor, item: lf.Tensor) -> Any:
        state = ops.tanh(item + state @ weight)
        return state, 2 * state

    return step


def _looped(
    x: Packed, initial: Array, step: Callable[..., Any], level: int = -1, reverse: bool = False
) -> tuple[list[list[Any]], Any]:
    """Each sequence's outputs of `step(sequence's number, state, item)`, and the final states."""
    outputs: list[list[Any]] = []
    finals = []
    for number, (items, state) in enumerate(zip(x.items(level), initial, strict=True)):
        found = []
        for item in items[::-1] if reverse else items:
            state, output = step(number, state, item)
            found.append(output)
        outputs.append(found[::-1] if reverse else found)
        finals.append(state)
    return outputs, x.outside(level, stacked(finals, initial.shape[1:]))


def _rnn(x: Packed, initial: Array, weight: Array, reverse: bool = False) -> Any:
    def step(number: int, state: Array, item: Array) -> Any:
        state = np.tanh(item + state @ weight)
        return state, 2 * state

    outputs, finals = _looped(x, initial, step, reverse=reverse)
    return x.with_items(outputs), finals


def _reusing(x: Any, start: Any, weight: Any, other: Any, table: Any) -> Any:
    """`weight` is in three products, one with fixed rows; `other` is not only in a product."""

    def step(state: Any, item: Any) -> Any:
        shift = ops.sum(ops.tanh(table @ weight), 0) + ops.sum(other, 0)
        state = ops.tanh((state @ weight + item @ other) @ weight + shift)
        return state, state

    return ops.scan(step, x, start)


def _reusing_reference(x: Packed, start: Array, weight: Array, other: Array, table: Array) -> Any:
    def step(number: int, state: Array, item: Array) -> Any:
        shift = np.tanh(table @ weight).sum(0) + other.sum(0)
        state = np.tanh((state @ weight + item @ other) @ weight + shift)
        return state, state

    outputs, finals = _looped(x, start, step)
    return x.with_items(outputs), finals


def _nests(x: Any, ids: Any, start: Any, table: Any) -> Any:
    def step(state: dict[str, Any], item: tuple[Any, Any]) -> Any:
        hidden = ops.tanh(state["hidden"] * item[0] + ops.embedding(item[1], table))
        return {"total": state["total"] + item[1], "hidden": hidden}, [hidden, None, state["total"]]

    return ops.scan(step, (x, ids), {"hidden": start, "total": ops.zeros(start.shape[0], "int64")})


def _nests_reference(x: Packed, ids: Packed, start: Array, table: Array) -> Any:
    def step(number: int, state: Array, item: Array) -> Any:
        state = np.tanh(state * item[:_WIDTH] + item[_WIDTH:])
        return state, state

    outputs, finals = _looped(x.with_rows(np.hstack([x.rows, table[ids.rows]])), start, step)
    before = ids.with_sequences([np.cumsum(each) - each for each in ids.sequences()])
    totals = np.array([each.sum() for each in ids.sequences()], np.int64)
    return x.with_items(outputs), before, finals, totals


def _decoder(x: Any, start: Any, gain: Any, memory: Any) -> Any:
    def step(state: Any, item: Any, context: Any) -> Any:
        gain, memory = context
        scores = (memory * ops.sequence_expand(state, memory)).sum(1, keepdims=True)
        read = ops.sequence_pool(ops.sequence_softmax(scores) * memory, "sum")
        return ops.tanh(item + gain * read), read

    return ops.scan(step, x, start, context=(gain, memory))


def _decoder_reference(x: Packed, start: Array, gain: Array, memory: Packed) -> Any:
    memories = memory.sequences()

    def step(number: int, state: Array, item: Array) -> Any:
        read = softmax(memories[number] @ state) @ memories[number]
        return np.tanh(item + gain[number] * read), read

    outputs, finals = _looped(x, start, step)
    return x.with_items(outputs), finals


def _over_sentences(x: Any, start: Any, weight: Any, reverse: bool = False) -> Any:
    def step(state: Any, sentence: Any) -> Any:
        state = ops.tanh(state @ weight + ops.sequence_pool(sentence, "sum"))
        return state, (sentence * ops.sequence_expand(state, sentence), state)

    return ops.scan(step, x, start, level=-2, reverse=reverse)


def _over_sentences_reference(x: Packed, start: Array, weight: Array, reverse: bool = False) -> Any:
    def step(number: int, state: Array, sentence: list[Array]) -> Any:
        state = np.tanh(state @ weight + sum(sentence))
        return state, ([row * state for row in sentence], state)

    outputs, finals = _looped(x, start, step, -2, reverse)
    words = x.with_items([[pair[0] for pair in each] for each in outputs], -2)
    states = stacked([pair[1] for each in outputs for pair in each], (_WIDTH,))
    return words, x.outside(-1, states), finals


def _scan_in_scan(x: Any, start: Any, weight: Any) -> Any:
    def step(state: Any, sentence: Any) -> Any:
        outputs, final = ops.scan(_cell(weight), sentence, state)
        return final / 2, outputs

    return ops.scan(step, x, start, level=0)


def _scan_in_scan_reference(x: Packed, start: Array, weight: Array) -> Any:
    def step(number: int, state: Array, sentence: list[Array]) -> Any:
        outputs = [2 * (state := np.tanh(row + state @ weight)) for row in sentence]
        return state / 2, outputs

    outputs, finals = _looped(x, start, step, 0)
    return x.with_items(outputs, 0), finals


def _gru_in_scan(x: Any, start: Any, weight: Any) -> Any:
    def step(state: Any, sentence: Any) -> Any:
        gates, weights = ops.concat([sentence] * 3, 1), ops.concat([weight] * 3, 1)
        return ops.gru(gates, weights, initial=state)[::-1]

    return ops.scan(step, x, start, level=0)


def _gru_in_scan_reference(x: Packed, start: Array, weight: Array) -> Any:
    def step(number: int, state: Array, sentence: list[Array]) -> Any:
        outputs = []
        for row in sentence:
            gate = 1 / (1 + np.exp(-row - state @ weight))
            state = (1 - gate) * np.tanh(row + gate * (state @ weight)) + gate * state
            outputs.append(state)
        return state, outputs

    outputs, finals = _looped(x, start, step, 0)
    return x.with_items(outputs, 0), finals


def _with_dropout(x: Any, start: Any) -> Any:
    outputs, final = ops.scan(lambda state, item: (ops.dropout(state + item), state), x, start)
    return outputs, final, ops.random_uniform(3, dtype=x.dtype)


def _with_dropout_reference(x: Packed, start: Array) -> Any:
    """Each step draws once, for the running sequences, longest first."""
    sequences, states = x.sequences(), start.copy()
    outputs: list[list[Array]] = [[] for _ in sequences]
    order = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    steps = max(x.lengths[0], default=0)
    for step in range(steps):
        running = [number for number in order if len(sequences[number]) > step]
        for number in running:
            outputs[number].append(states[number].copy())
        items = [sequences[number][step] for number in running]
        states[running] = generator.dropout(step, states[running] + items, 0.5)
    return x.with_items(outputs), states, generator.uniform(steps, 3)


def _with_control_flow(x: Any, start: Any, weight: Any) -> Any:
    def step(state: Any, item: Any) -> Any:
        def again(carried: Any) -> Any:
            return carried[0] + 1, ops.tanh(carried[1] @ weight)

        state = ops.while_loop(lambda carried: carried[0] < 2, again, (0, state + item))[1]
        return state, ops.cond(weight[0, 0] > 0, lambda: state * item, lambda: -item)

    return ops.scan(step, x, start)


def _with_control_flow_reference(x: Packed, start: Array, weight: Array) -> Any:
    def step(number: int, state: Array, item: Array) -> Any:
        state = np.tanh(np.tanh((state + item) @ weight) @ weight)
        return state, state * item if weight[0, 0] > 0 else -item

    outputs, finals = _looped(x, start, step)
    return x.with_items(outputs), finals


def _three_levels(x: Any, per_sentence: Any) -> Any:
    def step(state: None, item: Any) -> Any:
        words, shifts = item
        return None, (ops.sequence_reverse(words), ops.sequence_pool(words, "sum") + shifts)

    return ops.scan(step, (x, per_sentence), None, level=0)[0]


def _three_levels_reference(x: Packed, per_sentence: Packed) -> Any:
    sums = stacked([rows.sum(0) for rows in x.sequences()], (_WIDTH,))
    return x.with_items([rows[::-1] for rows in x.items()]), x.outside(-1, sums + per_sentence.rows)


CASES = [
    Case("scan", _rnn_inputs, lambda x, start, weight: ops.scan(_cell(weight), x, start), _rnn),
    Case(
        "scan/reverse_innermost_of_two_levels",
        lambda d: _rnn_inputs(d, depth=2),
        lambda x, start, weight: ops.scan(_cell(weight), x, start, reverse=True),
        partial(_rnn, reverse=True),
    ),
    Case(
        "scan/final_state_only",
        _rnn_inputs,
        lambda x, start, weight: ops.scan(_cell(ops.sin(weight)), x, start)[1],
        lambda x, start, weight: _rnn(x, start, np.sin(weight))[1],
    ),
    Case(
        "scan/nests_and_embedding",
        lambda d: (d.sequences(_WIDTH), d.ids(0, 7), d.floats(d.count(), _WIDTH), d.floats(7, 5)),
        _nests,
        _nests_reference,
    ),
    Case(
        "scan/context",
        lambda d: (
            *_rnn_inputs(d)[:2],
            d.floats(d.count(), 1, scale=0.5),
            d.sequences(_WIDTH, other=True),
        ),
        _decoder,
        _decoder_reference,
        slack=5,
    ),
    Case(
        "scan/outer_level",
        lambda d: _rnn_inputs(d, depth=2, level=-2),
        _over_sentences,
        _over_sentences_reference,
    ),
    Case(
        "scan/middle_level_reversed",
        lambda d: _rnn_inputs(d, depth=3, level=-2),
        partial(_over_sentences, reverse=True),
        partial(_over_sentences_reference, reverse=True),
    ),
    Case(
        "scan/three_levels_without_state",
        lambda d: (d.sequences(5, depth=3), Packed(d.floats(d.count(), 5), d.lengths(3)[:2])),
        _three_levels,
        _three_levels_reference,
    ),
    Case(
        "scan/nested",
        lambda d: _rnn_inputs(d, depth=2, level=-2),
        _scan_in_scan,
        _scan_in_scan_reference,
    ),
    Case(
        "scan/gru_inside",
        lambda d: _rnn_inputs(d, depth=2, level=-2),
        _gru_in_scan,
        _gru_in_scan_reference,
    ),
    Case(
        "scan/weights_used_several_times",
        lambda d: (*_rnn_inputs(d), d.floats(_WIDTH, _WIDTH, scale=0.2), d.floats(3, _WIDTH) / 4),
        _reusing,
        _reusing_reference,
    ),
    Case("scan/dropout", lambda d: _rnn_inputs(d)[:2], _with_dropout, _with_dropout_reference),
    Case("scan/control_flow", _rnn_inputs, _with_control_flow, _with_control_flow_reference),
]
