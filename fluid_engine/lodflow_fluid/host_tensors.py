"""Small integer tensors whose items are host values: shapes, counters and conditions on them.

Fluid computes sizes with tensor ops. Following those on the host keeps a static size static, and
spares a wait for the device wherever one is used as a size or an index.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lodflow_core.base import context
from lodflow_core.errors import ShapeError
from lodflow_core.host import product, require
from lodflow_core.ir import Scalar, kind_of
from lodflow_core.primitives import from_host, reshaped, to_host
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import VIEW
from lodflow_fluid.var_types import VarType, numpy_dtype
from lodflow_ops import functional as ops

_MAX_ITEMS = 16


class HostTensor(Tensor):
    """A tensor [n] whose `items` are known on the host, as numbers or symbols."""

    __slots__ = ("items",)
    items: tuple[Any, ...]


def as_host_tensor(items: Sequence[Any], dtype: Any = "int64") -> Tensor:
    """The tensor [n] of these sizes or conditions."""
    dtype, tensor = numpy_dtype(dtype), HostTensor.__new__(HostTensor)
    if any(isinstance(item, Scalar) for item in items):
        assert context.builder is not None
        parts = [reshaped(from_host(item, dtype=dtype), (1,)) for item in items]
        tensor._fill(dtype, (len(items),), None, None)
        context.builder.append(VIEW, (ops.concat(parts),), {}, (tensor,))
        tensor.items = tuple(items)
    else:
        tensor._fill(dtype, (len(items),), None, np.array(items).astype(dtype))
        tensor.items = tuple(tensor.storage.tolist())
    return tensor


def _items(x: Any) -> tuple[Any, ...] | None:
    return x.items if isinstance(x, HostTensor) else None


def sizes_of(x: Tensor) -> list[Any]:
    """The elements of a small tensor as host values."""
    if isinstance(x, HostTensor):
        return list(x.items)
    if x.block is None and type(x) is Tensor:
        return x.numpy().reshape(-1).tolist()
    flat = reshaped(x, (count := product(x.shape),))
    return [to_host(flat[at]) for at in range(count)]


def size_of(x: Tensor) -> Any:
    """The only element of a tensor as a host value."""
    require(
        product(x.shape) == 1,
        lambda: ShapeError(
            f"One number is needed, but the variable has the shape {x.shape}.",
            fix="give a variable of shape [1].",
        ),
    )
    if isinstance(x, HostTensor) or (x.block is None and type(x) is Tensor):
        return sizes_of(x)[0]
    return to_host(reshaped(x, ()))


Rule = Callable[[Mapping[str, Any], Mapping[str, Any]], "Tensor | None"]


def _is_whole(*numbers: Any) -> bool:
    return all(isinstance(n, int | float) and abs(n) < 2**24 and n == int(n) for n in numbers)


def _integer_type(code: Any) -> np.dtype | None:
    return numpy_dtype(code) if code in (VarType.INT32, VarType.INT64, VarType.BOOL) else None


def _fill_constant(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    dtype, shape, value = _integer_type(attrs.get("dtype")), attrs.get("shape"), attrs.get("value")
    if inputs or dtype is None or not isinstance(shape, list) or len(shape) != 1:
        return None
    if attrs.get("str_value") and attrs["str_value"].removesuffix(".0") != f"{value or 0:.0f}":
        return None
    is_small = _is_whole(value) and 0 < shape[0] <= _MAX_ITEMS
    return as_host_tensor([int(value)] * shape[0], dtype) if is_small else None  # type: ignore[arg-type]


def _assign_value(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    dtype, values = _integer_type(attrs.get("dtype")), attrs.get("int32_values")
    values = values or attrs.get("int64_values")
    is_small = values and attrs.get("shape") == [len(values)] and len(values) <= _MAX_ITEMS
    return as_host_tensor(values, dtype) if dtype is not None and values and is_small else None


def _shape(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    x = inputs["Input"]
    return as_host_tensor(x.shape, "int32") if isinstance(x, Tensor) and x.ndim else None


def _slice(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    x = inputs["Input"]
    if len(inputs) > 1 or _items(x) is None or attrs.get("axes") != [0]:
        return None
    picked = x.items[attrs["starts"][0] : attrs["ends"][0]]
    is_plain = len(picked) == 1 or (picked and not attrs.get("decrease_axis"))
    return as_host_tensor(picked, x.dtype) if is_plain else None


def _cast(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    items, dtype = _items(inputs["X"]), _integer_type(attrs.get("out_dtype"))
    if items is None or dtype is None:
        return None
    if dtype.kind == "b":
        return as_host_tensor([item != 0 for item in items], dtype)
    return as_host_tensor([0 + item if kind_of(item) is bool else item for item in items], dtype)


def _concat(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    parts = inputs["X"]
    if len(inputs) > 1 or attrs.get("axis", 0) not in (0, -1) or None in map(_items, parts):
        return None
    items = [item for part in parts for item in part.items]
    is_alike = len({part.dtype for part in parts}) == 1 and len(items) <= _MAX_ITEMS
    return as_host_tensor(items, parts[0].dtype) if is_alike else None


def _linear(x: Any, scale: Any, bias: Any) -> Tensor | None:
    if _items(x) is None or x.dtype.kind != "i" or not _is_whole(scale, bias):
        return None
    return as_host_tensor([item * int(scale) + int(bias) for item in x.items], x.dtype)


def _scale(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    if len(inputs) > 1 or not attrs.get("bias_after_scale", True):
        return None
    return _linear(inputs["X"], attrs.get("scale", 1), attrs.get("bias", 0))


def _logical_not(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    items = _items(inputs["X"])
    return None if items is None else as_host_tensor([item == 0 for item in items], "bool")


def _is_empty(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    x = inputs["X"]
    return as_host_tensor([product(x.shape) == 0], "bool") if isinstance(x, Tensor) else None


def _pairwise(function: Callable[[Any, Any], Any], takes: str, gives: str | None = None) -> Rule:
    def rule(inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
        x, y = inputs["X"], inputs["Y"]
        if _items(x) is None or _items(y) is None or x.dtype != y.dtype or x.dtype.kind != takes:
            return None
        if len(y.items) not in (1, len(x.items)):
            return None
        results = list(map(function, x.items, y.items * len(x.items)))
        is_exact = not any(result is None for result in results)
        return as_host_tensor(results, gives or x.dtype) if is_exact else None

    return rule


def _quotient(a: Any, b: Any) -> Any:
    """Rounded towards zero, as in C."""
    if isinstance(b, Scalar) or b <= 0:
        return None
    return (a + (a < 0) * (b - 1)) // b


_RULES: dict[str, Rule] = {
    "assign_value": _assign_value,
    "cast": _cast,
    "concat": _concat,
    "elementwise_add": _pairwise(operator.add, "i"),
    "elementwise_div": _pairwise(_quotient, "i"),
    "elementwise_floordiv": _pairwise(_quotient, "i"),
    "elementwise_mul": _pairwise(operator.mul, "i"),
    "elementwise_sub": _pairwise(operator.sub, "i"),
    "equal": _pairwise(operator.eq, "i", "bool"),
    "fill_constant": _fill_constant,
    "greater_equal": _pairwise(operator.ge, "i", "bool"),
    "greater_than": _pairwise(operator.gt, "i", "bool"),
    "increment": lambda inputs, attrs: _linear(inputs["X"], 1, attrs.get("step", 1)),
    "is_empty": _is_empty,
    "less_equal": _pairwise(operator.le, "i", "bool"),
    "less_than": _pairwise(operator.lt, "i", "bool"),
    "logical_and": _pairwise(operator.and_, "b"),
    "logical_not": _logical_not,
    "logical_or": _pairwise(operator.or_, "b"),
    "not_equal": _pairwise(operator.ne, "i", "bool"),
    "scale": _scale,
    "shape": _shape,
    "slice": _slice,
}


def folded(op_type: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> Tensor | None:
    """Constant-fold the op on host values, if it can be; otherwise return None."""
    rule = _RULES.get(op_type)
    return None if rule is None else rule(inputs, attrs)
