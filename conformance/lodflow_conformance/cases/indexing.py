"""Lookups by id, and Python's subscripts."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow import ops
from lodflow_conformance.batches import LARGER, MIXED, WITH_ROWS
from lodflow_conformance.packed import Packed, keeping_lod
from lodflow_conformance.records import Case

_DENSE_KEYS: dict[str, list[Any]] = {
    "ints": [0, -1, (1, 0, -2), (..., 3), (slice(None), -1)],
    "slices": [np.s_[1:], np.s_[:-2], np.s_[5:99], np.s_[3:1], np.s_[:, :1, 1:4]],
    "steps": [np.s_[::2], np.s_[::-1], np.s_[-2:0:-3], np.s_[..., 4::-2]],
    "new_axes": [None, np.s_[:, None], np.s_[..., None], np.s_[None, 0, ..., None, 1]],
    "lists": [[1, -1, 1], np.s_[:, [1, 1, 0]], np.s_[..., [[0, 1], [4, 4]]], np.s_[:, []]],
}


def _dense_subscripts(name: str, keys: list[Any]) -> Case:
    def subscripts(x: Any) -> list[Any]:
        return [x[key] for key in keys]

    return Case(f"getitem/{name}", lambda d: d.floats(d.rows + 2, 2, 5), subscripts, subscripts)


def _picked(x: Packed, key: Any) -> Packed:
    items = x.items(0)
    return x.with_items([items[at] for at in np.arange(len(items))[key]], 0)


def _one_sequence(x: Packed, index: int) -> Any:
    picked = _picked(x, [index])
    return Packed(picked.rows, picked.lengths[1:]) if picked.lengths[1:] else picked.rows


CASES = [
    Case(
        "embedding",
        lambda d: (d.ids(0, 7), d.floats(7, 19)),
        ops.embedding,
        keeping_lod(lambda ids, table: table[ids]),
    ),
    Case(
        "embedding/padding_id",
        lambda d: (d.ids(0, 3, 2, depth=2, dtype="int32"), d.ids(-1, 3, depth=2), d.floats(3, 5)),
        lambda ids, signed, table: (
            ops.embedding(ids, table, padding_id=1),
            ops.embedding(signed, table, padding_id=-1),
        ),
        keeping_lod(
            lambda ids, signed, table: (
                table[ids] * (ids != 1)[..., None],
                table[signed] * (signed != -1)[..., None],
            )
        ),
    ),
    Case(
        "embedding/table_used_densely_too",
        lambda d: (d.ids(0, 7, dtype="uint8"), d.floats(7, 5)),
        lambda ids, table: ops.embedding(ids, table) @ table.T,
        keeping_lod(lambda ids, table: table[ids] @ table.T),
    ),
    Case(
        "embedding/unused_rows_hold_nan",
        lambda d: (d.ids(1, 3), np.array([[np.nan], [1], [2], [np.inf]])),
        lambda ids, table: ops.embedding(ids, table, padding_id=2).sum(),
        lambda ids, table: np.float64(np.sum(ids.rows == 1) * table[1, 0]),
    ),
    Case(
        "gather",
        lambda d: (d.floats(d.count() + 3, 5), d.ids(-3, 3)),
        ops.gather,
        keeping_lod(lambda x, indices: x[indices]),
    ),
    Case(
        "gather/inner_axes",
        lambda d: (d.sequences(2, 5), d.integers(-2, 2, 3, 2), d.integers(0, 2)),
        lambda x, many, one: (
            ops.gather(x, many, 1),
            ops.gather(x, many, -1),
            ops.gather(x, one, 2),
        ),
        keeping_lod(lambda x, many, one: (x[:, many], x[:, :, many], x[:, :, one])),
    ),
    Case(
        "gather_along",
        lambda d: (d.sequences(2, 5), d.ids(-5, 5, 2, 3)),
        ops.gather_along,
        keeping_lod(lambda x, indices: np.take_along_axis(x, indices, -1)),
    ),
    Case(
        "one_hot",
        lambda d: d.ids(0, 5, depth=2),
        lambda ids: (ops.one_hot(ids, 5), ops.one_hot(ids, 6, "int32")),
        keeping_lod(lambda ids: (np.eye(5, dtype="float32")[ids], np.eye(6, dtype="int32")[ids])),
    ),
    Case(
        "getitem",
        lambda d: d.sequences(5, depth=2),
        lambda x: (x[1:], x[::-1], x[:, 1:3], x[:-1, 0]),
        lambda x: (
            _picked(x, np.s_[1:]),
            _picked(x, np.s_[::-1]),
            x.with_rows(x.rows[:, 1:3]),
            _picked(x.with_rows(x.rows[:, 0]), np.s_[:-1]),
        ),
    ),
    Case(
        "getitem/one_sequence",
        lambda d: (d.sequences(5), d.sequences(5, depth=3)),
        lambda x, deep: (x[0], x[-1], deep[-1], deep[0][0]),
        lambda x, deep: (
            *(_one_sequence(x, 0), _one_sequence(x, -1), _one_sequence(deep, -1)),
            _one_sequence(_one_sequence(deep, 0), 0),
        ),
        batches=WITH_ROWS,
    ),
    Case(
        "getitem/sequences_by_value",
        lambda d: (d.sequences(5), d.integers(-5, 5, 6), d.integers(0, 2, d.count(), dtype=bool)),
        lambda x, indices, mask: (x[indices], x[mask], x[[3, 3, 0]], x[indices[0]]),
        lambda x, indices, mask: (
            *(_picked(x, indices), _picked(x, mask), _picked(x, [3, 3, 0])),
            _one_sequence(x, indices[0]),
        ),
        batches=(MIXED, LARGER),
    ),
    Case(
        "getitem/dense_by_value",
        lambda d: (d.floats(d.rows, 5), d.truths().rows, d.integers(-5, 5, 3)),
        lambda x, mask, indices: (x[mask], x[:, indices], x[: mask.sum()], x[x.shape[0] // 2 :]),
        lambda x, mask, indices: (x[mask], x[:, indices], x[: mask.sum()], x[x.shape[0] // 2 :]),
    ),
    *(_dense_subscripts(name, keys) for name, keys in _DENSE_KEYS.items()),
]
