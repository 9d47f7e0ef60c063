"""What pretrained decoders are built from: RMS norms, rotary positions, tanh GELU and sampling."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lodflow import ops
from lodflow.errors import ArgumentError, ShapeError
from lodflow_conformance import generator
from lodflow_conformance.packed import Array, Packed, keeping_lod
from lodflow_conformance.records import Case, ErrorCase


def _rms_norm(x: Array, weight: Any = 1, epsilon: float = 1e-6) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


def _normalize(x: Array, axis: int = -1, epsilon: float = 1e-12) -> Array:
    return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), epsilon)


def _gelu_tanh(x: Array) -> Array:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _rotary(x: Array, positions: Array, frequencies: Array, interleaved: bool = False) -> Array:
    result, pairs = x.copy(), len(frequencies)
    for head in range(0, x.shape[1], 2 * pairs):
        for at, frequency in enumerate(frequencies):
            i, j = (
                (head + 2 * at, head + 2 * at + 1)
                if interleaved
                else (head + at, head + at + pairs)
            )
            turned = (x[:, i] + 1j * x[:, j]) * np.exp(1j * positions * frequency)
            result[:, i], result[:, j] = turned.real, turned.imag
    return result


def _draw(
    row: Array, point: float, temperature: float = 1, top_k: Any = None, top_p: float = 1
) -> int:
    ranked = sorted(range(len(row)), key=lambda at: -row[at])
    if temperature == 0:
        return ranked[0]
    weights = np.exp((row - row.max()) / temperature)
    ranked = [at for at in ranked if row[at] >= row[ranked[:top_k][-1]]]
    total = weights[ranked].sum()
    while len(ranked) > 1 and top_p < 1 and weights[ranked[:-1]].sum() >= top_p * total:
        ranked.pop()
    kept = sorted(ranked)
    ends = np.cumsum(weights[kept])
    return kept[np.searchsorted(ends, point * ends[-1], "right")]


def _sample(logits: Packed, points: Array, **options: Any) -> Packed:
    ids = [_draw(*pair, **options) for pair in zip(logits.rows, points, strict=True)]
    return logits.with_rows(np.array(ids, np.int64))


_FILTERS: list[dict[str, Any]] = [
    {"temperature": 0.7, "top_k": 9, "top_p": 0.83},
    {"top_k": 3},
    {"top_p": 0.61},
    {"temperature": 0},
    {"temperature": 3, "top_k": 500},
]


def _with_ties_and_gaps(x: Packed) -> Packed:
    rows = np.round(x.rows)
    rows[:, ::3] = -np.inf
    return x.with_rows(rows)


def _sample_error(name: str, row: list[float], point: float, message: str) -> ErrorCase:
    return ErrorCase(
        f"sample/{name}",
        (np.array([[0, 1, 2], row], np.float32), np.array([0.5, point], np.float32)),
        lambda logits, points: ops.sample(logits, top_k=2, top_p=0.9, uniform=points),
        ArgumentError,
        message,
    )


CASES = [
    Case(
        "rms_norm",
        lambda d: (d.sequences(67), d.floats(67)),
        ops.rms_norm,
        keeping_lod(_rms_norm),
    ),
    Case(
        "rms_norm/without_weight",
        lambda d: d.sequences(2, 5),
        lambda x: ops.rms_norm(x, epsilon=0.1),
        keeping_lod(lambda x: _rms_norm(x, epsilon=0.1)),
    ),
    Case(
        "normalize",
        lambda d: d.sequences(3, 5),
        lambda x: (ops.normalize(x), ops.normalize(x, 1, epsilon=1.5)),
        lambda x: (x.with_rows(_normalize(x.rows)), x.with_rows(_normalize(x.rows, 1, 1.5))),
    ),
    Case(
        "normalize/zero_vector",
        lambda d: np.array([[0.0, 0], [3, 4]]),
        lambda x: ops.normalize(x, epsilon=0.5),
        lambda x: _normalize(x, epsilon=0.5),
    ),
    Case(
        "gelu_tanh",
        lambda d: d.sequences(19, scale=3),
        lambda x: ops.gelu(x, approximate="tanh"),
        keeping_lod(_gelu_tanh),
    ),
    Case(
        "gelu_tanh/extreme",
        lambda d: np.array([-1000.0, -30, 0, 30, 1000]),
        lambda x: ops.gelu(x, approximate="tanh"),
        _gelu_tanh,
    ),
    Case(
        "rotary",
        lambda d: (d.sequences(3 * 38), d.ids(0, 9), d.floats(19, scale=0.3)),
        ops.rotary,
        keeping_lod(_rotary),
    ),
    Case(
        "rotary/interleaved_slice",
        lambda d: (d.sequences(81), d.ids(-4, 9, dtype="int32"), d.floats(19, scale=0.3)),
        lambda x, *rest: ops.rotary(ops.split(x, [5, 76])[1], *rest, interleaved=True),
        keeping_lod(lambda x, at, rates: _rotary(x[:, 5:], at, rates, interleaved=True)),
    ),
    ErrorCase(
        "rotary/heads_of_another_width",
        (np.ones((2, 10), np.float32), np.arange(2), np.ones(2, np.float32)),
        lambda *inputs: ops.rotary(*inputs),
        ShapeError,
        "rotary: ... whose rows are not heads of 4 elements.",
    ),
    Case(
        "sample",
        lambda d: d.sequences(67, scale=2),
        lambda x: ops.sample(x, **_FILTERS[0]),
        lambda x: _sample(x, generator.uniform(0, len(x.rows)), **_FILTERS[0]),
        gradient=False,
    ),
    Case(
        "sample/ties_and_own_numbers",
        lambda d: (_with_ties_and_gaps(d.sequences(37)), d.floats(d.rows, positive=True) % 1),
        lambda x, points: [ops.sample(x, uniform=points, **options) for options in _FILTERS],
        lambda x, points: [_sample(x, points, **options) for options in _FILTERS],
        gradient=False,
    ),
    _sample_error("nan", [5, 4, np.nan], 0.5, "sample: row 1 of ... holds NaN or +inf."),
    _sample_error("nothing_possible", [-np.inf] * 3, 0.5, "sample: row 1 of ... is all -inf."),
    _sample_error("uniform_of_one", [0, 0, 0], 1, "sample: uniform[1] is not in [0, 1)."),
]
