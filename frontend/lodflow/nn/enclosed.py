"""What a function or a plain object refers to, so that the layers inside it can be found."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from lodflow._compile.guards.bytecode import Constant, Path, Root, Use, lines_of
from lodflow._compile.guards.recorder import attributes_of, cells_of
from lodflow._compile.guards.sources import is_library, is_library_class
from lodflow_core.tensor import Tensor


def _paths(code: CodeType) -> Iterator[Path]:
    for line in lines_of(code).values():
        yield from (
            path for path, use in line.uses if use is not Use.STORE and path.root is not Root.IMPORT
        )
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _paths(constant)


def _defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    pairs = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(pairs), **(function.__kwdefaults__ or {})}


def _follow(path: Path, value: Any) -> tuple[str, Any]:
    """The furthest object along `path` that can be reached without running code, and its name."""
    name = path.name
    for kind, key in path.steps:
        if isinstance(value, Tensor) or not isinstance(key, Constant):
            break
        if kind == "attribute":
            found = inspect.getattr_static(value, key.value, None)
            is_own = key.value in (attributes_of(value) or ()) or isinstance(value, type)
            value = MethodType(found, value) if inspect.isfunction(found) and not is_own else found
        elif isinstance(value, dict):
            value = dict.get(value, key.value)
        else:
            break
        name += f".{key.value}"
    return name, value


def _referents(function: FunctionType, given: Mapping[str, Any]) -> Iterator[tuple[Path, str, Any]]:
    cells = {name: value for name, _, value in cells_of(function)}
    own = {**_defaults(function), **cells, **given}
    for path in _paths(function.__code__):
        scope = function.__globals__ if path.root is Root.GLOBAL else own
        if path.name in scope:
            yield path, *_follow(path, scope[path.name])


def attributes_held(item: Any) -> dict[str, Any]:
    """The attributes of an object of the user's own class, or of a namespace."""
    kind: type = type(item)
    if isinstance(item, type) or (
        is_library_class(kind) and not kind.__name__.endswith("Namespace")
    ):
        return {}
    slots = (
        x for base in kind.__mro__ for x in vars(base).values() if inspect.ismemberdescriptor(x)
    )
    held = {
        slot.__name__: getattr(item, slot.__name__, None)
        for slot in slots
        if slot.__name__ != "__dict__"
    }
    return {**held, **(attributes_of(item) or {})}


def enclosed(item: Any) -> dict[str, Any]:
    """The objects that a function's code names, or that a callable object holds, by name."""
    if isinstance(item, functools.partial):
        return {"func": item.func, "args": item.args, **item.keywords}
    if not isinstance(item, FunctionType | MethodType):
        return attributes_held(item)
    owner = item.__self__ if isinstance(item, MethodType) else None
    function = item.__func__ if isinstance(item, MethodType) else item
    function = inspect.unwrap(function, stop=_is_users_function)
    if not _is_users_function(function):
        return {} if owner is None else {"self": owner}
    given = {} if owner is None else dict.fromkeys(function.__code__.co_varnames[:1], owner)
    found = ((name, value) for _, name, value in _referents(function, given))
    return {name: value for name, value in found if not isinstance(value, ModuleType)}


def _is_users_function(item: object) -> bool:
    return isinstance(item, FunctionType) and not is_library(item.__globals__)


def copy_function(
    function: FunctionType, is_copied: Callable[[Any], bool], memo: dict[int, Any]
) -> FunctionType:
    """A function like this one, on deep copies of the objects for which `is_copied` holds.

    `copy.deepcopy` shares functions, so a model's copy would share the layers inside them.
    """
    paths = [path for path, _, value in _referents(function, {}) if is_copied(value)]
    in_globals = {path.name for path in paths if path.root is Root.GLOBAL}
    own = {path.name for path in paths if path.root is Root.LOCAL}
    code, cells = function.__code__, function.__closure__ or ()
    closure = [CellType() if x in own else c for x, c in zip(code.co_freevars, cells, strict=True)]
    namespace = dict(function.__globals__) if in_globals else function.__globals__
    clone = memo[id(function)] = FunctionType(code, namespace, closure=tuple(closure))

    def copied(value: Any) -> Any:
        if isinstance(value, FunctionType) and id(value) not in memo:
            return copy_function(value, is_copied, memo)
        return copy.deepcopy(value, memo)

    namespace.update({name: copied(namespace[name]) for name in in_globals})
    for name, _, value in cells_of(function):
        if name in own:
            closure[code.co_freevars.index(name)].cell_contents = copied(value)
    defaults = {name: copied(x) if name in own else x for name, x in _defaults(function).items()}
    clone.__kwdefaults__ = {name: defaults.pop(name) for name in function.__kwdefaults__ or ()}
    clone.__defaults__ = tuple(reversed(defaults.values()))
    return clone
