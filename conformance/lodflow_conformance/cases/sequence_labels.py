"""Sequence labelling: the CRF, CTC and the edit distance."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lodflow import ops
from lodflow.errors import ArgumentError, IndexRangeError, LoDError, ShapeError
from lodflow_conformance.batches import Draw
from lodflow_conformance.cases.reductions import log_softmax
from lodflow_conformance.packed import Array, Packed
from lodflow_conformance.records import Case, ErrorCase

_add_logs = np.logaddexp.reduce


def _crf_loss(emissions: Packed, tags: Packed, moves: Array, start: Any = 0, end: Any = 0) -> Any:
    start, end, losses = np.zeros(len(moves)) + start, np.zeros(len(moves)) + end, []
    for rows, given in zip(emissions.sequences(), tags.sequences(), strict=True):
        if not len(rows):
            losses.append(0.0)
            continue
        path = given.reshape(-1)
        totals, score = start + rows[0], start[path[0]] + rows[0, path[0]]
        for row, before, tag in zip(rows[1:], path, path[1:], strict=False):
            totals = _add_logs(totals[:, None] + moves, 0) + row
            score += moves[before, tag] + row[tag]
        losses.append(_add_logs(totals + end) - score - end[path[-1]])
    return emissions.outside(-1, np.array(losses, float))


def _viterbi(emissions: Packed, moves: Array, start: Any = 0, end: Any = 0) -> Packed:
    tags: list[int] = []
    for rows in filter(len, emissions.sequences()):
        scores, paths = start + rows[0], [[tag] for tag in range(len(moves))]
        for row in rows[1:]:
            extended = scores[:, None] + moves
            paths = [[*paths[before], tag] for tag, before in enumerate(extended.argmax(0))]
            scores = extended.max(0) + row
        tags += paths[np.argmax(scores + end)]
    return emissions.with_rows(np.array(tags, np.int64))


def _crf_weights(draw: Draw, tags: int, scale: float = 1.0) -> list[Array]:
    return [draw.floats(*shape, scale=scale) for shape in ((tags, tags), (tags,), (tags,))]


def _forbidding(draw: Draw) -> list[Array]:
    """Weights of 4 tags. Nothing leads to tag 3, and tag 2 neither ends nor follows itself."""
    moves, start, end = _crf_weights(draw, 4)
    moves[:, 3] = moves[2, 2] = start[3] = end[2] = -np.inf
    return [moves, start, end]


def _whole(values: Any) -> Any:
    """Rounded, so that many paths tie exactly."""
    return values.with_rows(values.rows.round()) if isinstance(values, Packed) else values.round()


def _with_nan(x: Packed) -> Packed:
    return x.with_rows(np.where(np.arange(len(x.rows))[:, None] == 1, np.nan, x.rows))


def _crf_case(name: str, inputs: Any, **options: Any) -> Case:
    return Case(
        name, inputs, functools.partial(ops.crf_loss, reduction="none"), _crf_loss, **options
    )


def _ctc_loss(logits: Packed, labels: Packed, blank: int = 0, unfit: float = 0.0) -> Packed | Array:
    losses = []
    for frames, label in zip(logits.sequences(), labels.sequences(), strict=True):
        states = [blank, *(state for each in label.reshape(-1) for state in (each, blank))]
        scores = np.where(np.arange(len(states)) == 0, 0, -np.inf)
        for frame in map(log_softmax, frames):
            arriving = []
            for at, state in enumerate(states):
                reach = 2 if at > 1 and state != states[at - 2] else 1
                arriving.append(_add_logs(scores[max(at - reach, 0) : at + 1]))
            scores = np.array(arriving) + frame[states]
        loss = -_add_logs(scores[-2:])
        losses.append(unfit if loss == np.inf else loss)
    return logits.outside(-1, np.array(losses, float))


def _labels(draw: Draw, low: int, high: int, *row_shape: int, **options: Any) -> Packed:
    """Labels about half as long as their sequences of frames."""
    lengths = [(length + 1) // 2 for length in draw.lengths()[0]]
    return Packed(draw.integers(low, high, sum(lengths), *row_shape, **options), [lengths])


def _other_ids(draw: Draw, low: int, high: int, depth: int = 1) -> Packed:
    lengths = draw.lengths(depth, other=True)
    return Packed(draw.integers(low, high, sum(lengths[-1])), lengths)


def _ctc_case(
    name: str, inputs: Any, blank: int = 0, too_short: str = "error", **rest: Any
) -> Case:
    return Case(
        name,
        inputs,
        lambda *xs: ops.ctc_loss(*xs, blank=blank, reduction="none", too_short=too_short),
        lambda x, labels: _ctc_loss(x, labels, blank, np.inf if too_short == "inf" else 0),
        **rest,
    )


def _greedy(scores: Packed, blank: int = 0) -> Packed:
    best = scores.with_rows(scores.rows.argmax(1))
    return best.with_items(
        [
            [each for at, each in enumerate(ids) if each != blank and ids[at - 1 : at] != [each]]
            for ids in best.items()
        ]
    )


def _edit_distance(first: Packed, second: Packed) -> Packed | Array:
    @functools.cache
    def distance(a: tuple[int, ...], b: tuple[int, ...]) -> int:
        if not a or not b:
            return len(a) + len(b)
        changed = distance(a[1:], b[1:]) + (a[0] != b[0])
        return min(changed, distance(a[1:], b) + 1, distance(a, b[1:]) + 1)

    pairs = zip(first.sequences(), second.sequences(), strict=True)
    found = [distance(tuple(a.reshape(-1)), tuple(b.reshape(-1))) for a, b in pairs]
    return first.outside(-1, np.array(found, np.int64))


_SCORES = Packed(np.ones((5, 3), np.float32), [[3, 0, 2]])
_MOVES = np.ones((3, 3), np.float32)


def _ids(*sequences: list[int]) -> Packed:
    rows = np.array([each for ids in sequences for each in ids], np.int64)
    return Packed(rows, [list(map(len, sequences))])


CASES = [
    _crf_case("crf_loss", lambda d: (d.sequences(7), d.ids(0, 7), *_crf_weights(d, 7))),
    _crf_case(
        "crf_loss/many_tags",
        lambda d: (d.sequences(67, scale=3), d.ids(0, 67), *_crf_weights(d, 67)),
    ),
    _crf_case(
        "crf_loss/nested_without_start_or_end",
        lambda d: (d.sequences(3, depth=2), d.ids(0, 3, 1, depth=2, dtype="int32"), d.floats(3, 3)),
    ),
    _crf_case(
        "crf_loss/forbidden_transitions", lambda d: (d.sequences(4), d.ids(0, 2), *_forbidding(d))
    ),
    _crf_case(
        "crf_loss/scores_beyond_exp",
        lambda d: (d.sequences(5, scale=400), d.ids(0, 5), *_crf_weights(d, 5, 400)),
        slack=20,
    ),
    _crf_case(
        "crf_loss/nan_stays_in_its_sequence",
        lambda d: (_with_nan(d.sequences(5)), d.ids(0, 5), d.floats(5, 5)),
        gradient=False,
    ),
    Case(
        "crf_loss/mean_and_sum",
        lambda d: (d.sequences(2), d.ids(0, 2), d.floats(2, 2)),
        lambda *xs: [ops.crf_loss(*xs), ops.crf_loss(*xs, reduction="sum")],
        lambda *xs: [np.sum(_crf_loss(*xs)) / max(len(xs[0].items()), 1), np.sum(_crf_loss(*xs))],
    ),
    Case("crf_decode", lambda d: (d.sequences(7), *_crf_weights(d, 7)), ops.crf_decode, _viterbi),
    Case(
        "crf_decode/many_tags",
        lambda d: (d.sequences(67, depth=2), *_crf_weights(d, 67)),
        ops.crf_decode,
        _viterbi,
    ),
    Case(
        "crf_decode/ties",
        lambda d: (_whole(d.sequences(37, scale=0.4)), _whole(d.floats(37, 37, scale=0.4))),
        ops.crf_decode,
        _viterbi,
    ),
    Case(
        "crf_decode/forbidden_transitions",
        lambda d: (d.sequences(4), *_forbidding(d)),
        ops.crf_decode,
        _viterbi,
    ),
    _ctc_case("ctc_loss", lambda d: (d.sequences(4), _labels(d, 1, 4))),
    _ctc_case(
        "ctc_loss/one_id_repeated",
        lambda d: (d.sequences(2, depth=2), _labels(d, 0, 1, 1, dtype="int32")),
        blank=1,
    ),
    _ctc_case(
        "ctc_loss/empty_and_unfitting_labels",
        lambda d: (d.sequences(67, scale=3), _other_ids(d, 0, 66)),
        blank=66,
        too_short="zero",
    ),
    _ctc_case(
        "ctc_loss/unfitting_labels_give_inf",
        lambda d: (d.sequences(3), _other_ids(d, 1, 3)),
        too_short="inf",
        gradient=False,
    ),
    _ctc_case(
        "ctc_loss/long_and_sharp",
        lambda d: (
            Packed(d.floats(130, 5, scale=30), [[90, 40]]),
            Packed(d.integers(1, 5, 41), [[38, 3]]),
        ),
        slack=20,
    ),
    _ctc_case(
        "ctc_loss/masked_class",
        lambda d: (
            Packed(d.floats(d.rows, 4) - [0, 0, 0, np.inf], d.lengths()),
            _labels(d, 1, 3),
        ),
    ),
    _ctc_case(
        "ctc_loss/nan_stays_in_its_sequence",
        lambda d: (_with_nan(d.sequences(4)), _labels(d, 1, 4)),
        gradient=False,
    ),
    Case("ctc_greedy_decode", lambda d: d.sequences(3), ops.ctc_greedy_decode, _greedy),
    Case(
        "ctc_greedy_decode/nested_with_last_blank",
        lambda d: d.sequences(2, depth=2),
        lambda x: ops.ctc_greedy_decode(x, blank=1),
        lambda x: _greedy(x, blank=1),
    ),
    Case(
        "edit_distance",
        lambda d: (d.ids(0, 3), _other_ids(d, 0, 3)),
        ops.edit_distance,
        _edit_distance,
    ),
    Case(
        "edit_distance/nested",
        lambda d: (d.ids(-2, 2, 1, depth=2, dtype="int32"), _other_ids(d, -2, 2, depth=2)),
        ops.edit_distance,
        _edit_distance,
    ),
    ErrorCase(
        "crf_loss/tag_too_large",
        (_SCORES, _ids([0, 1, 2], [], [3, 0]), _MOVES),
        lambda *xs: ops.crf_loss(*xs),
        IndexRangeError,
        "crf_loss: tag 3 is outside the 3 tags of the CRF. ... (sequence 2, position 0)",
    ),
    ErrorCase(
        "crf_loss/tags_of_other_sequences",
        (_SCORES, _ids([0, 1], [2], [1, 0]), _MOVES),
        lambda *xs: ops.crf_loss(*xs),
        LoDError,
        "crf_loss: the inputs' LoDs differ: sequence 0 has length 3 in one and 2 in the other",
    ),
    ErrorCase(
        "crf_decode/transitions_of_other_tags",
        (_SCORES, np.ones((5, 3), np.float32)),
        lambda *xs: ops.crf_decode(*xs),
        ShapeError,
        "crf_decode: ... has the shape ... and the transitions (5, 3)",
    ),
    ErrorCase(
        "ctc_loss/label_too_large",
        (_SCORES, _ids([1], [], [3])),
        lambda *xs: ops.ctc_loss(*xs),
        IndexRangeError,
        "ctc_loss: label 3 is outside the 3 classes of the logits. ... (sequence 2, position 0)",
    ),
    ErrorCase(
        "ctc_loss/label_is_the_blank",
        (_SCORES, _ids([1, 0], [], [2])),
        lambda *xs: ops.ctc_loss(*xs),
        IndexRangeError,
        "ctc_loss: a label is 0, which stands for the blank. ... (sequence 0, position 1)",
    ),
    ErrorCase(
        "ctc_loss/too_few_frames",
        (_SCORES, _ids([1], [], [2, 2])),
        lambda *xs: ops.ctc_loss(*xs),
        LoDError,
        "ctc_loss: sequence 2 of ... is 1 frame too short for its label.",
    ),
    ErrorCase(
        "ctc_loss/too_few_labels",
        (_SCORES, _ids([1], [2])),
        lambda *xs: ops.ctc_loss(*xs),
        LoDError,
        "ctc_loss: the logits have 3 sequences, but the labels have 2.",
    ),
    ErrorCase(
        "ctc_greedy_decode/no_class_for_the_blank",
        (_SCORES,),
        lambda x: ops.ctc_greedy_decode(x, blank=3),
        ArgumentError,
        "ctc_greedy_decode: blank is 3, but ... has 3 classes.",
    ),
]
