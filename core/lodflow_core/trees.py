"""Nested tuples, lists and dicts of values, as flat lists and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from lodflow_core.autodiff import SparseRows

# Hashable: "leaf", None, or (container type, keys, children).
Tree: TypeAlias = Any
_LEAF = "leaf"


def flatten(nest: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Tree]:
    """The leaves of `nest` in a fixed order, and its structure. None is structure, not a leaf."""
    leaves: list[Any] = []

    def visit(node: Any) -> Tree:
        if node is None:
            return None
        if isinstance(node, tuple | list) and not (is_leaf and is_leaf(node)):
            return type(node), None, tuple(map(visit, node))
        if isinstance(node, dict):
            return dict, tuple(node), tuple(map(visit, node.values()))
        if isinstance(node, SparseRows):
            return SparseRows, None, (visit(node.ids), visit(node.rows), visit(node.height))
        leaves.append(node)
        return _LEAF

    return leaves, visit(nest)


def unflatten(tree: Tree, leaves: Iterable[Any]) -> Any:
    return _build(tree, iter(leaves))


def _build(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None or tree == _LEAF:
        return None if tree is None else next(leaves)
    kind, keys, children = tree
    items = [_build(child, leaves) for child in children]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if kind is SparseRows or hasattr(kind, "_fields") else kind(items)


def leaves_as(tree: Tree, nest: Any) -> list[Any] | None:
    """The leaves of `nest` if it has the structure `tree`, else None.

    A list may stand for a tuple, and a dict may have its keys in another order.
    """
    if tree is None or tree == _LEAF:
        leaves, own = flatten(nest)
        return leaves if own == tree else None
    kind, keys, children = tree
    if keys is not None:
        if not isinstance(nest, dict) or set(nest) != set(keys):
            return None
        items = [nest[key] for key in keys]
    elif kind is SparseRows and isinstance(nest, SparseRows):
        items = [nest.ids, nest.rows, nest.height]
    elif isinstance(nest, tuple | list) and len(nest) == len(children):
        items = list(nest)
    else:
        return None
    found = [leaves_as(child, item) for child, item in zip(children, items, strict=True)]
    return (
        None if any(part is None for part in found) else [x for part in found for x in part or ()]
    )


def sketch(tree: Tree) -> str:
    """The structure in a form for messages, such as `(_, {'h': _})`."""

    class Blank:
        def __repr__(self) -> str:
            return "_"

    return repr(_build(tree, iter(Blank, None)))
