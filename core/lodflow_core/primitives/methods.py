"""The operators and methods of Tensor and Variable that run ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base import trees
from lodflow_core.base.binding import methods_of
from lodflow_core.base.thread_state import context, updates
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import GradientError, api, user_site
from lodflow_core.ir.values import Value
from lodflow_core.lod import nest
from lodflow_core.primitives import elementwise, reductions, shapes
from lodflow_core.primitives.assignment import assign
from lodflow_core.primitives.conversion import to_padded, variable_array
from lodflow_core.primitives.indexing import getitem
from lodflow_core.primitives.inputs import lod_of, stop_gradient, with_lod
from lodflow_core.primitives.products import matmul
from lodflow_core.primitives.promotion import cast
from lodflow_core.tensor import Tensor, TensorLike, Variable, read_only
from lodflow_core.tracing.builder import snapshot

# What NumPy calls for `array + tensor` and the like.
_SAME_NAMES = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)
_OPERATOR_UFUNCS = {
    **{name: getattr(elementwise, name) for name in _SAME_NAMES},
    "matmul": matmul,
    "bitwise_and": elementwise.logical_and,
    "bitwise_or": elementwise.logical_or,
}
Function = Callable[..., Any]


def _operator(function: Function, swap: bool = False) -> Function:
    is_equality = function in (elementwise.equal, elementwise.not_equal)
    if not (is_equality or swap):
        return function

    @api
    def method(self: Tensor, *others: Any) -> Any:
        if is_equality and not _is_comparable(others[0]):
            return NotImplemented
        return function(*others, self) if swap else function(self, *others)

    return method


def _is_comparable(other: object) -> bool:
    return isinstance(other, Value | int | float | list | tuple | range) or hasattr(
        other, "__array__"
    )


def _in_place(function: Function) -> Function:
    @api
    def method(self: Variable, other: Any) -> Variable:
        if self.requires_grad and context.grad_enabled:
            raise GradientError(
                "A parameter cannot be changed in place while gradients are recorded.",
                fix="do it under `with lodflow.no_grad():`, or write `x = x + y` for a new tensor.",
            )
        with updates.lock:
            self.assign(function(self, other))
        return self

    return method


def _method(function: Function) -> Function:
    name = function.__name__

    @api
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for unset in ("out", "dtype"):  # as np.sum(x) and np.mean(x) pass them
            if name != "cast" and kwargs.get(unset, ...) is None:
                del kwargs[unset]
        return function(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"The same as `ops.{name}(self, ...)`."
    return method


def _unless_cut_off(name: str, arguments: Any, result: Any) -> Any:
    """Return NumPy's result, or raise if it holds floats that have lost their gradient."""
    if context.grad_enabled and any(
        isinstance(x, Tensor) and x.requires_grad for x in trees.flatten(arguments)[0]
    ):
        for x in trees.flatten(result)[0]:
            if isinstance(x, np.ndarray | np.generic) and (
                dtypes.is_float(x.dtype) or x.dtype.kind == "c"
            ):
                raise GradientError(
                    f"np.{name} would cut this tensor off from its gradient.",
                    fix="use lodflow.ops, or pass x.numpy() if only the value matters.",
                )
    return result


