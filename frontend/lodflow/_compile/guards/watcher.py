"""Follows the lines of Python that run during a trace, and tells a `Recorder` what they use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from lodflow._compile.guards import sources
from lodflow._compile.guards.bytecode import Constant, Line, Path, Root, Step, Use, lines_of
from lodflow._compile.guards.conditions import CONTAINERS, MISSING, Guards, Slot
from lodflow._compile.guards.recorder import Recorder, attributes_of
from lodflow_core.base import context, override
from lodflow_core.errors import Site, is_own_module
from lodflow_core.ir import Value

# Modules of lodflow whose objects hold settings that users may change, such as layers.
FOLLOWED_MODULES: set[str] = set()
# These keep state of their own, which never reaches a result.
_IGNORED_PACKAGES = frozenset({"importlib", "logging", "random", "warnings"})
_NO_LINE = Line()


class _Frame:
    """The trace function of one frame. `theirs` is that of a debugger or a coverage tool."""

    def __init__(self, recorder: Recorder, has_globals: bool, theirs: Any) -> None:
        self._recorder, self._has_globals, self._theirs = recorder, has_globals, theirs
        self._line = 0
        self.attributes: set[str] = set()  # to be read from what the present line's calls return

    def __call__(self, frame: FrameType, event: str, argument: object) -> _Frame:
        if self._theirs is not None:
            self._theirs = self._theirs(frame, event, argument) or self._theirs
        # A line is looked at before it runs, for the state that it changes, and again after, for
        # the names that it binds.
        if event in ("line", "return"):
            self._look_at(frame, has_run=True)
        if event == "line":
            self._line = frame.f_lineno
            self._look_at(frame, has_run=False)
        if event == "return":
            caller = frame.f_back
            while caller is not None and not isinstance(caller.f_trace, _Frame):
                caller = caller.f_back
            if caller is not None and (attributes := caller.f_trace.attributes):  # type: ignore[union-attr]
                self._recorder.whole(argument, attributes)
        return self

    def _look_at(self, frame: FrameType, has_run: bool) -> None:
        line, recorder = lines_of(frame.f_code).get(self._line, _NO_LINE), self._recorder
        self._frame = recorder.frame = frame
        self._locals, values = frame.f_locals, []
        self.attributes = set(line.loose_attributes)
        place = Site(frame.f_code.co_filename, self._line).place
        for path, use in line.uses:
            recorder.label = f"{path} ({place})"
            recorder.position = None if has_run else (frame, path.offset)
            if use in (Use.STORE, Use.INCREMENT):
                if not has_run:
                    self._store(path, use)
            elif use is Use.LENGTH:
                recorder.length(self._value(path))
            else:
                values.append(value := self._value(path))
                recorder.whole(value)
                is_bare = use is Use.CALL_WITHOUT_ARGUMENTS and self._has_globals
                if is_bare and sources.is_volatile(value, True):
                    recorder.refuse_reuse(f"{recorder.label} gives another value each time")
        if line.loose_attributes:
            recorder.whole(tuple(values), line.loose_attributes)
        recorder.position = None
        del self._frame, self._locals

    def _root_slots(self, path: Path) -> list[Slot]:
        frame = self._frame
        if path.root is Root.GLOBAL and self._has_globals and path.name in frame.f_globals:
            return [self._recorder.slot(frame.f_globals, path.name)]
        if path.root is Root.LOCAL and path.name in frame.f_code.co_freevars:
            return self._recorder.cell_slots(path.name, self._locals.get(path.name, MISSING))
        return []

    def _key(self, step: Step) -> Any:
        if step.key is None:
            return MISSING
        return step.key.value if isinstance(step.key, Constant) else self._value(step.key)

    def _value(self, path: Path) -> Any:
        recorder = self._recorder
        for slot in self._root_slots(path):
            recorder.read(slot)
        names = self._frame.f_globals if path.root is Root.GLOBAL else self._locals
        value = (sys.modules if path.root is Root.IMPORT else names).get(path.name, MISSING)
        for at, step in enumerate(path.steps):
            owner, key = value, self._key(step)
            if step.kind != "attribute":
                is_item = step.kind == "item" or issubclass(type(owner), dict)
                value = recorder.item(owner, key) if is_item else recorder.attribute(owner, "get")
            elif isinstance(key, str):
                value = recorder.attribute(owner, key)
            else:  # getattr with a computed name may read any attribute
                owner, value = recorder.attribute(owner, "__dict__"), MISSING
                recorder.whole(owner)
            if value is MISSING:
                keys = [(each.kind, self._key(each)) for each in path.steps[at + 1 :]]
                rest = {key for kind, key in keys if kind == "attribute" and isinstance(key, str)}
                self.attributes |= rest
                if rest and (key is MISSING or step.kind != "attribute"):
                    recorder.whole(owner, rest)
                break
        return value

    def _store(self, path: Path, use: Use) -> None:
        recorder = self._recorder
        if path.steps:
            owner, step = self._value(path._replace(steps=path.steps[:-1])), path.steps[-1]
            key, slot = self._key(step), None
            if step.kind == "item":
                slot = recorder.item_slot(owner, key)
            elif recorder.is_outer(owner) and isinstance(key, str):
                slot = recorder.attribute_slot(owner, key)
            if slot is None:
                recorder.whole(owner)
            slots = [] if slot is None else [slot]
        else:
            slots = self._root_slots(path)
        for slot in slots if use is Use.STORE else ():
            recorder.store(slot)
        # `+=` changes a variable or an array in place, and so reads it.
        if use is Use.INCREMENT and not any(_is_counter(slot.value()) for slot in slots):
            recorder.whole(self._value(path))


def _is_counter(value: object) -> bool:
    return value is MISSING or isinstance(value, int | float | str | list | tuple)


class _Watcher:
    def __init__(self, recorder: Recorder, theirs: Any) -> None:
        self._recorder, self._theirs = recorder, theirs
        self._roles: dict[int, str] = {}

    @staticmethod
    def _role(namespace: dict[str, Any]) -> str:
        name = str(namespace.get("__name__"))
        if not sources.is_library(namespace):
            return "user"
        if name in FOLLOWED_MODULES:
            return "layers"
        is_ignored = is_own_module(name) or name.partition(".")[0] in _IGNORED_PACKAGES
        return "" if is_ignored else "library"

    def _has_users_object(self, frame: FrameType) -> bool:
        """Whether a library's function was given an object from which it might read a setting."""
        return any(
            self._recorder.is_outer(value)
            and not isinstance(value, (*CONTAINERS, Value, ModuleType, type))
            and (attributes_of(value) or hasattr(type(value), "__slots__"))
            for value in frame.f_locals.values()
        )

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        theirs = None
        if self._theirs is not None:
            theirs = self._theirs(frame, event, argument)
            sys.settrace(self)  # coverage reinstalls its own function on every call
        if context.builder is None:  # lodflow is running ops eagerly, outside the trace
            return theirs
        role = self._roles.get(id(frame.f_globals))
        if role is None:
            role = self._roles[id(frame.f_globals)] = self._role(frame.f_globals)
        if not role or frame.f_code.co_name == "<module>":
            return theirs
        if role == "library" and not self._has_users_object(frame):
            return theirs
        return _Frame(self._recorder, role == "user", theirs)


def watch(run: Callable[[], Any], *outer: object) -> tuple[Any, Guards]:
    """The result of `run()`, and guards on the state it read. `outer` is what it starts from."""
    recorder, theirs = Recorder(), sys.gettrace()
    recorder.discover(*outer)
    watcher = _Watcher(recorder, theirs)
    try:
        sys.settrace(watcher)
        with override(recorder=recorder):
            result = run()
    finally:
        if sys.gettrace() is watcher:
            sys.settrace(theirs)
        else:
            recorder.refuse_reuse("a debugger stopped in it")
    return result, recorder.finish()
