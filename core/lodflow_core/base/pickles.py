"""Lets `pickle` find what an earlier release stored under a module that has moved since.

A pickle names each class and function by its module, and loading imports that module. The finder
here answers for the earlier names only where no real module does, and only to an unpickler.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from opcode import opname
from types import ModuleType
from typing import Any

# Each earlier module, and the modules that now hold its stored names.
_MOVED: dict[str, tuple[str, ...]] = {}


def _is_imported_by_code() -> bool:
    """Whether an `import` statement or importlib asks. The earlier names are not for programs."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        frame = frame.f_back
    is_statement = opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_NAME"
    return is_statement or frame.f_globals.get("__name__") in ("importlib", "importlib.util")


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_package = any(each.startswith(f"{name}.") for each in _MOVED)
        if (name not in _MOVED and not is_package) or _is_imported_by_code():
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
