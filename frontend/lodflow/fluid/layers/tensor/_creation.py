"""Layers that make variables: parameters, constants, copies and ranges."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow.fluid._arguments import int_list, require_variable
from lodflow.fluid.initializer import Constant
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.param_attr import ParamAttr
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType, VarTypeLike, var_type

__all__ = [
    "arange",
    "assign",
    "cast",
    "create_global_var",
    "create_parameter",
    "create_tensor",
    "diag",
    "eye",
    "fill_constant",
    "fill_constant_batch_size_like",
    "full",
    "full_like",
    "linspace",
    "ones",
    "ones_like",
    "range",
    "zeros",
    "zeros_like",
]


@api
def create_tensor(
    dtype: VarTypeLike, name: str | None = None, persistable: bool = False
) -> Variable:
    """A variable without a value yet, for `assign` or another op to write."""
    helper = LayerHelper("create_tensor", name=name)
    return helper.create_variable(name=helper.name, dtype=dtype, persistable=persistable)


@api
def create_parameter(
    shape: Sequence[int],
    dtype: VarTypeLike,
    name: str | None = None,
    attr: Any = None,
    is_bias: bool = False,
    default_initializer: Any = None,
) -> Variable:
    """A parameter of `shape`. Unless `attr` names it, it is called `name` exactly."""
    sizes = int_list("create_parameter", "shape", shape)
    attr = ParamAttr(name=name) if attr is None else attr
    helper = LayerHelper("create_parameter", name=name)
    return helper.create_parameter(attr, sizes, dtype, is_bias, default_initializer)


@api
def create_global_var(
    shape: Sequence[int],
    value: float,
    dtype: VarTypeLike,
    persistable: bool = False,
    force_cpu: bool = False,
    name: str | None = None,
) -> Variable:
    """A variable of the global block, which the startup program fills with `value`."""
    sizes, start = int_list("create_global_var", "shape", shape), Constant(value, force_cpu)
    helper = LayerHelper("global_var", name=name)
    made = helper.create_global_variable(
        persistable, name=name, dtype=dtype, shape=sizes, stop_gradient=True
    )
    helper.set_variable_initializer(made, start)
    return made


@replayed_layer
def cast(x: Variable, dtype: VarTypeLike) -> Variable:
    """`x` with another element type. Floats are cut towards zero."""
    attrs = {"in_dtype": require_variable("cast", "x", x).dtype, "out_dtype": var_type(dtype)}
    return LayerHelper("cast").emit("cast", {"X": x}, attrs, dtype=dtype)


@api
def assign(input: Any, output: Variable | None = None) -> Variable:
    """A copy of a variable or of a NumPy array, written to `output` if that is given."""
    helper = LayerHelper("assign")
    if isinstance(input, Variable):
        return helper.emit("assign", {"X": input}, out=output)
    values = np.asarray(input if isinstance(input, np.ndarray | np.generic) else None)
    if values.dtype.kind not in "biuf":
        raise ArgumentTypeError(
            f"assign: the input is {input!r:.60}.",
            fix="give a variable, or a NumPy array of numbers.",
        )
    out = None if output is None else require_variable("assign", "output", output)
    return helper.assign_value(values, out)


def _fill_attributes(op_name: str, dtype: VarTypeLike, value: Any) -> dict[str, Any]:
    kind = var_type(dtype)
    number = (
        value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value
    )
    if not isinstance(number, numbers.Real):
        raise ArgumentTypeError(
            f"{op_name}: the value is {value!r:.60}.",
            fix="give a number; layers.assign takes arrays.",
        )
    is_whole = kind in (VarType.INT32, VarType.INT64) and np.isfinite(float(number))
    text = str(int(number) if is_whole else float(number))  # type: ignore[call-overload]
    return {"dtype": kind, "value": float(number), "str_value": text}


def shape_arguments(shape: Any) -> tuple[dict[str, Any], list[int]]:
    """The inputs and the attribute for a shape that is, or holds, variables."""

    def as_size(size: Any) -> Any:
        is_wide = isinstance(size, Variable) and size.dtype == VarType.INT64
        return cast(size, "int32") if is_wide else size

    if isinstance(shape, Variable):
        return {"ShapeTensor": as_size(shape)}, []
    if not isinstance(shape, list | tuple) or not any(isinstance(x, Variable) for x in shape):
        return {}, int_list("fill_constant", "shape", shape)
    parts = [
        as_size(x) if isinstance(x, Variable) else fill_constant([1], "int32", x) for x in shape
    ]
    listed = [-1 if isinstance(x, Variable) else x for x in shape]
    return {"ShapeTensorList": parts}, listed


@replayed_layer
def fill_constant(
    shape: Any, dtype: VarTypeLike, value: Any, force_cpu: bool = False, out: Variable | None = None
) -> Variable:
    """A tensor of `shape` filled with `value`. Sizes and the value may be variables."""
    helper = LayerHelper("fill_constant")
    inputs, sizes = shape_arguments(shape)
    if isinstance(value, Variable):
        inputs["ValueTensor"], attrs = value, {"dtype": var_type(dtype)}
    else:
        attrs = _fill_attributes("fill_constant", dtype, value)
    if not inputs.keys() - {"ValueTensor"} and min(sizes, default=0) < 0:
        raise ArgumentError(
            f"fill_constant: the shape {sizes} has an unknown size.",
            fix="take that size from layers.shape(x), or use fill_constant_batch_size_like.",
        )
    settings = {**attrs, "shape": sizes, "force_cpu": bool(force_cpu)}
    out = helper.emit("fill_constant", inputs, settings, dtype=dtype, out=out)
    out.stop_gradient = True
    return out


@api
def full(
    shape: Any,
    fill_value: Any,
    out: Variable | None = None,
    dtype: VarTypeLike = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Variable:
    """As `fill_constant`; float32 by default. The executor's place decides the device."""
    dtype = "float32" if dtype is None else dtype
    out = LayerHelper("full", name=name).temporary(dtype) if out is None else out
    fill_constant(shape, dtype, fill_value, out=out).stop_gradient = stop_gradient
    return out


