"""`compile`: trace a function once, and run the program from then on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from lodflow_core import convert, dispatch, prototypes, trees
from lodflow_core.autodiff import history, pull_through, typed_like
from lodflow_core.backend import Backend
from lodflow_core.context import context, override
from lodflow_core.control.carried import require_callable
from lodflow_core.errors import ArgumentError, TraceError, api
from lodflow_core.execution.plans import Plan
from lodflow_core.execution.programs import Program, Runner
from lodflow_core.lod import MAX_DEPTH, LoD
from lodflow_core.ops.inputs import as_tensor
from lodflow_core.plugins import current_backend
from lodflow_core.program import Block, Op
from lodflow_core.registry import Kind, OpDef
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import Renaming, Scope, symbolic_misuse
from lodflow_core.values import Value

_MOST_TRACES = 32


def _is_data_list(node: Any) -> bool:
    """Whether a list holds numbers, at any depth, so that it is data rather than structure."""
    if not isinstance(node, list) or not node:
        return False
    for _ in range(MAX_DEPTH + 1):
        node = next((item for item in node if not (isinstance(item, list) and not item)), 0)
        if not isinstance(node, list):
            return isinstance(node, int | float | np.number)
    return True  # too deep, which the conversion reports


class LoDArgument(Tensor):
    """A LoD changes with the batch, so it travels on rows of no width."""

    __slots__ = ()

    def __init__(self, lod: LoD) -> None:
        rows = np.empty((lod.rows, 0), bool)
        self._fill(rows.dtype, rows.shape, lod, rows)


def _as_argument(leaf: Any) -> Any:
    """Data becomes a tensor. Anything else is fixed in the program."""
    if isinstance(leaf, Value):
        if leaf.block is not None:
            raise symbolic_misuse(leaf)
        return leaf
    if isinstance(leaf, LoD):
        return LoDArgument(leaf)
    if convert.importer_of(leaf) is not None:
        return as_tensor("compile", leaf)
    is_array = hasattr(leaf, "__array__") and not isinstance(leaf, np.generic | type)
    if isinstance(leaf, list) or (is_array and np.asarray(leaf).dtype.kind not in "US"):
        return as_tensor("compile", leaf)
    return leaf


def _is_feed(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and not isinstance(leaf, Variable)


def _signature(leaf: Any) -> Any:
    if _is_feed(leaf):
        return type(leaf), leaf.dtype, len(leaf.shape), prototypes.depth_of(leaf.lod), leaf.tracked
    if isinstance(leaf, Value) or not isinstance(leaf, Hashable):
        return id(leaf)
    return type(leaf), leaf


class Traced:
    """The program for one signature."""

    def __init__(
        self, function: Any, leaves: list[Any], tree: trees.Tree, shapes: list[tuple[Any, ...]]
    ) -> None:
        self.program, self.shapes = Program(), shapes
        self._fixed = [leaf for leaf in leaves if not _is_feed(leaf)]  # keeps their ids taken
        self._runners: dict[Backend, Runner] = {}
        self._gradient_plans: dict[Hashable, Plan] = {}
        remaining = iter(shapes)
        with self.program:
            inputs = []
            for name, leaf in zip(_leaf_names(function, tree), leaves, strict=True):
                if _is_feed(leaf):
                    depth = prototypes.depth_of(leaf.lod)
                    known = prototypes.tensor_prototype(leaf.dtype, next(remaining), depth)
                    declared = self.program._declare(name, known)
                    declared.tracked = leaf.tracked
                    leaf = declared.lod if isinstance(leaf, LoDArgument) else declared
                inputs.append(leaf)
            self.arguments, self.argument_tree = inputs, tree
            args, kwargs = trees.unflatten(tree, inputs)
            results, self.result_tree = trees.flatten(function(*args, **kwargs))
            self.results = [self.program._scope.lift(result) for result in results]
        scope = self.program._scope
        scope.block.results = [result for result in self.results if isinstance(result, Value)]
        self._trains = any(variable.tracked for variable in scope.writes)
        self._is_differentiable = not self._trains and any(x.tracked for x in scope.block.results)

    def fits(self, feeds: Sequence[Tensor]) -> bool:
        for shape, x in zip(self.shapes, feeds, strict=True):
            for want, have in zip(shape, x.shape, strict=True):
                if want is not None and want != have:
                    return False
        return True

    def run(self, feeds: Sequence[Tensor]) -> Any:
        backend = current_backend()
        runner = self._runners.get(backend)
        if runner is None:
            names = self.program.input_names
            runner = self._runners[backend] = Runner(self.program, names, self.results, backend)
        if self._trains and any(x.node is not None for x in feeds):
            _refuse_cut_gradient(runner, feeds)
        arguments = runner.arguments(feeds)
        if not self._is_differentiable:
            return trees.unflatten(self.result_tree, runner(arguments))
        # State that the run replaces, such as the random counter, is kept for the gradient.
        with backend.device.session():
            before = {v: backend.device.copy(v.data) for v in runner.written}
        results = runner(arguments)
        start = len(arguments) - len(runner.variables)
        arguments[start:] = [
            before.get(v, x) for v, x in zip(runner.variables, arguments[start:], strict=True)
        ]
        self._record(runner, feeds, arguments, results)
        return trees.unflatten(self.result_tree, results)

    def _record(
        self, runner: Runner, feeds: Sequence[Tensor], arguments: list[Any], results: list[Any]
    ) -> None:
        """Let eager gradients flow through the call, by a second program that repeats it."""
        pairs = [
            (x, y)
            for x, y in zip(runner.fetches, results, strict=True)
            if isinstance(x, Tensor) and x.tracked
        ]
        sources = [*feeds, *runner.variables]
        is_tracked = tuple(x.tracked for x in sources)
        # The others are listed too, so that a change to one of them is noticed.
        inputs = [x for x in sources if x.tracked]
        inputs += [x for x in runner.variables if not x.tracked and x not in runner.written]
        device = runner.plan.backend.device

        def pullback(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
            key = runner.plan.backend, is_tracked
            if key not in self._gradient_plans:
                block = _gradient_block(runner.block, [x for x, _ in pairs], is_tracked)
                self._gradient_plans[key] = Plan(block, runner.plan.backend)
            given = [
                typed_like(g, y).data_on(device)
                for g, y in zip(cotangents, op.outputs, strict=True)
            ]
            sizes = [size for data in given for size in data.shape]
            found = self._gradient_plans[key]([*arguments, *sizes, *given])
            return [Tensor.wrap(data, None, device) for data in found]

        definition = OpDef("compiled", Kind.RUNTIME, pullback, pullback)
        dispatch.record(definition, inputs, {}, [y for _, y in pairs])


def _refuse_cut_gradient(runner: Runner, feeds: Sequence[Tensor]) -> None:
    for declared, x in zip(runner.inputs, feeds, strict=True):
        if any(value in runner.written for op in history([x]) for value, _ in op.versions):
            raise TraceError(
                f"The argument {declared.tensor.name!r} was computed from parameters that this "
                "compiled function trains, but no gradient can flow back out of it.",
                fix="compute it inside the function, or cut it off with .detach().",
            )


def _gradient_block(forward: Block, outputs: list[Tensor], tracked: Sequence[bool]) -> Block:
    flags = iter(tracked)
    needs = [isinstance(x, Tensor) and next(flags) for x in forward.inputs]
    known = [prototypes.tensor_prototype(y.dtype, [None] * y.ndim, 0) for y in outputs]
    cotangents, _ = prototypes.instantiate(known)
    with Scope() as scope, override(grad_enabled=False):
        inputs = Renaming().clone(forward.inputs)
        scope.add_params([*inputs, *(size for g in cotangents for size in g.shape), *cotangents])
        found = pull_through(Block(forward.inputs, forward.ops, outputs), inputs, needs, cotangents)
        return scope.close(
            [typed_like(g, x) for g, x, n in zip(found, inputs, needs, strict=True) if n]
        )


def positional_names(function: Any, count: int) -> list[str]:
    """What a function, or a module's `forward`, calls its first `count` arguments."""
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
    except (TypeError, ValueError):
        named = []
    return [*named[:count], *(f"args[{at}]" for at in range(len(named), count))]


