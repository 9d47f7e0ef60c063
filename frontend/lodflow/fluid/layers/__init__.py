"""Fluid's layers: every name in the `__all__` of a module in this package."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

from lodflow.fluid.unsupported import missing_name
from lodflow_core.errors import api

# Where Fluid keeps its layers. Each of these gives every layer, so code need not know our split.
FLUID_MODULES = frozenset(
    {"control_flow", "detection", "io", "learning_rate_scheduler", "loss", "metric_op", "nn", "ops"}
    | {"rnn", "sequence_lod", "tensor"}
)


def _module_names() -> list[str]:
    return [each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_")]


@api
def _layer(module: str, name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise missing_name(module, name)
    exported: dict[str, Any] = {}
    failure = None
    for each in _module_names():
        try:
            fields = vars(importlib.import_module(f"{__name__}.{each}"))
        except Exception as error:  # it matters only if the name is nowhere else
            failure = error
            continue
        exported |= {key: fields[key] for key in fields.get("__all__", ()) if key in fields}
        if name in exported:
            break
    globals().update(exported)  # so this file uses no built-in that is also a layer, such as sum
    if name in exported:
        return exported[name]
    if failure is not None:
        raise failure
    if name == "__all__":
        return list(exported)
    raise missing_name(module, name, exported)


def view(name: str) -> ModuleType:
    """One of Fluid's modules of layers: ours of that name, or one that only forwards."""
    if name in _module_names():
        return importlib.import_module(f"{__name__}.{name}")
    module = sys.modules.setdefault(f"{__name__}.{name}", ModuleType(f"{__name__}.{name}"))
    setattr(sys.modules[__name__], name, module)
    return module


def __getattr__(name: str) -> Any:
    if name in FLUID_MODULES or name in _module_names():
        view(name)
        return globals().get(name) or sys.modules[f"{__name__}.{name}"]
    return _layer(__name__, name)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Python binds each submodule here when it has loaded."""
        if isinstance(value, ModuleType):
            fields = vars(value)
            if name in FLUID_MODULES:
                fields.setdefault("__getattr__", functools.partial(_layer, value.__name__))
            if name in fields.get("__all__", ()):  # `rnn` is both a module and a layer
                value = fields[name]
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
