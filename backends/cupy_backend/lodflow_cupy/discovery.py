"""Finding a GPU, or saying plainly what is missing."""

from __future__ import annotations

import functools
import os

import cupy

from lodflow_core.backend import BackendError
from lodflow_cupy.device import CudaDevice

_MIN_CUPY = (14, 1)
_ELSEWHERE = "or use the backend 'numpy'."


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _device_count() -> int:
    runtime = cupy.cuda.runtime
    driver = runtime.driverGetVersion()
    if driver == 0:  # CUDA itself would call this driver too old
        raise BackendError("there is no NVIDIA driver.", fix=f"install one, {_ELSEWHERE}")
    try:
        return runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if "InsufficientDriver" in str(error):
            raise BackendError(
                f"the NVIDIA driver supports CUDA {_cuda_version(driver)}, which is too old for "
                "this build of CuPy.",
                fix="update the driver, or install lodflow's extra cuda12 in place of cuda13.",
            ) from None
        if "NoDevice" in str(error):
            return 0
        raise


def _require_libraries() -> None:
    for name, load in (
        ("NVRTC", lambda: cupy.cuda.nvrtc.getVersion()),
        ("cuBLAS", lambda: cupy.cuda.cublas),
    ):
        try:
            load()
        except (ImportError, RuntimeError):
            raise BackendError(f"NVIDIA's library {name} is not installed.") from None


def open_device(which: str | None) -> CudaDevice:
    """The GPU of that number; by default, the first."""
    if tuple(int(part) for part in cupy.__version__.split(".")[:2]) < _MIN_CUPY:
        raise BackendError(f"it needs CuPy 14.1 or later, not {cupy.__version__}.")
    count, visible = _device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
    if count == 0:
        fix = "attach one" if visible is None else "name a GPU in that variable"
        raise BackendError(f"the driver finds no GPU{hidden}.", fix=f"{fix}, {_ELSEWHERE}")
    number = which or "0"
    if number not in map(str, range(count)):
        found = "one GPU" if count == 1 else f"{count} GPUs"
        raise BackendError(
            f"there is no GPU {number!r}; the driver finds {found}{hidden}.",
            fix="use 'cupy:0'" + ("." if count == 1 else f" to 'cupy:{count - 1}'."),
        )
    _require_libraries()
    return _device(int(number))


# One object a GPU, so that "cupy" and "cupy:0" share their tensors.
_device = functools.cache(CudaDevice)