def _leaf_names(function: Any, tree: trees.Tree) -> list[str]:
    """A name for each leaf of the arguments, as the function's own code would write it."""

    def visit(node: trees.Tree, name: str) -> list[str]:
        if not isinstance(node, tuple):
            return [] if node is None else [name]
        keys = node[1] or range(len(node[2]))
        return [
            n
            for key, child in zip(keys, node[2], strict=True)
            for n in visit(child, f"{name}[{key!r}]")
        ]

    positional, (_, keys, keyword) = tree[2][0][2], tree[2][1]
    names = [*positional_names(function, len(positional)), *keys]
    return [
        n
        for name, node in zip(names, (*positional, *keyword), strict=True)
        for n in visit(node, name)
    ]


class Compiled:
    """A function that runs as a program. See `compile`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: dict[Hashable, list[Traced]] = {}
        self._lock = threading.RLock()
        self.trace_count = 0  # how often the function's Python code has been traced

    def __getattr__(self, name: str) -> Any:
        """A compiled module still has `parameters`, `eval` and the rest."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._function,)  # a copy traces for itself

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @api
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.scope is not None:
            return self._function(*args, **kwargs)
        traced, feeds = self._lookup(args, kwargs)
        return traced.run(feeds)

    @api
    def trace(self, *args: Any, **kwargs: Any) -> Program:
        """The program that a call with these arguments would run. Nothing is run."""
        return self._lookup(args, kwargs)[0].program

    def _lookup(self, args: Any, kwargs: Any) -> tuple[Traced, list[Tensor]]:
        leaves, tree = trees.flatten((args, kwargs), _is_data_list)
        leaves = [_as_argument(leaf) for leaf in leaves]
        feeds = [leaf for leaf in leaves if _is_feed(leaf)]
        key = (tree, context.grad_enabled, *map(_signature, leaves))
        with self._lock:
            known = self._traces.get(key, [])
            valid = [each for each in known if each.program._scope.trace.still_holds()]
            traced = next((each for each in valid if each.fits(feeds)), None)
            if traced is None:
                traced = self._trace(leaves, tree, feeds, valid[-1] if valid else None)
                self._traces.pop(key, None)
                self._traces[key] = [*known[1 - _MOST_TRACES :], traced]
                if len(self._traces) > _MOST_TRACES:
                    del self._traces[next(iter(self._traces))]
        return traced, feeds

    def _trace(
        self, leaves: list[Any], tree: trees.Tree, feeds: list[Tensor], earlier: Traced | None
    ) -> Traced:
        self.trace_count += 1
        if self.trace_count == _MOST_TRACES:
            warnings.warn(
                f"{getattr(self, '__name__', 'A function')} has been traced {_MOST_TRACES} "
                "times. Pass numbers that change as tensors, and leave modules' attributes alone.",
                RuntimeWarning,
                stacklevel=5,
            )
        shapes = [(None, *x.shape[1:])[: x.ndim] for x in feeds]
        if (
            earlier is not None
        ):  # a later axis has changed, so let it vary if the code can take that
            varying = [
                tuple(new if new == old else None for new, old in zip(*pair, strict=True))
                for pair in zip(shapes, earlier.shapes, strict=True)
            ]
            with contextlib.suppress(TraceError, ArgumentError):
                return Traced(self._function, leaves, tree, varying)
        return Traced(self._function, leaves, tree, shapes)


