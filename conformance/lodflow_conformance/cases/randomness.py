"""Random ops. Every backend draws the very same numbers."""

from __future__ import annotations

import numpy as np

from lodflow import ops
from lodflow_conformance.generator import dropout, uniform
from lodflow_conformance.packed import Array, dropping_lod, keeping_lod
from lodflow_conformance.records import Case


def _normal(counter: int, *shape: int) -> Array:
    radius = np.sqrt(-2 * np.log(1 - uniform(counter, *shape)))
    return radius * np.cos(2 * np.pi * uniform(counter + 1, *shape))


CASES = [
    Case(
        "random_uniform",
        lambda d: d.ids(0, 3),
        lambda x: [ops.random_uniform(shape) for shape in ((x.shape[0], 5), (2, x.shape[0]), ())],
        dropping_lod(
            lambda x: [
                uniform(counter, *shape).astype(np.float32)
                for counter, shape in enumerate(((len(x), 5), (2, len(x)), ()))
            ]
        ),
        exact=True,
    ),
    Case(
        "random_uniform/bounds",
        lambda d: d.floats(5),
        lambda low: ops.random_uniform((3, 5), low, 4, low.dtype),
        lambda low: low + (4 - low) * uniform(0, 3, 5),
    ),
    Case(
        "random_normal",
        lambda d: d.sequences(5),
        lambda x: (ops.random_normal(x.shape, x, 2, x.dtype), ops.random_normal(7)),
        lambda x: (
            x.with_rows(x.rows + 2 * _normal(0, *x.rows.shape)),
            _normal(2, 7).astype(np.float32),
        ),
        gradient=False,
    ),
    Case(
        "dropout",
        lambda d: d.sequences(19),
        lambda x: (ops.dropout(x, 0.25), ops.dropout(x)),
        keeping_lod(lambda x: (dropout(0, x, 0.25), dropout(1, x, 0.5))),
    ),
    Case(
        "dropout/all_or_nothing",
        lambda d: d.sequences(5),
        lambda x: (ops.dropout(x, 0), ops.dropout(x, training=False), ops.dropout(x, 1)),
        keeping_lod(lambda x: (x, x, np.zeros_like(x))),
    ),
    Case(
        "dropout/rows_on_a_later_axis",
        lambda d: d.sequences(5),
        lambda x: ops.dropout(x.T),
        dropping_lod(lambda x: dropout(0, x.T, 0.5)),
    ),
]
