"""A GPU: its sessions, its transfers and its deferred checks.

All work goes to the default stream, so it runs in the order of the calls, from whichever thread.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from lodflow_core.backend import BackendError, Compilation, Device
from lodflow_core.errors import LodflowError
from lodflow_cupy.checks import RangeCheck, launch_checks
from lodflow_cupy.memory import Array, current, duplicate, empty, runtime, zeros
from lodflow_cupy.staging import Staging

_MAX_PINNED = 1 << 26  # bytes; CuPy's pool would never give a larger buffer back
_MAX_IN_FLIGHT = 1 << 28
_MAX_PREFETCHED = 1 << 20
_PRECISIONS = ("float32", "tf32")


class _Thread(threading.local):
    """One thread's work on one GPU."""

    def __init__(self) -> None:
        self.depth = 0  # of sessions
        self.checks: list[RangeCheck] = []
        self.flag: Array | None = None
        self.blas: Any = None


class _Session:
    """Makes a GPU current. Leaving the outermost session resolves all deferred checks."""

    __slots__ = ("_device", "_gpu_before", "_outer")

    def __init__(self, device: CudaDevice) -> None:
        self._device = device

    def __enter__(self) -> None:
        device, self._outer = self._device, current.device
        if self._outer is not device:
            self._gpu_before = runtime.getDevice()
            if self._gpu_before != device.number:
                runtime.setDevice(device.number)
            cupy.cuda.Stream.null.__enter__()
            current.device, device.prefetched = device, {}
        device.thread.depth += 1

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        device, thread = self._device, self._device.thread
        try:
            # A check that failed earlier is the cause of whatever went wrong after it.
            if thread.depth == 1 and thread.checks and isinstance(error, LodflowError | None):
                device.settle(())
        finally:
            thread.depth -= 1
            if thread.depth == 0 and thread.checks:
                thread.checks, thread.flag = [], None
            if self._outer is not device:
                current.device = self._outer
                cupy.cuda.Stream.null.__exit__(None, None, None)
                if self._gpu_before != device.number:
                    runtime.setDevice(self._gpu_before)


def _pinned(shape: tuple[int, ...], dtype: np.dtype, size: int) -> tuple[Any, np.ndarray]:
    memory = cupy.cuda.alloc_pinned_memory(size)
    return memory, np.ndarray(shape, dtype, memory)


class CudaDevice(Device):
    """Its arrays are C-contiguous `cupy.ndarray`s."""

    def __init__(self, number: int) -> None:
        self.precision = os.environ.get("LODFLOW_CUDA_PRECISION") or _PRECISIONS[0]
        if self.precision not in _PRECISIONS:
            raise BackendError(
                f"LODFLOW_CUDA_PRECISION is {self.precision!r}.", fix="set it to float32 or tf32."
            )
        facts = runtime.getDeviceProperties(number)
        self.number, self.architecture = number, 10 * facts["major"] + facts["minor"]
        self.description = f"{facts['name'].decode()} (cupy:{number})"
        self.processors = facts["multiProcessorCount"]
        # Shared memory for a block of a persistent kernel; 0 without cooperative launches.
        self.persistent_bytes = facts["sharedMemPerBlockOptin"] * bool(facts["cooperativeLaunch"])
        self.compilations: list[Compilation] = []
        self.functions: dict[Any, Any] = {}
        self.thread = _Thread()
        self.waits = 0  # how often the host has waited for this GPU
        self.prefetched: dict[int, tuple[Array, np.ndarray]] = {}
        self._staging = Staging()

    def session(self) -> _Session:
        return _Session(self)

    def from_host(self, array: np.ndarray) -> Array:
        with self.session():
            return self.upload(array)

    def upload(self, array: np.ndarray) -> Array:
        """`from_host` inside a session. It does not wait, and `array` may change at once."""
        result, size = empty(array.shape, array.dtype), array.nbytes
        if size > _MAX_PINNED:
            array = np.ascontiguousarray(array)
            runtime.memcpy(result.data.ptr, array.ctypes.data, size, runtime.memcpyHostToDevice)
        elif size:
            memory, staged = _pinned(array.shape, array.dtype, size)
            staged[...] = array
            runtime.memcpyAsync(result.data.ptr, memory.ptr, size, runtime.memcpyHostToDevice, 0)
            self._staging.hold(memory, size)
            if self._staging.size > _MAX_IN_FLIGHT:
                self._fetch(())
        return result

    def from_dlpack(self, source: Any) -> Array:
        """Another library's GPU array, shared if it is contiguous and on this GPU."""
        with self.session():
            array = cupy.from_dlpack(source)
            if array.device.id != self.number:
                return self.upload(array.get())
            return array if array._c_contiguous else array.copy()

    def copy(self, data: Array) -> Array:
        with self.session():
            return duplicate(data)

    def to_host(self, data: Array) -> np.ndarray:
        known = self.prefetched.get(id(data))
        if known is not None:
            return known[1]
        with self.session():
            return self._fetch_checked([data])[0]

    def synchronize(self) -> None:
        with self.session():
            self._fetch(())

    def settle(self, results: Sequence[Any]) -> None:
        if self.thread.checks:
            arrays = [x for x in results if isinstance(x, cupy.ndarray)]
            small = [x for x in arrays if x.nbytes <= _MAX_PREFETCHED]
            pairs = zip(small, self._fetch_checked(small), strict=True)
            self.prefetched = {id(pair[0]): pair for pair in pairs}

    def _fetch_checked(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        thread = self.thread
        if not thread.checks:
            return self._fetch(arrays)
        if thread.flag is None:
            thread.flag = zeros((1,), np.dtype("int64"))
        launch_checks(thread.checks, thread.flag)
        *values, flag = self._fetch([*arrays, thread.flag])
        checks, thread.checks = thread.checks, []
        if flag[0]:
            thread.flag = None
            for check in checks:
                check.on_host()
        return values

    def _fetch(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        """The one place where the host waits for the GPU."""
        targets = []
        for x in arrays:
            if 0 < x.nbytes <= _MAX_PINNED:
                memory, target = _pinned(x.shape, x.dtype, x.nbytes)
                address = memory.ptr
            else:
                target = np.empty(x.shape, x.dtype)
                address = target.ctypes.data
            if x.nbytes:
                runtime.memcpyAsync(address, x.data.ptr, x.nbytes, runtime.memcpyDeviceToHost, 0)
            targets.append(target)
        self._staging.wait()
        self.waits += 1
        return [x if x.base is None else x.copy() for x in targets]
