"""Tell from a function's code whether it may draw from `random` or `numpy.random`.

Watching it run misses a function that draws only for some rows, and threads cannot be watched
one by one.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_MOST_OBJECTS = 1000
_MOST_ITEMS = 32  # of a list or dict: enough for transforms, and no walk through the data
_NOT_FOLLOWED = sys.stdlib_module_names | {"numpy", "lodflow", "lodflow_core", "lodflow_datasets"}
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
_IMPORTED_INSIDE = {"random": random, "numpy": np, "np": np}


def names_global_generators(roots: Iterable[Any]) -> bool:
    """Whether one of `roots`, or something that it calls by name, is such a function."""
    generators = [getattr(f, "__self__", None) for f in (random.random, np.random.rand)]
    waiting = deque(roots)
    seen: dict[object, Any] = {}
    while waiting and len(seen) < _MOST_OBJECTS:
        item = waiting.popleft()
        owner = item.__self__ if type(item) in (MethodType, BuiltinMethodType) else item
        if any(owner is known for known in (*generators, random, np.random)):
            return True
        key = (id(item.__func__), id(owner)) if type(item) is MethodType else id(item)
        if key not in seen:
            seen[key] = item  # kept alive, so that its id is not used again
            waiting.extend(_used_by(item))
    return False


def _used_by(item: Any) -> Iterable[Any]:
    kind = type(item)
    if kind is FunctionType:
        return _used_by_function(item)
    if kind is MethodType:
        return _used_by_function(item.__func__, item.__self__)
    if kind is functools.partial:
        return [item.func, *item.args, *item.keywords.values()]
    if kind in (list, tuple, dict):
        return islice(item.values() if kind is dict else item, _MOST_ITEMS)
    return [_attribute(item, name) for name in ("__call__", "__getitem__")]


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


def _dotted_names(code: CodeType, scope: Mapping[str, Any]) -> Iterator[Any]:
    """Yield what each `a.b.c` in the code stands for."""
    value = None
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            value = _attribute(value, name)
        elif instruction.opname != "EXTENDED_ARG":
            if value is not None:
                yield value
            is_load = instruction.opname.startswith(_NAME_LOADS)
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
    if type(found) is classmethod:
        return MethodType(found.__func__, owner)
    return found.__func__ if type(found) is staticmethod else found
