"""Device arrays, and the GPU that they are made on."""

from __future__ import annotations

import math
import threading
from typing import Any, TypeAlias

import cupy
import numpy as np

from lodflow_core.backend import BackendError

Array: TypeAlias = cupy.ndarray
runtime = cupy.cuda.runtime


class _Current(threading.local):
    device: Any = None  # the CudaDevice of the innermost session


current = _Current()


def _bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def empty(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An uninitialised array from CuPy's pool."""
    try:
        return Array(shape, dtype)
    except cupy.cuda.memory.OutOfMemoryError:
        pool, total = cupy.get_default_memory_pool(), runtime.memGetInfo()[1]
        limit = pool.get_limit()
        raise BackendError(
            f"The GPU is out of memory: {dtype}{list(shape)} needs "
            f"{_bytes(math.prod(shape) * dtype.itemsize)}.",
            f"{current.device.description} has {_bytes(total)}, of which this process holds "
            f"{_bytes(pool.used_bytes())}"
            + (f"; CuPy's pool is limited to {_bytes(limit)}." if limit else "."),
            fix="use smaller batches, stop other programs on this GPU, or run inference under "
            "lodflow.no_grad().",
        ) from None


def stacked(count: int, shape: tuple[int, ...], dtype: np.dtype) -> list[Array]:
    """Uninitialised arrays that lie one after another in their `base`."""
    whole = empty((count, *shape), dtype)
    return [whole[at] for at in range(count)]


def zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    result = empty(shape, dtype)
    if result.size:
        runtime.memsetAsync(result.data.ptr, 0, result.nbytes, 0)
    return result


def duplicate(x: Array) -> Array:
    result = empty(x.shape, x.dtype)
    if result.size:
        runtime.memcpyAsync(result.data.ptr, address(x), x.nbytes, runtime.memcpyDeviceToDevice, 0)
    return result


def address(x: Array) -> int:
    """The device address of `x`, which must be C-contiguous."""
    if not x._c_contiguous:
        raise TypeError("A CUDA kernel was given an array that is not C-contiguous.")
    return x.data.ptr


def address_or_null(x: Array | None) -> int:
    return 0 if x is None else address(x)
