"""Lazy, cached compilation: once for each function and float type, from its annotations."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from lodflow_core.backend import cold_start
from lodflow_numpy.tuned.jit import target
from lodflow_numpy.tuned.jit.cache import CacheEntry
from lodflow_numpy.tuned.jit.extension import Pointer

_OPTIONS = {"error_model": "numpy"}
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation in progress
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


@functools.cache
def _source_digest(file: str) -> str:
    """Numba watches only a function's own file, and would miss a change to what it inlines."""
    digest = hashlib.sha256(f"{numba.__version__} {target.DESCRIPTION}".encode())
    for path in (Path(file), *sorted(Path(__file__).parent.glob("*.py"))):
        if path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:10]


class CompileError(Exception):
    """Numba cannot compile a loop."""


class _Compiled(dict[np.dtype, Any]):
    """A function's machine code by dtype, compiled or loaded when it is first looked up."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._owners: list[Any] = []  # these keep the machine code alive
        self._failures: dict[np.dtype, str] = {}  # so that none is tried twice
        self._name = f"{function.__name__}_{_source_digest(function.__code__.co_filename)}"

    def _build(self, signature: Any, cache: bool) -> Any:
        raise NotImplementedError

    def _entry_of(self, cached: Any) -> Any:
        raise NotImplementedError

    def _signature(self, dtype: np.dtype) -> Any:
        kinds = {
            "Floats": Pointer(numba.from_dtype(dtype)),
            "Doubles": Pointer(numba.float64),
            "Halves": Pointer(numba.uint16),
            "Ints": Pointer(numba.int64),
            "Words": Pointer(numba.int32),
            "int": numba.int64,
            "float": numba.float64,
        }
        annotations = self._function.__annotations__
        return numba.void(*(kinds[x] for name, x in annotations.items() if name != "return"))

    def _through_cache(self, signature: Any) -> Any:
        entry = CacheEntry(self._function)
        with contextlib.suppress(Exception):  # what cannot be loaded is replaced
            if (cached := entry.load(signature)) is not None:
                self._owners.append(cached)
                return self._entry_of(cached)
        entry.clear()
        cold_start.give("compiling kernels for this processor. Later runs load them from a cache.")
        code = self._build(signature, cache=True)
        with contextlib.suppress(OSError):
            entry.seal()
        return code

    def _compiled(self, dtype: np.dtype) -> Any:
        # Numba names its cache files after this. If two signatures shared a name, processes
        # that compile side by side could file one's code under the other.
        self._function.__qualname__ = f"{self._name}_{dtype.name}"
        try:
            return self._through_cache(self._signature(dtype))
        except Exception:  # no folder is writable, the disk is full, or Numba's internals differ
            cold_start.give("compiling kernels. To keep them, set NUMBA_CACHE_DIR to a folder.")
            return self._build(self._signature(dtype), cache=False)

    def __missing__(self, dtype: np.dtype) -> Any:
        with LOCK:
            if dtype not in self and dtype not in self._failures:
                try:
                    self[dtype] = self._compiled(dtype)
                except Exception as error:
                    reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                    self._failures[dtype] = f"{self._function.__name__} did not compile ({reason})."
                    raise CompileError(self._failures[dtype]) from error
            if dtype in self._failures:
                raise CompileError(self._failures[dtype])
            return self[dtype]


# The compilation behind each `loop[dtype]`, through which other threads call it without Python.
COMPILED_LOOPS: dict[Any, Any] = {}


class Loop(_Compiled):
    """`loop[dtype](*arguments)` runs the decorated function without the GIL.

    Nothing is checked at the call: a pointer must be given an array from `tuned.arrays`, or None.
    """

    _nogil = True

    def _build(self, signature: Any, cache: bool) -> Any:
        options = {"nogil": self._nogil, "no_cfunc_wrapper": True, "cache": cache, **_OPTIONS}
        self._owners.append(dispatcher := numba.njit(**options)(self._function))
        dispatcher.compile(signature)
        return self._entry_of(dispatcher.overloads[signature.args])

    def _entry_of(self, cached: Any) -> Any:
        COMPILED_LOOPS[cached.entry_point] = cached
        return cached.entry_point


class Glue(Loop):
    """A `Loop` that is entered with the GIL held, so that it may call Python's C API."""

    _nogil = False


class Routine(_Compiled):
    """`routine[dtype]` is an address for `invoke`, so that large code is compiled only once."""

    def _build(self, signature: Any, cache: bool) -> Any:
        self._owners.append(code := numba.cfunc(signature, cache=cache, **_OPTIONS)(self._function))
        return code.address

    def _entry_of(self, cached: Any) -> Any:
        return cached.library.get_pointer_to_function(cached.fndesc.llvm_cfunc_wrapper_name)


def inlined(function: Callable[..., Any]) -> Any:
    """A helper of compiled functions in the same file, or of any file if it is in this package."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return numba.njit(**options, **_OPTIONS)(function)