def widest_traces(compiled: Compiled) -> list[Traced]:
    """For each signature that was called, the valid trace in which the most sizes may vary."""
    with compiled._lock:
        valid = (
            [each for each in known if each.program._scope.trace.still_holds()]
            for known in compiled._traces.values()
        )
        return [known[-1] for known in valid if known]


def widest_trace_for(compiled: Compiled, args: Any, kwargs: Any) -> Traced:
    """The trace that takes these arguments, and in which the most sizes may vary."""
    found, feeds = compiled._lookup(args, kwargs)
    with compiled._lock:
        known = next(known for known in compiled._traces.values() if found in known)
        valid = (each for each in known[::-1] if each.program._scope.trace.still_holds())
        return next((each for each in valid if each.fits(feeds)), found)


@api
def compile(function: Callable[..., Any]) -> Compiled:
    """Trace `function` to a program at its first call, and run that program from then on.

    One program serves every batch size and LoD. Tensors, LoDs, arrays and lists of numbers among
    the arguments are its inputs, and the variables that it uses are its state, written only if the
    call succeeds. All else is fixed when it is traced: it is traced again for other Python
    arguments, types, ranks or LoD depths, and when a module that it uses has changed (as by
    `eval()`).
    """
    require_callable("compile", function=function)
    return Compiled(function)
