"""Conditions on the Python state that a trace read, and the fast check of all of them."""

from __future__ import annotations

import struct
from collections import deque
from collections.abc import Callable, Sequence
from operator import is_
from types import CellType, MappingProxyType
from typing import Any

import numpy as np

MISSING: Any = object()
PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None)})
CONTAINERS = (dict, list, deque, set, bytearray)


def is_same(first: Any, second: Any) -> bool:
    """Whether two objects are identical, or are equal numbers, strings or tuples."""
    kind = type(first)
    if first is second or kind is not type(second):
        return first is second
    if kind is float:  # 0.0 equals -0.0, and a NaN equals nothing
        return struct.pack("d", first) == struct.pack("d", second)
    if kind is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    return (kind in PLAIN or issubclass(kind, np.generic)) and bool(first == second)


class Condition:
    """A check that one piece of state is unchanged. `label` is its name in the user's code."""

    label = ""
    is_read = False
    is_in_body = False  # whether a loop or a branch uses it

    def holds(self) -> bool:
        """Whether the state is as the trace found it."""
        raise NotImplementedError

    def source(self, name: Callable[[Any], str]) -> str:
        """Python source that is true only if this holds. `name(x)` gives a name for an object."""
        return f"{name(self.holds)}()"


class Slot(Condition):
    """An entry of a dict or list, a closure's cell, or an attribute that is not in a dict."""

    def __init__(self, holder: Any, key: Any, is_attribute: bool = False) -> None:
        self.holder, self.key, self.is_attribute = holder, key, is_attribute
        self.first = self.value()
        self.is_stored = False
        # Reads that were seen at the start of a line and may be yet to run: (frame, offset).
        self.early_reads: list[Any] | None = []

    def value(self) -> Any:
        """The current value; MISSING if there is none."""
        holder = self.holder
        if isinstance(holder, dict) and not self.is_attribute:
            return dict.get(holder, self.key, MISSING)  # a defaultdict would add the key
        try:
            return getattr(holder, self.key) if self.is_attribute else holder[self.key]
        except (AttributeError, LookupError, TypeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        """Store `value` in the slot."""
        if self.is_attribute:
            setattr(self.holder, self.key, value)
        else:
            self.holder[self.key] = value

    def holds(self) -> bool:
        return is_same(self.value(), self.first)

    def source(self, name: Callable[[Any], str]) -> str:
        holder, kind = name(self.holder), type(self.holder)
        if kind in (dict, MappingProxyType) and self.first is MISSING:
            return f"{name(self.key)} not in {holder}"
        if kind in (dict, MappingProxyType, list) and self.first is not MISSING:
            return f"{holder}[{name(self.key)}] is {name(self.first)}"
        if self.is_attribute and self.first is not MISSING:
            read = f"getattr({holder}, {name(self.key)})"
            return (
                f"{f'{holder}.cell_contents' if kind is CellType else read} is {name(self.first)}"
            )
        return super().source(name)


class Contents(Condition):
    """All the items of a list, dict or set."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self.items = self._items()

    def _items(self) -> list[Any]:
        container = self._container
        return (
            [*container, *dict.values(container)] if isinstance(container, dict) else [*container]
        )

    def holds(self) -> bool:
        now, first = self._items(), self.items
        return len(now) == len(first) and (
            all(map(is_, now, first)) or all(map(is_same, now, first))
        )


class ArrayContents(Condition):
    """The values of a NumPy array, which the program has copied."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._layout = array, (array.shape, array.dtype)
        self._bytes = bytearray(array.tobytes())

    def holds(self) -> bool:
        array = self._array
        in_place = array.flags.c_contiguous and array.dtype.kind in "biuf"
        return (array.shape, array.dtype) == self._layout and self._bytes == (
            array.data if in_place else array.tobytes()
        )


class Computed(Condition):
    """The result of a function, such as a length."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute, self._first = compute, compute()

    def holds(self) -> bool:
        return is_same(self._compute(), self._first)


class Guards:
    """The conditions under which a trace is valid, and the stores that each call repeats.

    `impurity` says why the trace is valid for one call only, and is empty if it can be reused. If
    the cause is in a loop's body or a branch, the trace is not valid even for that call.
    """

    def __init__(
        self,
        conditions: Sequence[Condition],
        stores: Sequence[tuple[Slot, Any]],
        impurity: str,
        is_impure_in_body: bool,
    ) -> None:
        self._conditions, self.stores = conditions, stores
        self.impurity, self.is_impure_in_body = impurity, is_impure_in_body
        scope: dict[str, Any] = {}

        def name(value: object) -> str:
            scope[key := f"c{len(scope)}"] = value
            return key

        # The source holds only names made here; every value reaches it through `scope`.
        tests = " and ".join(each.source(name) for each in conditions)
        self._are_identical = eval(f"lambda: {tests or True}", scope)

    def first_change(self) -> str:
        """The label of a piece of state that has changed; empty if there is none."""
        return next((each.label for each in self._conditions if not each.holds()), "")

    def hold(self) -> bool:
        """Whether all conditions hold, so that the trace can be reused."""
        try:
            return self._are_identical() or not self.first_change()
        except (AttributeError, LookupError, ValueError):  # something was deleted
            return False
