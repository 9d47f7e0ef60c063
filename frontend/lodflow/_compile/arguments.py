"""A compiled function's arguments: which are fed, and which are fixed in the program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from operator import is_, setitem
from typing import Any, NamedTuple

import numpy as np

from lodflow._compile.guards.conditions import MISSING, is_same
from lodflow_core.base import context, trees
from lodflow_core.ir import Value, symbolic_misuse
from lodflow_core.lod import MAX_DEPTH, LoD
from lodflow_core.primitives import as_tensor, importer_of
from lodflow_core.tensor import Tensor, Variable


def _is_data_list(node: object) -> bool:
    """Whether a list holds numbers, at any depth, so that it is data rather than structure."""
    if not isinstance(node, list) or not node:
        return False
    for _ in range(MAX_DEPTH + 1):
        node = next((item for item in node if not (isinstance(item, list) and not item)), 0)
        if not isinstance(node, list):
            return isinstance(node, int | float | np.number)
    return True  # too deep, which the conversion reports


class LoDArgument(Tensor):
    """A LoD argument as a zero-width tensor, so that it is a run-time input and not a constant."""

    __slots__ = ()

    def __init__(self, lod: LoD) -> None:
        rows = np.empty((lod.rows, 0), bool)
        self._fill(rows.dtype, rows.shape, lod, rows)


def _as_argument(leaf: Any) -> Any:
    """Data becomes a tensor. Anything else is fixed in the program."""
    if isinstance(leaf, Value):
        if leaf.block is not None:
            raise symbolic_misuse(leaf)
        return leaf
    if isinstance(leaf, LoD):
        return LoDArgument(leaf)
    if importer_of(leaf) is not None:
        return as_tensor("compile", leaf)
    is_array = hasattr(leaf, "__array__") and not isinstance(leaf, np.generic | type)
    if isinstance(leaf, list) or (is_array and np.asarray(leaf).dtype.kind not in "US"):
        return as_tensor("compile", leaf)
    return leaf


def is_feed(leaf: object) -> bool:
    """Whether an argument becomes an input of the program. Variables are state instead."""
    return isinstance(leaf, Tensor) and not isinstance(leaf, Variable)


def _signature(leaf: Any) -> Any:
    if type(leaf) is Tensor or is_feed(leaf):
        depth = 0 if leaf.lod is None else leaf.lod.depth
        return type(leaf), leaf.dtype, len(leaf.shape), depth, leaf.needs_grad
    if isinstance(leaf, Value) or not isinstance(leaf, Hashable):
        return id(leaf)
    return type(leaf), leaf


class Change(NamedTuple):
    """An entry that a function set in its copy of a dict, list or dataclass among its arguments."""

    keys: tuple[Any, ...]  # its path from (args, kwargs)
    old: Any
    new: Any


def changes(old: Any, new: Any, keys: tuple[Any, ...] = ()) -> Iterator[Change]:
    """The differences between two versions of a nested argument."""
    before, after = trees.members(old), trees.members(new)
    is_alike = type(old) is type(new) and (not isinstance(old, tuple) or len(old) == len(new))
    if before is None or after is None or not is_alike:
        if not is_same(old, new):
            yield Change(keys, old, new)
        return
    for key, item in after.items():
        if isinstance(old, tuple) and len(keys) > 1 and next(changes(old[key], item), None):
            yield Change(keys, old, new)  # a tuple can only be replaced
            return
        if key in before or not isinstance(old, list):  # appended items are not replayed
            yield from changes(before.get(key, MISSING), item, (*keys, key))


def lists_in(nest: Any) -> Iterator[list[Any]]:
    """Every list in a nested argument, at any depth."""
    yield from [nest] if isinstance(nest, list) else []
    for item in (trees.members(nest) or {}).values():
        yield from lists_in(item)


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` parameters of a function, or of a module's `forward`."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError):
        named = []
    return [*named[:count], *(f"args[{at}]" for at in range(len(named), count))]


def leaf_names(function: Callable[..., Any], tree: trees.Tree) -> list[str]:
    """A name for each leaf of the arguments, as the function's own code would write it."""

    def visit(node: trees.Tree, name: str) -> list[str]:
        if not isinstance(node, tuple):
            return [] if node is None else [name]
        keys = node[1] or range(len(node[2]))
        return [
            n
            for key, child in zip(keys, node[2], strict=True)
            for n in visit(child, f"{name}[{key!r}]")
        ]

    positional, (_, keys, keyword) = tree[2][0][2], tree[2][1]
    names = [*positional_names(function, len(positional)), *keys]
    return [
        n
        for name, node in zip(names, (*positional, *keyword), strict=True)
        for n in visit(node, name)
    ]


class Arguments:
    """The arguments of one call: its `feeds`, and the `key` under which its traces are kept."""

    __slots__ = ("_args", "_kwargs", "feeds", "key", "leaves", "tree")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self.leaves: list[Any]
        if not kwargs and {Tensor}.issuperset(map(type, args)):  # the usual call
            self.leaves = self.feeds = list(map(_as_argument, args))
            self.tree = _positional_tree(len(args))
        else:
            leaves, self.tree = trees.flatten((args, kwargs), _is_data_list)
            self.leaves = [_as_argument(leaf) for leaf in leaves]
            self.feeds = [leaf for leaf in self.leaves if is_feed(leaf)]
        self.key = (self.tree, context.grad_enabled, *map(_signature, self.leaves))

    @property
    def kinds(self) -> Hashable:
        """The arguments' types, without the values that the function may change."""
        return self.tree, *map(type, self.leaves)

    def run_eagerly(self, function: Callable[..., Any]) -> Any:
        """Call `function` without a trace, converting the arguments as a trace would."""

        def converted(argument: Any) -> Any:
            given, tree = trees.flatten(argument, _is_data_list)
            leaves = [x if isinstance(x, LoD) else _as_argument(x) for x in given]
            return argument if all(map(is_, leaves, given)) else trees.unflatten(tree, leaves)

        kwargs = {name: converted(value) for name, value in self._kwargs.items()}
        args = tuple(map(converted, self._args))
        leaves, tree = trees.flatten((args, kwargs))
        before, result = trees.unflatten(tree, leaves), function(*args, **kwargs)
        for change in list(changes(before, (args, kwargs))):
            self.write(change.keys, change.new)
        return result

    def write(self, keys: tuple[Any, ...], value: Any) -> None:
        """Set an entry in the caller's own arguments."""
        holder: Any = self._args, self._kwargs
        for key in keys[:-1]:
            holder = (trees.members(holder) or {})[key]
        (setitem if isinstance(holder, dict | list) else setattr)(holder, keys[-1], value)


@functools.cache
def _positional_tree(count: int) -> trees.Tree:
    return trees.flatten(((0,) * count, {}))[1]
