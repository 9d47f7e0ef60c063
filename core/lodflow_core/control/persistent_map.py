"""An immutable map from indices to items, whose versions share all but a few nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

_BITS = 5
_WIDTH = 1 << _BITS
_MASK = _WIDTH - 1


class PersistentMap:
    """A radix tree of lists, in which None marks what is absent.

    A write copies one node a level, and four levels hold a million items. No node changes once it
    is shared, so any version may be kept, written again or read in another thread.
    """

    __slots__ = ("_root", "_shift", "length")

    def __init__(self, root: Any = None, shift: int = 0, length: int = 0) -> None:
        self._root, self._shift = root, shift
        self.length = length  # one more than the greatest index ever written

    @staticmethod
    def of(pairs: Iterable[tuple[int, Any]]) -> PersistentMap:
        """A map of the given (index, item) pairs."""
        found = PersistentMap()
        for index, item in pairs:
            found = found.put(index, item)
        return found

    def get(self, index: int) -> Any:
        """The item at `index`, or None."""
        node, shift = self._root if 0 <= index < self.length else None, self._shift
        while node is not None and shift >= 0:
            node, shift = node[index >> shift & _MASK], shift - _BITS
        return node

    def put(self, index: int, item: Any) -> PersistentMap:
        """A map with `item` at `index`, which is not negative. None removes what is there."""
        top = self._shift
        while index >> top >= _WIDTH:
            top += _BITS
        root = node = _copy(self._root_at(top))
        for shift in range(top, 0, -_BITS):
            at = index >> shift & _MASK
            node[at] = _copy(node[at])
            node = node[at]
        node[index & _MASK] = item
        return PersistentMap(root, top, max(self.length, index + 1))

    def merged(self, other: PersistentMap, combine: Callable[[Any, Any], Any]) -> PersistentMap:
        """The items of both, combined where both have one. Only the overlap is visited."""
        top = max(self._shift, other._shift)
        root = _merged(self._root_at(top), other._root_at(top), top, combine)
        return PersistentMap(root, top, max(self.length, other.length))

    def items(self) -> Iterator[tuple[int, Any]]:
        """Each index with its item, in rising order."""
        return _items(self._root, self._shift, 0)

    def _root_at(self, top: int) -> Any:
        root = self._root
        for _ in range(self._shift, top, _BITS):
            root = root and [root, *[None] * _MASK]
        return root


def _copy(node: Any) -> list[Any]:
    return [None] * _WIDTH if node is None else node.copy()


def _merged(first: Any, second: Any, shift: int, combine: Callable[[Any, Any], Any]) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if shift < 0:
        return combine(first, second)
    return [
        a if b is None else b if a is None else _merged(a, b, shift - _BITS, combine)
        for a, b in zip(first, second, strict=True)
    ]


def _items(node: Any, shift: int, start: int) -> Iterator[tuple[int, Any]]:
    for at, child in enumerate(node or ()):
        if child is not None and shift:
            yield from _items(child, shift - _BITS, start + (at << shift))
        elif child is not None:
            yield start + at, child
