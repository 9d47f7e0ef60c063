"""The entry point of the `cupy` backend."""

from __future__ import annotations

import importlib
import importlib.util
from functools import partial

from lodflow_core.backend import BackendError, BackendInfo, Device, Kernels, KernelSet, hookimpl

INSTALL = (
    'on a machine with an NVIDIA GPU, run pip install ".[cuda13]" in lodflow\'s checkout '
    "(\".[cuda12]\" for a driver older than 580); otherwise use the backend 'numpy'."
)


def _open(which: str | None) -> Device:
    if importlib.util.find_spec("cupy") is None:
        raise BackendError("CuPy is not installed.")
    from lodflow_cupy.discovery import open_device

    return open_device(which)


def _kernel_set(name: str) -> Kernels:
    return getattr(importlib.import_module("lodflow_cupy.kernels.sets"), name)


@hookimpl
def lodflow_backend() -> BackendInfo:
    return BackendInfo("cupy", "CUDA through CuPy, on an NVIDIA GPU", _open, INSTALL)


@hookimpl
def lodflow_kernel_sets(backend_name: str) -> list[KernelSet] | None:
    if backend_name != "cupy":
        return None
    return [
        KernelSet("primitives", partial(_kernel_set, "PRIMITIVES"), 0, "every primitive"),
        KernelSet("fused", partial(_kernel_set, "FUSED"), 10, "layers, losses and optimizers"),
    ]
