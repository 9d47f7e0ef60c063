"""Looks up what a trace reads, without running any code, and keeps a condition for each step.

An object is *outer* if it existed before the trace: it is an argument, or was reached from a
global, a closure or another outer object. Only outer objects can carry state between calls.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CellType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, TypeVar

import numpy as np

from lodflow._compile.guards import sources
from lodflow._compile.guards.conditions import (
    CONTAINERS,
    MISSING,
    PLAIN,
    ArrayContents,
    Computed,
    Condition,
    Contents,
    Guards,
    Slot,
    is_same,
)
from lodflow_core.base import context
from lodflow_core.ir import Value
from lodflow_core.lod import LoD

_C = TypeVar("_C", bound=Condition)
_ARRAY_LAYOUT = frozenset({"shape", "dtype", "ndim", "size"})
_APPENDS = frozenset({"add", "append", "appendleft", "extend"})
_WRAPPED = ("__self__", "__func__", "__wrapped__", "fget", "fset", "func", "args", "keywords")
_CACHED_FUNCTION = type(functools.cache(len))
_WRAPPERS = (MethodType, BuiltinMethodType, property, staticmethod, classmethod, functools.partial)


def attributes_of(value: object) -> Any:
    """The dict that holds an object's own attributes, or None."""
    found = getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else None


def cells_of(function: FunctionType) -> Iterator[tuple[str, CellType, Any]]:
    """The name, cell and value of each variable in a function's closure that is set."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell, cell.cell_contents


def _is_stored_in_c(owner: object, declared: object) -> bool:
    """Whether an extension's attribute, such as the value of a ctypes number, is plain state."""
    if not isinstance(declared, GetSetDescriptorType) or isinstance(owner, np.ndarray):
        return False
    with contextlib.suppress(Exception):
        return is_same(declared.__get__(owner), declared.__get__(owner))
    return False


def _cached_results(function: Any) -> list[Any]:
    """What a `functools.lru_cache` holds: the values of its table, or the items of its links."""
    held = [x for x in gc.get_referents(function) if x is not vars(function) and not callable(x)]
    *items, table = [None, *(x for x in held if type(x) is not object)]
    is_unbounded = function.cache_parameters()["maxsize"] is None
    return list(table.values()) if is_unbounded and type(table) is dict else items


def _is_immutable_array(array: object) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not isinstance(array, np.ndarray)


