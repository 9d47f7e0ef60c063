"""`replayed`: eager calls that keep coming with one signature run from a recipe."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from lodflow_core.base.thread_state import context, interceptors
from lodflow_core.dispatch.recipes import Recipe, make_recipe
from lodflow_core.errors import LodflowError, api, hide_frames
from lodflow_core.ir.graph import Cut
from lodflow_core.ir.values import Scalar, SymbolicLoD
from lodflow_core.lod import LoD
from lodflow_core.plugins.discovery import current_backend
from lodflow_core.plugins.kernels import ON_NEW_KERNEL, Backend
from lodflow_core.plugins.profiler import clock
from lodflow_core.tensor import Tensor, Variable

_F = TypeVar("_F", bound=Callable[..., Any])

MAX_SIGNATURES = 2048  # both of those that have a recipe and of those that are being counted
_MAX_ITEMS = 64  # a longer list is data
_PLAIN = frozenset({int, bool, str, type(None), type(...), type})
# A front end's classes that stand for a tensor or a plain value. `x._held(key)` returns that, and
# adds what else matters to the list `key`. `x._holding(value)` is like `x`, for use in a trace.
HOLDERS: set[type] = set()


class _Cache:
    """The recipes by signature. A recipe costs as much to make as some tens of calls."""

    def __init__(self) -> None:
        self.recipes: dict[Hashable, Recipe | None] = {}
        self.counts: dict[Hashable, int] = {}
        self.patience = 8  # calls of a signature before it gets a recipe

    def is_due(self, key: Hashable) -> bool:
        """Count a call that had no recipe, and say whether to make one now."""
        if key in self.recipes:
            return False
        if len(self.counts) >= MAX_SIGNATURES:
            self.counts.clear()
        self.counts[key] = count = self.counts.pop(key, 0) + 1
        return count >= self.patience

    def add(self, key: Hashable, recipe: Recipe | None) -> None:
        if len(self.recipes) >= MAX_SIGNATURES:  # signatures come and go, so ask more of the next
            self.recipes.clear()
            self.patience = min(2 * self.patience, 256)
        self.recipes[key] = recipe
        self.counts.pop(key, None)


cache = _Cache()
ON_NEW_KERNEL.append(cache.recipes.clear)


def replaying_backend() -> Backend | None:
    """The backend on which recipes may run now. None while each op has to be seen by itself."""
    if context.builder is not None or interceptors.op is not None or clock.recordings:
        return None
    backend = current_backend()
    return None if backend.device.compiles else backend


def _describe(items: Iterable[Any], key: list[Any], tensors: list[Any], packed: bool) -> bool:
    """Add the signature of `items` to `key`, and their tensors to `tensors`, if they have one.

    Of a tensor with a LoD, the row count and the lengths are left out.
    """
    for x in items:
        kind = type(x)
        if kind in HOLDERS:
            kind = type(x := x._held(key))
        if kind is Tensor:
            tensors.append(x)
            if x._lod is None:
                key += x._dtype, x._shape, x.needs_grad and type(x.node)
                continue
            if not packed or type(x._lod) is not LoD:
                return False
            first = 0  # the first tensor with this very LoD
            while tensors[first]._lod is not x._lod:
                first += 1
            key += first, len(x._lod._levels), x._dtype, x._shape[1:], x.needs_grad and type(x.node)
        elif kind in _PLAIN:
            key += kind, x
        elif isinstance(x, Variable):
            tensors.append(x)
            key += kind, x._dtype, x._shape, x.needs_grad
        elif kind is float:
            key += kind, x or str(x)  # 0.0 equals -0.0
        elif kind is list or kind is tuple or kind is dict:
            key += kind, tuple(x) if kind is dict else len(x)
            if len(x) > _MAX_ITEMS:
                return False
            if not _describe(x.values() if kind is dict else x, key, tensors, packed):
                return False
        elif kind is slice:
            key.append(kind)
            if not _describe((x.start, x.stop, x.step), key, tensors, packed):
                return False
        elif isinstance(x, (np.dtype, np.integer, enum.Enum)):
            key += kind, x
        else:
            return False
    return True


def _traced(
    function: Callable[..., Any], args: Any, kwargs: Any, backend: Backend
) -> Recipe | None:
    """The recipe for calls like this one. It takes their tensors, in the order of `_describe`."""
    params: list[Tensor] = []
    lods: dict[int, SymbolicLoD] = {}

    def stand_in(x: Any) -> Any:
        if type(x) in HOLDERS:
            return x._holding(stand_in(x._held([])))
        if type(x) in (list, tuple):
            return type(x)(map(stand_in, x))
        if type(x) is dict:
            return {name: stand_in(item) for name, item in x.items()}
        if type(x) is slice:
            return slice(*stand_in((x.start, x.stop, x.step)))
        if type(x) is Tensor:
            given, x = x, Tensor.spec(x.dtype, x.shape)
            if given.lod is not None:
                lod = lods.setdefault(id(given.lod), SymbolicLoD(given.lod.depth, Scalar()))
                x = Tensor.spec(x.dtype, (lod.rows, *x.shape[1:]), lod)
            x.needs_grad = given.needs_grad
        if isinstance(x, Tensor):
            params.append(x)
        return x

    args, kwargs = stand_in((args, kwargs))
    return make_recipe(lambda: function(*args, **kwargs), params, backend)


def with_replay(
    function: _F,
    *,
    packed: bool = True,
    mode: Callable[[], Hashable] | None = None,
    as_traced: Callable[..., Any] | None = None,
) -> _F:
    """`replayed`, with options. Without `packed`, a call that has a LoD is never replayed.

    `mode()` gives whatever else the function depends on, or None to forbid a replay. `as_traced`
    is traced in its place.
    """
    checked, recipes = api(function), cache.recipes

    @functools.wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        key: Any = None
        state = True if mode is None else mode()
        if (backend := None if state is None else replaying_backend()) is not None:
            parts: list[Any] = [function, state, backend, context.grad_enabled, len(args)]
            tensors: list[Any] = []
            if _describe((*args, kwargs) if kwargs else args, parts, tensors, packed):
                recipe = recipes.get(key := tuple(parts))
                if recipe is not None:
                    try:
                        return backend.device.scope().run(recipe, *tensors)
                    except Exception:  # nothing has changed, so the function can word the error
                        pass
        try:
            result = checked(*args, **kwargs)
        except LodflowError as error:
            hide_frames(error)
            raise
        if key is not None and backend is not None and cache.is_due(key):
            is_cut = any(type(x.node) is Cut for x in tensors)
            cache.add(
                key, None if is_cut else _traced(as_traced or function, args, kwargs, backend)
            )
        return result

    return cast(_F, entry)


def replayed(function: _F) -> _F:
    """Like `api`, and eager calls whose signature keeps coming skip the function's Python.

    What the function does must follow from its arguments' types and plain values alone. Tensors
    with a LoD are traced for any lengths.
    """
    return with_replay(function)


def replayed_if_dense(function: _F) -> _F:
    """`replayed` for a function that may act otherwise once it knows the row count under a LoD."""
    return with_replay(function, packed=False)
