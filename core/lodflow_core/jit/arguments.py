"""A compiled function's arguments: which are fed, and which are fixed in the program."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from operator import is_, setitem
from typing import Any

import numpy as np

from lodflow_core.base import trees
from lodflow_core.base.thread_state import context
from lodflow_core.guards.conditions import PLAIN, is_same
from lodflow_core.ir.values import Value, symbolic_misuse
from lodflow_core.lod import MAX_DEPTH, LoD
from lodflow_core.primitives.inputs import as_tensor
from lodflow_core.primitives.parsing import importer_of
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import abstract


def _is_data_list(node: Any) -> bool:
    """Whether a list holds numbers, at any depth, so that it is data rather than structure."""
    if not isinstance(node, list) or not node:
        return False
    for _ in range(MAX_DEPTH + 1):
        node = next((item for item in node if not (isinstance(item, list) and not item)), 0)
        if not isinstance(node, list):
            return isinstance(node, int | float | np.number)
    return True  # too deep, which the conversion reports


class LoDArgument(Tensor):
    """A LoD changes with the batch, so it travels on rows of no width."""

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


def is_feed(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, Variable)


def _signature(leaf: Any) -> Any:
    if is_feed(leaf):
        return type(leaf), leaf.dtype, len(leaf.shape), abstract.depth_of(leaf.lod), leaf.needs_grad
    if isinstance(leaf, Value) or not isinstance(leaf, Hashable):
        return id(leaf)
    return type(leaf), leaf


def changed_settings(old: Any, new: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Numbers and strings that differ in a function's copy of its arguments: holder, key, value."""
    before, after = trees.members(old) or {}, trees.members(new) or {}
    for key in before.keys() & after.keys():
        if type(before[key]) not in PLAIN:
            yield from changed_settings(before[key], after[key])
        elif type(after[key]) in PLAIN and not is_same(before[key], after[key]):
            yield old, key, after[key]


def positional_names(function: Any, count: int) -> list[str]:
    """What a function, or a module's `forward`, calls its first `count` arguments."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError):
        named = []
    return [*named[:count], *(f"args[{at}]" for at in range(len(named), count))]


def leaf_names(function: Any, tree: trees.Tree) -> list[str]:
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
        if not kwargs and all(type(x) is Tensor and x.block is None for x in args):
            self.leaves = self.feeds = list(args)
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
        def converted(argument: Any) -> Any:
            given, tree = trees.flatten(argument, _is_data_list)
            leaves = [x if isinstance(x, LoD) else _as_argument(x) for x in given]
            return argument if all(map(is_, leaves, given)) else trees.unflatten(tree, leaves)

        kwargs = {name: converted(value) for name, value in self._kwargs.items()}
        args = tuple(map(converted, self._args))
        result = function(*args, **kwargs)
        for holder, key, value in list(
            changed_settings((self._args, self._kwargs), (args, kwargs))
        ):
            (setitem if isinstance(holder, dict | list) else setattr)(holder, key, value)
        return result


@functools.cache
def _positional_tree(count: int) -> trees.Tree:
    return trees.flatten(((0,) * count, {}))[1]
