"""JAX's persistent compilation cache, switched on only while lodflow compiles."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

_SHORTEST_SECONDS = 0.1  # anything quicker is not worth a file
_lock = threading.RLock()
_hits = threading.local()


def _count_hit(event: str, **details: object) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _hits.count = hit_count() + 1


jax.monitoring.register_event_listener(_count_hit)


def hit_count() -> int:
    """How often this thread has found an executable in the cache."""
    return getattr(_hits, "count", 0)


def _folder() -> Path | None:
    """Our cache folder; None if it is switched off or cannot be written."""
    chosen = os.environ.get("LODFLOW_CACHE_DIR")
    if chosen == "":
        return None
    try:
        base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
        folder = Path(chosen or Path(base or Path.home() / ".cache") / "lodflow") / "xla"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


@contextmanager
def persistent_cache() -> Iterator[None]:
    """Use the user's JAX cache if there is one, and otherwise ours, leaving JAX as it was."""
    with _lock:
        folder = None if jax.config.values["jax_compilation_cache_dir"] else _folder()
        if folder is None:
            yield
            return
        ours = {
            "jax_compilation_cache_dir": str(folder),
            "jax_persistent_cache_min_compile_time_secs": _SHORTEST_SECONDS,
        }
        theirs = {name: jax.config.values[name] for name in ours}
        try:
            _configure(ours)
            yield
        finally:
            _configure(theirs)


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the settings once and remembers
