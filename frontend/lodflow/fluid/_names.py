"""Gives every module and name that Paddle 1.8.5 has, where no source file of ours defines it.

`_names.json` says, for each of Paddle's modules, which names it defines (`own`), its constants
(`values`), and the `modules` and the names `from` others that it imports, as `name=original`. A
star marks what `import *` takes. A name means our object if one of the modules that has it in
Paddle has it here too, and otherwise a stand-in that refuses when it is used.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from lodflow.fluid._unsupported import missing_name, stand_in_for
from lodflow_core.errors import api

# Paddle's modules that are not found by their place in a package, and ours for each.
ALIASES = {
    "paddle": "lodflow._paddle",
    "paddle.fluid": "lodflow.fluid",
    "paddle.fluid.core_avx": "lodflow.fluid.core",
}
# As in Paddle, the package's attribute of this name is the module's function of the same name.
_HIDDEN_BY_FUNCTION = ("lodflow.fluid.data", "lodflow.fluid.layers.rnn", "lodflow._paddle.batch")


class _Origin(NamedTuple):
    module: str
    name: str | None  # None for the module itself


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    return json.loads(Path(__file__).with_suffix(".json").read_bytes())


@functools.cache
def _marked_origins(module: str) -> dict[str, _Origin]:
    entry = _table().get(module, {})
    own = [*entry.get("own", "").split(), *entry.get("values", ())]
    origins = {name: _Origin(module, name.lstrip("*")) for name in own}
    for item in entry.get("modules", "").split():
        name, _, target = item.partition("=")
        origins[name] = _Origin(target, None)
    for home, items in entry.get("from", {}).items():
        for item in items.split():
            name, _, original = item.partition("=")
            origins[name] = _Origin(home, original or name.lstrip("*"))
    return origins


@functools.cache
def origins_in(module: str) -> dict[str, _Origin]:
    """The names of one of Paddle's modules, and where each is defined."""
    return {name.lstrip("*"): origin for name, origin in _marked_origins(module).items()}


@functools.cache
def _exports() -> dict[_Origin, list[tuple[str, str]]]:
    """For each object, the modules that have it and its name there, outermost first."""
    places: dict[_Origin, list[tuple[str, str]]] = {}
    for module in sorted(_table(), key=len):
        for name, origin in origins_in(module).items():
            places.setdefault(origin, []).append((module, name))
    return places


def _paddle_name(module: ModuleType) -> str:
    return module.__name__.replace(ALIASES["paddle"], "paddle").replace("lodflow.", "paddle.")


@functools.cache
def _public_modules(package: ModuleType) -> set[str]:
    found = pkgutil.iter_modules(vars(package).get("__path__", ()))
    return {each.name for each in found if not each.name.startswith("_")}


def _source_module(name: str) -> ModuleType | None:
    """Our source file for one of Paddle's modules, if there is one."""
    if name in ALIASES:
        return importlib.import_module(ALIASES[name])
    parent, _, last = name.rpartition(".")
    package = _source_module(parent)
    if package is None or last not in _public_modules(package):
        return None
    return importlib.import_module(f"{package.__name__}.{last}")


@functools.cache
def _empty_module(name: str) -> ModuleType:
    return PaddleModule(name)


def find_module(name: str) -> ModuleType | None:
    """The module that stands for `paddle` or one below it. None if Paddle has no such module."""
    return _source_module(name) or (_empty_module(name) if name in _table() else None)


def _defined(module: str, name: str) -> Any:
    """What our source defines under that name, or None."""
    source = _source_module(module)
    with contextlib.suppress(AttributeError):
        return source and ModuleType.__getattribute__(source, name)
    return None


@functools.cache
def _value(origin: _Origin) -> Any:
    module, name = origin
    if module not in _table():  # such as NumPy, which star imports hand on
        with contextlib.suppress(ImportError, AttributeError):
            foreign = importlib.import_module(module)
            return getattr(foreign, name) if name else foreign
        return stand_in_for(module, name)
    if name is None:
        return find_module(module)
    for place in ((module, name), *_exports()[origin]):
        if (value := _defined(*place)) is not None:
            return value
    constants = {key.lstrip("*"): each for key, each in _table()[module].get("values", {}).items()}
    return constants[name] if name in constants else stand_in_for(module, name)


class PaddleModule(ModuleType):
    """A module that also has the names of its namesake in Paddle."""

    @api
    def __getattr__(self, name: str) -> Any:
        """Python calls this for what the module's source and its own `__getattr__` lack."""
        if name.startswith("__"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module = _paddle_name(self)
        if name in _public_modules(self):
            loaded = importlib.import_module(f"{self.__name__}.{name}")
            return vars(self).get(name, loaded)
        if name not in origins_in(module):
            raise missing_name(module, name, {*origins_in(module), *vars(self).get("__all__", ())})
        # Not stored in the module, where a name such as `globals` would hide a built-in.
        return _value(origins_in(module)[name])

    def __setattr__(self, name: str, value: Any) -> None:
        """Python calls this to bind each submodule that it has loaded."""
        if isinstance(value, ModuleType) and value.__name__ == f"{self.__name__}.{name}":
            if "__file__" not in vars(value):  # only pickles may name a former module
                return
            if not name.startswith("_"):
                add_paddle_names(value)
            if value.__name__ in _HIDDEN_BY_FUNCTION:
                value = vars(value)[name]
        super().__setattr__(name, value)


def add_paddle_names(module: ModuleType) -> None:
    """Give one of our modules, and those below it, the names that they have in Paddle."""
    if type(module) is ModuleType:
        module.__class__ = PaddleModule
        for name, value in list(vars(module).items()):
            if isinstance(value, ModuleType):
                setattr(module, name, value)


def prepare_for_import(module: ModuleType) -> None:
    """Let `import module.below` and `from module import *` find what they find in Paddle."""
    add_paddle_names(module)
    name, fields = _paddle_name(module), vars(module)
    if _table().get(name, {}).get("package"):
        fields.setdefault("__path__", [])
    if name in _table():
        starred = (each[1:] for each in _marked_origins(name) if each.startswith("*"))
        fields["__all__"] = sorted({*starred, *fields.get("__all__", ())})
