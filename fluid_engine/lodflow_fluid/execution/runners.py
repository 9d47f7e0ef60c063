"""Running a request for one signature of feeds and state: as a plan, or op by op."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lodflow_core.base import override, uninterrupted
from lodflow_core.control import TensorArray
from lodflow_core.errors import ArgumentTypeError
from lodflow_core.execution import Runner, varying_parts
from lodflow_core.ir import same_shape
from lodflow_core.plugins import Backend
from lodflow_core.primitives import dense, random_state
from lodflow_core.program import Program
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
    """Run the ops. Return each replica's fetches, the changed state, and the effect tokens."""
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

    draws_random_numbers = True  # unknown in advance, and a failure rewinds the counter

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


def _keeps_layout(old: Tensor, new: Any) -> bool:
    is_dense = isinstance(new, Tensor) and new.lod is None and old.lod is None
    return is_dense and new.dtype == old.dtype and same_shape(new.shape, old.shape)


class Planned:
    """A request traced into a core program for any sizes of its feeds, and run by core's runner.

    A scope's values are inputs of that program, since each run may be given another scope.
    """

    def __init__(
        self,
        request: Request,
        backend: Backend,
        feeds: Sequence[Layout],
        states: Sequence[Layout | None],
    ) -> None:
        self._device, program = backend.device, Program()

        def declare(name: str, layout: Layout) -> Tensor:
            tensor = program.declare(name, abstract.abstract_tensor(*layout))
            tensor.name = None  # errors use the names of Fluid's variables
            return tensor

        fed = [f"feed {at}" for at in range(len(feeds))]
        with program.builder as builder, override(backend=backend, grad_enabled=False):
            inputs = list(map(declare, fed, feeds))
            olds = [each and declare(str(at), each) for at, each in enumerate(states)]
            fetches, changed, effects = _walk(request, inputs, olds)
            fetches = list(map(builder.lift, fetches))
            changed = {variable: builder.lift(value) for variable, value in changed.items()}
        # The plan updates state in place if it keeps its type and shape. Other state is fetched.
        state: dict[str, Tensor | None] = {}
        self._state: list[tuple[int, bool, list[int], bool]] = []
        for at, (variable, old) in enumerate(zip(request.state, olds, strict=True)):
            if isinstance(old, Tensor):
                in_place = _keeps_layout(old, changed.get(variable))
                state[str(at)] = changed.pop(variable) if in_place else None
                self._state.append((at, in_place, *varying_parts(program.inputs[str(at)].spec)))
        self._replaced, self._fetch_count = list(changed), len(fetches)
        results = [*fetches, *changed.values(), *effects]
        self._runner = Runner(program, fed, results, backend, state)
        self.draws_random_numbers = bool(self._runner.written)

    def __call__(self, feeds: Sequence[Tensor], holders: Sequence[Any], scope: Scope) -> list[Any]:
        device, arguments, written = self._device, self._runner.arguments(feeds), []
        for at, in_place, axes, has_lod in self._state:
            holder = holders[at]
            if in_place:
                written.append(holder)
            for axis in axes:
                arguments.append(holder._data.shape[axis])
            if has_lod:
                arguments.append(holder.tensor().lod)
            if holder._device is not device or (in_place and holder._is_shared):
                holder._data_on(device, in_place)
            arguments.append(holder._data)
        results, count = self._runner(arguments, written), self._fetch_count
        if self._replaced:
            _store(scope, dict(zip(self._replaced, results[count:], strict=False)))
        return results[:count]
