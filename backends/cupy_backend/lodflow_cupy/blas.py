"""Matrix products by cuBLAS, on parts of row-major arrays."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import cupy
import numpy as np

from lodflow_core.backend import BackendError, bfloat16
from lodflow_cupy.memory import Array, address, current

# Values of cuBLAS's enums. The mode keeps the partial sums of a narrow result in float32.
_DISALLOW_REDUCED_PRECISION_REDUCTION, _DEFAULT_ALGORITHM = 16, -1
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_BFLOAT16 = bfloat16()
_TYPES = {np.dtype("float32"): 0, np.dtype("float64"): 1, np.dtype("float16"): 2, _BFLOAT16: 14}
_AMPERE = 80  # the first architecture with TF32 and bfloat16
_MAX_SIZE = 2**31 - 1
_ONE_AND_ZERO = np.array([1, 0], "float32"), np.array([1, 0], "float64")
_SINGLE, _DOUBLE = ((x.ctypes.data, x.ctypes.data + x.itemsize) for x in _ONE_AND_ZERO)


class Matrix(NamedTuple):
    """A matrix within `array`, starting at element `start`, with a row stride of `pitch`."""

    array: Array
    pitch: int
    start: int = 0
    transposed: bool = False
    batch_pitch: int = 0

    def arguments(self) -> tuple[int, int, int]:
        """Its address, type and pitch, as cuBLAS takes them."""
        dtype = self.array.dtype
        return address(self.array) + self.start * dtype.itemsize, _TYPES[dtype], self.pitch


class _Handle:
    """A private cuBLAS handle, since other users of CuPy's handle may change its math mode."""

    def __init__(self, device: Any) -> None:
        self.library = cupy.cuda.cublas
        try:
            self.pointer = self.library.create()
        except self.library.CUBLASError as error:
            raise BackendError(
                f"cuBLAS cannot start ({error}); most often the GPU is out of memory.",
                fix="use smaller batches, or stop other programs on this GPU.",
            ) from None
        weakref.finalize(self, self.library.destroy, self.pointer).atexit = False
        self.library.setMathMode(self.pointer, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        is_reduced = device.precision == "tf32" and device.architecture >= _AMPERE
        single = _COMPUTE_32F_FAST_TF32 if is_reduced else _COMPUTE_32F
        # By the size of a factor's elements: the type of the sums, and the addresses of 1 and 0.
        self.sums = {
            2: (_COMPUTE_32F, *_SINGLE),
            4: (single, *_SINGLE),
            8: (_COMPUTE_64F, *_DOUBLE),
        }


def takes(dtype: np.dtype) -> bool:
    """Whether cuBLAS multiplies this type of float on the current GPU."""
    return current.device.architecture >= _AMPERE or dtype != _BFLOAT16


def multiply(
    out: Matrix, a: Matrix, b: Matrix, rows: int, inner: int, columns: int, batch: int = 1
) -> None:
    """out [rows, columns] = a [rows, inner] @ b [inner, columns]. No size is 0.

    Narrow floats use tensor cores, with float32 sums; `out` may then be float32.
    """
    if max(rows, inner, columns, batch) > _MAX_SIZE:
        raise BackendError(
            f"cuBLAS cannot multiply [{rows}, {inner}] by [{inner}, {columns}].",
            fix="keep each size below 2**31, with smaller batches.",
        )
    thread = current.device.thread
    handle = thread.blas = thread.blas or _Handle(current.device)
    compute, one, zero = handle.sums[a.array.dtype.itemsize]
    # cuBLAS is column-major, so it is asked for the transposed product.
    head = (handle.pointer, b.transposed, a.transposed, columns, rows, inner, one)
    if batch == 1:
        matrices = (*b.arguments(), *a.arguments(), zero, *out.arguments())
        handle.library.gemmEx(*head, *matrices, compute, _DEFAULT_ALGORITHM)
    else:
        factors = (*b.arguments(), b.batch_pitch, *a.arguments(), a.batch_pitch)
        batches = (*factors, zero, *out.arguments(), out.batch_pitch)
        handle.library.gemmStridedBatchedEx(*head, *batches, batch, compute, _DEFAULT_ALGORITHM)
