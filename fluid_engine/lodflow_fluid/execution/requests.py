"""Request: a program pruned for one set of feed names and fetches, with its cached plans."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.base import listed, updates
from lodflow_core.errors import (
    ArgumentError,
    BackendError,
    CheckpointError,
    DTypeError,
    GradientError,
    LodflowError,
    user_site,
)
from lodflow_core.plugins import Backend, Device
from lodflow_core.tensor import Tensor
from lodflow_fluid import feed_conversion, op_table
from lodflow_fluid.execution import diagnosis, shared_names
from lodflow_fluid.execution.runners import Interpreter, Layout, Planned
from lodflow_fluid.feed_conversion import USUAL_TYPES, as_feed
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.lowering.frames import Walk
from lodflow_fluid.scope import Scope
from lodflow_fluid.var_types import OpRole, VarType, numpy_dtype

_log = logging.getLogger("lodflow.fluid")
_MAX_SHAPES, _MAX_PLANS, _MAX_FIXED_PLANS = 4096, 64, 4
_RUNS_BEFORE_FIXING, _MAX_ELEMENTS_TO_FIX = 100, 1 << 17
_NO_LOCK = contextlib.nullcontext()
_STATE_TYPES = (VarType.LOD_TENSOR, VarType.SELECTED_ROWS)


class Options(NamedTuple):
    backend: Backend
    returns_numpy: bool
    use_prune: bool = False
    replicas: int = 1
    averages: bool = True  # whether the replicas' gradients are averaged, or only summed


@dataclass(slots=True)
class _Step:
    run: Planned | Interpreter
    converted: tuple[int, ...]  # the feeds that are given their declared type first
    runs_until_fixed: int = -1  # counts down for a batch shape that may get a plan of its own


def _is_state(variable: Variable) -> bool:
    return variable.persistable and variable.type in _STATE_TYPES


def _has_effect(op: Operator) -> bool:
    entries = (op_table.lookup(inner.type) for inner in dataflow.nested([op]))
    return any(map(_is_state, dataflow.writes(op))) or any(entry.has_effect for entry in entries)


def _interpreting() -> str:
    mode = os.environ.get("LODFLOW_FLUID_INTERPRET", "")
    if mode not in ("", "always", "never"):
        raise ArgumentError(
            f"LODFLOW_FLUID_INTERPRET is {mode!r}.", fix="set it to always or never, or unset it."
        )
    return mode


def _depth(lod: Any) -> int:
    return 0 if lod is None else lod.depth


class Request:
    """Everything about a run that does not depend on the data."""

    def __init__(
        self,
        program: Program,
        fed: Sequence[str],
        fetched: Sequence[str | Operator],
        options: Options,
        scope: Scope,
    ) -> None:
        self.program, block = program, program.global_block()
        self.backend, self.returns_numpy, use_prune, self.replicas, self.averages = options
        self.fed_names = [name for name in fed if name in block.vars]
        self.unknown_feeds = [name for name in fed if name not in block.vars]
        self.fed = [block.vars[name] for name in self.fed_names]
        self.fetched = [self._find(each, scope) for each in fetched if isinstance(each, str)]
        ops = [op for op in block.ops if op_table.lookup(op.type).kind in ("values", "control")]
        named = {each for each in fetched if isinstance(each, Operator)}
        use_prune = use_prune or bool(named)  # fetching update ops chooses them
        if use_prune:
            kept = named or {op for op in ops if op.has_role(OpRole.Optimize)}
        else:
            kept = set(filter(_has_effect, ops))
        if program._lost_training:
            self._refuse_training_without_updates(ops)
        given = dict.fromkeys(self.fed if use_prune else ())
        self.ops, _ = dataflow.needed_ops(ops, self.fetched, kept, given)
        written = [each for op in self.ops for each in dataflow.writes(op)]
        self.written = list(dict.fromkeys(filter(_is_state, [*written, *self.fed])))
        # State that a branch may leave alone is needed too.
        _, needed = dataflow.needed_ops(self.ops, [*self.fetched, *self.written], set(self.ops))
        fed_ones = set(self.fed)
        self.state = [each for each in needed if _is_state(each) and each not in fed_ones]
        self._state_names = [each.name for each in self.state]
        self._reads = frozenset(self._state_names)
        self._only_initializes = not self.state and not self.fed
        self.walk = Walk(self.ops, self.fetched, self._missing)
        self._steps: dict[Any, _Step] = {}
        self._steps_by_layout: dict[Any, _Step] = {}
        self._fixed_plans = 0
        device = self.backend.device
        self._host_device = device if type(device).from_host is Device.from_host else None

    def _find(self, name: str, scope: Scope) -> Variable:
        block = self.program.global_block()
        if name not in block.vars and scope.find_var(name) is not None:
            return Variable(block, name=name, persistable=True, is_listed=False)
        return block.var(name)

    def _missing(self, variable: Variable) -> LodflowError:
        return diagnosis.missing_value(self, variable)

    def _refuse_training_without_updates(self, ops: Sequence[Operator]) -> None:
        """A run that feeds all that the loss needs would have been a step of training in Fluid."""
        losses = {op for op in ops if op.has_role(OpRole.Loss)}
        _, needed = dataflow.needed_ops(ops, (), losses)
        is_fed = all(each.persistable or each.name in self.fed_names for each in needed)
        if losses and is_fed and not any(op.type == dataflow.BACKWARD for op in ops):
            raise GradientError(
                "This program was parsed from a file, which gives no gradient or optimizer ops, so "
                "running it would train nothing.",
                fix="to train, build the network and call minimize again, then fluid.load into "
                "that program. To evaluate, run program.clone(for_test=True).",
            )

    def _refuse_erasing_a_load(self, scope: Scope) -> None:
        """Refuse a startup run that would overwrite all of a load before anything has used it."""
        written = {each.name for each in self.written}
        for loaded in scope._loaded:
            is_erased = loaded and loaded <= written and all(map(scope.find_var, loaded))
            if is_erased and all(map(loaded.isdisjoint, scope._read)):
                raise CheckpointError(
                    f"This run would initialize {listed(sorted(loaded), 4)} again, and so erase "
                    "all that was loaded before anything has used it.",
                    fix="run the startup program first, after minimize, and load the weights "
                    "then; to start afresh instead, use a new fluid.Scope().",
                )

    def run(self, feeds: Sequence[Mapping[str, Any]], scope: Scope) -> list[Any]:
        """The fetches of each replica in turn. `feeds` has one dict a replica."""
        if self.program._source in scope._overwritten:
            shared_names.require_own_weights(scope, self.program._source)
        if not self._only_initializes:
            return self._run(feeds, scope)
        self._refuse_erasing_a_load(scope)
        with shared_names.writing(scope, [x.name for x in self.written], "a startup program"):
            return self._run(feeds, scope)

    def _run(self, feeds: Sequence[Mapping[str, Any]], scope: Scope) -> list[Any]:
        scope._read.add(self._reads)
        tensors: list[Tensor] = []
        holders: list[LoDTensor | None] = []
        key: list[Any] = []
        for feed in feeds:
            for variable in self.fed:
                x = feed[variable.name]
                if type(x) is np.ndarray and x.ndim and x.dtype in USUAL_TYPES:
                    tensors.append(Tensor.wrap(x, None, self._host_device))
                    key += x.shape, x.dtype, None
                    continue
                tensors.append(x := as_feed(variable, x))
                shape, lod = x.shape, x.lod
                if lod is not None and variable.shape[:1] == (-1,):  # one step serves any rows
                    shape = (-1, *shape[1:])
                key += shape, x.dtype, lod and lod.depth
        # Readers have been read by now, so nothing waits for another thread under the lock.
        with updates.lock if self.written else _NO_LOCK:
            for name in self._state_names:
                found = scope._variables.get(name) or scope.find_var(name)
                if found is None or (data := (holder := found._tensor)._data) is None:
                    holders.append(None)
                    key += (), None, None
                else:
                    holders.append(holder)
                    key += data.shape, data.dtype, holder._lod and holder._lod.depth
            try:
                step = self._steps.get(shapes := tuple(key)) or self._add(shapes, tensors, holders)
                given = self._with_declared_dtypes(step, tensors) if step.converted else tensors
                if step.runs_until_fixed >= 0:
                    step.runs_until_fixed -= 1
                    if step.runs_until_fixed < 0:
                        self._specialize(step, given, holders)
                run = step.run
                if run.draws_random_numbers:
                    with updates.lock:
                        return run(given, holders, scope)
                return run(given, holders, scope)
            except LodflowError as error:
                diagnosis.explain(error, self, tensors, holders)
                raise

    def _with_declared_dtypes(self, step: _Step, feeds: Sequence[Tensor]) -> list[Tensor]:
        given = list(feeds)
        for at in step.converted:
            given[at] = feed_conversion.with_declared_dtype(self.fed[at % len(self.fed)], given[at])
        return given

    def _add(self, shapes: Any, feeds: Sequence[Tensor], holders: Sequence[Any]) -> _Step:
        if len(self._steps) >= _MAX_SHAPES:
            self._steps.clear()
        step = self._step_for(feeds, holders)
        sizes = map(math.prod, shapes[::3])
        is_dense = all(x.lod is None for x in feeds) and not self.backend.device.compiles
        if isinstance(step.run, Planned) and is_dense and sum(sizes) <= _MAX_ELEMENTS_TO_FIX:
            step = replace(step, runs_until_fixed=_RUNS_BEFORE_FIXING)
        self._steps[shapes] = step
        return step

    def _specialize(self, step: _Step, feeds: Sequence[Tensor], holders: Sequence[Any]) -> None:
        """Plan for these exact shapes, which spares a small step its size checks."""
        if self._fixed_plans < _MAX_FIXED_PLANS:
            self._fixed_plans += 1
            layouts = [Layout(x.dtype, x.shape, 0) for x in feeds]
            states = self._state_layouts(holders)
            with contextlib.suppress(LodflowError):  # a branch that is never taken may not fit
                step.run = Planned(self, self.backend, layouts, states)

    def _step_for(self, feeds: Sequence[Tensor], holders: Sequence[LoDTensor | None]) -> _Step:
        layouts = []
        for variable, x in zip(self.fed * self.replicas, feeds, strict=True):
            if self.replicas == 1:
                feed_conversion.check_shape(variable, x)
            else:  # the declared batch may be the whole or a replica's share
                whole = Tensor.spec(x.dtype, (*variable.shape[:1], *x.shape[1:]))
                feed_conversion.check_shape(variable, whole)
            layouts.append(
                Layout(x.dtype, feed_conversion.varying_shape(variable, x), _depth(x.lod))
            )
        states = self._state_layouts(holders)
        key = (*layouts, *states)
        if key not in self._steps_by_layout:
            if len(self._steps_by_layout) >= _MAX_PLANS:
                self._steps_by_layout.clear()
                self._steps.clear()
            self._steps_by_layout[key] = self._lower(layouts, states)
            self.program._last_run = diagnosis.Run(user_site(), self.program.global_block().ops[:])
        return self._steps_by_layout[key]

    def _state_layouts(self, holders: Sequence[LoDTensor | None]) -> list[Layout | None]:
        def layout(variable: Variable, holder: LoDTensor) -> Layout:
            x = Tensor.wrap(holder._data, holder._lod)
            varies = x.lod is not None or -1 in variable.shape
            shape = feed_conversion.varying_shape(variable, x) if varies else x.shape
            return Layout(x.dtype, shape, _depth(x.lod))

        pairs = zip(self.state, holders, strict=True)
        return [layout(variable, holder) if holder else None for variable, holder in pairs]

    def _lower(self, feeds: list[Layout], states: list[Layout | None]) -> _Step:
        """Trace with the feeds' own types, as in Fluid; on a type error, with those declared."""
        variables = self.fed * self.replicas
        declared = [numpy_dtype(variable.dtype) for variable in variables]
        differing = tuple(at for at, each in enumerate(feeds) if each.dtype != declared[at])
        converted = tuple(at for at in differing if variables[at].need_check_feed)
        mode = _interpreting()
        while True:
            layouts = [
                each._replace(dtype=declared[at]) if at in converted else each
                for at, each in enumerate(feeds)
            ]
            try:
                planned = Planned(self, self.backend, layouts, states)
                if mode != "always":
                    return _Step(planned, converted)
            except Exception as error:
                if isinstance(error, DTypeError) and converted != differing:
                    converted = differing
                    continue
                if mode == "never" or isinstance(error, BackendError):
                    raise
                message = f"The program is run op by op, since it cannot be traced: {error!r}"
                if isinstance(error, LodflowError):  # as when a loop changes a variable's rank
                    _log.info(message)
                else:
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
            return _Step(Interpreter(self, self.backend), converted)
