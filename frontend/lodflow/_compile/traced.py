"""One trace of a compiled function, and gradients through its calls."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lodflow._compile.arguments import (
    Arguments,
    LoDArgument,
    changes,
    is_feed,
    leaf_names,
    lists_in,
)
from lodflow._compile.guards.conditions import PLAIN
from lodflow._compile.guards.watcher import watch
from lodflow_core.autodiff import (
    block_vjp,
    cut_values,
    history,
    leaves_of,
    second_derivative,
    typed_like,
)
from lodflow_core.base import context, override, trees, updates
from lodflow_core.dispatch import record
from lodflow_core.errors import TraceError
from lodflow_core.execution import Plan, Runner
from lodflow_core.ir import Block, Cut, Kind, Op, OpDef, Value
from lodflow_core.plugins import Backend, current_backend
from lodflow_core.primitives import random_state
from lodflow_core.program import Program
from lodflow_core.tensor import Marked, Tensor, Variable
from lodflow_core.tracing import BlockBuilder, Renaming, abstract, mark_cut


class Impure(Exception):
    """The function has side effects that a program cannot repeat. The message says which."""


class Traced:
    """One trace: the program for one signature, its guards, and its plan for each backend."""

    def __init__(
        self,
        function: Callable[..., Any],
        leaves: list[Any],
        tree: trees.Tree,
        shapes: list[tuple[Any, ...]],
    ) -> None:
        self.program, self.shapes = Program(), shapes
        self._static_sizes = [
            (at, axis, size)
            for at, shape in enumerate(shapes)
            for axis, size in enumerate(shape)
            if size is not None
        ]
        self._fixed = [
            leaf for leaf in leaves if not is_feed(leaf)
        ]  # kept alive: keys hold their ids
        self._runners: dict[Backend, Runner] = {}
        self._gradient_plans: dict[Hashable, Plan] = {}
        remaining = iter(shapes)
        # The override undoes `with self.program` even if Ctrl-C strikes as that ends.
        with override(builder=None, pending=None), self.program:
            inputs = []
            for name, leaf in zip(leaf_names(function, tree), leaves, strict=True):
                if is_feed(leaf):
                    depth = abstract.depth_of(leaf.lod)
                    spec = abstract.abstract_tensor(leaf.dtype, next(remaining), depth)
                    declared = self.program.declare(name, spec)
                    declared.needs_grad = leaf.needs_grad
                    if isinstance(leaf, Marked):
                        leaf.of(declared)
                    leaf = declared.lod if isinstance(leaf, LoDArgument) else declared
                inputs.append(leaf)
            self.arguments, self.argument_tree = inputs, tree
            args, kwargs = trees.unflatten(tree, inputs)
            before, lists = trees.unflatten(tree, inputs), list(lists_in((args, kwargs)))
            lengths = list(map(len, lists))
            returned, self.guards = watch(
                lambda: function(*args, **kwargs), function, *self._fixed, *lists
            )
            changed = list(changes(before, (args, kwargs)))
            has_grown = self.guards.impurity and lengths != list(map(len, lists))
            if has_grown or any(type(x.old) in PLAIN and type(x.new) in PLAIN for x in changed):
                raise Impure("it changes a number, string or list in a container that it is given")
            self._changed_keys = [change.keys for change in changed]
            results, self._output_tree = trees.flatten((returned, [x.new for x in changed]))
            self._outputs = [self.program.builder.lift(result) for result in results]
        leaves, self.result_tree = trees.flatten(returned)
        self.results = self._outputs[: len(leaves)]
        builder = self.program.builder
        builder.block.results = [result for result in self._outputs if isinstance(result, Value)]
        self._marks = [(at, type(x)) for at, x in enumerate(results) if isinstance(x, Marked)]
        cut = cut_values(builder.block)
        self._cut = {at for at, x in enumerate(self._outputs) if isinstance(x, Value) and x in cut}
        self._trains = any(variable.needs_grad for variable in builder.writes)
        self._is_differentiable = not self._trains and any(
            x.needs_grad for x in builder.block.results
        )

    def fits(self, feeds: Sequence[Tensor]) -> bool:
        """Whether the feeds have the sizes that this trace took as static."""
        for at, axis, size in self._static_sizes:  # noqa: SIM110 (`all` is slower)
            if feeds[at].shape[axis] != size:
                return False
        return True

    def is_valid(self) -> bool:
        """Whether the Python state that the trace read is unchanged."""
        return self.guards.hold()

    def run(self, call: Arguments) -> Any:
        """Run the program on a call's arguments, and repeat the function's stores."""
        feeds = call.feeds
        for slot, value in self.guards.stores:
            slot.set(value)
        if context.seeds is not None and random_state.STATE in self.program.builder.writes:
            with updates.lock, random_state.borrowed_seed():
                results = self._run(feeds)
        elif self.program.builder.writes:
            with updates.lock:
                results = self._run(feeds)
        else:
            results = self._run(feeds)
        for at, mark in self._marks:
            mark.of(results[at])
        if not self._changed_keys:
            return trees.unflatten(self.result_tree, results)
        returned, values = trees.unflatten(self._output_tree, results)
        for keys, value in zip(self._changed_keys, values, strict=True):
            call.write(keys, value)
        return returned

    def _run(self, feeds: Sequence[Tensor]) -> list[Any]:
        backend = current_backend()
        runner = self._runners.get(backend)
        if runner is None:
            names = self.program.input_names
            runner = self._runners[backend] = Runner(self.program, names, self._outputs, backend)
        if self._trains and any(x.node is not None for x in feeds):
            _refuse_cut_gradient(runner, feeds, self.program.builder.trace.trained)
        arguments = runner.arguments(feeds)
        if not self._is_differentiable:
            return runner(arguments)
        # State that the run replaces, such as the random counter, is kept for the gradient.
        device = backend.device
        before = {v: device.scope().run(device.copy, v.data_on(device)) for v in runner.written}
        results = runner(arguments)
        start = len(arguments) - len(runner.variables)
        arguments[start:] = [
            before.get(v, x) for v, x in zip(runner.variables, arguments[start:], strict=True)
        ]
        self._record(runner, feeds, arguments, results)
        return results

    def _record(
        self, runner: Runner, feeds: Sequence[Tensor], arguments: list[Any], results: list[Any]
    ) -> None:
        """Record the call as one eager op, whose VJP is a second program that recomputes it."""
        pairs = [
            (x, y)
            for at, (x, y) in enumerate(zip(runner.fetches, results, strict=True))
            if isinstance(x, Tensor) and x.needs_grad and at not in self._cut
        ]
        sources = [*feeds, *runner.variables]
        for at in self._cut:
            mark_cut(results[at], Cut(leaves_of(sources), second_derivative))
        needs_grads = tuple(x.needs_grad for x in sources)
        # The others are listed too, so that a change to one of them is noticed.
        inputs = [x for x in sources if x.needs_grad]
        inputs += [x for x in runner.variables if not x.needs_grad and x not in runner.written]
        device = runner.plan.backend.device

        def vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
            key = runner.plan.backend, needs_grads
            if key not in self._gradient_plans:
                block = _gradient_block(runner.block, [x for x, _ in pairs], needs_grads)
                self._gradient_plans[key] = Plan(block, runner.plan.backend)
            given = [
                typed_like(g, y).data_on(device)
                for g, y in zip(cotangents, op.outputs, strict=True)
            ]
            sizes = [size for data in given for size in data.shape]
            found = self._gradient_plans[key]([*arguments, *sizes, *given])
            return [Tensor.wrap(data, None, device) for data in found]

        definition = OpDef("compiled", Kind.RUNTIME, vjp, vjp)
        record(definition, inputs, {}, [y for _, y in pairs])


def _refuse_cut_gradient(runner: Runner, feeds: Sequence[Tensor], trained: set[Variable]) -> None:
    trained = trained | runner.written
    for declared, x in zip(runner.inputs, feeds, strict=True):
        if any(value in trained for op in history([x]) for value, _ in op.versions):
            raise TraceError(
                f"The argument {declared.tensor.name!r} was computed from parameters that this "
                "compiled function trains, but no gradient can flow back out of it.",
                fix="compute it inside the function, or cut it off with .detach().",
            )


def _gradient_block(forward: Block, outputs: list[Tensor], needs_grad: Sequence[bool]) -> Block:
    flags = iter(needs_grad)
    needs = [isinstance(x, Tensor) and next(flags) for x in forward.inputs]
    specs = [abstract.abstract_tensor(y.dtype, [None] * y.ndim, 0) for y in outputs]
    cotangents, _ = abstract.instantiate(specs)
    with BlockBuilder() as builder, override(grad_enabled=False):
        inputs = Renaming().clone(forward.inputs)
        builder.add_params([*inputs, *(size for g in cotangents for size in g.shape), *cotangents])
        found = block_vjp(Block(forward.inputs, forward.ops, outputs), inputs, needs, cotangents)
        return builder.close(
            [typed_like(g, x) for g, x, n in zip(found, inputs, needs, strict=True) if n]
        )
