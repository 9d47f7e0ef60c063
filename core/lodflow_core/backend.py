"""The surface for backends: all that a device and its kernels need of core."""

from lodflow_core.base.thread_state import uninterrupted
from lodflow_core.dtypes import FLOAT64, accumulator, bfloat16, is_bfloat16, is_narrow
from lodflow_core.dtypes import is_float as is_floating
from lodflow_core.errors import BackendError
from lodflow_core.execution.reference import reference_gradient, reference_run
from lodflow_core.hookspecs import hookimpl
from lodflow_core.lod import LoD
from lodflow_core.plugins.discovery import open_backend
from lodflow_core.plugins.kernels import (
    Backend,
    BackendInfo,
    Compilation,
    CompiledRegion,
    Device,
    Formula,
    Fusion,
    Kernel,
    Kernels,
    KernelSet,
    Region,
    Steady,
    Term,
    cache_folder,
    cold_start,
    primitives,
)
from lodflow_core.plugins.quota import cpu_quota

__all__ = [
    "FLOAT64",
    "Backend",
    "BackendError",
    "BackendInfo",
    "Compilation",
    "CompiledRegion",
    "Device",
    "Formula",
    "Fusion",
    "Kernel",
    "KernelSet",
    "Kernels",
    "LoD",
    "Region",
    "Steady",
    "Term",
    "accumulator",
    "bfloat16",
    "cache_folder",
    "cold_start",
    "cpu_quota",
    "hookimpl",
    "is_bfloat16",
    "is_floating",
    "is_narrow",
    "open_backend",
    "primitives",
    "reference_gradient",
    "reference_run",
    "uninterrupted",
]
