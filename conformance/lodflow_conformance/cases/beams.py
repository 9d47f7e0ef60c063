"""Beam search, against a search over Python lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow.errors import ArgumentError, LoDError, ShapeError
from lodflow_conformance.batches import MIXED, NO_SEQUENCES, Draw
from lodflow_conformance.cases.reductions import log_softmax
from lodflow_conformance.packed import Array, Packed
from lodflow_conformance.records import Case, ErrorCase

_END = 1
Hypothesis = tuple[list[int], list[float]]  # its ids from the start, and the score after each


def _beam_step(
    last_ids: Packed, last_scores: Array, scores: Array, ids: Any = None, *, beam_size: int
) -> list[Packed]:
    sizes, chosen = [len(rows) for rows in last_ids.sequences(0)], []
    for rows in last_ids.with_rows(np.arange(len(scores))).sequences(0):
        offers = []
        for row in rows[::-1]:
            if last_ids.rows[row] == _END:
                offers.append((last_scores[row].item(), _END, row))
                continue
            for column, score in enumerate(scores[row]):
                offers.append((score, column if ids is None else ids[row, column], row))
        best = sorted(offers, key=lambda offer: -offer[0])[:beam_size]
        if any(last_ids.rows[row] != _END for _, _, row in best):
            chosen += sorted(best, key=lambda offer: offer[2])
    lengths = [sizes, [sum(offer[2] == row for offer in chosen) for row in range(len(scores))]]
    return [
        Packed(np.array([offer[at] for offer in chosen], dtype), lengths)
        for at, dtype in ((1, np.int64), (0, float), (2, np.int64))
    ]


def _step_case(name: str, inputs: Any, beam_size: int, **options: Any) -> Case:
    return Case(
        name,
        inputs,
        lambda a, b, c, ids=None: ops.beam_step(a, b, c, beam_size=beam_size, end_id=_END, ids=ids),
        lambda *xs: _beam_step(*xs, beam_size=beam_size),
        **options,
    )


def _search(
    log_probs: Callable[[list[int]], Array], start: int, beam_size: int, steps: int
) -> list[Hypothesis]:
    beam: list[Hypothesis] = [([start], [0.0])]
    for _ in range(steps):
        offers = []
        for ids, scores in beam:
            if ids[1:][-1:] == [_END]:
                offers.append((ids, scores))
                continue
            for each, score in enumerate(log_probs(ids) + scores[-1]):
                offers += [([*ids, each], [*scores, score])] if score > -np.inf else []
        beam = sorted(offers, key=lambda offer: -offer[1][-1])[:beam_size]
    return beam


def _nested(sources: list[list[list[Any]]], dtype: Any) -> Packed:
    return Packed(np.zeros(0, dtype), [[], []]).with_items(sources, 0)


def _loop_of_steps(bias: lf.Tensor, table: lf.Tensor) -> Any:
    """The scores of the next id depend on the source, the step and the last id."""

    def body(state: Any) -> Any:
        bias, ids, scores = state
        totals = ops.log_softmax(ops.gather(table, ids[-1]).values + bias) + scores[-1][:, None]
        *found, parents = ops.beam_step(ids[-1], scores[-1], totals, beam_size=3, end_id=_END)
        bias = ops.gather(bias, parents).values * 0.75
        return bias, ids.append(found[0]), scores.append(found[1])

    start = ops.TensorArray([ops.zeros_like(bias[:, 0]).astype("int64")])
    first = bias.values, start, ops.TensorArray([ops.zeros_like(bias[:, 0])])
    _, ids, scores = ops.while_loop(lambda state: state[1].length < 6, body, first)
    return ops.beam_backtrace(ids, scores, end_id=_END)


def _listed_steps(bias: Packed, table: Array) -> list[Packed]:
    def search(row: Array) -> list[Hypothesis]:
        return _search(
            lambda ids: log_softmax(table[ids[-1]] + row * 0.75 ** (len(ids) - 1)), 0, 3, 5
        )

    found = list(map(search, bias.rows))
    return [
        _nested([[each[at] for each in beam] for beam in found], dtype)
        for at, dtype in enumerate((np.int64, float))
    ]


def _results(found: list[list[Hypothesis]], penalty: float = 0.0) -> list[Packed]:
    ranked = [
        sorted(
            ((scores[-1] / (len(ids) - 1) ** penalty, ids[1:]) for ids, scores in beam),
            reverse=True,
        )
        for beam in found
    ]
    ids = [[[each for each in ids if each != _END] for _, ids in beam] for beam in ranked]
    scores = np.array([score for beam in ranked for score, _ in beam], float)
    return [_nested(ids, np.int64), Packed(scores, [list(map(len, ranked))])]


def _recurrent_search(hidden: Any, memory: Any, table: Any, weight: Any) -> Any:
    def step(hidden: Any, ids: Any, memory: Any) -> Any:
        hidden = ops.tanh(hidden + ops.embedding(ids, table) + ops.sequence_pool(memory, "sum"))
        return hidden, ops.log_softmax(hidden @ weight)

    return ops.beam_search(
        step, hidden, start_id=0, end_id=_END, beam_size=3, max_length=5, context=memory
    )


def _listed_recurrent_search(hidden: Array, memory: Packed, table: Array, weight: Array) -> Any:
    def search(first: Array, rows: Array) -> list[Hypothesis]:
        def log_probs(ids: list[int]) -> Array:
            state = first
            for each in ids:
                state = np.tanh(state + table[each] + rows.sum(0))
            return log_softmax(state @ weight)

        return _search(log_probs, 0, 3, 5)

    return _results(list(map(search, hidden, memory.sequences())))


def _search_without_repeats(seen: Any, starts: Any, table: Any) -> Any:
    """The state is a sequence that grows, and an id in it is ruled out, unless it is the end."""

    def step(seen: Any, ids: Any) -> Any:
        last = lf.tensor(ids, lengths=ops.ones_like(ids))
        seen = ops.sequence_concat([seen, last])
        is_used = (ops.sequence_pool(ops.one_hot(seen, 4), "sum") > 0) & (ops.arange(4) != _END)
        return seen, ops.where(is_used, -np.inf, ops.embedding(ids, table))

    return ops.beam_search(
        step, seen, start_id=starts, end_id=_END, beam_size=4, max_length=9, length_penalty=0.7
    )


def _listed_search_without_repeats(seen: Packed, starts: Array, table: Array) -> Any:
    def search(before: list[int], start: int) -> list[Hypothesis]:
        def log_probs(ids: list[int]) -> Array:
            is_used = [each != _END and each in (*before, *ids) for each in range(4)]
            return np.where(is_used, -np.inf, table[ids[-1]])

        return _search(log_probs, start, 4, 9)

    return _results(list(map(search, seen.items(), starts)), 0.7)


def _one_row_each(draw: Draw, width: int) -> Packed:
    return Packed(draw.floats(draw.count(), width), [[1] * draw.count()] * 2)


_ZEROS, _SCORES = np.zeros(3, np.int64), np.ones((3, 4), np.float32)
_START = Packed(_ZEROS, [[1, 1, 1], [1, 1, 1]])

CASES = [
    _step_case(
        "beam_step", lambda d: (d.ids(0, 3, depth=2), d.floats(d.rows), d.floats(d.rows, 19)), 3
    ),
    _step_case(
        "beam_step/given_ids_and_a_wide_beam",
        lambda d: (
            *(d.ids(0, 2, 1, depth=2, dtype="int32"), d.floats(d.rows, 1), d.floats(d.rows, 2)),
            d.integers(0, 9, d.rows, 2),
        ),
        7,
    ),
    _step_case(
        "beam_step/ties_and_sources_that_end",
        lambda d: (d.ids(0, 2, depth=2), d.floats(d.rows).round() + 2, d.floats(d.rows, 9).round()),
        2,
        gradient=False,
    ),
    Case(
        "beam_backtrace",
        lambda d: (_one_row_each(d, 4), d.floats(4, 4)),
        _loop_of_steps,
        _listed_steps,
        gradient=False,
        batches=(MIXED, NO_SEQUENCES),
    ),
    Case(
        "beam_search",
        lambda d: (d.floats(d.count(), 3), d.sequences(3), d.floats(5, 3), d.floats(3, 5)),
        _recurrent_search,
        _listed_recurrent_search,
        gradient=False,
    ),
    Case(
        "beam_search/growing_state_and_ruled_out_ids",
        lambda d: (d.ids(0, 3), d.integers(0, 4, d.count()), d.floats(4, 4)),
        _search_without_repeats,
        _listed_search_without_repeats,
        gradient=False,
    ),
    ErrorCase(
        "beam_step/one_lod_level",
        (Packed(_ZEROS, [[3]]), _SCORES),
        lambda ids, x: ops.beam_step(ids, x[:, 0], x, beam_size=2, end_id=1),
        LoDError,
        "has a LoD of 1 level, LoD([[0, 3]]), but a beam search needs 2 levels ... "
        "That LoD was made at ... [[0, 1, ..., n], [0, 1, ..., n]]",
    ),
    ErrorCase(
        "beam_step/no_lod",
        (_ZEROS, _SCORES),
        lambda ids, x: ops.beam_step(ids, x[:, 0], x, beam_size=2, end_id=1),
        LoDError,
        "has no LoD, but a beam search needs 2 levels",
    ),
    ErrorCase(
        "beam_step/scores_of_other_prefixes",
        (_START, _SCORES),
        lambda ids, x: ops.beam_step(ids, x[:, 0], x[:2], beam_size=2, end_id=1),
        ShapeError,
        "has the shape (2, 4), but the LoD has 3 prefixes.",
    ),
    ErrorCase(
        "beam_backtrace/steps_out_of_order",
        (_START, Packed(_ZEROS, [[2, 0, 1], [1, 1, 1]])),
        lambda a, b: ops.beam_backtrace([a, b], [a * 1.0, b * 1.0], end_id=1),
        LoDError,
        "step 1 does not continue step 0: its sources had [2, 0, 1] prefixes, not [1, 1, 1].",
    ),
    ErrorCase(
        "beam_search/state_not_per_prefix",
        (_SCORES,),
        lambda x: ops.beam_search(
            lambda state, ids: (x, state), x, start_id=0, end_id=1, beam_size=2, max_length=3
        ),
        ShapeError,
        "the step's state holds a tensor of 3 rows, but there are 6 prefixes.",
    ),
    ErrorCase(
        "beam_search/end_id_never_scored",
        (_SCORES,),
        lambda x: ops.beam_search(
            lambda state, ids: (state, state), x, start_id=0, end_id=4, beam_size=2, max_length=3
        ),
        ArgumentError,
        "beam_search: end_id is 4, but the step scores only 4 ids.",
    ),
]
