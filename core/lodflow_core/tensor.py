"""Tensor and Variable."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

import lodflow_core as core
from lodflow_core import trees
from lodflow_core.context import context, guard, set_guarded, updates
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    GradientError,
    ShapeError,
    api,
    user_site,
)
from lodflow_core.hints import Absent, Unsettable
from lodflow_core.lod import LoD
from lodflow_core.program import Cut
from lodflow_core.values import Symbol, Value, unknown_yet

if TYPE_CHECKING:
    from lodflow_core.backend import Device

# What NumPy calls for `array + tensor` and the like. Apart from these two, ops has the same names.
_RENAMED_UFUNCS = {"bitwise_and": "logical_and", "bitwise_or": "logical_or"}
_OPERATOR_UFUNCS = frozenset(
    {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "matmul"}
    | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", *_RENAMED_UFUNCS}
)
DLPACK_CPU = (1, 0)


def _operator(name: str, swap: bool = False) -> Callable[..., Any]:
    @api
    def method(self: Tensor, *others: Any) -> Any:
        if name in ("equal", "not_equal") and not _is_comparable(others[0]):
            return NotImplemented
        function = getattr(core.ops, name)
        return function(*others, self) if swap else function(self, *others)

    return method


def _is_comparable(other: Any) -> bool:
    return isinstance(other, Value | int | float | list | tuple | range) or hasattr(
        other, "__array__"
    )


def _in_place(name: str) -> Callable[..., Any]:
    @api
    def method(self: Variable, other: Any) -> Variable:
        if self.requires_grad and context.grad_enabled:
            raise GradientError(
                "A parameter cannot be changed in place while gradients are recorded.",
                fix="do it under `with lodflow.no_grad():`, or write `x = x + y` for a new tensor.",
            )
        with updates.lock:
            self.assign(getattr(core.ops, name)(self, other))
        return self

    return method


def _method(name: str) -> Callable[..., Tensor]:
    @api
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for unset in ("out", "dtype"):  # as np.sum(x) and np.mean(x) pass them
            if name != "cast" and kwargs.get(unset, ...) is None:
                del kwargs[unset]
        return getattr(core.ops, name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"The same as `ops.{name}(self, ...)`."
    return method


def _read_only(name: str, instead: str) -> Any:
    @api
    def refuse(self: Tensor, value: Any) -> None:
        raise ArgumentTypeError(
            f"A tensor's {name} cannot be set.", fix=f"make a new tensor with {instead}."
        )

    return property(attrgetter(f"_{name}"), refuse)


def _unless_cut_off(name: str, arguments: Any, result: Any) -> Any:
    """NumPy's result, unless it holds floats through which a gradient should have flowed."""
    if context.grad_enabled and any(
        isinstance(x, Tensor) and x.requires_grad for x in trees.flatten(arguments)[0]
    ):
        for x in trees.flatten(result)[0]:
            if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc":
                raise GradientError(
                    f"np.{name} would cut this tensor off from its gradient.",
                    fix="use lodflow.ops, or pass x.numpy() if only the value matters.",
                )
    return result


