"""Running a request for one signature of feeds and state: as a plan, or op by op."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lodflow_core import tracing
from lodflow_core.base import override, uninterrupted
from lodflow_core.control import TensorArray
from lodflow_core.errors import ArgumentTypeError
from lodflow_core.execution import Plan, fetched_value, pruned
from lodflow_core.ir import same_shape
from lodflow_core.plugins import Backend
from lodflow_core.primitives import dense, random_state
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import abstract
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.lowering.frames import EFFECTS, Frame
from lodflow_fluid.operators.feed_fetch import check_plain_array
from lodflow_fluid.scope import Scope

if TYPE_CHECKING:
    from lodflow_fluid.execution.requests import Request


class Layout(NamedTuple):
    """What a plan may assume of a feed or a piece of state. None is a size that varies."""

    dtype: np.dtype
    shape: tuple[int | None, ...]
    depth: int

    def varying_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if size is None]


def _fetch(request: Request, frame: Frame, variable: Variable) -> Any:
    value = dense(frame.read(variable))
    if not isinstance(value, Tensor | TensorArray):
        raise ArgumentTypeError(
            f"The variable {variable.name!r} is a {variable.type.name}, which cannot be fetched.",
            fix="fetch tensors or tensor arrays.",
        )
    if request.returns_numpy and isinstance(value, Tensor) and value.lod is not None:
        check_plain_array(variable.name, value.lod)
    return value


def _walk(
    request: Request, feeds: Sequence[Tensor], states: Sequence[Tensor | None]
) -> tuple[list[Any], dict[Variable, Tensor], list[Any]]:
    """The fetches of every replica, the state that has changed, and the counts of effects."""
    walk = copy.copy(request.walk)  # other threads may be walking too
    frames = [Frame(walk, request.averages) for _ in range(request.replicas)]
    given = iter(feeds)
    for frame in frames:
        for variable, value in zip(request.state, states, strict=True):
            if value is not None:
                frame.start(variable, value)
        for variable, value in zip(request.fed, given, strict=False):
            value.name = variable.name
            frame.start(variable, value)
    walk.run(frames)
    fetches = [_fetch(request, frame, each) for frame in frames for each in request.fetched]
    olds, values = dict(zip(request.state, states, strict=True)), frames[0].values
    changed = {
        variable: dense(frames[0].read(variable))
        for variable in request.written
        if variable in values and values[variable] is not olds.get(variable)
    }
    return fetches, changed, [frame.values[EFFECTS] for frame in frames]


def _store(scope: Scope, changed: dict[Variable, Tensor]) -> None:
    with uninterrupted():
        for variable, value in changed.items():
            found = scope.find_var(variable.name) or scope.var(variable.name)
            found.get_tensor()._hold(value)


class Interpreter:
    """Runs each op at once. It takes any program, and its errors have the real sizes."""

    def __init__(self, request: Request, backend: Backend) -> None:
        self._request, self._backend = request, backend

    def __call__(
        self, feeds: Sequence[Tensor], holders: Sequence[LoDTensor | None], scope: Scope
    ) -> list[Any]:
        device = self._backend.device
        with override(builder=None, backend=self._backend, grad_enabled=False):
            for holder in filter(None, holders):
                holder._data_on(device)
            states = [holder.tensor() if holder else None for holder in holders]
            own = [Tensor.wrap(np.array(x), x.lod) for x in feeds]  # a result may be a feed
            key = random_state.STATE.numpy()
            try:
                fetches, changed, _ = _walk(self._request, own, states)
            except BaseException:
                random_state.STATE.assign(key)
                raise
        _store(scope, changed)
        return fetches


class _Slot:
    """Passes a plan's write on to the holder that the present run found in its scope."""

    __slots__ = ("holder",)
    holder: Any

    def adopt(self, data: Any, device: Any, changed: bool = True) -> None:
        self.holder._data = data


def _keeps_layout(old: Tensor, new: Any) -> bool:
    is_dense = isinstance(new, Tensor) and new.lod is None and old.lod is None
    return is_dense and new.dtype == old.dtype and same_shape(new.shape, old.shape)


def _travelling(value: Any) -> tuple[Any, ...]:
    return (value, value.lod) if isinstance(value, Tensor) else (value,)


class Planned:
    """A request traced for any sizes of its feeds, and planned for one backend."""

    def __init__(
        self,
        request: Request,
        backend: Backend,
        feeds: Sequence[Layout],
        states: Sequence[Layout | None],
    ) -> None:
        self._device = backend.device
        self._feeds = [(at, each.varying_axes(), each.depth > 0) for at, each in enumerate(feeds)]
        scope = tracing.BlockBuilder()

        def declare(layout: Layout) -> Tensor:
            (tensor,), parts = abstract.instantiate([abstract.abstract_tensor(*layout)])
            scope.add_params(parts)
            return tensor

        with scope, override(backend=backend, grad_enabled=False):
            inputs, olds = list(map(declare, feeds)), [each and declare(each) for each in states]
            fetches, changed, effects = _walk(request, inputs, olds)
            fetches = list(map(scope.lift, fetches))
            changed = {variable: scope.lift(value) for variable, value in changed.items()}
        # State that keeps its layout is written by the plan, in place. The rest is like a fetch.
        self._states: list[tuple[int, _Slot | None, list[int], bool]] = []
        written: list[tuple[Any, Any, Tensor]] = []
        for at, (variable, layout, old) in enumerate(zip(request.state, states, olds, strict=True)):
            if layout is not None and old is not None:
                slot = _Slot() if _keeps_layout(old, changed.get(variable)) else None
                self._states.append((at, slot, layout.varying_axes(), layout.depth > 0))
                written += [(slot, old, changed.pop(variable))] if slot else []
        self._variables = list(scope.trace.reads)  # core's own, such as the random counter
        written += [(each, scope.trace.reads[each], new) for each, new in scope.writes.items()]
        self._replaced, self._results = list(changed), [*fetches, *changed.values()]
        block = scope.block
        block.results = [part for value in self._results for part in _travelling(value)]
        block.results += [*effects, *(new for _, _, new in written)]
        places = {param: at for at, param in enumerate(block.params)}
        self._plan = Plan(
            pruned(block, block.params)[0],
            backend,
            [target for target, _, _ in written],
            [places[old] for _, old, _ in written],
            [places[old] for old in olds if isinstance(old, Tensor)],
        )
        self._lock: Any = threading.RLock() if written else contextlib.nullcontext()

    def __call__(self, feeds: Sequence[Tensor], holders: Sequence[Any], scope: Scope) -> list[Any]:
        device, arguments = self._device, []
        for at, axes, has_lod in self._feeds:
            x = feeds[at]
            for axis in axes:
                arguments.append(x.shape[axis])
            if has_lod:
                arguments.append(x.lod)
            arguments.append(x.data_on(device))
        with self._lock:
            for at, slot, axes, has_lod in self._states:
                holder = holders[at]
                if slot is not None:
                    slot.holder = holder
                for axis in axes:
                    arguments.append(holder._data.shape[axis])
                if has_lod:
                    arguments.append(holder.tensor().lod)
                if holder._device is not device or (slot and holder._is_shared):
                    holder._data_on(device, slot is not None)
                arguments.append(holder._data)
            for variable in self._variables:
                arguments.append(variable.data_on(device))
            raw = iter(self._plan(arguments))
        results = []
        for value in self._results:
            results.append(fetched_value(value, raw, device))
        if self._replaced:
            count = len(results) - len(self._replaced)
            _store(scope, dict(zip(self._replaced, results[count:], strict=True)))
            del results[count:]
        return results
