"""The tensors that go into a predictor and come out of it."""

from __future__ import annotations

import enum
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.base import shorten, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, FeedError, api

Offsets = Sequence[Sequence[int]]


class PaddleDType(enum.IntEnum):
    """Fluid has the first three. The others let any array pass unchanged."""

    FLOAT32 = 0
    INT64 = 1
    INT32 = 2
    UINT8 = 3
    INT8 = 4
    FLOAT16 = 5
    FLOAT64 = 6
    BOOL = 7
    INT16 = 8


_NUMPY_TYPES = [np.dtype(each.name.lower()) for each in PaddleDType]
_PADDLE_TYPES = dict(zip(_NUMPY_TYPES, PaddleDType, strict=True))


class PaddlePlace(enum.IntEnum):
    UNK = -1
    CPU = 0
    GPU = 1


def _numpy_type(dtype: PaddleDType) -> np.dtype[Any]:
    if not isinstance(dtype, int) or not 0 <= dtype < len(_NUMPY_TYPES):
        raise ArgumentTypeError(
            f"The dtype is {shorten(dtype)}.", fix="use one such as PaddleDType.INT64."
        )
    return _NUMPY_TYPES[dtype]


def paddle_type(array: np.ndarray) -> PaddleDType:
    return _PADDLE_TYPES[array.dtype]


@api
def paddle_dtype_size(dtype: PaddleDType) -> int:
    return _numpy_type(dtype).itemsize


def as_array(op_name: str, data: Any, copy: bool = True) -> np.ndarray:
    """Read an array, or a list in which floats mean float32."""
    if type(data) is np.ndarray and data.dtype in _PADDLE_TYPES:
        return data.astype(data.dtype, order="C", copy=copy)
    try:
        array = np.asarray(data)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise ArgumentTypeError(
            f"{op_name} needs a regular array of numbers, not {shorten(data)}.",
            fix="put the rows of all sequences end to end, and give their offsets as the LoD.",
        )
    dtype = array.dtype.newbyteorder("=")
    if array.dtype.kind == "f" and isinstance(data, list | tuple):
        dtype = np.dtype("float32")
    elif dtype not in _PADDLE_TYPES:
        dtype = np.dtype("int64")
    return array.astype(dtype, order="C", copy=copy)


def as_offsets(label: str, lod: Any) -> list[list[int]]:
    try:
        return [[whole_number(label, "an offset", x) for x in level] for level in lod]
    except TypeError:
        raise ArgumentTypeError(
            f"{label} is {shorten(lod)}, not a list of lists of offsets.",
            fix="give one list for each level: [[0, 3, 5]] is two sequences, of 3 and 2 rows.",
        ) from None


class PaddleBuf:
    """Untyped bytes, made from a size, an array, or a list that is stored as float32."""

    @api
    def __init__(self, data: Any = 0) -> None:
        self._bytes = np.zeros(0, np.uint8)
        if isinstance(data, int):
            self.resize(data)
        else:
            self.reset(data)

    @classmethod
    def _around(cls, array: np.ndarray) -> PaddleBuf:
        buffer = cls.__new__(cls)
        buffer._bytes = array.reshape(-1).view(np.uint8)
        return buffer

    @api
    def reset(self, data: Any) -> None:
        array = as_array("PaddleBuf", data)
        array = array.astype(np.float32) if isinstance(data, list | tuple) else array
        self._bytes = array.reshape(-1).view(np.uint8)

    @api
    def resize(self, length: int) -> None:
        """Make room for `length` bytes. A buffer that is large enough stays as it is."""
        if whole_number("PaddleBuf", "the length", length) > self.length():
            self._bytes = np.zeros(length, np.uint8)

    def length(self) -> int:
        return self._bytes.size

    def empty(self) -> bool:
        return not self.length()

    def _view(self, dtype: Any) -> np.ndarray:
        size = self._bytes.size
        return self._bytes[: size - size % np.dtype(dtype).itemsize].view(dtype)

    @api
    def tolist(self, dtype: str) -> list[Any]:
        if not isinstance(dtype, str) or dtype.upper() not in PaddleDType.__members__:
            raise ArgumentError(
                f"PaddleBuf.tolist: the dtype is {shorten(dtype)}.",
                fix="use 'float32', 'int64' or 'int32'.",
            )
        return list(self._view(dtype.lower()).tolist())

    def float_data(self) -> list[float]:
        return self.tolist("float32")

    def int64_data(self) -> list[int]:
        return self.tolist("int64")

    def int32_data(self) -> list[int]:
        return self.tolist("int32")


