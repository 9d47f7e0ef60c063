"""TracedLayer: the ops of one call of a layer, as a static program."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.fluid import io
from lodflow.fluid._nests import flatten
from lodflow.fluid._unsupported import unsupported
from lodflow.fluid.compiler import BuildStrategy, ExecutionStrategy
from lodflow.fluid.dygraph.layers import Layer
from lodflow.fluid.executor import Executor
from lodflow.fluid.framework import _current_expected_place, _dygraph_guard
from lodflow.optim.settings import listed
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_core.primitives import dense
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf
from lodflow_fluid.eager.conversion import require_dygraph, to_variable
from lodflow_fluid.eager.tracer import Slots, require_eager
from lodflow_fluid.eager.variable import VarBase
from lodflow_fluid.graph.context import building, switched
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.program import Program
from lodflow_fluid.scope import Scope, scope_guard

__all__ = ["ProgramTranslator", "TracedLayer", "declarative", "dygraph_to_static_func"]

_NO_TRANSLATION = (
    "it rewrites Python source",
    "use TracedLayer, or build the program from layers, with layers.cond and layers.while_loop.",
)
ProgramTranslator = unsupported("dygraph.ProgramTranslator", *_NO_TRANSLATION)
dygraph_to_static_func = unsupported("dygraph.dygraph_to_static_func", *_NO_TRANSLATION)


def declarative(func: Callable[..., Any]) -> Callable[..., Any]:
    """Fluid compiles the function. Here it runs as it is, with arrays converted to variables."""

    def converted(value: Any) -> Any:
        return to_variable(value) if isinstance(value, np.ndarray) else value

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        return func(*map(converted, args), **{name: converted(x) for name, x in kwargs.items()})

    return call


class _Recording:
    """Adds each op that the tracer runs to a program."""

    def __init__(self, inputs: Sequence[VarBase]) -> None:
        self.program, self._numbers = Program(), itertools.count()
        self.state: dict[str, VarBase] = {}  # parameters, and what else no op made
        self._names: dict[int, tuple[str, VarBase]] = {}  # holds each, so that no id is reused
        self.feed_names = [self._declare(x, f"feed_{at}") for at, x in enumerate(inputs)]

    def _declare(self, variable: VarBase, name: str, persistable: bool = False) -> str:
        self._names[id(variable)] = name, variable
        with _dygraph_guard(None):
            self.program.global_block().create_var(
                name=name,
                shape=variable.shape or None,
                dtype=variable.dtype,
                lod_level=variable.lod_level,
                persistable=persistable,
            )
        return name

    def _read(self, variable: VarBase) -> str:
        if id(variable) not in self._names:
            is_named = variable.persistable and variable.name not in self.state
            name = variable.name if is_named else f"constant_{next(self._numbers)}"
            self.state[name] = variable if variable.persistable else copy.deepcopy(variable)
            self._declare(variable, name, persistable=True)
        return self._names[id(variable)][0]

    def _written(self, variable: VarBase) -> str:
        name = self._names.get(id(variable), ("",))[0]
        is_state = variable.persistable and name in self.state
        return name if is_state else self._declare(variable, f"t_{next(self._numbers)}")

    def __call__(
        self, op_type: str, inputs: Slots, outputs: Slots, attrs: Mapping[str, Any]
    ) -> Callable[[], None]:
        """Called before an op runs. What it returns is called afterwards."""
        read = {slot: list(map(self._read, given)) for slot, given in inputs.items()}

        def append() -> None:
            written = {slot: list(map(self._written, given)) for slot, given in outputs.items()}
            with _dygraph_guard(None):
                self.program.global_block().append_op(op_type, read, written, attrs, infer=False)

        return append

    def fetch(self, variable: VarBase, name: str) -> str:
        block, old = self.program.global_block(), self._read(variable)
        if old.startswith("t_") and old not in self.state:
            block._rename_var(old, name)
            self._names[id(variable)] = name, variable
        else:  # an input, a parameter, or a result that is returned twice
            with _dygraph_guard(None):
                block.create_var(name=name, shape=variable.shape, dtype=variable.dtype)
                block.append_op("assign", {"X": old}, {"Out": name}, infer=False)
        return name


class TracedLayer:
    """A layer's forward pass as a program, which follows the layer's parameters.

    Python's branches and loops, and the sizes read from `.shape`, stay as they were in the trace.
    """

    def __init__(
        self,
        program: Program,
        parameters: Mapping[str, VarBase],
        feed_names: Sequence[str],
        fetch_names: Sequence[str],
    ) -> None:
        self._program, self._parameters = program, parameters
        self._feed_names, self._fetch_names = list(feed_names), list(fetch_names)
        self._scope, self._executor = Scope(), Executor(_current_expected_place())

    @property
    def program(self) -> Program:
        return self._program

    @staticmethod
    @api
    def trace(layer: Layer, inputs: Any) -> tuple[Any, TracedLayer]:
        """Call `layer` on a list of variables. Returns its result, and the traced layer."""
        op_name = "TracedLayer.trace"
        require_dygraph(op_name, "where the layer was made")
        if not isinstance(layer, Layer):
            raise ArgumentTypeError(
                f"{op_name}: {layer!r:.60} is not a Layer.", fix="give the layer, then its inputs."
            )
        inputs = as_list(inputs)
        recording = _Recording([require_eager(f"{op_name}: an input", x) for x in flatten(inputs)])
        with switched(building.tracer, recorder=recording):
            result = layer(*inputs)
        results = [require_eager(f"{op_name}: a result of the layer", x) for x in flatten(result)]
        fetches = [recording.fetch(each, f"fetch_{at}") for at, each in enumerate(results)]
        return result, TracedLayer(
            recording.program, recording.state, recording.feed_names, fetches
        )

    @api
    def set_strategy(self, build_strategy: Any = None, exec_strategy: Any = None) -> None:
        """Accept Fluid's tuning hints, which change nothing here."""
        kinds = (build_strategy, BuildStrategy), (exec_strategy, ExecutionStrategy)
        for given, kind in kinds:
            if not isinstance(given, kind | None):
                raise ArgumentTypeError(
                    f"set_strategy: {given!r:.60} is not a {kind.__name__}.",
                    fix="give one, or None.",
                )

    def _switch(self, is_test: bool = True) -> None:
        for op in self._program.global_block().ops:
            if op.has_attr("is_test"):
                op._set_attr("is_test", is_test)

    def _lend_parameters(self) -> None:
        """Put the present values in the scope. The executor copies one before it writes it."""
        for name, variable in self._parameters.items():
            value = variable._read()
            self._scope.var(name).get_tensor()._hold(
                Tensor.wrap(value.storage, value.lod, value.device)
            )

    @api
    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Run the program on a list of variables or arrays. Returns a list of arrays."""
        given = flatten(as_list(inputs))
        if len(given) != len(self._feed_names):
            raise ArgumentError(
                f"The layer was traced with {len(self._feed_names)} inputs, but is called with "
                f"{len(given)}.",
                fix="pass them in one list, in the same order.",
            )
        values = [leaf(dense(x._read())) if isinstance(x, VarBase) else x for x in given]
        self._lend_parameters()
        with _dygraph_guard(None):
            feed = dict(zip(self._feed_names, values, strict=True))
            return self._executor.run(self._program, feed, self._fetch_names, scope=self._scope)

    @api
    def save_inference_model(
        self, dirname: Any, feed: Sequence[int] | None = None, fetch: Sequence[int] | None = None
    ) -> None:
        """Save the program in test mode. `feed` and `fetch` choose among the inputs and results."""
        feeds, fetches = (
            _chosen("feed", feed, self._feed_names),
            _chosen("fetch", fetch, self._fetch_names),
        )
        targets = [self._program.global_block().var(name) for name in fetches]
        self._lend_parameters()
        with _dygraph_guard(None), scope_guard(self._scope):
            io.save_inference_model(dirname, feeds, targets, self._executor, self._program)


def _chosen(name: str, positions: Any, names: list[str]) -> list[str]:
    op_name = "save_inference_model"
    for at in () if positions is None else listed(op_name, name, positions):
        if whole_number(op_name, f"an item of {name}", at, -len(names)) >= len(names):
            raise ArgumentError(
                f"{op_name}: {name} holds {at}, but there are only {len(names)}.",
                fix="give positions, counted from 0.",
            )
    return names if positions is None else [names[at] for at in positions]
