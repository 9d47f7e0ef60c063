"""Dygraph calls whose signature keeps coming skip the layer's and the op's Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from lodflow_core.dispatch import with_replay
from lodflow_core.errors import TraceError
from lodflow_fluid import unique_name
from lodflow_fluid.graph.context import building

_F = TypeVar("_F", bound=Callable[..., Any])


def _mode() -> bool | None:
    tracer = building.tracer
    if tracer is None or tracer.recorder is not None or tracer.backend is not None:
        return None
    return tracer._train_mode


def _variables(nest: Any) -> Iterator[Any]:
    if isinstance(nest, list | tuple | dict):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from _variables(item)
    elif hasattr(nest, "_remade"):
        yield nest


def _remade(result: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(map(_remade, result))
    return None if result is None else result._remade()


def _after_naming(result: Any, *keys: str) -> Any:
    for key in keys:  # the names of later layers depend on these counts
        unique_name.generator(key)
    return result


def replayed_layer(layer: _F) -> _F:
    """`api` for a function whose only effect is to make new variables from its arguments."""

    def as_traced(*args: Any, **kwargs: Any) -> Any:
        given = list(_variables((args, kwargs)))
        before = [list(map(id, vars(x).values())) for x in given]
        with unique_name.rehearsal() as keys:
            result = layer(*args, **kwargs)
        is_changed = before != [list(map(id, vars(x).values())) for x in given]
        if is_changed or any(x._name is not None or x._persistable for x in _variables(result)):
            raise TraceError("This call changes a variable, or gives one that is not new.")
        return partial(_after_naming, _remade(result), *keys) if keys else _remade(result)

    return with_replay(layer, packed=False, mode=_mode, as_traced=as_traced)
