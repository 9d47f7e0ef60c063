"""Changing a module once it is imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Changes = Mapping[str, Callable[[Any], None]]


class _Finder:
    def __init__(self, changes: Changes) -> None:
        self._changes = dict(changes)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        change = self._changes.pop(name, None)  # so that the search below passes this finder
        if change is None:
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._changes[name] = change
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # one loader serves a whole zip file
                    change(module)

            spec.loader.exec_module = exec_module
        return spec


def after_import(changes: Changes) -> None:
    """Call each function with the module of its name, now or when that has been imported."""
    for name, change in changes.items():
        if name in sys.modules:
            change(sys.modules[name])
    sys.meta_path.insert(0, _Finder(changes))


def add_missing(owner: Any, **names: Any) -> None:
    """Give a module or a class those of `names` that it lacks."""
    for name, value in names.items():
        if name not in vars(owner):
            setattr(owner, name, value)