class Tensor(Value):
    """An immutable array whose rows (axis 0) a LoD may divide into nested sequences.

    Make one with `lodflow.tensor`. `shape` is that of the packed array, and `lod` is None for a
    dense tensor. While a function is traced, tensors have no values, and sizes that depend on the
    input are symbols.
    """

    __slots__ = ("_dtype", "_lod", "_shape", "device", "name", "storage", "variable")
    __hash__ = object.__hash__

    storage: Any  # the backend's own array, which nothing may write to
    device: Device | None  # what holds `storage`; None for a NumPy array on the host
    name: str | None  # set for a program's inputs, so that errors can name them
    variable: Variable | None  # the state that a traced tensor was read from

    # Kernels and plans trust these, so they cannot be set.
    dtype: np.dtype = _read_only("dtype", "x.astype(dtype)")
    shape: tuple[Any, ...] = _read_only("shape", "x.reshape(shape)")
    lod: Any = _read_only("lod", "ops.with_lod(x, lod) or lodflow.tensor(x, lengths=...)")

    @api
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("Tensor is not called directly.", fix="use lodflow.tensor(data).")

    def _fill(self, dtype: np.dtype, shape: tuple[Any, ...], lod: Any, data: Any) -> None:
        self.block = self.node = self.device = self.name = self.variable = None
        self.tracked, self.index = False, 0
        self._dtype, self._shape, self._lod, self.storage = dtype, shape, lod, data

    @staticmethod
    def spec(dtype: np.dtype, shape: tuple[Any, ...], lod: Any = None) -> Tensor:
        """A tensor that has a type but no data yet: what an op's rule returns."""
        tensor = Tensor.__new__(Tensor)
        tensor._fill(dtype, shape, lod, None)
        return tensor

    @staticmethod
    def wrap(data: Any, lod: LoD | None = None, device: Device | None = None) -> Tensor:
        """Adopt an array without copying or checking it."""
        tensor = Tensor.__new__(Tensor)
        tensor._fill(data.dtype, data.shape, lod, data)
        tensor.device = device
        return tensor

    def symbols(self) -> Iterator[Symbol]:
        return (part for part in (*self.shape, self.lod) if isinstance(part, Symbol))

    def clone(self, rename: Callable[[Any], Any]) -> Tensor:
        return Tensor.spec(self.dtype, tuple(map(rename, self.shape)), rename(self.lod))

    def data_on(self, device: Device) -> Any:
        """The array as `device` holds it, moved there first if need be."""
        if self.device is not device:
            self.storage, self.device = device.from_host(self._host()), device
        return self.storage

    def _host(self) -> np.ndarray:
        if self.block is not None:
            raise core.dispatch.symbolic_misuse(self)
        return (
            np.asarray(self.storage) if self.device is None else self.device.to_host(self.storage)
        )

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor."""
        return self.tracked and type(self.node) is not Cut

    @requires_grad.setter
    @api
    def requires_grad(self, wanted: bool) -> None:
        raise ArgumentTypeError(
            "requires_grad can be set only on a parameter or a variable.",
            fix="use lodflow.tensor(x, requires_grad=True), or x.detach().",
        )

    data = _read_only("data", "lodflow.tensor(values)").getter(lambda self: self.detach())

    @property
    def values(self) -> Tensor:
        """The packed rows, without the LoD."""
        return core.ops.with_lod(self, None)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return core.ops.transpose(self)

    @api
    def numpy(self) -> np.ndarray:
        """A NumPy copy of the packed rows."""
        return np.array(self._host())

    asnumpy = numpy

    @api
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        view = self._host().view()
        view.flags.writeable = False
        return np.array(view, dtype=dtype, copy=copy)

    def _is_on_accelerator(self) -> bool:
        is_exportable = self.block is None and hasattr(self.storage, "__dlpack__")
        return is_exportable and not isinstance(self.storage, np.ndarray | np.generic)

    @api
    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """The packed rows, for any library's `from_dlpack`. They must not be written to."""
        data = self.storage if self._is_on_accelerator() else self._host()
        # A variable is updated in place, and PyTorch aborts on a stride that is negative.
        must_copy = isinstance(self, Variable) or any(step < 0 for step in data.strides)
        if isinstance(data, np.ndarray):
            if (options.get("max_version") or (0,))[0] >= 1:
                data = data.view()
                data.flags.writeable = False
            else:  # older consumers cannot be told that memory is read-only
                must_copy |= not data.flags.writeable
        if must_copy and copy is False:
            raise BufferError("This tensor's memory cannot be shared; leave copy= unset.")
        return (data.copy() if must_copy or copy else data).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.storage.__dlpack_device__() if self._is_on_accelerator() else DLPACK_CPU

    @api
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        if name in _OPERATOR_UFUNCS and method == "__call__" and not kwargs:
            return getattr(core.ops, _RENAMED_UFUNCS.get(name, name))(*inputs)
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
    def tolist(self) -> Any:
        """Nested Python lists: the LoD's levels, then the axes of a row."""
        return core.convert.nest(self._host().tolist(), self.lod)

    @api
    def to_arrays(self) -> list[Any]:
        """One NumPy array [length, ...] for each innermost sequence, nested as the LoD is."""
        return core.convert.nest(self.numpy(), core.ops.lod_of(self, "to_arrays"))

    @api
    def to_padded(self, value: float = 0) -> tuple[np.ndarray, Any]:
        """NumPy arrays `(padded, lengths)`, as `lodflow.from_padded` takes them.

        One level gives [sequences, longest, ...] and [sequences]. Each further level adds an axis
        to `padded`, and `lengths` is then a list with one array a level.
        """
        return core.convert.to_padded(self, value)

    @api
    def item(self) -> Any:
        """The only element, as a Python number."""
        array = self._host()
        if array.size != 1:
            raise ShapeError(
                f"A tensor of shape {self.shape} is not one number.",
                fix="reduce it first (sum, mean, any, all), or take all values with .tolist().",
            )
        return array.item()

    @api
    def __bool__(self) -> bool:
        return bool(self.item())

    @api
    def __int__(self) -> int:
        value = self.item()
        if not math.isfinite(value):
            raise ArgumentError(f"{value} is not a whole number.", fix="read it with .item().")
        return int(value)

    @api
    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise DTypeError(
                f"A tensor of {self.dtype}{list(self.shape)} is not an index.",
                fix="use an integer scalar, or take the values with .tolist().",
            )
        return self.item()

    @api
    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    @api
    def __float__(self) -> float:
        return float(self.item())

    @api
    def __len__(self) -> int:
        """The number of outermost sequences, or of rows if there is no LoD."""
        if not self.shape:
            raise ArgumentTypeError("A scalar tensor has no length.", fix="read it with .item().")
        length = self.shape[0] if self.lod is None else self.lod.count(0)
        if isinstance(length, Symbol):
            raise unknown_yet(
                "This tensor's length",
                "use x.lod.count(0) for sequences or x.shape[0] for rows; loop with ops.scan.",
            )
        return int(length)

    @api
    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    @api
    def __contains__(self, value: Any) -> bool:
        """Whether any element equals `value`."""
        return _is_comparable(value) and bool((self == value).any())

    @api
    def __getitem__(self, key: Any) -> Tensor:
        """Index as NumPy does, except that with a LoD the first index picks sequences."""
        return core.ops.getitem(self, key)

    @api
    def __setitem__(self, key: Any, value: Any) -> None:
        raise ArgumentTypeError(
            "Tensors cannot be changed in place.",
            fix="build a new one with ops.where or ops.concat; set a parameter with .assign().",
        )

    @api
    def reshape(self, *shape: Any) -> Tensor:
        """The same as `ops.reshape(self, shape)`; the sizes may also be given one by one."""
        is_packed = len(shape) == 1 and isinstance(shape[0], Sequence)
        return core.ops.reshape(self, shape[0] if is_packed else shape)

    astype, detach, transpose = _method("cast"), _method("stop_gradient"), _method("transpose")
    sum, mean, max, min = _method("sum"), _method("mean"), _method("max"), _method("min")
    argmax, argmin = _method("argmax"), _method("argmin")
    any, all = _method("any"), _method("all")

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", True)
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")

    def __pos__(self) -> Tensor:
        return core.tracing.snapshot(self)

    @api
    def __xor__(self, other: Any) -> Tensor:
        return (self | other) & ~(self & other)

    __rxor__ = __xor__

    backward = Absent("call optimizer.minimize(loss), or get gradients from lodflow.grad(loss, x).")
    grad = Unsettable("gradients are returned, not stored: use lodflow.grad(loss, x).")
    size = Absent("use x.shape, or len(x) for the number of sequences.")
    lengths = Absent("use x.lod.lengths(), or ops.sequence_lengths(x) for a tensor.")
    view = Absent("use x.reshape(...).")
    to = Absent("convert with x.astype(dtype); choose the device with lodflow.set_backend.")
    cuda = Absent("choose the device with lodflow.set_backend; tensors move by themselves.")
    cpu = Absent("x.numpy() copies the values to the host from any device.")

    @api
    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_tensor, (self._host(), self.lod, self.tracked and self.node is None)

    @api
    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        return core.display.show_tensor(self)


