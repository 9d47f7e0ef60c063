"""The attributes of modules that a trace has read, so that it is redone when one changes."""

from __future__ import annotations

from collections import deque
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from lodflow_core.tensor import Variable
from lodflow_core.tracing import Trace

CONTAINERS = (list, tuple, dict, deque)
PLAIN = (int, float, str)
_UNSET = object()
_LONGEST_TABLE = 64  # longer containers of mere data, such as a vocabulary, are not looked into


def _is_part(item: Any) -> bool:
    return callable(item) or isinstance(item, Variable)


def _parts(container: Any, outer: tuple[int, ...] = ()) -> list[Any]:
    """The layers, functions and variables in nested containers, each after its keys."""
    is_dict = isinstance(container, dict)
    items = container.values() if is_dict else container
    if id(container) in outer or (len(items) > _LONGEST_TABLE and not _is_part(next(iter(items)))):
        return []
    found: list[Any] = []
    for key, item in container.items() if is_dict else enumerate(container):
        if _is_part(item):
            found += key, item
        elif isinstance(item, CONTAINERS) and (inner := _parts(item, (*outer, id(container)))):
            found += key, *inner
    return found


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (
        type(first) is type(second) and isinstance(first, PLAIN) and first == second
    )


class Assumptions:
    """What one trace took for granted about modules. The trace guards `hold`."""

    _by_trace: ClassVar[WeakValueDictionary[int, Assumptions]] = WeakValueDictionary()

    def __init__(self) -> None:
        self._attributes: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._containers: dict[int, tuple[Any, list[Any]]] = {}

    @classmethod
    def of(cls, trace: Trace) -> Assumptions:
        found = cls._by_trace.get(id(trace))
        if found is None:
            found = cls._by_trace[id(trace)] = cls()
            trace.guard(found, "hold")
        return found

    def note(self, attributes: dict[str, Any], name: str) -> None:
        """Assume that `name` stays as it is among a module's `attributes`, or stays unset."""
        if (id(attributes), name) not in self._attributes:
            value = attributes.get(name, _UNSET)
            self._attributes[id(attributes), name] = attributes, name, value
            if isinstance(value, CONTAINERS):
                self._containers.setdefault(id(value), (value, _parts(value)))

    def forget(self, attributes: dict[str, Any], name: str) -> None:
        self._attributes.pop((id(attributes), name), None)

    @property
    def hold(self) -> bool:
        for attributes, name, value in self._attributes.values():
            now = attributes.get(name, _UNSET)
            if now is not value and not _is_same(now, value):
                return False
        for container, parts in self._containers.values():
            now = _parts(container)
            if len(now) != len(parts) or not all(map(_is_same, now, parts)):
                return False
        return True
