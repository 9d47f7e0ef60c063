"""LoDTensor: Fluid's mutable holder of an array and its LoD, for feeds, fetches and scopes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodflow_core.base import updates
from lodflow_core.errors import IndexRangeError, LoDError, TraceError, api, plural
from lodflow_core.lod import LoD, brief
from lodflow_core.plugins import Device
from lodflow_core.primitives import from_data
from lodflow_core.tensor import Tensor
from lodflow_fluid.places import CPUPlace, Place
from lodflow_fluid.var_types import VarType, numpy_dtype, var_type


def _is_blank(levels: Any) -> bool:
    return levels is None or (isinstance(levels, (list, tuple)) and not levels)


class LoDTensor:
    """An array with LoD levels, which can be set in either order. `np.array(t)` reads it."""

    __slots__ = ("_data", "_device", "_is_shared", "_lod")

    @api
    def __init__(self, recursive_sequence_lengths: Any = None) -> None:
        self._data: Any = None
        self._device: Device | None = None
        self._lod: LoD | None = None
        self._is_shared = False  # if so, the executor copies `_data` before it updates it
        if not _is_blank(recursive_sequence_lengths):
            self._lod = LoD.from_lengths(recursive_sequence_lengths)

    @staticmethod
    def of(tensor: Tensor) -> LoDTensor:
        """A holder of a lodflow tensor's values and LoD."""
        holder = LoDTensor.__new__(LoDTensor)
        holder._hold(tensor)
        return holder

    def _hold(self, tensor: Tensor) -> None:
        if type(tensor) is not Tensor:  # a variable's own array changes
            tensor = Tensor.wrap(tensor.numpy(), tensor.lod)
        self._data, self._device, self._lod = tensor.storage, tensor.device, tensor.lod
        self._is_shared = True

    def _require_values(self) -> None:
        if self._data is None:
            raise TraceError(
                "This LoDTensor holds no values.",
                fix="call .set(array, place); for a parameter, run the startup program first.",
            )

    def _covers_rows(self) -> bool:
        return self._lod is None or self._data.shape[:1] == (self._lod.rows,)

    def tensor(self) -> Tensor:
        """The values and LoD as a lodflow tensor, which later changes here leave alone."""
        self._require_values()
        if not self._covers_rows():
            raise self._misfit(self._lod)
        self._is_shared = True
        return Tensor.wrap(self._data, self._lod, self._device)

    def _misfit(self, lod: Any) -> LoDError:
        lengths = lod.lengths()
        if len(lengths) > 1 and lengths[0] == 0 and lengths[-1] == self._data.shape[0]:
            fix = f"these look like offsets: give the lengths {brief(np.diff(lengths))}."
        else:
            fix = "make the lengths add up to the number of rows."
        return LoDError(
            f"The LoD covers {plural(lod.rows, 'row')}, but the tensor has the shape "
            f"{self.shape()}.",
            f"Its innermost lengths are {brief(lod.lengths())}, and its offsets "
            f"{brief(lod.offsets[-1])}.",
            fix=f"{fix} Only set_lod takes offsets.",
        )

    def _data_on(self, device: Device, to_update: bool = False) -> Any:
        with updates.lock:  # or a run that only reads could put an older value back
            if self._device is not device:
                self._data, self._device = device.from_host(self._host()), device
            if to_update and self._is_shared:
                with device.session():
                    self._data, self._is_shared = device.copy(self._data), False
            return self._data

    def adopt(self, data: Any, device: Device | None, changed: bool = True) -> None:
        """Take the new value that a plan has computed from this one."""
        self._data, self._device = data, device

    def _host(self) -> np.ndarray:
        if self._device is not None:
            return self._device.to_host(self._data)
        self._require_values()
        return self._data

    @api
    def set(self, array: Any, place: Place | None = None, zero_copy: bool = False) -> None:
        """Take a copy of `array`. The LoD stays as it is. uint16 holds the bits of float16."""
        if not isinstance(array, np.ndarray) or array.dtype == object:
            array = np.asarray(array) if isinstance(array, LoDTensor | Tensor) else array
            array = from_data(array, None, 0).storage
        elif array.dtype == np.uint16:
            array = array.view(np.float16)
        dtype = numpy_dtype(array.dtype.newbyteorder("="))
        self._data = np.array(array, dtype, order="C", ndmin=1)
        self._device, self._is_shared = None, False

    def _set_checked(self, lod: LoD | None) -> None:
        if lod is not None and self._data is not None and lod.rows != self._data.shape[0]:
            raise self._misfit(lod)
        self._lod = lod

    @api
    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        """Set the LoD from offsets, one list a level: `[[0, 2, 5]]`."""
        try:
            checked = None if _is_blank(lod) else LoD(lod)
        except LoDError as error:
            if "lengths" in (error.fix or ""):
                error.fix = (
                    "set_lod takes offsets, which start at 0 and never fall; for lengths, call "
                    "set_recursive_sequence_lengths."
                )
            raise
        self._set_checked(checked)

    @api
    def set_recursive_sequence_lengths(self, recursive_sequence_lengths: Any) -> None:
        """Set the LoD from lengths, one list a level: `[[2, 3]]`."""
        lengths = recursive_sequence_lengths
        self._set_checked(None if _is_blank(lengths) else LoD.from_lengths(lengths))

    def lod(self) -> list[list[int]]:
        """The offsets, one list a level."""
        return [] if self._lod is None else self._lod.tolist()

    def recursive_sequence_lengths(self) -> list[list[int]]:
        """The lengths, one list a level."""
        return [np.diff(level).tolist() for level in self.lod()]

    def has_valid_recursive_sequence_lengths(self) -> bool:
        """Whether the LoD covers exactly the rows."""
        return self._data is None or self._covers_rows()

    def shape(self) -> list[int]:
        return [0] if self._data is None else list(self._data.shape)

    _get_dims = shape

    def _is_initialized(self) -> bool:
        return self._data is not None

    @api
    def _dtype(self) -> VarType:
        self._require_values()
        return var_type(self._data.dtype)

    def _place(self) -> Place:
        return CPUPlace()

    def _checked_position(self, offset: int) -> int:
        self._require_values()
        size = math.prod(self._data.shape)
        if not 0 <= offset < size:
            raise IndexRangeError(
                f"The offset {offset} is outside the tensor, which has {plural(size, 'element')}.",
                fix="count the elements from 0, row by row.",
            )
        return offset

    @api
    def _get_float_element(self, offset: int) -> float:
        position = self._checked_position(offset)
        return float(self._host().flat[position])

    @api
    def _set_float_element(self, offset: int, value: float) -> None:
        position, array = self._checked_position(offset), np.array(self)
        array.flat[position] = value
        self.set(array)

    _get_double_element, _set_double_element = _get_float_element, _set_float_element

    def _clear(self) -> None:
        self._data = self._device = None

    def _share_data_with(self, other: LoDTensor) -> LoDTensor:
        self._hold(other.tensor())
        return self

    def _copy(self, place: Place | None = None) -> LoDTensor:
        return LoDTensor.of(self.tensor())

    @api
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._host(), dtype)

    @api
    def __getitem__(self, key: Any) -> LoDTensor:
        """The rows indexed as in NumPy, without a LoD."""
        return LoDTensor.of(Tensor.wrap(np.array(self._host()[key], ndmin=1)))

    def __getstate__(self) -> Any:
        return None if self._data is None else np.array(self), self._lod

    def __setstate__(self, state: Any) -> None:
        (self._data, self._lod), self._device, self._is_shared = state, None, True

    def __repr__(self) -> str:
        if self._data is None:
            return "LoDTensor(no values)"
        return (
            f"LoDTensor(lod={self.lod()}, shape={self.shape()}, dtype={self._data.dtype},\n"
            f"{self._host()})"
        )


class LoDTensorArray(list[LoDTensor]):
    """A list of LoDTensors: what fetching a tensor array gives."""