@replayed_layer
def zeros(shape: Any, dtype: VarTypeLike, force_cpu: bool = False) -> Variable:
    """Zeros of `shape`."""
    return fill_constant(shape, dtype, 0.0, force_cpu)


@replayed_layer
def ones(shape: Any, dtype: VarTypeLike, force_cpu: bool = False) -> Variable:
    """Ones of `shape`."""
    return fill_constant(shape, dtype, 1.0, force_cpu)


@api
def fill_constant_batch_size_like(
    input: Variable,
    shape: Sequence[int],
    dtype: VarTypeLike,
    value: float,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
    force_cpu: bool = False,
) -> Variable:
    """A constant of `shape`, whose size at `output_dim_idx` is that of `input` at `input_dim_idx`.

    With a LoD, the size at axis 0 is the number of sequences.
    """
    op_name = "fill_constant_batch_size_like"
    attrs = {
        **_fill_attributes(op_name, dtype, value),
        "shape": shape,
        "force_cpu": bool(force_cpu),
    }
    attrs.update(input_dim_idx=input_dim_idx, output_dim_idx=output_dim_idx)
    return LayerHelper(op_name).emit(
        op_name, {"Input": input}, attrs, stop_gradient=True, dtype=dtype
    )


@replayed_layer
def zeros_like(x: Variable, out: Variable | None = None) -> Variable:
    """Zeros with the shape, type and LoD of `x`."""
    out = LayerHelper("zeros_like").emit("fill_zeros_like", {"X": x}, out=out)
    out.stop_gradient = True
    return out


@api
def ones_like(x: Variable, out: Variable | None = None) -> Variable:
    """Ones with the shape, type and LoD of `x`."""
    return LayerHelper("ones_like").emit("fill_any_like", {"X": x}, {"value": 1.0}, out=out)


@api
def full_like(
    input: Variable,
    fill_value: float,
    out: Variable | None = None,
    dtype: VarTypeLike = None,
    device: str | None = None,
    stop_gradient: bool = True,
    name: str | None = None,
) -> Variable:
    """`fill_value` in the shape and LoD of `input`, and by default in its type."""
    attrs = {"value": fill_value, "dtype": None if dtype is None else var_type(dtype)}
    helper = LayerHelper("full_like", name=name)
    out = helper.emit("fill_any_like", {"X": input}, attrs, dtype=dtype, out=out)
    out.stop_gradient = stop_gradient
    return out


def _as_number(value: Any, dtype: VarTypeLike) -> Variable:
    if not isinstance(value, Variable):
        return fill_constant([1], dtype, value)
    return value if value.dtype == var_type(dtype) else cast(value, dtype)


@api
def range(start: Any, end: Any, step: Any, dtype: VarTypeLike) -> Variable:
    """The numbers from `start` up to but without `end`, `step` apart. Each may be a variable."""
    return arange(start, end, step, var_type(dtype))


@api
def arange(
    start: Any, end: Any, step: Any = 1, dtype: VarTypeLike = None, name: str | None = None
) -> Variable:
    """As `range`; float32 by default."""
    helper, given = LayerHelper("range", name=name), {"Start": start, "End": end, "Step": step}
    dtype = "float32" if dtype is None else dtype
    inputs = {slot: _as_number(value, dtype) for slot, value in given.items()}
    return helper.emit("range", inputs, stop_gradient=True)


@api
def linspace(start: Any, stop: Any, num: Any, dtype: VarTypeLike) -> Variable:
    """`num` evenly spaced numbers from `start` to `stop`, both included."""
    helper = LayerHelper("linspace")
    inputs = {"Start": _as_number(start, dtype), "Stop": _as_number(stop, dtype)}
    return helper.emit("linspace", {**inputs, "Num": _as_number(num, "int32")})


@api
def diag(diagonal: Any) -> Variable:
    """The square matrix with the vector `diagonal`, a variable or an array, on its diagonal."""
    helper = LayerHelper("diag")
    vector = diagonal if isinstance(diagonal, Variable) else assign(diagonal)
    return helper.emit("diag", {"Diagonal": vector}, stop_gradient=True)


@api
def eye(
    num_rows: int,
    num_columns: int | None = None,
    batch_shape: Sequence[int] | None = None,
    dtype: VarTypeLike = "float32",
) -> Variable:
    """Ones on the diagonal: [*batch_shape, num_rows, num_columns]."""
    columns = num_rows if num_columns is None else num_columns
    attrs = {"num_rows": num_rows, "num_columns": columns, "dtype": var_type(dtype)}
    result = LayerHelper("eye").emit("eye", {}, attrs, stop_gradient=True, dtype=dtype)
    for size in reversed(int_list("eye", "batch_shape", batch_shape or [])):
        result = LayerHelper("stack").emit("stack", {"X": [result] * size}, {"axis": 0}, "Y")
    return result