@methods_of(Tensor)
class _TensorMethods(Tensor):
    data = read_only("data", "lodflow.tensor(values)").getter(lambda self: self.detach())

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        """The packed rows, without the LoD."""
        return with_lod(self, None)

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        """The tensor with its axes reversed."""
        return shapes.transpose(self)

    @api
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if name in _OPERATOR_UFUNCS and method == "__call__" and not kwargs:
            return _OPERATOR_UFUNCS[name](*inputs)
        if any(isinstance(x, Tensor) for x in kwargs.get("out", ())):
            self[...] = None  # refuses
        arrays = [np.asarray(x) if isinstance(x, Tensor) else x for x in inputs]
        return _unless_cut_off(name, inputs, getattr(ufunc, method)(*arrays, **kwargs))

    @api
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = getattr(function, "_implementation", function)(*args, **kwargs)
        is_blank = function.__name__.endswith("_like")
        return result if is_blank else _unless_cut_off(function.__name__, (args, kwargs), result)

    @api
    def to_arrays(self) -> list[Any]:
        """One NumPy array [length, ...] for each innermost sequence, nested as the LoD is."""
        return nest(self.numpy(), lod_of(self, "to_arrays"))

    @api
    def to_padded(self, value: float = 0) -> tuple[np.ndarray, Any]:
        """NumPy arrays `(padded, lengths)`, as `lodflow.from_padded` takes them.

        One level gives [sequences, longest, ...] and [sequences]. Each further level adds an axis
        to `padded`, and `lengths` is then a list with one array a level.
        """
        return to_padded(self, value)

    @api
    def __contains__(self, value: Any) -> bool:
        """Whether any element equals `value`."""
        return _is_comparable(value) and bool((self == value).any())

    @api
    def __getitem__(self, key: Any) -> Tensor:
        """Index as NumPy does, except that with a LoD the first index picks sequences."""
        return getitem(self, key)

    @api
    def reshape(self, *shape: Any) -> Tensor:
        """The same as `ops.reshape(self, shape)`; the sizes may also be given one by one."""
        is_packed = len(shape) == 1 and isinstance(shape[0], Sequence)
        return shapes.reshape(self, shape[0] if is_packed else shape)

    astype, detach, transpose = _method(cast), _method(stop_gradient), _method(shapes.transpose)
    sum, mean, max, min = (
        _method(reductions.sum),
        _method(reductions.mean),
        _method(reductions.max),
        _method(reductions.min),
    )
    argmax, argmin = _method(reductions.argmax), _method(reductions.argmin)
    any, all = _method(reductions.any), _method(reductions.all)

    __add__, __radd__ = _operator(elementwise.add), _operator(elementwise.add, True)
    __sub__, __rsub__ = _operator(elementwise.subtract), _operator(elementwise.subtract, True)
    __mul__, __rmul__ = _operator(elementwise.multiply), _operator(elementwise.multiply, True)
    __truediv__, __rtruediv__ = _operator(elementwise.divide), _operator(elementwise.divide, True)
    __floordiv__, __rfloordiv__ = (
        _operator(elementwise.floor_divide),
        _operator(elementwise.floor_divide, True),
    )
    __mod__, __rmod__ = _operator(elementwise.remainder), _operator(elementwise.remainder, True)
    __pow__, __rpow__ = _operator(elementwise.power), _operator(elementwise.power, True)
    __matmul__, __rmatmul__ = _operator(matmul), _operator(matmul, True)
    __and__, __rand__ = _operator(elementwise.logical_and), _operator(elementwise.logical_and, True)
    __or__, __ror__ = _operator(elementwise.logical_or), _operator(elementwise.logical_or, True)
    __eq__, __ne__ = _operator(elementwise.equal), _operator(elementwise.not_equal)
    __lt__, __le__ = _operator(elementwise.less), _operator(elementwise.less_equal)
    __gt__, __ge__ = _operator(elementwise.greater), _operator(elementwise.greater_equal)
    __neg__, __abs__, __invert__ = (
        _operator(elementwise.negative),
        _operator(elementwise.abs),
        _operator(elementwise.logical_not),
    )

    def __pos__(self) -> Tensor:
        return snapshot(self)

    @api
    def __xor__(self, other: Any) -> Tensor:
        return (self | other) & ~(self & other)

    __rxor__ = __xor__


@methods_of(Variable)
class _VariableMethods(Variable):
    @api
    def __init__(
        self, value: Any, dtype: DTypeLike | None = None, *, requires_grad: bool = False
    ) -> None:
        array = variable_array(value, dtype)
        Value.__init__(self)
        self._dtype, self._shape = array.dtype, array.shape
        self._lod = self.name = self.variable = self.owner = None
        self.version = 0
        self.adopt(array, None, changed=False)
        self.requires_grad = requires_grad
        if context.recorder is not None:
            context.recorder.refuse_reuse(f"it makes a new {type(self).__name__} ({user_site()})")

    @api
    def assign(self, value: TensorLike) -> None:
        """Replace the value with another of the same shape. No gradient flows through this."""
        assign(self, value)

    data = vars(Tensor)["data"].setter(assign)  # as in PyTorch's `weight.data -= step`

    __iadd__, __isub__ = _in_place(elementwise.add), _in_place(elementwise.subtract)
    __imul__, __itruediv__ = _in_place(elementwise.multiply), _in_place(elementwise.divide)
    __ifloordiv__, __imod__ = _in_place(elementwise.floor_divide), _in_place(elementwise.remainder)
    __ipow__ = _in_place(elementwise.power)
