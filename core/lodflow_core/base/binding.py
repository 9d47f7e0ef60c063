"""Attaching methods to a class from a higher layer, so that imports run one way."""

from __future__ import annotations

from collections.abc import Callable

_OF_EVERY_CLASS = frozenset({"__dict__", "__doc__", "__hash__", "__module__", "__weakref__"})


def methods_of(target: type) -> Callable[[type], None]:
    """Copy what the decorated class defines to `target`."""

    def bind(source: type) -> None:
        for name, member in vars(source).items():
            if name not in _OF_EVERY_CLASS and (callable(member) or isinstance(member, property)):
                if callable(member) and hasattr(member, "__qualname__"):
                    member.__qualname__ = f"{target.__name__}.{name}"
                setattr(target, name, member)

    return bind
