"""Prepacking: passing unchanged inputs as `Steady`, so that kernels can cache a packed form.

State that a plan only reads counts as unchanged until any state is updated in place. An input of a
loop's body counts as unchanged while it is the same array, until the run ends.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from operator import is_
from typing import Any

from lodflow_core import dtypes
from lodflow_core.base.thread_state import context, updates
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind, OpDef
from lodflow_core.ir.values import Value
from lodflow_core.plugins.kernels import Backend, Steady
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import CONSTANT, STOP_GRADIENT, VIEW, keep

Function = Callable[..., Any]
PREPACK = "prepack"  # the name of the ops that give a `Steady`
_MIN_GATHERED = 4  # fewer views are made again as fast as they are looked up
_MAX_VIEWS = 16  # in a chain; each prepacked value recomputes the views from its root


def across_runs(derive: Function) -> Function:
    """Cache `derive(array)` until it gets another array, or any state is updated in place."""
    latest: tuple[Any, ...] = (None, None, None)

    def run(array: Any) -> Any:
        nonlocal latest
        cached = latest
        if cached[0] is not array or cached[1] is not updates.latest:
            cached = latest = array, updates.latest, derive(array)
        return cached[2]

    return run


def within_a_run(derive: Function) -> Function:
    """Cache `derive(array)` for one run only, since the user may refill a feed between runs."""

    def run(array: Any) -> Any:
        if context.derived is None:
            return derive(array)
        cached = context.derived.get(derive)
        if cached is None or cached[0] is not array:
            cached = context.derived[derive] = array, derive(array)
        return cached[1]

    return run


def _is_fixed_view(op: Op) -> bool:
    is_view = op.definition.aliases and (
        op.definition.kind is Kind.PRIMITIVE or op.definition in (VIEW, STOP_GRADIENT)
    )
    # A narrow weight is widened once too, for a kernel that takes only float32.
    is_widening = op.definition.name == "cast" and dtypes.is_narrow(op.inputs[0].dtype)
    return (is_view or is_widening) and not any(isinstance(x, Value) for x in op.inputs[1:])


def _prepack_op(
    inputs: Sequence[Any], outputs: Sequence[Any], run: Function, user: Op, many: bool = False
) -> Op:
    def runner(op: Op, backend: Backend) -> Function:
        return run

    definition = OpDef(PREPACK, Kind.RUNTIME, runner, runner=runner, many=many)
    return Op(definition, inputs, {}, outputs, user.site)


def _without_unused(ops: list[Op], results: Sequence[Any], views: Collection[Any]) -> list[Op]:
    """`ops` without those that make one of `views` for nobody."""
    used, kept = {x for x in results if isinstance(x, Value)}, []
    for op in reversed(ops):
        if len(op.outputs) != 1 or op.outputs[0] not in views or op.outputs[0] in used:
            used.update(x for x in op.inputs if isinstance(x, Value))
            kept.append(op)
    return kept[::-1]


def prepack(
    block: Block,
    roots: Collection[Any],
    positions: Callable[[Op], Sequence[int]],
    function_of: Callable[[Block], Function],
    remember: Callable[[Function], Function],
) -> None:
    """Pass `roots` and their views as `Steady`, at those `positions` of each op that allow it."""
    views: dict[Value, tuple[Tensor, list[Op]]] = {
        x: (x, []) for x in roots if isinstance(x, Tensor)
    }
    prepacked: dict[Value, Value] = {}
    ops = []
    for op in block.ops:
        inputs = list(op.inputs)
        if inputs and isinstance(inputs[0], Value) and inputs[0] in views and _is_fixed_view(op):
            root, path = views[inputs[0]]
            if len(path) < _MAX_VIEWS:
                views[op.outputs[0]] = root, [*path, op]
        for at in positions(op):
            if isinstance(value := inputs[at], Tensor) and value in views:
                if value not in prepacked:
                    root, path = views[value]
                    view = function_of(Block((root,), path, (value,)))
                    run = remember(lambda array, view=view: Steady(*view(array)))
                    ops.append(_prepack_op([root], [value.clone(keep)], run, op))
                    prepacked[value] = ops[-1].outputs[0]
                inputs[at] = prepacked[value]
        op.inputs = tuple(inputs)
        ops.append(op)
    block.ops = _without_unused(ops, block.results, views) if prepacked else ops


def gather(block: Block, roots: Collection[Any], function_of: Callable[[Block], Function]) -> None:
    """Replace the views and the prepacking of the state `roots` by one op that keeps its results.

    A large model has hundreds of them, and as a rule none has changed since the last run.
    """
    known, own, rest = set(roots), [], []
    for op in block.ops:
        is_derived = op.definition.name == PREPACK or (
            op.definition.aliases and op.inputs and _is_fixed_view(op)
        )
        if is_derived and isinstance(op.inputs[0], Value) and op.inputs[0] in known:
            known.update(op.outputs)
            own.append(op)
        else:
            rest.append(op)
    if len(own) < _MIN_GATHERED:
        return
    outputs = [op.outputs[0] for op in own]
    inputs = list(dict.fromkeys(op.inputs[0] for op in own).keys() - set(outputs))
    derive = function_of(Block(inputs, own, outputs))
    latest: tuple[Any, ...] = ((), None, None)

    def run(*arrays: Any) -> Any:
        nonlocal latest
        cached = latest
        if cached[1] is not updates.latest or not all(map(is_, cached[0], arrays)):
            cached = latest = arrays, updates.latest, derive(*arrays)
        return cached[2]

    block.ops = [_prepack_op(inputs, outputs, run, own[0], many=True), *rest]


def fixed_values(block: Block, roots: Collection[Any]) -> set[Value]:
    """The values that are the same objects from run to run, until the state `roots` changes."""
    found = set(roots)
    for op in block.ops:
        is_renamed = op.definition in (VIEW, STOP_GRADIENT) and op.inputs[0] in found
        if is_renamed or op.definition is CONSTANT or op.definition.name == PREPACK:
            found.update(op.outputs)
    return found
