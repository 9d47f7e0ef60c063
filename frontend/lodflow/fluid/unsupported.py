"""Errors for the names that Fluid has and lodflow does not."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from lodflow_core.errors import UnknownAttributeError, UnsupportedError, api

_SEE_DOCS = "docs/fluid.md lists what is provided, and what to use instead."


def unsupported(name: str, reason: str, fix: str | None = None) -> Callable[..., Any]:
    """A stand-in for `fluid.<name>` that can be imported, and says why when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"lodflow does not provide fluid.{name}: {reason.rstrip('.')}.", fix=fix or _SEE_DOCS
        )

    refuse.__name__, refuse.__doc__ = name.rpartition(".")[2], f"Not provided: {reason}"
    return api(refuse)


def missing_name(module: str, name: str, known: Iterable[str] = ()) -> AttributeError:
    """The error for a name that one of our modules lacks."""
    if name.startswith("__"):
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    shown = module.replace("lodflow.fluid.paddle", "paddle").replace("lodflow.", "paddle.")
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.85)
    error = UnknownAttributeError(
        f"lodflow does not provide {shown}.{name}.",
        fix=f"did you mean {close[0]}?" if close else _SEE_DOCS,
    )
    error.name = ""  # or Python would append a suggestion of its own
    return error
