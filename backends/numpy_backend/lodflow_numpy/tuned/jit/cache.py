"""Numba's cache of one function, with a checksum. Numba would load damaged machine code."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import Any


class CacheEntry:
    """The files of a function whose qualified name belongs to one signature and one processor.

    This uses Numba's internals, so each call may raise anything.
    """

    def __init__(self, function: Any) -> None:
        from numba.core.caching import FunctionCache

        self._cache = FunctionCache(function)
        base = Path(self._cache.cache_path, self._cache._impl.filename_base)
        self._files = [Path(f"{base}.nbi"), Path(f"{base}.1.nbc")]
        self._checksum = Path(f"{base}.sha256")

    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(path.read_bytes() for path in self._files)).digest()

    def load(self, signature: Any) -> Any:
        """The cached code, or None if it is absent, out of date or damaged.

        Numba's public loader first imports all that its compiler might need, including SciPy and
        other packages' plugins. That would dominate start-up, and our loops need none of it.
        """
        from numba.core.compiler_lock import global_compiler_lock
        from numba.core.registry import cpu_target
        from numba.core.runtime import rtsys

        with contextlib.suppress(OSError), global_compiler_lock:
            if self._checksum.read_bytes() == self._digest():
                rtsys.initialize(cpu_target.target_context)
                return self._cache._load_overload(signature, cpu_target.target_context)
        return None

    def clear(self) -> None:
        for path in self._files:
            path.unlink(missing_ok=True)

    def seal(self) -> None:
        """Write the checksum of Numba's new files. A partial write only causes a recompilation."""
        self._checksum.write_bytes(self._digest())
