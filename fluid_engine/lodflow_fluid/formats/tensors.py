"""Parameter files: one LoDTensor record, or several end to end."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from lodflow_core.errors import DTypeError
from lodflow_fluid.formats import schema
from lodflow_fluid.formats.programs import MAX_DIMENSIONS
from lodflow_fluid.formats.schema import MalformedError

_MAX_DESCRIPTION_BYTES = 1024


class StoredTensor(NamedTuple):
    array: np.ndarray
    offsets: Sequence[Sequence[int]] = ()


def describe(dtype: np.dtype[Any] | None, shape: Sequence[int]) -> str:
    return f"{'' if dtype is None else dtype}{list(shape)}"


class TensorReader:
    """Reads records from a stream, and allocates only what the stream can fill."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.bytes_left = stream.seek(0, io.SEEK_END)
        stream.seek(0)

    def _take(self, count: int) -> bytes:
        data = self._stream.read(count) if count <= self.bytes_left else b""
        if len(data) < count:
            raise MalformedError("it ends inside a tensor's header")
        self.bytes_left -= count
        return data

    def _number(self, layout: str) -> int:
        return int(struct.unpack(layout, self._take(struct.calcsize(layout)))[0])

    def _version(self) -> None:
        if self._number("<I") != 0:
            raise MalformedError("it does not begin as a Fluid tensor does")

    def _offsets(self) -> list[list[int]]:
        depth = self._number("<Q")
        if depth > MAX_DIMENSIONS:
            raise MalformedError(f"it claims {depth} LoD levels, and the limit is {MAX_DIMENSIONS}")
        levels = [self._take(self._number("<Q")) for _ in range(depth)]
        if any(len(level) % 8 for level in levels):
            raise MalformedError("a level of its LoD is not a whole number of offsets")
        return [np.frombuffer(level, "<u8").tolist() for level in levels]

    def _elements(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
            raise MalformedError("its shape is impossible")
        size = math.prod(shape) * dtype.itemsize
        if size > self.bytes_left:
            raise MalformedError(
                f"it declares {describe(dtype, shape)}, which takes {size:,} bytes, but only "
                f"{self.bytes_left:,} follow"
            )
        if math.prod(filter(None, shape)) >= 1 << 48:  # an empty tensor can claim any other size
            raise MalformedError("its shape is impossible")
        raw = np.empty(size, np.uint8)
        if self._stream.readinto(raw.data) != size:  # type: ignore[attr-defined]
            raise MalformedError("it was cut short while it was read")
        self.bytes_left -= size
        flat = raw != 0 if dtype.kind == "b" else raw.view(dtype.newbyteorder("<"))
        return flat.astype(dtype, copy=False).reshape(shape)

    def read(self) -> StoredTensor:
        if not self.bytes_left:
            raise MalformedError("it ends before this tensor")
        self._version()
        offsets = self._offsets()
        self._version()
        size = self._number("<I")
        if size > _MAX_DESCRIPTION_BYTES:
            raise MalformedError("its header is garbled")
        described = schema.parse_message("Tensor", self._take(size))
        array = self._elements(schema.element_type(described), tuple(described.dims))
        below = len(array) if array.ndim else -1
        for level in reversed(offsets):
            if level[:1] != [0] or level[-1] != below or level != sorted(level):
                raise MalformedError("its LoD does not fit its rows")
            below = len(level) - 1
        return StoredTensor(array, offsets)


def write_tensor(stream: IO[bytes], tensor: StoredTensor) -> None:
    array = tensor.array
    if array.dtype not in schema.DTYPE_NUMBERS:
        raise DTypeError(f"Fluid's files cannot hold {array.dtype}.", fix="cast the variable.")
    described = schema.new_message("Tensor")
    described.dtype = schema.DTYPE_NUMBERS[array.dtype]
    described.dims.extend(array.shape or (1,))  # Fluid has no rank 0
    header = described.SerializeToString()
    stream.write(struct.pack("<IQ", 0, len(tensor.offsets)))
    for level in tensor.offsets:
        stream.write(struct.pack("<Q", 8 * len(level)) + np.asarray(level, "<u8").tobytes())
    stream.write(struct.pack("<Ii", 0, len(header)) + header)
    stream.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).data)
