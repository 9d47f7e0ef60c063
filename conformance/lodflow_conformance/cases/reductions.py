"""Reductions, sorting, softmax and normalisation along dense axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lodflow import ops
from lodflow_conformance.batches import EVERY_BATCH, WITH_ROWS, Draw
from lodflow_conformance.packed import Array, Packed, dropping_lod, keeping_lod
from lodflow_conformance.records import Case


def _logsumexp(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return np.log(np.sum(np.exp(x), axis, keepdims=keepdims))


def _mean(x: Array, axis: Any = None, keepdims: bool = False) -> Array:
    return np.mean(x, axis, keepdims=keepdims) if x.size else np.sum(x, axis, keepdims=keepdims)


def log_softmax(x: Array, axis: int = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - _logsumexp(shifted, axis, keepdims=True)


def softmax(x: Array, axis: int = -1) -> Array:
    return np.exp(log_softmax(x, axis))


def _layer_norm(x: Array, weight: Any = 1, bias: Any = 0, epsilon: float = 1e-5) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + epsilon) * weight + bias


def _reduction(
    name: str, reference: Callable[..., Any], inputs: Callable[[Draw], Any], needs_rows: bool
) -> list[Case]:
    op, both = getattr(ops, name), -1 if name.startswith("arg") else (1, -1)
    return [
        # All its values lie on one side of 0, so that a padding row would show.
        Case(
            name,
            inputs,
            lambda x: (op(x), op(x, 0), op(x, keepdims=True)),
            dropping_lod(lambda x: (reference(x), reference(x, 0), reference(x, keepdims=True))),
            batches=WITH_ROWS if needs_rows else EVERY_BATCH,
        ),
        Case(
            f"{name}/within_rows",
            inputs,
            lambda x: (op(x, 1), op(x, both, keepdims=True)),
            keeping_lod(lambda x: (reference(x, 1), reference(x, both, keepdims=True))),
        ),
    ]


def _positive(draw: Draw) -> Packed:
    return draw.sequences(2, 5, positive=True)


def _negative(draw: Draw) -> Packed:
    return keeping_lod(np.negative)(_positive(draw))


def _top_k(x: Array) -> tuple[Array, Array]:
    indices = np.argsort(-x, kind="stable")[..., :3]
    return np.take_along_axis(x, indices, -1), indices


_WITH_NAN = np.array([[1, np.nan, 3, np.nan], [-np.inf, 2, np.inf, 2], [-np.inf] * 4])
_MASKED = np.array([[1e4, 1e4 - 1, -1e4], [0, -np.inf, 1], [1, np.nan, 2], [-900, -901, -902]])
_EXTREMES = ("max", "min", "argmax", "argmin")

CASES = [
    *_reduction("sum", np.sum, _positive, False),
    *_reduction("mean", _mean, _positive, False),
    *_reduction("max", np.max, _negative, True),
    *_reduction("min", np.min, _positive, True),
    *_reduction("argmax", np.argmax, _negative, True),
    *_reduction("argmin", np.argmin, _positive, True),
    *_reduction("logsumexp", _logsumexp, _negative, True),
    *_reduction("any", np.any, lambda d: d.truths(2, 5), False),
    *_reduction("all", np.all, lambda d: d.ids(0, 20, 2, 5), False),
    Case(
        "sum/integers",
        lambda d: (d.ids(2**55, 2**56), d.ids(200, 256, 5, dtype="uint8"), d.truths(5)),
        lambda wide, narrow, mask: (wide.sum(), narrow.sum(), mask.sum(0), narrow.mean()),
        dropping_lod(
            lambda wide, narrow, mask: (
                *(wide.sum(), narrow.sum(dtype=np.int64), mask.sum(0, np.int64)),
                np.float32(_mean(narrow)),
            )
        ),
    ),
    Case(
        "sum/after_nonzero_padding",
        lambda d: d.sequences(5, positive=True),
        lambda x: (ops.log(x).mean(0), (1 / x).sum(), ops.exp(x).mean()),
        dropping_lod(lambda x: (_mean(np.log(x), 0), (1 / x).sum(), _mean(np.exp(x)))),
    ),
    Case(
        "max/integer_ties",
        lambda d: (d.ids(-3, 0, 5, dtype="int32"), d.ids(0, 3, 5, dtype="uint8"), d.truths(5)),
        lambda *xs: [getattr(x, name)(0) for x in xs for name in _EXTREMES],
        dropping_lod(lambda *xs: [getattr(x, name)(0) for x in xs for name in _EXTREMES]),
        batches=WITH_ROWS,
    ),
    Case(
        "max/special_values",
        lambda d: _WITH_NAN,
        lambda x: [getattr(x, name)(1) for name in (*_EXTREMES, "sum")],
        lambda x: [getattr(x, name)(1) for name in (*_EXTREMES, "sum")],
        gradient=False,
    ),
    Case(
        "logsumexp/special_values",
        lambda d: (_WITH_NAN, _MASKED),
        lambda *xs: [ops.logsumexp(x, 1) for x in xs],
        lambda *xs: [np.logaddexp.reduce(x, 1) for x in xs],
        gradient=False,
    ),
    Case(
        "argsort",
        lambda d: d.ids(-3, 3, 5),
        lambda x: (ops.argsort(x), ops.argsort(x, descending=True)),
        keeping_lod(lambda x: (np.argsort(x, kind="stable"), np.argsort(-x, kind="stable"))),
    ),
    Case(
        "argsort/rows",
        lambda d: d.sequences(5),
        lambda x: (ops.argsort(x.values, 0), ops.argsort(x.values, 0, descending=True)),
        dropping_lod(lambda x: (np.argsort(x, 0), np.argsort(-x, 0))),
    ),
    Case(
        "argsort/special_values",
        lambda d: _WITH_NAN,
        lambda x: (ops.argsort(x), ops.argsort(x, 0, descending=True)),
        lambda x: (np.argsort(x, kind="stable"), np.argsort(-x, 0, kind="stable")),
    ),
    Case("top_k", lambda d: d.sequences(5), lambda x: ops.top_k(x, 3), keeping_lod(_top_k)),
    Case("top_k/ties", lambda d: d.ids(0, 3, 2, 5), lambda x: ops.top_k(x, 3), keeping_lod(_top_k)),
    Case(
        "top_k/long_rows_with_ties_and_special_values",
        lambda d: np.array([np.nan, -np.inf, np.inf, -0.0, 0, 1, 2])[
            d.integers(0, 7, d.rows, 67) % d.integers(1, 8, d.rows, 1)
        ],
        lambda x: ops.top_k(x, 3),
        _top_k,
        gradient=False,
    ),
    Case("top_k/vector", lambda d: d.floats(d.rows + 3), lambda x: ops.top_k(x, 3), _top_k),
    Case(
        "cumsum",
        lambda d: d.sequences(5),
        lambda x: [
            ops.with_lod(y, x.lod)
            for y in (ops.cumsum(x), ops.cumsum(x.values, 0), ops.cumsum(x.values + 1, 0, True))
        ],
        keeping_lod(lambda x: (x.cumsum(1), x.cumsum(0), (x + 1)[::-1].cumsum(0)[::-1])),
    ),
    Case(
        "cumsum/integers",
        lambda d: (d.ids(2**55, 2**56, 5), d.truths(5)),
        lambda x, mask: (ops.cumsum(x, reverse=True), ops.cumsum(mask)),
        keeping_lod(lambda x, mask: (x[:, ::-1].cumsum(1)[:, ::-1], mask.cumsum(1, np.int64))),
    ),
    Case("softmax", lambda d: d.sequences(67, scale=3), ops.softmax, keeping_lod(softmax)),
    Case("log_softmax", lambda d: d.sequences(67), ops.log_softmax, keeping_lod(log_softmax)),
    Case(
        "softmax/middle_axis",
        lambda d: d.sequences(2, 5),
        lambda x: (ops.softmax(x, 1), ops.log_softmax(x, axis=1)),
        keeping_lod(lambda x: (softmax(x, 1), log_softmax(x, 1))),
    ),
    Case(
        "softmax/across_rows",
        lambda d: d.floats(d.rows, 5),
        lambda x: (ops.softmax(x, 0), ops.log_softmax(x, 0), ops.softmax(x[:, 0])),
        lambda x: (softmax(x, 0), log_softmax(x, 0), softmax(x[:, 0])),
    ),
    Case(
        "softmax/special_values",
        lambda d: _MASKED,
        lambda x: (ops.softmax(x), ops.log_softmax(x)),
        lambda x: (softmax(x), log_softmax(x)),
        gradient=False,
    ),
    Case(
        "layer_norm",
        lambda d: (d.sequences(67), d.floats(67), d.floats(67)),
        ops.layer_norm,
        keeping_lod(_layer_norm),
    ),
    Case(
        "layer_norm/optional_arguments",
        lambda d: (d.sequences(2, 5), d.floats(5)),
        lambda x, v: (
            ops.layer_norm(x, epsilon=0.1),
            ops.layer_norm(x, v),
            ops.layer_norm(x, bias=v),
            ops.layer_norm(v),
        ),
        lambda x, v: (
            x.with_rows(_layer_norm(x.rows, epsilon=0.1)),
            x.with_rows(_layer_norm(x.rows, v)),
            x.with_rows(_layer_norm(x.rows, bias=v)),
            _layer_norm(v),
        ),
    ),
    Case(
        "layer_norm/special_values",
        lambda d: np.array([[1000, 1001, 1002, 1005], [3, 3, 3, 3], [1, np.nan, 2, 3]]),
        ops.layer_norm,
        _layer_norm,
        gradient=False,
    ),
]
