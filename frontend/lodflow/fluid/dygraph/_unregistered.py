"""Layers and parameters that a layer has made, and keeps only in a plain list or dict."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from lodflow_core.errors import GradientError

serials = itertools.count(1)  # the order in which layers and their parameters are made
_CONTAINERS = (list, tuple, dict)
_OWN_TABLES = ("_parameters", "_sub_layers", "_forward_pre_hooks", "_forward_post_hooks")
_MAX_DEPTH, _SAMPLED_ITEMS = 3, 8


class _LeftOut(NamedTuple):
    parameter: weakref.ref[Any]
    path: str
    listed: list[weakref.ref[Any]]  # what `parameters()` did list of the whole model


_left_out: dict[int, _LeftOut] = {}  # by the parameter's id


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


def note_left_out(layer: Any, listed: list[Any]) -> None:
    """Remember the parameters of `layer` that a call of `parameters()`, giving `listed`, missed."""
    for path, member in own_members(layer):
        for parameter in member.parameters() if hasattr(member, "forward") else [member]:
            key = id(parameter)
            if key not in _left_out or len(_left_out[key].listed) <= len(listed):
                _left_out[key] = _LeftOut(
                    weakref.ref(parameter, functools.partial(_left_out.pop, key)),
                    f"{type(layer).__name__}.{path}",
                    [weakref.ref(each) for each in listed],
                )


def refuse_untrained() -> None:
    """Refuse a step if a parameter that was left out has a gradient, but no optimizer."""
    for key, (reference, path, listed) in _left_out.copy().items():
        parameter = reference()
        if parameter is None or parameter._has_optimizer or not parameter.trainable:
            continue
        # A teacher, or any model that no optimizer was given, is not meant to learn.
        learns = not listed or any(getattr(each(), "_has_optimizer", False) for each in listed)
        if learns and parameter._has_new_gradient():
            del _left_out[key]
            raise GradientError(
                f"{path} would never be trained: it is in a plain list or dict, "
                "which parameters() does not search.",
                fix="register it with self.add_sublayer(name, layer) or self.add_parameter, or "
                "keep it in a dygraph.LayerList. To freeze it, set trainable=False.",
            )
