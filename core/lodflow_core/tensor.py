"""Tensor and Variable."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base.arguments import flag
from lodflow_core.base.hints import Absent, Unsettable
from lodflow_core.base.thread_state import context, guard, set_guarded
from lodflow_core.errors import ArgumentError, ArgumentTypeError, DTypeError, ShapeError, api
from lodflow_core.ir.graph import Cut
from lodflow_core.ir.values import (
    AnyLoD,
    Dim,
    Scalar,
    Shape,
    Symbol,
    Value,
    keep,
    symbolic_misuse,
    unknown_yet,
)
from lodflow_core.lod import LoD, nest

if TYPE_CHECKING:
    from lodflow_core.plugins.kernels import Device

DLPACK_CPU = (1, 0)

Method = Callable[..., "Tensor"]


def read_only(name: str, instead: str) -> Any:
    """A property for the slot `_name`, whose setter raises an error that suggests `instead`."""

    @api
    def refuse(self: Tensor, value: Any) -> None:
        raise ArgumentTypeError(
            f"A tensor's {name} cannot be set.", fix=f"make a new tensor with {instead}."
        )

    return property(attrgetter(f"_{name}"), refuse)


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
    dtype: np.dtype = read_only("dtype", "x.astype(dtype)")
    shape: tuple[Any, ...] = read_only("shape", "x.reshape(shape)")
    lod: Any = read_only("lod", "ops.with_lod(x, lod) or lodflow.tensor(x, lengths=...)")

    # These call ops, which are defined in a higher layer, so `primitives.methods` attaches them.
    data: Tensor
    values: Tensor
    T: Tensor
    to_arrays: ClassVar[Callable[..., list[Any]]]
    to_padded: ClassVar[Callable[..., tuple[np.ndarray, Any]]]
    __eq__: ClassVar[Callable[..., Any]]
    __ne__: ClassVar[Callable[..., Any]]
    astype: ClassVar[Method]
    detach: ClassVar[Method]
    transpose: ClassVar[Method]
    reshape: ClassVar[Method]
    sum: ClassVar[Method]
    mean: ClassVar[Method]
    max: ClassVar[Method]
    min: ClassVar[Method]
    argmax: ClassVar[Method]
    argmin: ClassVar[Method]
    any: ClassVar[Method]
    all: ClassVar[Method]
    __getitem__: ClassVar[Method]
    __add__: ClassVar[Method]
    __radd__: ClassVar[Method]
    __sub__: ClassVar[Method]
    __rsub__: ClassVar[Method]
    __mul__: ClassVar[Method]
    __rmul__: ClassVar[Method]
    __truediv__: ClassVar[Method]
    __rtruediv__: ClassVar[Method]
    __floordiv__: ClassVar[Method]
    __rfloordiv__: ClassVar[Method]
    __mod__: ClassVar[Method]
    __rmod__: ClassVar[Method]
    __pow__: ClassVar[Method]
    __rpow__: ClassVar[Method]
    __matmul__: ClassVar[Method]
    __rmatmul__: ClassVar[Method]
    __and__: ClassVar[Method]
    __rand__: ClassVar[Method]
    __or__: ClassVar[Method]
    __ror__: ClassVar[Method]
    __xor__: ClassVar[Method]
    __rxor__: ClassVar[Method]
    __lt__: ClassVar[Method]
    __le__: ClassVar[Method]
    __gt__: ClassVar[Method]
    __ge__: ClassVar[Method]
    __neg__: ClassVar[Method]
    __pos__: ClassVar[Method]
    __abs__: ClassVar[Method]
    __invert__: ClassVar[Method]

    @api
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentTypeError("Tensor is not called directly.", fix="use lodflow.tensor(data).")

    def _fill(self, dtype: np.dtype, shape: Shape, lod: AnyLoD | None, data: Any) -> None:
        self.block = self.node = self.device = self.name = self.variable = None
        self.needs_grad, self.index = False, 0
        self._dtype, self._shape, self._lod, self.storage = dtype, shape, lod, data

    @staticmethod
    def spec(dtype: np.dtype, shape: Shape, lod: AnyLoD | None = None) -> Tensor:
        """A tensor with a type but no data: what an op's shape rule returns."""
        tensor = Tensor.__new__(Tensor)
        # As `_fill`, without the call: every op passes here.
        tensor.block = tensor.node = tensor.device = tensor.name = tensor.variable = None
        tensor.needs_grad, tensor.index, tensor.storage = False, 0, None
        tensor._dtype, tensor._shape, tensor._lod = dtype, shape, lod
        return tensor

    @staticmethod
    def wrap(data: Any, lod: LoD | None = None, device: Device | None = None) -> Tensor:
        """Adopt an array without copying or checking it."""
        tensor = Tensor.__new__(Tensor)
        # As `_fill`, without the call: every feed and fetch of a step passes here.
        tensor.block = tensor.node = tensor.name = tensor.variable = None
        tensor.needs_grad, tensor.index, tensor.device = False, 0, device
        tensor._dtype, tensor._shape, tensor._lod = data.dtype, data.shape, lod
        tensor.storage = data
        return tensor

    def symbols(self) -> Iterator[Symbol]:
        return (part for part in (*self.shape, self.lod) if isinstance(part, Symbol))

    def clone(self, rename: Callable[[Any], Any]) -> Tensor:
        if rename is keep:
            return Tensor.spec(self._dtype, self._shape, self._lod)
        return Tensor.spec(self.dtype, tuple(map(rename, self.shape)), rename(self.lod))

    def describe(self) -> str:
        """How an error message refers to this tensor."""
        return f"a tensor of shape {self.shape}"

    def data_on(self, device: Device) -> Any:
        """The array as `device` holds it, moved there first if need be."""
        if self.device is not device:
            self.storage, self.device = device.from_host(self._host()), device
        return self.storage

    def _host(self) -> np.ndarray:
        if self.block is not None:
            raise symbolic_misuse(self)
        return (
            np.asarray(self.storage) if self.device is None else self.device.to_host(self.storage)
        )

    @property
    def ndim(self) -> int:
        """The number of axes of the packed array. LoD levels do not count."""
        return len(self._shape)

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor."""
        return self.needs_grad and type(self.node) is not Cut

    @requires_grad.setter
    @api
    def requires_grad(self, wanted: bool) -> None:
        raise ArgumentTypeError(
            "requires_grad can be set only on a parameter or a variable.",
            fix="use lodflow.tensor(x, requires_grad=True), or x.detach().",
        )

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
        # The session gives the copy its GPU, and tells the consumer which stream to wait for.
        with self.device.session() if self.device else contextlib.nullcontext():
            return (data.copy() if must_copy or copy else data).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.storage.__dlpack_device__() if self._is_on_accelerator() else DLPACK_CPU

    @api
    def tolist(self) -> Any:
        """Nested Python lists: the LoD's levels, then the axes of a row."""
        return nest(self._host().tolist(), self.lod)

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
    def __setitem__(self, key: Any, value: Any) -> None:
        raise ArgumentTypeError(
            "Tensors cannot be changed in place.",
            fix="build a new one with ops.where or ops.concat; set a parameter with .assign().",
        )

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
        return _restore_tensor, (self._host(), self.lod, self.needs_grad and self.node is None)

    @api
    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)


