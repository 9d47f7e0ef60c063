"""Telling library code from user code, and recognising generators, clocks and iterators."""

from __future__ import annotations

import functools
import io
import pickle
import random
import sys
import sysconfig
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from lodflow_core.errors import is_own_module

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
_VOLATILE = frozenset(
    {f"time.{name}{unit}" for name in _CLOCKS for unit in ("", "_ns")}
    | {"posix.urandom", "nt.urandom", "uuid.uuid1", "uuid.uuid4", "builtins.input"}
    | {"None.datetime.now", "None.date.today", "secrets.randbelow", "secrets.token_bytes"}
)
_SEEDED_BY_ARGUMENT = frozenset({"default_rng", "Random", "RandomState", "SeedSequence"})


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))


def is_library(namespace: dict[str, Any]) -> bool:
    """Whether a module's globals belong to lodflow, or to a package that does not import it."""
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if is_own_module(name):
        return True
    if not isinstance(file, str):
        return name in sys.stdlib_module_names
    if not (file.startswith(_library_folders()) or "-packages" in file):
        return False
    origins = (
        value.__name__ if type(value) is ModuleType else getattr(value, "__module__", "")
        for value in list(namespace.values())
        if type(value) in (ModuleType, type)
    )
    return not any(str(origin).startswith("lodflow") for origin in origins)


@functools.lru_cache(maxsize=512)
def is_library_class(cls: type) -> bool:
    """Whether the class is defined in a module for which `is_library` holds."""
    module = sys.modules.get(cls.__module__)
    return module is not None and is_library(vars(module))


def global_generators() -> list[Any]:
    """The generators behind `random`, `numpy.random` and, if it is loaded, PyTorch."""
    bound: list[Any] = [random.random, np.random.random_sample]
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return [*(method.__self__ for method in bound), *([torch] if torch else [])]


def may_draw_unseen(module: ModuleType) -> bool:
    """Whether a library, such as PyTorch or SciPy, may draw from a global generator."""
    package = module.__name__.partition(".")[0]
    return not (package in sys.stdlib_module_names or package == "numpy" or is_own_module(package))


def is_generator(value: object) -> bool:
    """Whether `value` is a seedable random generator of Python, NumPy or PyTorch."""
    kind = type(value)
    if issubclass(kind, random.Random | np.random.RandomState | np.random.Generator):
        return not issubclass(kind, random.SystemRandom)
    return (kind.__module__, kind.__name__) == ("torch._C", "Generator")


def generator_state(generator: Any) -> bytes:
    """The state of a random generator, as bytes that can be compared."""
    if type(generator).__module__ == "torch._C":
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator)


def torch_state(value: Any) -> Any:
    """What changes when one of PyTorch's tensors does, in a form that can be compared."""
    torch = sys.modules["torch"]
    if not isinstance(value, torch.Tensor):
        return value._version
    if value.is_nested or value.is_quantized or not value.is_cpu or value.layout != torch.strided:
        return None if value.is_inference() else value._version
    # The version misses writes through `.data` or NumPy, and a new `.data`.
    flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
    flat.view(value.shape).copy_(value.detach())
    return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()


def is_volatile(value: Any, without_arguments: bool = False) -> bool:
    """Whether `value` is a clock, a source of entropy or an iterator."""
    kind = type(value)
    if issubclass(kind, Iterator):
        return not issubclass(kind, io.IOBase) or (not value.closed and not value.writable())
    if issubclass(kind, random.SystemRandom):
        return True
    if kind.__module__ not in ("builtins", "abc") and "cython" not in kind.__name__:
        return False
    name = getattr(value, "__qualname__", "")
    if without_arguments and name in _SEEDED_BY_ARGUMENT:
        return True
    return f"{getattr(value, '__module__', None)}.{name}" in _VOLATILE
