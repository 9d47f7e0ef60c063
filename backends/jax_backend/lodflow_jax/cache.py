"""JAX's persistent compilation cache, switched on only while lodflow compiles."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from lodflow_core.backend import cache_folder

_SHORTEST_SECONDS = 0.1  # anything quicker is not worth a file
# JAX names an entry after its function and a SHA-256. Anything else in the folder is not ours.
_OWN_ENTRIES = f"jit_lodflow-{'[0-9a-f]' * 64}-cache"
_lock = threading.RLock()
_hits = threading.local()


def _count_hit(event: str, **details: object) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _hits.count = hit_count() + 1


jax.monitoring.register_event_listener(_count_hit)


def hit_count() -> int:
    """How often this thread has found an executable in the cache."""
    return getattr(_hits, "count", 0)


def named_as_ours(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, under the name by which lodflow knows its own entries."""

    def lodflow(*inputs: Any) -> Any:
        return function(*inputs)

    return lodflow


def through_cache(compile: Callable[[], Any]) -> Any:
    """`compile()` with the user's JAX cache if there is one, else ours, leaving JAX as it was."""
    with _lock:
        folder = None if jax.config.values["jax_compilation_cache_dir"] else cache_folder("xla")
        if folder is None:
            return compile()
        ours = {
            "jax_compilation_cache_dir": str(folder),
            "jax_persistent_cache_min_compile_time_secs": _SHORTEST_SECONDS,
            "jax_raise_persistent_cache_errors": True,
        }
        theirs = {name: jax.config.values[name] for name in ours}
        try:
            _configure(ours)
            try:
                return compile()
            except jax.errors.JaxRuntimeError:
                pass  # XLA's own; below, it is raised again unless it was about an entry
            except Exception:
                # An entry was cut short, by a kill or a full disk. JAX would never replace it, and
                # does not say which it is.
                for entry in folder.glob(_OWN_ENTRIES):
                    with suppress(OSError):
                        entry.unlink()
            _configure({"jax_raise_persistent_cache_errors": False})
            return compile()
        finally:
            _configure(theirs)


def _configure(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the settings once and remembers
