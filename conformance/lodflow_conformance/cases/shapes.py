"""Ops that make tensors or rearrange their dense axes, and matrix products."""

from __future__ import annotations

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow_conformance.packed import Packed, dropping_lod, keeping_lod
from lodflow_conformance.records import Case


def _one_after_another(*parts: Packed) -> Packed:
    return parts[0].with_items([item for part in parts for item in part.items(0)], 0)


CASES = [
    Case(
        "full",
        lambda d: (d.sequences(5), d.floats()),
        lambda x, value: (ops.full(x.shape, value), ops.full(3, 7), ops.full((), 1, "uint8")),
        lambda x, value: (np.full(x.rows.shape, value), np.full(3, 7), np.uint8(1)),
    ),
    Case(
        "tensor/from_sizes",
        lambda d: d.ids(0, 3),
        lambda x: (lf.tensor(x.shape[0]), ops.stack([x.shape[0], x.lod.count()])),
        lambda x: (np.int64(len(x.rows)), np.array([len(x.rows), len(x.items())])),
    ),
    Case(
        "tensor/from_tensors",
        lambda d: (d.floats(d.rows, 5), d.floats(d.count(), 5)),
        lambda a, b: lf.tensor([a, [], b]),
        lambda a, b: Packed(np.concatenate([a, b]), [[len(a), 0, len(b)]]),
    ),
    Case(
        "zeros",
        lambda d: d.ids(0, 3),
        lambda x: (ops.zeros((x.lod.count(), 5)), ops.zeros([2, 0], "int32")),
        lambda x: (np.zeros((len(x.items()), 5), "float32"), np.zeros((2, 0), "int32")),
    ),
    Case(
        "ones",
        lambda d: d.ids(0, 3),
        lambda x: (ops.ones(x.shape, "float64").sum(), ops.ones((2, x.lod.longest()), bool)),
        lambda x: (np.float64(len(x.rows)), np.ones((2, max(x.lengths[0], default=0)), bool)),
    ),
    Case(
        "zeros_like",
        lambda d: d.sequences(5, depth=2),
        ops.zeros_like,
        keeping_lod(np.zeros_like),
        gradient=False,
    ),
    Case("ones_like", lambda d: d.ids(0, 3), ops.ones_like, keeping_lod(np.ones_like)),
    Case(
        "arange",
        lambda d: d.ids(0, 3),
        lambda x: (
            ops.arange(x.shape[0]),
            ops.arange(2, x.shape[0], 3, "float32"),
            ops.arange(x.shape[0], -2, -2),
            ops.arange(x.sum()),
        ),
        dropping_lod(
            lambda x: (
                np.arange(len(x)),
                np.arange(2, len(x), 3, dtype="float32"),
                np.arange(len(x), -2, -2),
                np.arange(x.sum()),
            )
        ),
    ),
    Case(
        "reshape",
        lambda d: d.sequences(2, 5),
        lambda x: (ops.reshape(x, (-1, 10)), x.reshape(x.shape[0], 5, -1)),
        keeping_lod(lambda x: (x.reshape(len(x), 10), x.reshape(len(x), 5, 2))),
    ),
    Case(
        "reshape/across_rows",
        lambda d: d.sequences(2, 5),
        lambda x: (x.reshape(-1), x.reshape(-1, 5), x.reshape(2, -1), x.reshape(5, x.shape[0], 2)),
        dropping_lod(
            lambda x: [x.reshape(shape) for shape in (-1, (-1, 5), (2, -1), (5, len(x), 2))]
        ),
    ),
    Case(
        "reshape/rows_counted_on_another_tensor",
        lambda d: (d.sequences(2, 5), d.ids(0, 3)),
        lambda x, ids: (x.reshape(ids.shape[0], 10), ops.broadcast_to(x, (ids.shape[0], 2, 5))),
        keeping_lod(lambda x, ids: (x.reshape(len(ids), 10), x)),
    ),
    Case(
        "reshape/twice_the_rows",
        lambda d: d.sequences(2, 5),
        lambda x: x.reshape(2 * x.shape[0], 5),
        dropping_lod(lambda x: x.reshape(2 * len(x), 5)),
    ),
    Case(
        "unsqueeze",
        lambda d: d.sequences(5),
        lambda x: (ops.unsqueeze(x, 1), ops.unsqueeze(x, -1), ops.unsqueeze(x, 0)),
        lambda x: (x.with_rows(x.rows[:, None]), x.with_rows(x.rows[..., None]), x.rows[None]),
    ),
    Case(
        "squeeze",
        lambda d: (d.sequences(1, 5), d.floats(1, 5)),
        lambda x, row: (ops.squeeze(x, -2), ops.squeeze(row, 0)),
        lambda x, row: (x.with_rows(x.rows[:, 0]), row[0]),
    ),
    Case(
        "transpose",
        lambda d: d.sequences(2, 5),
        lambda x: (ops.transpose(x, (0, 2, 1)), x.transpose([1, -1, 0]), x.T),
        lambda x: (x.with_rows(x.rows.transpose(0, 2, 1)), x.rows.transpose(1, 2, 0), x.rows.T),
    ),
    Case(
        "broadcast_to",
        lambda d: (d.sequences(1), d.floats(1, 5)),
        lambda x, row: (
            ops.broadcast_to(x, (x.shape[0], 5)),
            ops.broadcast_to(x, (2, x.shape[0], 3)),
            ops.broadcast_to(row, (x.shape[0], 5)),
        ),
        lambda x, row: (
            x.with_rows(np.tile(x.rows, (1, 5))),
            np.tile(x.rows, (2, 1, 3)),
            np.tile(row, (len(x.rows), 1)),
        ),
    ),
    Case(
        "concat",
        lambda d: (d.sequences(5, depth=2), d.sequences(5, depth=2, other=True)),
        lambda a, b: ops.concat([a, b, a]),
        lambda a, b: _one_after_another(a, b, a),
    ),
    Case(
        "concat/features",
        lambda d: (d.floats(d.rows, 2), d.sequences(5), d.sequences(0)),
        lambda *xs: ops.concat(xs, axis=-1),
        keeping_lod(lambda *xs: np.concatenate(xs, 1)),
    ),
    Case(
        "concat/dense_integers",
        lambda d: (d.integers(0, 2**62, d.rows), d.integers(0, 9, d.count(), dtype="int32")),
        lambda a, b: ops.concat([a, [7, 8], b]),
        lambda a, b: np.concatenate([a, [7, 8], b]),
    ),
    Case(
        "stack",
        lambda d: (d.sequences(5), d.sequences(5)),
        lambda a, b: (ops.stack([a, b], 1), ops.stack([a, b])),
        lambda a, b: (a.with_rows(np.stack([a.rows, b.rows], 1)), np.stack([a.rows, b.rows])),
    ),
    Case(
        "split",
        lambda d: d.sequences(6),
        lambda x: (ops.split(x, 3), ops.split(x, [1, 0, 5])),
        keeping_lod(lambda x: (*np.split(x, 3, 1), *np.split(x, [1, 1], 1))),
    ),
    Case(
        "split/rows",
        lambda d: d.floats(2 * d.rows + 2, 5),
        lambda x: (ops.split(x, 2, axis=0), ops.split(x, [1, x.shape[0] - 1], axis=0)),
        lambda x: (np.split(x, 2), np.split(x, [1])),
    ),
    Case(
        "with_lod",
        lambda d: (d.floats(d.rows, 5), d.ids(0, 3, depth=2)),
        lambda x, like: (ops.with_lod(x, like.lod), ops.with_lod(like, None), like.values),
        lambda x, like: (like.with_rows(x), like.rows, like.rows),
    ),
    Case(
        "matmul", lambda d: (d.sequences(19), d.floats(19, 7)), ops.matmul, keeping_lod(np.matmul)
    ),
    Case(
        "matmul/batched",
        lambda d: (d.sequences(2, 5), d.floats(d.rows, 5, 3), d.floats(1, 5, 3), d.floats(5, 3)),
        lambda a, *others: [a @ b for b in others],
        keeping_lod(lambda a, *others: [a @ b for b in others]),
    ),
    Case(
        "matmul/vectors",
        lambda d: (d.sequences(5), d.floats(5), d.floats(d.rows)),
        lambda x, v, w: (x @ v, w @ x, v @ v),
        lambda x, v, w: (x.with_rows(x.rows @ v), w @ x.rows, v @ v),
    ),
    Case(
        "matmul/over_rows",
        lambda d: d.sequences(5),
        lambda x: ((x + 1).T @ (x + 2), x.values @ x.T),
        dropping_lod(lambda x: ((x + 1).T @ (x + 2), x @ x.T)),
    ),
    Case(
        "linear",
        lambda d: (d.sequences(19), d.floats(19, 7), d.floats(7)),
        ops.linear,
        keeping_lod(lambda x, weight, bias: x @ weight + bias),
    ),
    Case(
        "linear/other_ranks",
        lambda d: (d.sequences(2, 5), d.floats(5), d.floats(5, 3)),
        lambda x, v, weight: (ops.linear(x, weight), ops.linear(v, weight)),
        lambda x, v, weight: (x.with_rows(x.rows @ weight), v @ weight),
    ),
    Case(
        "linear/then_activation",
        lambda d: (d.sequences(19), d.floats(19, 7, scale=0.3), d.floats(7)),
        lambda *xs: (ops.relu(ops.linear(*xs)), ops.tanh(ops.linear(*xs))),
        keeping_lod(lambda x, w, b: (np.maximum(x @ w + b, 0), np.tanh(x @ w + b))),
    ),
]
