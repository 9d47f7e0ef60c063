"""Stand-ins for what Fluid has and lodflow does not, and the error for a name that neither has."""

from __future__ import annotations

import difflib
import dis
import sys
from abc import ABCMeta
from collections.abc import Iterable
from typing import Any, NoReturn

from lodflow_core.errors import MissingModuleError, UnknownAttributeError, UnsupportedError, api

SEE_DOCS = "docs/fluid.md lists what is provided, and what to use instead."

NO_SERVERS = "it has no parameter servers", "train in one process, or in fleet's collective mode."
# Why the names of a module are lacking, by a part of that module's name.
_REASONS: dict[str, tuple[str, str | None]] = {
    ".parameter_server": NO_SERVERS,
    ".transpiler": NO_SERVERS,
    ".fluid.distributed": NO_SERVERS,
    ".fluid.dataset": ("it has no C++ Dataset", "feed the program with fluid.io.DataLoader."),
    ".detection": ("it has no detection ops", None),
    ".slim": ("it does not prune, distil or quantize Fluid programs", None),
    ".dygraph_to_static": ("it does not rewrite Python source", "use TracedLayer."),
}


class _StandIn(ABCMeta):
    """A stand-in is a class, so that programs can also subclass it and test for its instances."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or "_refusal" not in vars(cls):
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        path, reason, fix = cls._refusal
        member = _stand_in(_Member, f"{path}.{name}", reason, fix)
        setattr(cls, name, member)
        return member

    @api
    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        path, reason, fix = cls._refusal
        raise UnsupportedError(
            f"lodflow does not provide {path}{reason and ': '}{reason.rstrip('.')}.",
            fix=fix or SEE_DOCS,
        )

    __iter__ = __getitem__ = __call__


class _Member(_StandIn):
    """An attribute of a stand-in, which may be a flag or a number in Paddle."""

    __bool__ = __index__ = __float__ = _StandIn.__call__


def _stand_in(kind: type[_StandIn], path: str, reason: str, fix: str | None) -> Any:
    fields = {"_refusal": (path, reason, fix), "__doc__": f"Not provided. {reason}".strip()}
    return kind(path.rpartition(".")[2], (), fields)


def unsupported(name: str, reason: str, fix: str | None = None) -> Any:
    """A stand-in for `fluid.<name>` that can be imported, and says why when it is called."""
    return _stand_in(_StandIn, f"fluid.{name}", reason, fix)


def stand_in_for(module: str, name: str | None) -> Any:
    """A stand-in for a name that `module` defines, or for the module itself."""
    reason, fix = next((why for part, why in _REASONS.items() if part in module), ("", None))
    return _stand_in(_StandIn, f"{module}.{name}" if name else module, reason, fix)


def _is_from_import() -> bool:
    """Whether the user's line is `from ... import`, which would discard an AttributeError."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("lodflow"):
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"


def missing_name(module: str, name: str, known: Iterable[str]) -> Exception:
    """The error for a name that one of Paddle's modules lacks in Paddle 1.8.5 too."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.85)
    error = (MissingModuleError if _is_from_import() else UnknownAttributeError)(
        f"lodflow does not provide {module}.{name}.",
        fix=f"did you mean {close[0]}?" if close else SEE_DOCS,
    )
    error.name = ""  # or Python would append a suggestion of its own
    return error
