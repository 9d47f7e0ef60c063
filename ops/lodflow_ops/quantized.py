"""Matrices held as 8-bit integers, and the ops that use them.

A matrix [inputs, outputs] is `(values - ZERO) * scale`, with a `scale` [outputs]. `values` is uint8
[outputs / PANEL, inputs / GROUP, PANEL, GROUP], for sizes rounded up to multiples of PANEL. That is
the order in which processors' byte products read it, so no kernel needs a second copy.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.ir import Dim, compound
from lodflow_core.primitives import (
    abs,
    cast,
    floor,
    iota,
    max,
    maximum,
    multiply_matrices,
    narrow,
    reshaped,
    sum,
    take,
    transpose,
    unsqueeze,
    wide_decomposition,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view

PANEL, GROUP = 16, 4
ZERO, LARGEST = 128, 127
LEVELS_IN_MEAN = 16  # about this many steps make a row's mean magnitude
LEAST_PEAK = 1e-30  # smaller rows would make the levels' reciprocal overflow
_ROUNDED_AT_ONCE = 1 << 16  # elements, so that the temporaries stay in the cache


def values_shape(inputs: int, outputs: int) -> tuple[int, int, int, int]:
    """The shape of `values` for a matrix [inputs, outputs]."""
    return -(-outputs // PANEL), -(-inputs // PANEL) * (PANEL // GROUP), PANEL, GROUP


def rounded(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `values` and `scale` of `matrix` [inputs, outputs]. A column with inf or NaN is NaN."""
    (inputs, outputs), dtype = matrix.shape, np.promote_types(matrix.dtype, np.float32)
    values, scale = np.empty(values_shape(inputs, outputs), np.uint8), np.empty(outputs, dtype)
    groups, words = values.shape[1], values.view(np.int32)[..., 0]
    span = PANEL * (8 + _ROUNDED_AT_ONCE // (PANEL * (inputs + 1)))
    with np.errstate(all="ignore"):
        for first in range(0, outputs, span):
            part, panels = matrix[:, first : first + span], words[first // PANEL :][: span // PANEL]
            peak = np.maximum(part.max(0, initial=0), -part.min(0, initial=0)).astype(dtype)
            step = np.maximum(peak / LARGEST, np.finfo(dtype).tiny)
            held = step.astype(matrix.dtype)  # a layer keeps the scale in its own type
            step = np.where(held < step, np.nextafter(held, 2 * held + 1), held).astype(dtype)
            scale[first : first + span] = np.where(np.isfinite(peak), step, np.nan)
            steps = part * (1 / step)
            steps += ZERO + 0.5
            columns = np.full((len(panels) * PANEL, groups * GROUP), ZERO, np.uint8)
            columns[: len(step), :inputs] = steps.astype(np.uint8).T
            panels[:] = columns.view(np.int32).reshape(len(panels), PANEL, groups).swapaxes(1, 2)
    return values, scale


def _integers(values: Tensor, scale: Tensor, inputs: Dim) -> Tensor:
    """The matrix [inputs, outputs] without its scale, as floats."""
    panels, groups = values.shape[:2]
    matrix = reshaped(transpose(values, (1, 3, 0, 2)), (groups * GROUP, panels * PANEL))
    matrix = narrow(narrow(matrix, 0, inputs, axis=0), 0, scale.shape[0], axis=1)
    return cast(matrix, scale.dtype) - ZERO


@compound("dequantize")
def dequantize(values: Tensor, scale: Tensor, inputs: Dim) -> Tensor:
    """The matrix [inputs, outputs] as floats."""
    return Tensor.spec(scale.dtype, (inputs, scale.shape[0]))


@dequantize.decomposition
def _dequantize(values: Tensor, scale: Tensor, inputs: Dim) -> Tensor:
    return _integers(values, scale, inputs) * scale


@compound("dequantize_columns")
def dequantize_columns(values: Tensor, scale: Tensor, ids: Tensor, inputs: Dim) -> Tensor:
    """The columns at int64 `ids` [...], as rows [..., inputs]. A negative id gives zeros."""
    return Tensor.spec(scale.dtype, (*ids.shape, inputs), ids.lod)


@dequantize_columns.decomposition
def _dequantize_columns(values: Tensor, scale: Tensor, ids: Tensor, inputs: Dim) -> Tensor:
    (panels, groups), each = values.shape[:2], unsqueeze(ids, -1)
    places = (each // PANEL * groups + iota(groups)) * PANEL + each % PANEL
    found = take(reshaped(values, (panels * groups * PANEL, GROUP)), places)
    rows = narrow(reshaped(found, (*ids.shape, groups * GROUP)), 0, inputs, axis=ids.ndim)
    return (cast(rows, scale.dtype) - ZERO) * take(scale, each)


@compound("quantized_linear")
def quantized_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`x` [rows, inputs], rounded row by row, times the matrix, plus `bias` [outputs].

    A row is rounded to whole multiples of a step. The step follows the row's mean magnitude, so a
    few large elements take more bits and do not coarsen the rest. It is a whole fraction of the
    peak, so that the order in which a backend sums the mean does not change it.
    """
    return Tensor.spec(x.dtype, (x.shape[0], scale.shape[0]), x.lod)


@wide_decomposition(quantized_linear)
def _quantized_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    peak = maximum(max(abs(x), 1, keepdims=True), LEAST_PEAK)
    share = peak / maximum(sum(abs(x), 1, keepdims=True), peak)
    levels = 4 * floor(maximum(share * x.shape[1], 1) * (LEVELS_IN_MEAN / 4) + 0.5)
    # Adding a half to the product would round differently where the two are fused.
    whole = floor((floor(x * (2 * levels / peak)) + 1) * 0.5)
    sums = multiply_matrices(whole, _integers(values, scale, x.shape[1]))
    result = sums * scale * (peak / levels)
    return result if bias is None else result + view(bias, result.shape[1:], None)


@quantized_linear.gradient
def _quantized_linear_gradient(
    g: Tensor, y: Tensor, x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None
) -> Any:
    """The straight-through estimate: the gradient as if `x` were not rounded."""
    return (
        lambda: multiply_matrices(g, dequantize(values, scale, x.shape[1]), flip_b=True),
        None,
        None,
        lambda: sum(g, 0),
    )


class Quantized:
    """A matrix of `shape` in 8 bits. Any op takes it in place of the floats that it stands for.

    If `is_table`, `values` holds its transpose, with a scale for each row. `linear` multiplies by a
    matrix, and `embedding` and `attend` use a table, without expanding them.
    """

    ndim = 2

    def __init__(
        self, values: Tensor, scale: Tensor, shape: tuple[int, ...], is_table: bool
    ) -> None:
        self.values, self.scale, self.shape, self.is_table = values, scale, shape, is_table

    @property
    def dtype(self) -> np.dtype:
        """The type of the floats."""
        return self.scale.dtype

    @property
    def T(self) -> Tensor:
        """The transpose, as floats."""
        return transpose(self.__tensor__())

    def __tensor__(self) -> Tensor:
        matrix = dequantize(self.values, self.scale, self.shape[self.is_table])
        return transpose(matrix) if self.is_table else matrix

    def numpy(self) -> np.ndarray:
        """The floats, as an array of `shape`."""
        return self.__tensor__().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype)
