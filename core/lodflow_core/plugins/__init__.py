"""Backends and kernel sets: what they are made of, and how they are found."""

from lodflow_core.plugins.discovery import (
    DEFAULT_BACKEND,
    ENTRY_POINT_GROUP,
    Plugins,
    compilations,
    current_backend,
    disabled_sets,
    get_backend,
    install,
    installed,
    is_backend_chosen,
    open_backend,
    set_backend,
    use_backend,
)
from lodflow_core.plugins.kernels import Backend, Device, kernel
from lodflow_core.plugins.profiler import Recording, Totals, clock

__all__ = [
    "DEFAULT_BACKEND",
    "ENTRY_POINT_GROUP",
    "Backend",
    "Device",
    "Plugins",
    "Recording",
    "Totals",
    "clock",
    "compilations",
    "current_backend",
    "disabled_sets",
    "get_backend",
    "install",
    "installed",
    "is_backend_chosen",
    "kernel",
    "open_backend",
    "set_backend",
    "use_backend",
]
