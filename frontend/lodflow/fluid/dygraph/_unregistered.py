"""Layers and parameters that a layer has made, and keeps only in a plain list or dict."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from lodflow_core.errors import GradientError

serials = itertools.count(1)  # the order in which layers and their parameters are made
_CONTAINERS = (list, tuple, dict)
_OWN_TABLES = ("_parameters", "_sub_layers", "_forward_pre_hooks", "_forward_post_hooks")
_MAX_DEPTH, _SAMPLED_ITEMS = 3, 8
# What `parameters()` has left out, by id.
_left_out: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _inside(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, _CONTAINERS):
        if hasattr(type(value), "_serial"):
            yield path, value
    elif depth < _MAX_DEPTH:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for at, (key, item) in enumerate(items):
            if at == _SAMPLED_ITEMS and not _may_hold_members(value):
                return  # such as a vocabulary
            yield from _inside(item, f"{path}.{key}", depth + 1)


def _may_hold_members(container: Any) -> bool:
    items = container.values() if isinstance(container, dict) else container
    first = itertools.islice(items, _SAMPLED_ITEMS)
    return any(next(_inside(item, "", 1), None) for item in first)


def own_members(layer: Any) -> list[tuple[str, Any]]:
    """Each with its path. One older than `layer`, or part of any layer, is only borrowed."""
    return [
        (path, member)
        for name, value in vars(layer).items()
        if isinstance(value, _CONTAINERS) and name not in _OWN_TABLES
        for path, member in _inside(value, name, 0)
        if member._serial > layer._serial and not member._is_registered
    ]


def note_left_out(layer: Any) -> None:
    """Remember the parameters that `layer.parameters()` does not list."""
    for path, member in own_members(layer):
        for parameter in member.parameters() if hasattr(member, "forward") else [member]:
            parameter._kept_at = f"{type(layer).__name__}.{path}"
            _left_out[id(parameter)] = parameter


def refuse_untrained() -> None:
    """Refuse a step if a parameter that was left out has a gradient, but no optimizer."""
    for parameter in list(_left_out.values()) if _left_out else ():
        if parameter.trainable and not parameter._has_optimizer and parameter._has_new_gradient():
            del _left_out[id(parameter)]
            raise GradientError(
                f"{parameter._kept_at} would never be trained: it is in a plain list or dict, "
                "which parameters() does not search.",
                fix="register it with self.add_sublayer(name, layer) or self.add_parameter, or "
                "keep it in a dygraph.LayerList. To freeze it, set trainable=False.",
            )
