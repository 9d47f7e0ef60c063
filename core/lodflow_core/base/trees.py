"""Pytrees: nested tuples, lists, dicts and dataclasses, to flat lists and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

# Hashable: "leaf", None, or (container type, keys, children).
Tree: TypeAlias = Any
_LEAF = "leaf"


def _fields(node: Any) -> dict[Any, Any] | None:
    """The named members of a dict or a dataclass. A callable dataclass is a model, so a leaf."""
    if isinstance(node, dict):
        return node
    if dataclasses.is_dataclass(node) and not callable(node):
        names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
        return {name: getattr(node, name) for name in (*names, *getattr(node, "__dict__", ()))}
    return None


def members(node: Any) -> dict[Any, Any] | None:
    """A container's items by key or position; None for a leaf."""
    return dict(enumerate(node)) if isinstance(node, tuple | list) else _fields(node)


def flatten(nest: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Tree]:
    """The leaves of `nest` in a fixed order, and its structure. None is structure, not a leaf."""
    leaves: list[Any] = []

    def visit(node: Any) -> Tree:
        if node is None:
            return None
        if isinstance(node, tuple | list) and not (is_leaf and is_leaf(node)):
            return type(node), None, tuple(map(visit, node))
        if (fields := _fields(node)) is not None:
            kind = dict if isinstance(node, dict) else type(node)
            return kind, tuple(fields), tuple(map(visit, fields.values()))
        leaves.append(node)
        return _LEAF

    return leaves, visit(nest)


def unflatten(tree: Tree, leaves: Iterable[Any]) -> Any:
    """Rebuild the structure `tree` around `leaves`: the inverse of `flatten`."""
    return _build(tree, iter(leaves))


def _build(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None or tree == _LEAF:
        return None if tree is None else next(leaves)
    kind, keys, children = tree
    items = [_build(child, leaves) for child in children]
    if keys is None:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    instance = object.__new__(kind)  # its __post_init__ has run once already
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


def leaves_as(tree: Tree, nest: Any) -> list[Any] | None:
    """The leaves of `nest` if it has the structure `tree`, else None.

    A list may stand for a tuple, and a dict may have its keys in another order.
    """
    if tree is None or tree == _LEAF:
        leaves, own = flatten(nest)
        return leaves if own == tree else None
    _, keys, children = tree
    if keys is not None:
        fields = _fields(nest)
        if fields is None or set(fields) != set(keys):
            return None
        items = [fields[key] for key in keys]
    elif isinstance(nest, tuple | list) and len(nest) == len(children):
        items = list(nest)
    else:
        return None
    found = [leaves_as(child, item) for child, item in zip(children, items, strict=True)]
    return (
        None if any(part is None for part in found) else [x for part in found for x in part or ()]
    )


def entries_for(tree: Tree, nest: Any) -> list[Any] | None:
    """What `nest` has in place of each leaf of `tree`, or None if it is nested differently.

    Unlike in `leaves_as`, an entry may be a list, and None stands for all the entries below it.
    """
    if tree is None:
        return [] if nest is None else None
    if tree == _LEAF:
        return None if isinstance(nest, tuple | dict) else [nest]
    _, keys, children = tree
    keys = range(len(children)) if keys is None else keys
    items = dict.fromkeys(keys) if nest is None else members(nest)
    if items is None or set(items) != set(keys):
        return None
    found = [entries_for(child, items[key]) for key, child in zip(keys, children, strict=True)]
    return None if any(x is None for x in found) else [x for part in found for x in part or ()]


def sketch(tree: Tree) -> str:
    """The structure in a form for messages, such as `(_, {'h': _})`."""

    class Blank:
        def __repr__(self) -> str:
            return "_"

    return repr(_build(tree, iter(Blank, None)))