class Recorder:
    """The conditions of one trace. `label` names the expression that is being looked up."""

    def __init__(self) -> None:
        self.label = "an argument"
        self.impurity = ""
        self._is_impure_in_body = False
        self._outer: dict[int, Any] = {}
        self._cells: defaultdict[str, list[CellType]] = defaultdict(list)
        self._conditions: dict[Hashable, Condition] = {}
        self._slots: defaultdict[int, list[Slot]] = defaultdict(list)
        self._late: list[Slot] = []
        self._generators: dict[int, tuple[Any, bytes, str, bool]] = {}
        self.frame: FrameType | None = None
        self.position: tuple[FrameType, int] | None = None  # of a read that is yet to run
        self.discover(*sources.global_generators())
        # Another thread may draw meanwhile. Then a generator counts only if this code can reach it.
        if threading.active_count() == 1:
            self._watch_global_generators("a global generator")

    def _watch_global_generators(self, label: str) -> None:
        for generator in sources.global_generators():
            self._watch_generator(generator, label)

    @property
    def is_in_body(self) -> bool:
        """Whether a loop's body or a branch is being traced."""
        return context.builder is not None and context.builder.parent is not None

    def is_outer(self, value: object) -> bool:
        """Whether `value` is known to have existed before the trace."""
        return id(value) in self._outer

    def refuse_reuse(self, reason: str, is_in_body: bool | None = None) -> None:
        """Mark the trace as valid for one call only. The first reason is the one reported."""
        self.impurity = self.impurity or reason
        self._is_impure_in_body |= self.is_in_body if is_in_body is None else is_in_body

    def _watch_generator(self, generator: object, label: str) -> None:
        known = self._generators.get(id(generator))
        state = known[1] if known else sources.generator_state(generator)
        self._generators[id(generator)] = (
            generator,
            state,
            label,
            self.is_in_body or bool(known and known[3]),
        )

    def discover(self, *values: Any) -> None:
        """Mark objects as outer, with their closures, defaults, classes and wrapped functions."""
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            kind = type(value)
            if kind in PLAIN or value is MISSING or id(value) in self._outer:
                continue
            self._outer[id(value)] = value
            if issubclass(kind, Value | LoD | ModuleType):
                continue
            if kind is FunctionType:
                for name, cell, contents in cells_of(value):
                    self._cells[name].append(cell)
                    waiting.append(contents)
                waiting += (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            elif issubclass(kind, tuple | frozenset):
                waiting += value
            elif issubclass(kind, type):
                if not sources.is_library_class(value):
                    parts = vars(value).values()
                    waiting += (x for x in parts if isinstance(x, (FunctionType, *_WRAPPERS)))
                    waiting += (*value.__bases__, *filter(callable, parts))
            elif issubclass(kind, _WRAPPERS):
                waiting += (getattr(value, name, None) for name in _WRAPPED)
                waiting += getattr(value, "keywords", {}).values()
            else:
                waiting.append(kind)
            if callable(value) and (own := attributes_of(value)):
                waiting += (own.get("__wrapped__"), *(x for x in own.values() if type(x) is tuple))

    def _condition(self, key: Hashable, make: Callable[[], _C]) -> _C:
        if key not in self._conditions:
            self._conditions[key] = made = make()
            made.label = self.label
        self._conditions[key].is_in_body |= self.is_in_body
        return self._conditions[key]  # type: ignore[return-value]

    def slot(self, holder: object, key: object, is_attribute: bool = False) -> Slot:
        """The one `Slot` for an item or an attribute of `holder`."""

        def make() -> Slot:
            self._slots[id(holder)].append(made := Slot(holder, key, is_attribute))
            return made

        return self._condition((id(holder), key, is_attribute), make)

    def cell_slots(self, name: str, value: object) -> list[Slot]:
        """The outer cells that a free variable may be. Frames show only the value in a cell."""
        slots = (self.slot(cell, "cell_contents", True) for cell in self._cells.get(name, ()))
        return [slot for slot in slots if slot.value() is value]

    def read(self, slot: Slot) -> Any:
        """Guard the slot, unless the trace itself stored its value, and return that value."""
        value = slot.value()
        slot.is_in_body |= self.is_in_body
        if not slot.is_stored or value is slot.first:
            slot.is_read = True
            self.discover(slot.first)
            if self.position is None:
                slot.early_reads = None
            elif slot.early_reads is not None:
                slot.early_reads.append(self.position)
        return value

    def store(self, slot: Slot) -> None:
        """Note a store, and drop the guard of a read that will only run after it.

        A line's reads are noted before it runs, but in `model(x) + model.aux` the call may store
        `aux` first.
        """
        slot.is_stored = True
        callers = [each for each in slot.early_reads or () if each[0] is not self.frame]
        if callers == slot.early_reads and all(frame.f_lasti < at for frame, at in callers):
            slot.is_read = False

    def attribute_slot(self, owner: object, name: str) -> Slot | None:
        """Where `owner.name` is stored; None if code computes it."""
        if isinstance(owner, type):
            known = self._slots[id(owner)]  # each `vars` of a class is another object
            found = next((slot for slot in known if slot.key == name), None)
            if found is None:
                known.append(found := self.slot(vars(owner), name))
            return found
        declared = self._class_member(type(owner), name)[1]
        if isinstance(declared, MemberDescriptorType) or _is_stored_in_c(owner, declared):
            return self.slot(owner, name, True)
        own = attributes_of(owner)
        return None if own is None or hasattr(type(declared), "__set__") else self.slot(own, name)

    @staticmethod
    def _class_member(cls: type, name: str) -> tuple[type, Any]:
        found = ((base, vars(base)[name]) for base in cls.__mro__ if name in vars(base))
        return next(found, (cls, MISSING))

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`, guarded; MISSING if there is none, or if only running code could tell."""
        kind = type(owner)
        if kind in PLAIN or issubclass(kind, Value | LoD):
            return MISSING
        if not self.is_outer(owner) and not issubclass(kind, ModuleType):
            return self._late_attribute(owner, name)
        if issubclass(kind, ModuleType) and sources.is_library(vars(owner)):
            if sources.may_draw_unseen(owner):
                self._watch_global_generators(self.label)
            value = vars(owner).get(name, MISSING)
            if callable(value) or isinstance(value, ModuleType) or value is MISSING:
                self.discover(value)
                return value
        if name in ("__dict__", "__reduce_ex__"):  # `copy.copy` calls the second
            self.discover(own := attributes_of(owner))
            if name == "__dict__":
                return own
            self.whole(own)
            return MISSING
        is_class = issubclass(kind, type)
        base, declared = self._class_member(owner if is_class else kind, name)
        is_library_method = callable(declared) and sources.is_library_class(base)
        if not is_class and not (is_library_method and name not in (attributes_of(owner) or ())):
            slot = self.attribute_slot(owner, name)
            if slot is not None and (value := self.read(slot)) is not MISSING:
                return value
        if issubclass(kind, tuple) and name in getattr(kind, "_fields", ()):
            return getattr(owner, name)
        if declared is MISSING and issubclass(kind, dict):  # a dict whose keys are attributes too
            return self.item(owner, name)
        if issubclass(kind, CONTAINERS) and name in _APPENDS:
            self._condition(id(owner), lambda: Contents(owner))  # a guard only if it is read too
        elif is_library_method or (issubclass(kind, np.ndarray) and name not in _ARRAY_LAYOUT):
            self.whole(owner)
        if is_class or (declared is not MISSING and not sources.is_library_class(base)):
            for cls in (owner, base) if is_class else (base,):
                self.read(self.attribute_slot(cls, name))  # type: ignore[arg-type]
        is_computed = hasattr(type(declared), "__get__") and not is_class
        return MISSING if is_computed else declared

    def note_read(self, owner: object, name: str) -> None:
        """Guard an attribute that lodflow's own code reads."""
        self.discover(owner)
        self.position = None
        self.label = f"{type(owner).__name__}.{name.lstrip('_')}"
        if isinstance(owner, Value):
            self.read(self.slot(owner, name, True))
        else:
            self.whole(self.attribute(owner, name))

    def note_store(self, owner: object, name: str) -> None:
        """Note that lodflow's own code is about to set an attribute."""
        self.label = f"{type(owner).__name__}.{name.lstrip('_')}"
        slot = self.attribute_slot(owner, name)
        assert slot is not None
        self.frame = None
        self.store(slot)

    def _late_attribute(self, owner: object, name: str) -> Any:
        """Guard an attribute of an object that may be older than the trace, such as a cached one.

        The guard compares with the value at the end of the trace.
        """
        own = None if isinstance(owner, type | ModuleType) else attributes_of(owner)
        if own is None or name not in own or isinstance(own[name], Value):
            return MISSING
        if (id(own), name, False) not in self._conditions:
            self._late.append(self.slot(own, name))
        return own[name]

    def item_slot(self, owner: object, key: object) -> Slot | None:
        """The slot of `owner[key]`; None unless that is a plain key of an outer dict or list."""
        is_key = type(key) in PLAIN or issubclass(type(key), np.generic)
        is_indexed = issubclass(type(owner), dict) or type(owner) in (list, MappingProxyType)
        return self.slot(owner, key) if is_key and is_indexed and self.is_outer(owner) else None

    def item(self, owner: Any, key: Any) -> Any:
        """`owner[key]`, guarded; MISSING as for `attribute`."""
        slot = self.item_slot(owner, key)
        if slot is not None:
            return self.read(slot)
        self.whole(owner)
        is_index = issubclass(type(owner), tuple | list) and type(key) is int
        return owner[key] if is_index and -len(owner) <= key < len(owner) else MISSING

    def length(self, value: Any) -> None:
        """Guard the length of an outer container."""
        if issubclass(type(value), CONTAINERS) and self.is_outer(value):
            appended = self._conditions.get(id(value))
            (appended or self.computed(("len", id(value)), value.__len__)).is_read = True

    def computed(self, key: Hashable, compute: Callable[[], Any]) -> Condition:
        """Guard the result of `compute()`, once for each `key`."""
        condition = self._condition(key, lambda: Computed(compute))
        condition.is_read = True
        return condition

    def whole(self, value: object, attributes: Collection[str] = ()) -> None:
        """Guard all that can be read from `value` by code that cannot be followed.

        The `attributes` of it and of all within it are read too.
        """
        waiting, seen = [value], set()
        while waiting:
            value = waiting.pop()
            if type(value) in PLAIN or id(value) in seen or isinstance(value, Value | LoD):
                continue
            seen.add(id(value))
            waiting += self._parts(value, bool(attributes))
            if value is not MISSING and not issubclass(type(value), (*CONTAINERS, ModuleType)):
                waiting += (self.attribute(value, x) for x in attributes if self._has(value, x))

    def _has(self, value: object, name: str) -> bool:
        declared = self._class_member(type(value), name)[1]
        is_data = declared is not MISSING and not callable(declared)
        return is_data or name in (attributes_of(value) or ())

    def _parts(self, value: Any, looks_inside: bool) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, tuple):
            return value
        owner = value.__self__ if issubclass(kind, MethodType | BuiltinMethodType) else value
        if not self.is_outer(value) and not self.is_outer(owner):
            is_opened = looks_inside and kind in (list, dict)
            return list(value.values() if kind is dict else value) if is_opened else ()
        if issubclass(kind, CONTAINERS):
            contents = self._condition(id(value), lambda: Contents(value))
            if contents.is_read and not looks_inside:
                return ()
            contents.is_read = True
            parts = [item for item in contents.items if type(item) not in PLAIN]
            self.discover(*parts)
            for slot in self._slots.get(id(value), ()):
                self.read(slot)  # it may have been incremented
            return parts
        if issubclass(kind, np.ndarray):
            if not _is_immutable_array(value):
                self._condition(id(value), lambda: ArrayContents(value)).is_read = True
        elif kind.__module__.startswith("torch") and hasattr(kind, "_version"):
            self.computed(id(value), lambda: sources.torch_state(value))
        elif sources.is_generator(owner):
            self._watch_generator(owner, self.label)
        elif sources.is_volatile(owner) or sources.is_volatile(value):
            self.refuse_reuse(f"{self.label} gives another value each time")
        elif value is os.getenv:
            self.computed(id(value), lambda: tuple(os.environ.items()))
        elif kind is ContextVar:
            self.computed(id(value), lambda: value.get(MISSING))
        elif kind is _CACHED_FUNCTION:  # a hit runs no Python, so its results are looked up
            results = _cached_results(value)
            self.discover(*results)
            return results
        elif issubclass(kind, functools.partial):
            return value.func, value.args, *value.keywords.values()
        return ()

    def finish(self) -> Guards:
        """End the trace, and return its guards."""
        for late in self._late:
            if not late.is_read:
                late.first, late.is_read = late.value(), True
        for generator, state, label, is_in_body in self._generators.values():
            if sources.generator_state(generator) != state:
                self.refuse_reuse(f"it draws random numbers from {label}", is_in_body)
        stores = []
        for slot in self._conditions.values():
            if isinstance(slot, Slot) and slot.is_stored:
                value = slot.value()
                if is_same(value, slot.first) or type(slot.holder) is MappingProxyType:
                    slot.is_read = True  # the store may not have run, and is no change anyway
                elif type(value) in PLAIN or self.is_outer(value):
                    stores.append((slot, value))
        for slots in self._slots.values():
            for each_slot in slots:
                each_slot.early_reads = None  # they hold frames
        conditions = [each for each in self._conditions.values() if each.is_read]
        for each in conditions:
            if not each.holds():
                self.refuse_reuse(f"it changes {each.label}, which it also reads", each.is_in_body)
        return Guards(conditions, stores, self.impurity, self._is_impure_in_body)
