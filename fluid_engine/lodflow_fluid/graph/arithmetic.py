"""Python's operators and subscripts on variables. Each appends the ops that Fluid's does."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.errors import ArgumentError, ArgumentTypeError, DTypeError, IndexRangeError, api
from lodflow_fluid import unique_name
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.var_types import FLOAT_TYPES, VarType, var_type

_TO_THE_END = 10_000_000  # how Fluid writes an open end of a slice
_MAX_EXACT_FLOAT32 = 2**24


def _emit(
    like: Any, op_type: str, inputs: Any, attrs: Any, dtype: Any = None, key: str = "tmp"
) -> Any:
    program = building.main if building.tracer is not None else like.block.program
    block = program.current_block()
    out = block.create_var(
        name=None if building.tracer is not None else unique_name.generate(key),
        dtype=like.dtype if dtype is None else dtype,
        stop_gradient=op_type.startswith("fill_constant"),
    )
    block.append_op(type=op_type, inputs=inputs, outputs={"Out": out}, attrs=attrs)
    return out


def _constant(like: Any, value: Any, dtype: VarType, key: str = "tmp") -> Any:
    attrs = {"shape": [1], "dtype": dtype, "value": float(value)}
    if abs(value) > _MAX_EXACT_FLOAT32 or dtype == VarType.FP64:
        attrs["str_value"] = repr(float(value) if dtype in FLOAT_TYPES else int(value))
    return _emit(like, "fill_constant", {}, attrs, dtype, key)


def _as_scaling(op_type: str, swap: bool, number: Any, is_float: bool) -> tuple[Any, Any] | None:
    """The scale and bias that do the same as the op with a number, if there are any."""
    if not is_float and abs(number) > _MAX_EXACT_FLOAT32:
        return None
    if op_type == "elementwise_div":
        return (1 / number, 0) if is_float and number and not swap else None
    return {
        "elementwise_add": (1, number),
        "elementwise_sub": (-1, number) if swap else (1, -number),
        "elementwise_mul": (number, 0),
    }.get(op_type)


def _scale(x: Any, scale: float, bias: float) -> Any:
    return _emit(x, "scale", {"X": x}, {"scale": float(scale), "bias": float(bias)})


def _binary(op_type: str, swap: bool = False) -> Any:
    compares = not op_type.startswith("elementwise_")

    @replayed_layer
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, np.generic) or (isinstance(other, np.ndarray) and other.ndim == 0):
            other = other.item()
        if isinstance(other, int | float):
            is_float = self.dtype in FLOAT_TYPES
            if not is_float and not float(other).is_integer():
                raise DTypeError(
                    f"{self.name!r} holds integers, so it cannot be combined with {other}.",
                    fix="convert it first, with .astype('float32').",
                )
            if scaling := _as_scaling(op_type, swap, other, is_float):
                return _scale(self, *scaling)
            other = _constant(self, other, self.dtype)
        elif not isinstance(other, Arithmetic):
            if op_type in ("equal", "not_equal"):
                return NotImplemented
            raise ArgumentTypeError(
                f"A variable cannot be combined with a {type(other).__name__}.",
                fix="make that a variable too, with layers.assign or dygraph.to_variable.",
            )
        elif other.dtype != self.dtype:
            other = other.astype(self.dtype)
        x, y = (other, self) if swap else (self, other)
        # Fluid lines a batch up with the left operand's first axis.
        is_batch = y.shape[:1] == (-1,) and len(x.shape) > 0
        dtype = VarType.BOOL if compares else self.dtype
        return _emit(self, op_type, {"X": x, "Y": y}, {"axis": 0 if is_batch else -1}, dtype)

    return method


def _bound(value: Any) -> Any:
    if isinstance(value, Arithmetic):
        return value
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentTypeError(
            f"A variable cannot be indexed with {value!r:.60}.",
            fix="use ints, slices or integer variables; pick rows with layers.gather.",
        )
    return int(value)


def _add_bounds(x: Any, inputs: Any, attrs: Any, name: str, bounds: list[Any]) -> None:
    attrs[name] = [bound if isinstance(bound, int) else -1 for bound in bounds]
    if not all(isinstance(bound, int) for bound in bounds):
        inputs[f"{name.capitalize()}TensorList"] = [
            _constant(x, bound, VarType.INT32, "_generated_var")
            if isinstance(bound, int)
            else bound
            for bound in bounds
        ]


def _extent(key: slice, is_backward: bool = False) -> tuple[Any, Any]:
    """The bounds of a slice, with numbers for its open ends."""
    first, last = (-1, -_TO_THE_END) if is_backward else (0, _TO_THE_END)
    start = first if key.start is None else _bound(key.start)
    return start, last if key.stop is None else _bound(key.stop)


def _strided(x: Any, axis: int, key: slice) -> Any:
    step = _bound(key.step)
    if isinstance(step, int) and step == 0:
        raise ArgumentError("A slice's step is 0.", fix="give an int other than 0.")
    bounds = (*_extent(key, isinstance(step, int) and step < 0), step)
    is_known = all(isinstance(bound, int) for bound in bounds)
    inputs, attrs = {"Input": x}, {"axes": [axis], "infer_flags": [1 if is_known else -1]}
    for name, bound in zip(("starts", "ends", "strides"), bounds, strict=True):
        _add_bounds(x, inputs, attrs, name, [bound])
    return _emit(x, "strided_slice", inputs, attrs, key=f"{x.name}_slice")


def _subscripts(x: Any, item: Any) -> list[Any]:
    keys = list(item) if isinstance(item, tuple) else [item]
    for at, key in enumerate(keys):
        if key is Ellipsis:
            keys[at : at + 1] = [slice(None)] * (len(x.shape) - len(keys) + 1)
            break
    if x.shape and len(keys) > len(x.shape):
        raise IndexRangeError(
            f"{len(keys)} indices are too many for {x.name!r}, whose shape is {x.shape}.",
            fix="give at most one an axis.",
        )
    return keys


def _index(x: Any, item: Any) -> Any:
    axes, starts, ends, flipped = [], [], [], []
    dropped: list[int] = []
    out = x
    for axis, key in enumerate(_subscripts(x, item)):
        if isinstance(key, slice):
            step = 1 if key.step is None else _bound(key.step)
            is_whole = key.start is None and key.stop is None
            if is_whole and isinstance(step, int) and abs(step) == 1:
                flipped += [axis - len(dropped)] if step < 0 else []
                continue
            if not isinstance(step, int) or step != 1:
                out = _strided(out, axis, key)
                continue
            start, end = _extent(key)
        else:
            start, size = _bound(key), x.shape[axis] if x.shape else -1
            if isinstance(start, int) and size >= 0 and not -size <= start < size:
                raise IndexRangeError(
                    f"The index {start} is out of range for axis {axis} of {x.name!r}, whose "
                    f"shape is {x.shape}.",
                    fix=f"use an index from {-size} to {size - 1}.",
                )
            end = _TO_THE_END if isinstance(start, int) and start == -1 else start + 1
            dropped.append(axis)
        axes.append(axis)
        starts.append(start)
        ends.append(end)
    if axes:
        known = [
            isinstance(a, int) and isinstance(b, int) for a, b in zip(starts, ends, strict=True)
        ]
        flags = [1 if is_known else -1 for is_known in known]
        inputs: dict[str, Any] = {"Input": out}
        attrs = {"axes": axes, "decrease_axis": dropped, "infer_flags": flags}
        _add_bounds(x, inputs, attrs, "starts", starts)
        _add_bounds(x, inputs, attrs, "ends", ends)
        out = _emit(x, "slice", inputs, attrs, key=f"{x.name}_slice")
    if flipped:
        out = _emit(x, "reverse", {"X": out}, {"axis": flipped}, key=f"{x.name}_slice_reverse")
    return out


class Arithmetic:
    """The operators of a variable, static or eager. The result has the left operand's type."""

    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy's scalars defer to the operators below
    dtype: Any

    __add__, __radd__ = _binary("elementwise_add"), _binary("elementwise_add")
    __sub__, __rsub__ = _binary("elementwise_sub"), _binary("elementwise_sub", True)
    __mul__, __rmul__ = _binary("elementwise_mul"), _binary("elementwise_mul")
    __truediv__, __rtruediv__ = _binary("elementwise_div"), _binary("elementwise_div", True)
    __pow__, __rpow__ = _binary("elementwise_pow"), _binary("elementwise_pow", True)
    __floordiv__, __mod__ = _binary("elementwise_floordiv"), _binary("elementwise_mod")
    __rfloordiv__, __rmod__ = (
        _binary("elementwise_floordiv", True),
        _binary("elementwise_mod", True),
    )
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __lt__, __le__ = _binary("less_than"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater_than"), _binary("greater_equal")

    @replayed_layer
    def __neg__(self) -> Any:
        return _scale(self, -1, 0)

    @replayed_layer
    def astype(self, dtype: Any) -> Any:
        """The values converted to another element type."""
        attrs = {"in_dtype": self.dtype, "out_dtype": var_type(dtype)}
        return _emit(self, "cast", {"X": self}, attrs, attrs["out_dtype"])

    @api
    def __getitem__(self, item: Any) -> Any:
        """Index with ints, integer variables, slices and `...`."""
        return _index(self, item)