class SupportsArray(Protocol):
    """An array of any library that NumPy can read."""

    def __array__(self) -> np.ndarray: ...


# What an op accepts as a tensor: see `lodflow.tensor` for how each is converted.
TensorLike: TypeAlias = Tensor | Scalar | float | SupportsArray | Sequence[Any]
# One size, which may be symbolic or held by an integer scalar; and one or several of them.
SizeLike: TypeAlias = Dim | np.integer | Tensor
ShapeLike: TypeAlias = SizeLike | Sequence[SizeLike] | np.ndarray


class Marked(Tensor):
    """Base of tensor subclasses that only tag a value. Compiled functions keep the tag."""

    __slots__ = ()

    @classmethod
    def of(cls, new: Tensor) -> Tensor:
        """Change the class of `new`, which nothing else may refer to yet, to this one."""
        new.__class__ = cls
        return new


class Owner(Protocol):
    """Another library's tensor, on whose memory a variable lies."""

    def read(self) -> np.ndarray:
        """The array that holds the value now."""

    def write(self, value: np.ndarray) -> None:
        """Take a new value."""


class Variable(Tensor):
    """Dense state that outlives a step: a parameter, an optimizer's moment, a counter.

    A compiled function reads it when it starts and writes it when it has succeeded.
    """

    __slots__ = ("owner", "version")

    # Bound by `primitives.methods`.
    __init__: ClassVar[Callable[..., None]]
    assign: ClassVar[Callable[..., None]]
    version: int  # counts writes, so that a stale gradient is refused
    owner: Owner | None  # set if the memory is another library's

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this variable. Set it to False to freeze a parameter."""
        guard(self, "needs_grad")
        return self.needs_grad

    @requires_grad.setter
    @api
    def requires_grad(self, wanted: bool) -> None:
        wanted = flag(type(self).__name__, "requires_grad", wanted)
        if wanted and not dtypes.is_float(self.dtype):
            raise DTypeError(
                f"A {type(self).__name__} of {self.dtype} cannot have a gradient.",
                fix="give it dtype='float32'; keep a counter in a lodflow.Variable.",
            )
        set_guarded(self, "needs_grad", wanted)

    def data_on(self, device: Device) -> Any:
        if self.owner is not None:
            # The owner writes unseen. A new array object keeps a packed copy from being reused.
            return device.from_host(np.asarray(self._host(), order="C").view())
        if self.device is not device:
            self.adopt(device.state_from_host(self._host()), device, changed=False)
        return self.storage

    def adopt(self, data: Any, device: Device | None, changed: bool = True) -> None:
        """Take `data`, which nothing else refers to, as the new value."""
        if self.owner is not None:
            self.owner.write(data if device is None else device.to_host(data))
            data, device = self.owner.read(), None
        self.storage, self.device = data, device
        self.version += changed

    def lend(self, owner: Owner) -> None:
        """Lie on the memory of `owner` from now on, which has this shape and any type."""
        array = owner.read()
        self.storage, self.device, self.owner, self._dtype = array, None, owner, array.dtype

    def _host(self) -> np.ndarray:
        if context.builder is not None:
            raise unknown_yet(
                "This variable's value", "compute with the variable itself, or read it outside."
            )
        if self.owner is not None:
            self.storage = self.owner.read()
        return super()._host()

    @api
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._host(), dtype=dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        array = super()._host() if self.owner is None else self.owner.read()
        return _restore_variable, (type(self), array, self.needs_grad)


def _restore_tensor(array: np.ndarray, lod: LoD | None, needs_grad: bool) -> Tensor:
    tensor = Tensor.wrap(array, lod)
    tensor.needs_grad = needs_grad
    return tensor


def _restore_variable(cls: type[Variable], array: np.ndarray, needs_grad: bool) -> Variable:
    variable = cls.__new__(cls)
    Variable.__init__(variable, array, requires_grad=needs_grad)
    return variable
