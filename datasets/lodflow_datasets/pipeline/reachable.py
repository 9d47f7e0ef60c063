"""Find the objects that a user's function may use, without running it.

Observing calls is not enough: it misses rare branches, and cannot tell threads apart.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import inspect
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MAX_OBJECTS, _MAX_FUNCTIONS = 50_000, 500
_MAX_ITEMS = 64  # of a list or dict: enough for transforms, and no walk through the data
_DATA_TYPES = frozenset({str, bytes, int, float, bool, type(None), np.ndarray})
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NOT_FOLLOWED = sys.stdlib_module_names | {"numpy", "lodflow", "lodflow_core", "lodflow_datasets"}
_ENTRY_POINTS = ("__call__", "__getitem__", "forward")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_IMPORTED_INSIDE = {"random": random, "numpy": np, "np": np}


def package_of(item: Any) -> str:
    """The top-level package that defines a module, function or class, or an object's class."""
    if type(item) is ModuleType:
        name = vars(item).get("__name__")
    else:
        is_definition = type(item) is FunctionType or issubclass(type(item), type)
        name = (item if is_definition else type(item)).__module__
    return str(name).partition(".")[0]


def is_generator(item: object) -> bool:
    """Whether it is a generator of random numbers. A NumPy `Generator` holds one."""
    kind = type(item)
    return issubclass(kind, random.Random | np.random.RandomState | np.random.BitGenerator) or (
        kind.__name__ == "Generator" and package_of(item) == "torch"
    )


def is_global_generator(item: object) -> bool:
    """Whether it is `random`, `numpy.random`, or the generator behind one of them."""
    hidden = (getattr(draw, "__self__", random) for draw in (random.random, np.random.rand))
    return item is random or item is np.random or any(item is each for each in hidden)


def named_by(roots: Iterable[Any], *, through_libraries: bool = True) -> list[Any]:
    """The roots and every object that their code names, followed through calls."""
    return _walk(roots, _used_by if through_libraries else _used_by_own_code)


def own_generators(roots: Sequence[object]) -> list[object]:
    """The random generators that the roots name or hold. It may include unused ones."""
    held = _walk(roots, lambda item: [*_used_by_own_code(item), *_held_by(item)])
    found = {id(item): item for item in [*held, *named_by(roots)] if is_generator(item)}
    return [item for item in found.values() if not is_global_generator(item)]


def _used_by_own_code(item: Any) -> Iterable[Any]:
    function = item.__func__ if type(item) is MethodType else item
    if type(function) is FunctionType and function.__code__.co_filename.startswith(_LIBRARIES):
        return [vars(function).get("__wrapped__"), getattr(item, "__self__", None)]
    return _used_by(item)


def _walk(roots: Iterable[Any], neighbours: Callable[[Any], Iterable[Any]]) -> list[Any]:
    waiting, functions = deque(roots), 0
    seen: dict[object, Any] = {}  # keeps each alive, so that its id is not used again
    while waiting and len(seen) < _MAX_OBJECTS:
        item = waiting.popleft()
        key = (id(item.__func__), id(item.__self__)) if type(item) is MethodType else id(item)
        if type(item) not in _DATA_TYPES and key not in seen:
            seen[key] = item
            is_code = type(item) in (FunctionType, MethodType)
            functions += is_code
            if not is_generator(item) and not (is_code and functions > _MAX_FUNCTIONS):
                waiting.extend(neighbours(item))
    return list(seen.values())


def _items(container: Any) -> Iterable[Any]:
    values = container.values() if type(container) is dict else container
    head = list(islice(values, _MAX_ITEMS))
    kinds = set(map(type, head))
    is_of_generators = np.random.Generator in kinds or any(map(is_generator, head[:1]))
    return list(values) if is_of_generators else head


def _held_by(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind in (ModuleType, FunctionType, CodeType, FrameType, list, tuple, dict):
        return ()
    if issubclass(kind, type):
        file = getattr(sys.modules.get(item.__module__), "__file__", None) or ""
        is_library = file.startswith(_LIBRARIES) or package_of(item) in _NOT_FOLLOWED
        return () if is_library else [*vars(item).values(), *item.__bases__]
    held = gc.get_referents(item)[: 16 * _MAX_ITEMS]
    # A compiled function holds its module's globals, which lead to everything.
    held = [each for each in held if type(each) is not dict or "__spec__" not in each]
    # An object's attributes may stand in a dict, of which more than the first few count.
    dicts = (each.values() for each in held[:4] if type(each) is dict)
    return [kind, *held, *(value for each in dicts for value in islice(each, 16 * _MAX_ITEMS))]


def _used_by(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind is FunctionType:
        return _used_by_function(item)
    if kind is MethodType:
        return [item.__self__, *_used_by_method(item.__func__, item.__self__)]
    if kind is BuiltinMethodType:
        # A function of a compiled module has that module for its `__self__`.
        return [item.__self__] if type(item.__self__) not in (list, tuple, dict) else ()
    if kind is functools.partial:
        return [item.func, *item.args, *item.keywords.values()]
    if kind in (list, tuple, dict):
        return _items(item)
    return [_attribute(item, name) for name in _ENTRY_POINTS if hasattr(kind, name)]


def _used_by_method(function: Any, owner: Any) -> Iterator[Any]:
    yield from _used_by_function(function, owner)
    if type(function) is FunctionType and "super" in function.__code__.co_names:
        for base in type(owner).__mro__:
            for name in function.__code__.co_names:
                if type(inherited := vars(base).get(name)) is FunctionType:
                    yield MethodType(inherited, owner)


def _used_by_function(function: Any, *bound: Any) -> Iterable[Any]:
    if type(function) is not FunctionType:
        return ()
    code, closed = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            closed[name] = cell.cell_contents
    if function.__globals__.get("__name__", "").partition(".")[0] in _NOT_FOLLOWED:
        return closed.values()  # a decorator's wrapper holds the user's function
    parameters = code.co_varnames[: code.co_argcount]
    scope = {
        **_IMPORTED_INSIDE,
        **function.__globals__,
        **dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)),
        **(function.__kwdefaults__ or {}),
        **closed,
        **dict(zip(parameters, bound, strict=False)),
    }
    return _dotted_names(code, scope)


@functools.lru_cache(4 * _MAX_FUNCTIONS)
def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    return [(each.opname, each.argval) for each in dis.get_instructions(code)]


def _dotted_names(code: CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the object that each `a.b.c` in the code refers to."""
    value = None
    for opname, name in _instructions(code):
        if opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if value is not None and type(value) is not ModuleType:
                yield value
            value = _attribute(value, name)
        elif opname != "EXTENDED_ARG":
            if value is not None:
                yield value
            if opname == "IMPORT_NAME" and name.partition(".")[0] not in _NOT_FOLLOWED:
                yield sys.modules.get(name.partition(".")[0])
            is_load = opname.startswith(_NAME_LOADS)
            value = scope.get(name[-1] if type(name) is tuple else name) if is_load else None
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _dotted_names(constant, scope)


def _attribute(owner: Any, name: str) -> Any:
    """Look an attribute up without running any of the user's code."""
    if type(owner) is ModuleType:
        return vars(owner).get(name)
    found = None if owner is None else inspect.getattr_static(owner, name, None)
    if type(found) is FunctionType and inspect.getattr_static(type(owner), name, None) is found:
        return MethodType(found, owner)
    if type(found) is property and found.fget is not None:
        return MethodType(found.fget, owner)
    if type(found) is classmethod:
        return MethodType(found.__func__, owner)
    return found.__func__ if type(found) is staticmethod else found
