"""Ops on the 8-bit weights that `lodflow.quantize` makes."""

from __future__ import annotations

from typing import Any

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow_conformance.packed import Array, keeping_lod
from lodflow_conformance.records import Case
from lodflow_ops.quantized import Quantized, rounded

_INPUTS, _OUTPUTS = 37, 21
# Whole multiples of each column's largest / 127, so that rounding leaves them as they are.
_WHOLE = np.random.default_rng(0).integers(-127, 128, (_INPUTS, _OUTPUTS))
_WHOLE[np.arange(_OUTPUTS), np.arange(_OUTPUTS)] = 127
_MATRIX = _WHOLE * np.arange(1, _OUTPUTS + 1) / 4096


def _weight(like: Any, is_table: bool = False) -> Quantized:
    values, scale = rounded(_MATRIX)
    shape = _MATRIX.T.shape if is_table else _MATRIX.shape
    return Quantized(lf.tensor(values), lf.tensor(scale, like.dtype), shape, is_table)


def _product(x: Array) -> Array:
    result = np.zeros((len(x), _OUTPUTS))
    for row, out in zip(x, result, strict=True):
        peak = np.abs(row).max()
        step = peak / (4 * np.floor(4 * peak / np.abs(row).mean() + 0.5))
        out[:] = np.floor(row / step + 0.5) * step @ _MATRIX
    return result


def _with_outliers(x: Any) -> Any:
    return x.with_rows((x.rows**3).astype(np.float32).astype(float))


CASES = [
    Case(
        "quantized_linear",
        lambda d: (_with_outliers(d.sequences(_INPUTS)), d.floats(_OUTPUTS)),
        lambda x, bias: ops.linear(x, _weight(x), bias),
        keeping_lod(lambda x, bias: _product(x) + bias),
        gradient=False,  # it is that of the product without rounding
    ),
    Case(
        "dequantize",
        lambda d: d.sequences(_INPUTS),
        lambda x: ops.matmul(x, _weight(x)),
        keeping_lod(lambda x: x @ _MATRIX),
    ),
    Case(
        "dequantize_columns",
        lambda d: (d.ids(0, _OUTPUTS), d.floats(_INPUTS)),
        lambda ids, shift: ops.embedding(ids, _weight(shift, True), padding_id=3) + shift,
        keeping_lod(lambda ids, shift: _MATRIX.T[ids] * (ids != 3)[:, None] + shift),
    ),
]
