"""Errors for the names that Fluid has and lodflow does not."""

from __future__ import annotations

import difflib
import dis
import pkgutil
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

from lodflow_core.errors import MissingModuleError, UnknownAttributeError, UnsupportedError, api

SEE_DOCS = "docs/fluid.md lists what is provided, and what to use instead."
# As in Paddle, the package's attribute of this name is the module's function of the same name.
_HIDDEN_BY_FUNCTION = ("lodflow.fluid.data", "lodflow.fluid.layers.rnn", "lodflow._paddle.batch")


def unsupported(name: str, reason: str, fix: str | None = None) -> Callable[..., Any]:
    """A stand-in for `fluid.<name>` that can be imported, and says why when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"lodflow does not provide fluid.{name}: {reason.rstrip('.')}.", fix=fix or SEE_DOCS
        )

    refuse.__name__, refuse.__doc__ = name.rpartition(".")[2], f"Not provided: {reason}"
    return api(refuse)


def _is_from_import() -> bool:
    """Whether the user's line is `from ... import`, which would discard an AttributeError."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("lodflow"):
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"


def missing_name(module: str, name: str, known: Iterable[str] = ()) -> Exception:
    """The error for a name that one of our modules lacks."""
    if name.startswith("__"):
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    shown = module.replace("lodflow._paddle", "paddle").replace("lodflow.", "paddle.")
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.85)
    error = (MissingModuleError if _is_from_import() else UnknownAttributeError)(
        f"lodflow does not provide {shown}.{name}.",
        fix=f"did you mean {close[0]}?" if close else SEE_DOCS,
    )
    error.name = ""  # or Python would append a suggestion of its own
    return error


def has_public_module(package: ModuleType, name: str) -> bool:
    """Whether the package has a source file of that name, without a leading underscore."""
    found = pkgutil.iter_modules(vars(package).get("__path__", ()))
    return not name.startswith("_") and any(each.name == name for each in found)


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        """Python calls this to bind each submodule that it has loaded."""
        if isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}":
            if "__file__" not in vars(value):  # a former module, which only pickles may name
                return
            explain_missing_names(value)
            if value.__name__ in _HIDDEN_BY_FUNCTION:
                value = vars(value)[name]
        super().__setattr__(name, value)


def explain_missing_names(module: ModuleType) -> None:
    """Have the module, and those below it, say that lodflow does not provide what they lack."""

    def refuse(name: str) -> NoReturn:
        raise missing_name(module.__name__, name, vars(module).get("__all__", ()))

    vars(module).setdefault("__getattr__", api(refuse))
    if type(module) is ModuleType and "__path__" in vars(module):
        module.__class__ = _Package
        for name, value in list(vars(module).items()):
            if isinstance(value, ModuleType):
                setattr(module, name, value)