class PaddleTensor:
    """A `name`, `shape`, `dtype`, `lod` (as offsets) and `data`, each of which may be assigned.

    With `copy=False` it shares the memory of a contiguous array.
    """

    __slots__ = ("data", "dtype", "lod", "name", "shape")

    @api
    def __init__(self, data: Any = None, name: str = "", lod: Offsets = (), copy: bool = True):
        array = as_array("PaddleTensor", np.zeros(0, np.float32) if data is None else data, copy)
        self.name, self.dtype, self.data = name, paddle_type(array), PaddleBuf._around(array)
        self.shape = [] if data is None else list(array.shape)
        self.lod = as_offsets("PaddleTensor's lod", lod)

    @classmethod
    def _of(cls, name: str, array: np.ndarray, offsets: list[list[int]]) -> PaddleTensor:
        tensor, array = cls.__new__(cls), as_array("PaddleTensor", array, copy=False)
        tensor.name, tensor.dtype, tensor.data = name, paddle_type(array), PaddleBuf._around(array)
        tensor.shape, tensor.lod = list(array.shape), offsets
        return tensor

    @api
    def as_ndarray(self) -> np.ndarray:
        return self._array("The PaddleTensor").copy()

    def _array(self, subject: str) -> np.ndarray:
        if not isinstance(self.data, PaddleBuf):
            raise FeedError(
                f"{subject} has a {type(self.data).__name__} as its data.",
                fix="assign PaddleBuf(array), or make it with PaddleTensor(array).",
            )
        dtype = _numpy_type(self.dtype)
        shape = [whole_number(subject, "a size", size) for size in self.shape]
        if math.prod(shape) * dtype.itemsize != self.data.length():
            raise FeedError(
                f"{subject} is {dtype}{shape}, which takes {math.prod(shape) * dtype.itemsize} "
                f"bytes, but its data has {self.data.length()}.",
                fix="make it with PaddleTensor(array), which sets shape and dtype. A PaddleBuf "
                "made from a list holds float32.",
            )
        return self.data._view(dtype).reshape(shape)

    def __repr__(self) -> str:
        return f"PaddleTensor(name={self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


@api
def paddle_tensor_to_bytes(tensor: PaddleTensor) -> bytes:
    """The record in which Fluid's C++ programs read a PaddleTensor."""
    name, data = tensor.name.encode(), tensor._array("The PaddleTensor").tobytes()
    parts = [struct.pack("<IQ", 0, len(name)), name, struct.pack("<Q", len(tensor.lod))]
    parts += [struct.pack(f"<Q{len(level)}Q", 8 * len(level), *level) for level in tensor.lod]
    rank = len(tensor.shape)
    parts += [struct.pack(f"<Q{rank}iiQ", rank, *tensor.shape, tensor.dtype, len(data)), data]
    return b"".join(parts)


class ZeroCopyTensor:
    """A predictor's input or output, which keeps its value from one run to the next."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._value: np.ndarray | None = None
        self._offsets: list[list[int]] = []
        self._shape = [0]

    def name(self) -> str:
        return self._name

    @api
    def reshape(self, shape: Sequence[int]) -> None:
        """Announce a shape. `copy_from_cpu` takes the shape of its array, as in Fluid."""
        self._shape = [whole_number("reshape", "a size", size) for size in shape]
        if self._value is not None:
            fits = math.prod(self._shape) == self._value.size
            self._value = self._value.reshape(self._shape) if fits else None

    @api
    def copy_from_cpu(self, data: Any) -> None:
        self._fill(as_array("copy_from_cpu", data), self._offsets)

    def _fill(self, array: np.ndarray, offsets: list[list[int]]) -> None:
        self._value, self._shape, self._offsets = array, list(array.shape), offsets

    def _filled(self) -> np.ndarray:
        if self._value is None:
            raise FeedError(
                f"The tensor {self._name!r} has no value yet.",
                fix="call copy_from_cpu on each input, then zero_copy_run, then read the outputs.",
            )
        return self._value

    @api
    def copy_to_cpu(self) -> np.ndarray:
        return self._filled().copy()

    @api
    def set_lod(self, lod: Offsets) -> None:
        self._offsets = as_offsets("The LoD", lod)

    def lod(self) -> list[list[int]]:
        return [list(level) for level in self._offsets]

    def shape(self) -> list[int]:
        return list(self._shape)

    @api
    def type(self) -> PaddleDType:
        return paddle_type(self._filled())
