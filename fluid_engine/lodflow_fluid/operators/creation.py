"""Op types that make tensors: constants, copies, ranges and sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.control import TensorArray
from lodflow_core.errors import ArgumentError, ShapeError
from lodflow_core.host import product, size_max, size_op
from lodflow_core.ir import Dim, Shape
from lodflow_core.lod import LoD
from lodflow_core.primitives import SparseRows, as_axis, as_shape, as_size, filled, iota, stretch
from lodflow_core.tensor import Tensor
from lodflow_fluid.host_tensors import as_host_tensor, size_of
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._dense import bare, one_number, require_axes, sizes_from
from lodflow_fluid.var_types import numpy_dtype
from lodflow_ops import functional as ops


def _fill_value(op_name: str, value: float, text: str, dtype: np.dtype) -> float:
    """The text, where there is one, keeps the digits that the float attribute loses."""
    try:
        number = value if not text else int(text) if text.lstrip("-").isdigit() else float(text)
        return (
            float(number)
            if dtype.kind == "f"
            else bool(number)
            if dtype.kind == "b"
            else int(number)
        )
    except (ValueError, OverflowError):
        raise ArgumentError(
            f"{op_name}: {text or value} is not a value of {dtype}.",
            fix="give a number of that type.",
        ) from None


@operator("fill_constant")
def _fill_constant(
    ValueTensor: Tensor | None = None,
    ShapeTensor: Tensor | None = None,
    ShapeTensorList: Sequence[Tensor] = (),
    *,
    dtype: int = 5,
    shape: Sequence[Long] = (),
    value: float = 0.0,
    str_value: str = "",
) -> Tensor:
    op_name, kind = "fill_constant", numpy_dtype(dtype)
    sizes = as_shape(op_name, sizes_from(op_name, shape, ShapeTensor, ShapeTensorList)) or (1,)
    if ValueTensor is None:
        return filled(sizes, _fill_value(op_name, value, str_value, kind), kind)
    fill = ops.stop_gradient(one_number(op_name, "the value", ValueTensor))
    return stretch(ops.cast(fill, kind), sizes)


def batch_shape(op_name: str, shape: Sequence[int], axis: int, size: Dim) -> Shape:
    """`shape` with `size` at `axis`."""
    sizes: list[Dim] = list(shape)
    sizes[as_axis(op_name, axis, len(sizes))] = size
    return as_shape(op_name, sizes)


@size_op("sequences_or_rows")
def _sequences_or_rows(lod: LoD | None, rows: int) -> int:
    return rows if lod is None else lod.count(-1)


@operator("fill_constant_batch_size_like")
def _fill_constant_batch_size_like(
    Input: Tensor,
    *,
    shape: Sequence[int] = (),
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    dtype: int = 5,
    value: float = 0.0,
    str_value: str = "",
) -> Tensor:
    op_name, kind, lod = "fill_constant_batch_size_like", numpy_dtype(dtype), Input.lod
    size = Input.shape[as_axis(op_name, input_dim_idx, Input.ndim)]
    if input_dim_idx == 0 and lod is not None:  # the batch is the sequences, not their rows
        size = _sequences_or_rows(lod, size) if lod.depth is None else lod.count(-1)
    sizes = batch_shape(op_name, shape, output_dim_idx, size)
    return filled(sizes, _fill_value(op_name, value, str_value, kind), kind)


@operator("fill_zeros_like")
def _fill_zeros_like(X: Tensor) -> Tensor:
    return ops.zeros_like(X)


@operator("fill_any_like")
def _fill_any_like(X: Tensor, *, value: float = 0.0, dtype: int = -1) -> Tensor:
    kind = X.dtype if dtype == -1 else numpy_dtype(dtype)
    return filled(X.shape, _fill_value("full_like", value, "", kind), kind, X.lod)


@operator("assign")
def _assign(X: Tensor | SparseRows | TensorArray) -> Any:
    return X


@operator("assign_value")
def _assign_value(
    *,
    shape: Sequence[int] = (),
    dtype: int = 5,
    bool_values: Sequence[int] = (),
    fp32_values: Sequence[float] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[Long] = (),
) -> Tensor:
    values = max(bool_values, fp32_values, int32_values, int64_values, key=len)
    if min(shape, default=0) < 0 or len(values) != math.prod(shape):
        raise ShapeError(
            f"assign_value: {len(values)} values do not fill the shape {list(shape)}.",
            fix="give one value for each element.",
        )
    return Tensor.wrap(np.array(values, numpy_dtype(dtype)).reshape(shape or (1,)))


@size_op("range_length")
def _range_length(start: float, end: float, step: float) -> int:
    if not (step and math.isfinite(end - start) and (end - start) * step >= 0):
        raise ArgumentError(
            f"range: steps of {step:g} do not lead from {start:g} to {end:g}.",
            fix="give finite bounds, and a step that has the sign of end - start.",
        )
    if isinstance(step, int):
        return len(range(int(start), int(end), step))
    # In single precision, as the bounds are: 0.3 / 0.1 must not come out above 3.
    return math.ceil(np.float32(end - start) / np.float32(step))


@operator("range")
def _range(Start: Tensor, End: Tensor, Step: Tensor) -> Tensor:
    start, step = (
        ops.cast(ops.stop_gradient(one_number("range", role, x)), Start.dtype)
        for role, x in (("start", Start), ("step", Step))
    )
    count = _range_length(size_of(Start), size_of(End), size_of(Step))
    return start + step * ops.cast(iota(count), Start.dtype)


@operator("linspace")
def _linspace(Start: Tensor, Stop: Tensor, Num: Tensor) -> Tensor:
    start, stop = one_number("linspace", "start", Start), one_number("linspace", "stop", Stop)
    count = as_size("linspace", "num", size_of(Num), 1)
    step = (stop - start) / size_max(count - 1, 1)
    return ops.stop_gradient(start + step * ops.cast(iota(count), step.dtype))


def _diagonal_numbers(rows: Dim, columns: Dim) -> Tensor:
    """[rows, columns]: 0 on the main diagonal, and positive above it."""
    return iota(columns) - ops.unsqueeze(iota(rows), 1)


@operator("eye")
def _eye(*, dtype: int = 5, num_rows: Long = 0, num_columns: Long = -1) -> Tensor:
    rows, columns = as_shape("eye", (num_rows, num_rows if num_columns == -1 else num_columns))
    return ops.cast(_diagonal_numbers(rows, columns) == 0, numpy_dtype(dtype))


@operator("diag")
def _diag(Diagonal: Tensor) -> Tensor:
    require_axes("diag", Diagonal, "elements")
    return ops.where(_diagonal_numbers(*Diagonal.shape * 2) == 0, bare(Diagonal), 0)


@operator("tril_triu")
def _tril_triu(X: Tensor, *, diagonal: int = 0, lower: bool = True) -> Tensor:
    as_axis("tril" if lower else "triu", -2, X.ndim)
    numbers = _diagonal_numbers(*X.shape[-2:])
    kept = numbers <= diagonal if lower else numbers >= diagonal
    return ops.where(kept, X, filled((), 0, X.dtype))


@operator("shape")
def _shape(Input: Tensor) -> Tensor:
    return as_host_tensor(list(Input.shape), np.dtype("int32"))


@operator("size")
def _size(Input: Tensor) -> Tensor:
    return as_host_tensor([product(Input.shape)], dtypes.INT64)
