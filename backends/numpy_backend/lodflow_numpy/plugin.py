"""The entry point of the `numpy` backend."""

from __future__ import annotations

import contextvars
import importlib
from typing import Any

import numpy as np

from lodflow_core.backend import BackendError, BackendInfo, Device, Kernels, KernelSet, hookimpl

_CACHE_LINE, _MIN_ALIGNED_BYTES = 64, 1 << 16


# NumPy keeps its error settings in a context variable. Setting that to a value that is made once,
# or running in a copy of this context, takes a fraction of the time of `np.errstate`.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
((_ERROR_SETTINGS, _IGNORE_ALL),) = _QUIET.items()


class _Session:
    __slots__ = ("_token",)

    def __enter__(self) -> None:
        self._token = _ERROR_SETTINGS.set(_IGNORE_ALL)

    def __exit__(self, *exception: object) -> None:
        _ERROR_SETTINGS.reset(self._token)


class _Cpu(Device):
    session, scope = staticmethod(_Session), staticmethod(_QUIET.copy)

    def copy(self, data: Any) -> Any:
        """Align large arrays to a cache line, so that no vector load straddles two lines."""
        if data.nbytes < _MIN_ALIGNED_BYTES:
            return super().copy(data)
        raw = np.empty(data.nbytes + _CACHE_LINE, np.uint8)
        result = np.ndarray(data.shape, data.dtype, raw, -raw.ctypes.data % _CACHE_LINE)
        result[...] = data
        return result

    def state_from_host(self, array: np.ndarray) -> Any:
        return self.copy(array)


def _open(which: str | None) -> Device:
    if which not in (None, "cpu"):
        raise BackendError(
            f"it has no device {which!r}.", fix="use 'numpy', which runs on the CPU."
        )
    return _Cpu()


def _kernels_of(module: str) -> Kernels:
    return importlib.import_module(f"lodflow_numpy.{module}").KERNELS


@hookimpl
def lodflow_backend() -> BackendInfo:
    return BackendInfo("numpy", "NumPy and Numba on the CPU", _open)


@hookimpl
def lodflow_kernel_sets(backend_name: str) -> list[KernelSet] | None:
    if backend_name != "numpy":
        return None
    return [
        KernelSet("plain", lambda: _kernels_of("plain"), 0, "every primitive, in plain NumPy"),
        KernelSet("numba", lambda: _kernels_of("tuned"), 10, "fused, vectorised and threaded"),
    ]
