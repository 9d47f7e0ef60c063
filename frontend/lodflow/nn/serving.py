"""Tracing a function as if `eval()` had been called on every module that it uses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

# While serving: the modules whose mode the function has set itself, with the mode before that.
_chosen: ContextVar[dict[int, tuple[Any, bool]] | None] = ContextVar("chosen", default=None)


@contextlib.contextmanager
def serving() -> Iterator[None]:
    """In this block and thread, modules are in evaluation mode unless the block sets their mode."""
    chosen: dict[int, tuple[Any, bool]] = {}
    token = _chosen.set(chosen)
    try:
        yield
    finally:
        _chosen.reset(token)
        for module, mode in chosen.values():
            module._training = mode


def is_served(module: Any) -> bool:
    """Whether `serving` forces this module into evaluation mode."""
    chosen = _chosen.get()
    return chosen is not None and id(module) not in chosen


def note_mode_change(module: Any) -> None:
    """Inside `serving`, let the module keep the mode that is being set, until the block ends."""
    if (chosen := _chosen.get()) is not None:
        chosen.setdefault(id(module), (module, module._training))
