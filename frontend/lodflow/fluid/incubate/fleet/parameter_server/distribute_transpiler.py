"""Programs import this `fleet` even when they train without servers."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._unsupported import NO_SERVERS, unsupported

__all__ = ["fleet"]


class _Fleet:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return unsupported(f"incubate.fleet.parameter_server's fleet.{name}", *NO_SERVERS)


fleet = _Fleet()
