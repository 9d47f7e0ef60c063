"""Matrix products by cuBLAS, on parts of row-major arrays."""

from __future__ import annotations

import weakref
from typing import NamedTuple

import cupy
import numpy as np

from lodflow_core.backend import BackendError
from lodflow_cupy.memory import Array, address, current

_TF32_MATH = 3  # CUBLAS_TF32_TENSOR_OP_MATH, which CuPy does not name
_MAX_SIZE = 2**31 - 1
_FACTORS = {dtype: np.array([1, 0], dtype) for dtype in map(np.dtype, ("float32", "float64"))}
_FACTOR_ADDRESSES = {dtype: pair.ctypes.data for dtype, pair in _FACTORS.items()}


class Matrix(NamedTuple):
    """A matrix within `array`, starting at element `start`, with a row stride of `pitch`."""

    array: Array
    pitch: int
    start: int = 0
    transposed: bool = False
    batch_pitch: int = 0


class _Handle:
    """A private cuBLAS handle, since other users of CuPy's handle may change its math mode."""

    def __init__(self, precision: str) -> None:
        self.library = cupy.cuda.cublas
        try:
            self.pointer = self.library.create()
        except self.library.CUBLASError as error:
            raise BackendError(
                f"cuBLAS cannot start ({error}); most often the GPU is out of memory.",
                fix="use smaller batches, or stop other programs on this GPU.",
            ) from None
        weakref.finalize(self, self.library.destroy, self.pointer).atexit = False
        if precision == "tf32":
            self.library.setMathMode(self.pointer, _TF32_MATH)


def multiply(
    out: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, columns: int, batch: int = 1
) -> None:
    """out [rows, columns] = a [rows, inner] @ b [inner, columns]. No size is 0."""
    if max(rows, inner, columns, batch) > _MAX_SIZE:
        raise BackendError(
            f"cuBLAS cannot multiply [{rows}, {inner}] by [{inner}, {columns}].",
            fix="keep each size below 2**31, with smaller batches.",
        )
    thread, dtype = current.device.thread, out.array.dtype
    handle = thread.blas = thread.blas or _Handle(current.device.precision)
    one, size, library = _FACTOR_ADDRESSES[dtype], dtype.itemsize, handle.library
    # cuBLAS is column-major, so it is asked for the transposed product.
    head = (handle.pointer, b.transposed, a.transposed, columns, rows, inner, one)
    at_a, at_b = address(a.array) + a.start * size, address(b.array) + b.start * size
    at_out = address(out.array) + out.start * size
    if batch == 1:
        gemm = library.sgemm if size == 4 else library.dgemm
        gemm(*head, at_b, b.pitch, at_a, a.pitch, one + size, at_out, out.pitch)
    else:
        gemm = library.sgemmStridedBatched if size == 4 else library.dgemmStridedBatched
        factors = (at_b, b.pitch, b.batch_pitch, at_a, a.pitch, a.batch_pitch)
        gemm(*head, *factors, one + size, at_out, out.pitch, out.batch_pitch, batch)
