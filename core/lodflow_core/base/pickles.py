"""Lets `pickle` find what an earlier release stored under a module that has moved since.

A pickle names each class and function by its module, and loading imports that module. The finder
here answers for the earlier names only where no real module does.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each earlier module, and the modules that now hold its stored names.
_MOVED: dict[str, tuple[str, ...]] = {}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_package = any(each.startswith(f"{name}.") for each in _MOVED)
        if name not in _MOVED and not is_package:
            return None
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            for home in () if name.startswith("__") else _MOVED.get(module.__name__, ()):
                if hasattr(found := importlib.import_module(home), name):
                    return getattr(found, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = find


def moved(earlier: str, *now: str) -> None:
    """Let pickles that name the module `earlier` find their objects in the modules `now`."""
    _MOVED[earlier] = now


sys.meta_path.append(_Finder())
moved("lodflow_core.values", "lodflow_core.ir.values")
moved("lodflow_core.execution.compiling", "lodflow._compile.compiled")
# A model may hold any public op as one of its layers.
for _file in (
    *("activations", "attending", "beams", "convolutions", "creation", "crf", "ctc", "distances"),
    *("elementwise", "indexing", "inputs", "losses", "normalising", "patches", "pooling"),
    *("products", "recurrent", "recurrent_variants", "reductions", "searching", "segments"),
    *("sequences", "shapes"),
):
    moved(f"lodflow_core.ops.{_file}", "lodflow.ops")
moved("lodflow_core.control.scanning", "lodflow.ops")