class Marked(Tensor):
    """A tensor whose class says where it came from. Compiled functions keep that class."""

    __slots__ = ()

    @classmethod
    def of(cls, new: Tensor) -> Tensor:
        """Mark a tensor that nothing else refers to yet."""
        new.__class__ = cls
        return new


class Variable(Tensor):
    """Dense state that outlives a step: a parameter, an optimizer's moment, a counter.

    A compiled function reads it when it starts and writes it when it has succeeded.
    """

    __slots__ = ("version",)

    @api
    def __init__(self, value: Any, dtype: Any = None, *, requires_grad: bool = False) -> None:
        array = core.convert.variable_array(value, dtype)
        Value.__init__(self)
        self._dtype, self._shape = array.dtype, array.shape
        self._lod = self.name = self.variable = None
        self.version = 0  # counts writes, so that a stale gradient is refused
        self.adopt(array, None, changed=False)
        self.requires_grad = requires_grad
        if context.recorder is not None:
            context.recorder.refuse_reuse(f"it makes a new {type(self).__name__} ({user_site()})")

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this variable. Set it to False to freeze a parameter."""
        guard(self, "tracked")
        return self.tracked

    @requires_grad.setter
    @api
    def requires_grad(self, wanted: bool) -> None:
        if not isinstance(wanted, bool):  # ops is not yet loaded when the first variable is made
            wanted = core.ops.inputs.flag(type(self).__name__, "requires_grad", wanted)
        if wanted and self.dtype.kind != "f":
            raise DTypeError(
                f"A {type(self).__name__} of {self.dtype} cannot have a gradient.",
                fix="give it dtype='float32'; keep a counter in a lodflow.Variable.",
            )
        set_guarded(self, "tracked", wanted)

    def data_on(self, device: Device) -> Any:
        if self.device is not device:  # a copy, because updates write into it
            self.adopt(device.from_host(np.array(self._host(), order="C")), device, changed=False)
        return self.storage

    def adopt(self, data: Any, device: Device | None, changed: bool = True) -> None:
        """Take `data`, which nothing else refers to, as the new value."""
        self.storage, self.device = data, device
        self.version += changed

    def _host(self) -> np.ndarray:
        if context.scope is not None:
            raise unknown_yet(
                "This variable's value", "compute with the variable itself, or read it outside."
            )
        return super()._host()

    @api
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._host(), dtype=dtype)

    @api
    def assign(self, value: Any) -> None:
        """Replace the value with another of the same shape. No gradient flows through this."""
        core.dispatch.assign(self, value)

    data = vars(Tensor)["data"].setter(assign)  # as in PyTorch's `weight.data -= step`

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __ifloordiv__, __imod__ = _in_place("floor_divide"), _in_place("remainder")
    __ipow__ = _in_place("power")

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_variable, (type(self), super()._host(), self.tracked)


def _restore_tensor(array: np.ndarray, lod: LoD | None, tracked: bool) -> Tensor:
    tensor = Tensor.wrap(array, lod)
    tensor.tracked = tracked
    return tensor


def _restore_variable(cls: type[Variable], array: np.ndarray, tracked: bool) -> Variable:
    variable = cls.__new__(cls)
    Variable.__init__(variable, array, requires_grad=tracked)
    return variable
