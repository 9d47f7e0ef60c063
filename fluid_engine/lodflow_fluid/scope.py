"""Scopes: where the values of persistable variables live between runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.guards import guard_function
from lodflow_fluid.lod_tensor import LoDTensor, LoDTensorArray


class ScopeVariable:
    """What a scope keeps under one name."""

    __slots__ = ("_array", "_tensor")

    def __init__(self) -> None:
        self._tensor = LoDTensor()
        self._array: LoDTensorArray | None = None

    def get_tensor(self) -> LoDTensor:
        """The holder of the value: reading it always gives the latest, and `set` replaces it."""
        return self._tensor

    def get_lod_tensor_array(self) -> LoDTensorArray:
        if self._array is None:
            self._array = LoDTensorArray()
        return self._array


class Scope:
    """Values by name. A name that is not found is looked up in the parent."""

    def __init__(self) -> None:
        self._variables: dict[str, ScopeVariable] = {}
        self._parent: Scope | None = None
        self._children: list[Scope] = []
        # These let a startup run detect that it would overwrite loaded weights before any use.
        self._loaded: set[frozenset[str]] = set()  # names of each load, until saved
        self._read: set[frozenset[str]] = set()  # names that each program has read
        self._models: dict[str, frozenset[str]] = {}  # each inference model's weights, by source
        self._overwritten: dict[str, Any] = {}  # what another model has replaced, by source

    def var(self, name: str) -> ScopeVariable:
        """This scope's own variable of that name, made if need be."""
        return self._variables.get(name) or self._variables.setdefault(name, ScopeVariable())

    def find_var(self, name: str) -> ScopeVariable | None:
        """The variable of that name here or in an ancestor; None if there is none."""
        found = self._variables.get(name)
        return found if found is not None or self._parent is None else self._parent.find_var(name)

    def erase(self, names: Iterable[str]) -> None:
        for name in names:
            self._variables.pop(name, None)

    def local_var_names(self) -> list[str]:
        return list(self._variables)

    def new_scope(self) -> Scope:
        child = Scope()
        child._parent = self
        self._children.append(child)
        return child

    def _kids(self) -> list[Scope]:
        return list(self._children)

    def drop_kids(self) -> None:
        self._children.clear()


_global_scope = Scope()


def global_scope() -> Scope:
    """The scope that runs use unless they are given another."""
    return require_scope("scope_guard", _global_scope)


def require_scope(op_name: str, scope: Any) -> Scope:
    if not isinstance(scope, Scope):
        raise ArgumentTypeError(
            f"{op_name}: {scope!r:.60} is not a scope.",
            fix="give fluid.Scope(), with the brackets.",
        )
    return scope


@guard_function
def _switched(scope: Scope) -> Iterator[None]:
    global _global_scope
    old, _global_scope = _global_scope, scope
    try:
        yield
    finally:
        _global_scope = old


@api
def scope_guard(scope: Scope) -> Any:
    """Make `scope` the global scope inside a `with` block."""
    # Programs pass a label around layers, which need no scope, so only a use of it is an error.
    return _switched(require_scope("scope_guard", scope) if callable(scope) else scope)
