"""`compile`: trace a function once, and run the program from then on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import is_, setitem
from types import MethodType
from typing import Any

import numpy as np

from lodflow_core import convert, dispatch, prototypes, trees
from lodflow_core.autodiff import (
    history,
    leaves_of,
    passes_cut,
    pull_through,
    second_derivative,
    typed_like,
)
from lodflow_core.backend import Backend
from lodflow_core.context import context, override, updates
from lodflow_core.control.carried import require_callable
from lodflow_core.errors import ArgumentError, TraceError, api, warn
from lodflow_core.execution.plans import Plan
from lodflow_core.execution.programs import Program, Runner
from lodflow_core.guards.conditions import PLAIN, is_same
from lodflow_core.guards.watcher import watch
from lodflow_core.lod import MAX_DEPTH, LoD
from lodflow_core.ops.inputs import as_tensor
from lodflow_core.plugins import current_backend
from lodflow_core.program import Block, Cut, Op
from lodflow_core.registry import Kind, OpDef
from lodflow_core.tensor import Marked, Tensor, Variable
from lodflow_core.tracing import Renaming, Scope, mark_cut, symbolic_misuse
from lodflow_core.values import Value

MAX_TRACES = 32
# A function may fill a cache or build a layer at its first call, and be pure from then on.
MAX_IMPURE_TRACES = 2
_PURE = (
    "draw with ops.random_uniform or ops.random_normal, keep state in a lodflow.Variable made "
    "outside, and pass anything else that changes as a tensor argument."
)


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


class _Impure(Exception):
    """No program can stand for the function. The message says why."""


def _changed_settings(old: Any, new: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Numbers and strings that differ in a function's copy of its arguments: holder, key, value."""
    before, after = trees.members(old) or {}, trees.members(new) or {}
    for key in before.keys() & after.keys():
        if type(before[key]) not in PLAIN:
            yield from _changed_settings(before[key], after[key])
        elif type(after[key]) in PLAIN and not is_same(before[key], after[key]):
            yield old, key, after[key]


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
        # The override undoes `with self.program` even if Ctrl-C strikes as that ends.
        with override(scope=None, pending=None), self.program:
            inputs = []
            for name, leaf in zip(_leaf_names(function, tree), leaves, strict=True):
                if _is_feed(leaf):
                    depth = prototypes.depth_of(leaf.lod)
                    known = prototypes.tensor_prototype(leaf.dtype, next(remaining), depth)
                    declared = self.program._declare(name, known)
                    declared.tracked = leaf.tracked
                    if isinstance(leaf, Marked):
                        leaf.of(declared)
                    leaf = declared.lod if isinstance(leaf, LoDArgument) else declared
                inputs.append(leaf)
            self.arguments, self.argument_tree = inputs, tree
            args, kwargs = trees.unflatten(tree, inputs)
            returned, self.guards = watch(lambda: function(*args, **kwargs), function, *self._fixed)
            if any(_changed_settings(trees.unflatten(tree, inputs), (args, kwargs))):
                raise _Impure("it changes a number or a string in a dict or dataclass it is given")
            results, self.result_tree = trees.flatten(returned)
            self.results = [self.program._scope.lift(result) for result in results]
        scope = self.program._scope
        scope.block.results = [result for result in self.results if isinstance(result, Value)]
        self._marks = [(at, type(x)) for at, x in enumerate(results) if isinstance(x, Marked)]
        self._cut = [at for at, x in enumerate(self.results) if passes_cut(x, scope.block)]
        self._trains = any(variable.tracked for variable in scope.writes)
        self._is_differentiable = not self._trains and any(x.tracked for x in scope.block.results)

    def fits(self, feeds: Sequence[Tensor]) -> bool:
        for shape, x in zip(self.shapes, feeds, strict=True):
            for want, have in zip(shape, x.shape, strict=True):
                if want is not None and want != have:
                    return False
        return True

    def is_valid(self) -> bool:
        return self.guards.hold()

    def run(self, feeds: Sequence[Tensor]) -> Any:
        for slot, value in self.guards.stores:
            slot.set(value)
        if self.program._scope.writes:
            with updates.lock:
                results = self._run(feeds)
        else:
            results = self._run(feeds)
        for at, mark in self._marks:
            mark.of(results[at])
        return trees.unflatten(self.result_tree, results)

    def _run(self, feeds: Sequence[Tensor]) -> list[Any]:
        backend = current_backend()
        runner = self._runners.get(backend)
        if runner is None:
            names = self.program.input_names
            runner = self._runners[backend] = Runner(self.program, names, self.results, backend)
        if self._trains and any(x.node is not None for x in feeds):
            _refuse_cut_gradient(runner, feeds, self.program._scope.trace.trained)
        arguments = runner.arguments(feeds)
        if not self._is_differentiable:
            return runner(arguments)
        # State that the run replaces, such as the random counter, is kept for the gradient.
        with backend.device.session():
            before = {v: backend.device.copy(v.storage) for v in runner.written}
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
        """Let eager gradients flow through the call, by a second program that repeats it."""
        pairs = [
            (x, y)
            for at, (x, y) in enumerate(zip(runner.fetches, results, strict=True))
            if isinstance(x, Tensor) and x.tracked and at not in self._cut
        ]
        sources = [*feeds, *runner.variables]
        for at in self._cut:
            mark_cut(results[at], Cut(leaves_of(sources), second_derivative))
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


def _refuse_cut_gradient(runner: Runner, feeds: Sequence[Tensor], trained: set[Variable]) -> None:
    trained = trained | runner.written
    for declared, x in zip(runner.inputs, feeds, strict=True):
        if any(value in trained for op in history([x]) for value, _ in op.versions):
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


class _Call:
    """The arguments of one call: its `feeds`, and the `key` under which its traces are kept."""

    __slots__ = ("_args", "_kwargs", "feeds", "key", "leaves", "tree")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._args, self._kwargs = args, kwargs
        self.leaves: list[Any]
        if not kwargs and all(type(x) is Tensor and x.block is None for x in args):
            self.leaves = self.feeds = list(args)
            self.tree = _positional_tree(len(args))
        else:
            leaves, self.tree = trees.flatten((args, kwargs), _is_data_list)
            self.leaves = [_as_argument(leaf) for leaf in leaves]
            self.feeds = [leaf for leaf in self.leaves if _is_feed(leaf)]
        self.key = (self.tree, context.grad_enabled, *map(_signature, self.leaves))

    @property
    def kinds(self) -> Hashable:
        """The arguments' types, without the values that the function may change."""
        return self.tree, *map(type, self.leaves)

    def run_eagerly(self, function: Callable[..., Any]) -> Any:
        def converted(argument: Any) -> Any:
            given, tree = trees.flatten(argument, _is_data_list)
            leaves = [x if isinstance(x, LoD) else _as_argument(x) for x in given]
            return argument if all(map(is_, leaves, given)) else trees.unflatten(tree, leaves)

        kwargs = {name: converted(value) for name, value in self._kwargs.items()}
        args = tuple(map(converted, self._args))
        result = function(*args, **kwargs)
        for holder, key, value in list(
            _changed_settings((self._args, self._kwargs), (args, kwargs))
        ):
            (setitem if isinstance(holder, dict | list) else setattr)(holder, key, value)
        return result


@functools.cache
def _positional_tree(count: int) -> trees.Tree:
    return trees.flatten(((0,) * count, {}))[1]


class Compiled:
    """A function that runs as a program. See `compile`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: dict[Hashable, list[Traced]] = {}
        self._impure: dict[Hashable, int] = {}  # how many traces in a row could not be kept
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
        call = _Call(args, kwargs)
        traced = self._find(call)
        if traced is None:
            with self._lock:
                traced = self._find(call) or self._trace_if_pure(call)
        return call.run_eagerly(self._function) if traced is None else traced.run(call.feeds)

    @api
    def trace(self, *args: Any, **kwargs: Any) -> Program:
        """The program that a call with these arguments would run. Nothing is run."""
        return self._require_trace(_Call(args, kwargs)).program

    def _find(self, call: _Call) -> Traced | None:
        for traced in self._traces.get(call.key, ()):
            if traced.fits(call.feeds) and traced.is_valid():
                if self._impure:
                    self._impure.pop(call.kinds, None)
                return traced
        return None

    def _trace_if_pure(self, call: _Call) -> Traced | None:
        """A trace for this call; None if the function has to run eagerly."""
        count = self._impure.get(call.kinds, 0)
        if count >= MAX_IMPURE_TRACES:
            return None
        try:
            traced: Traced | None = self._trace(call)
            if traced and traced.guards.is_impure_in_body:
                traced = self._require_trace(call, tries=1)
            reason = traced.guards.impurity if traced else ""
        except _Impure as error:
            traced, reason, count = None, str(error), MAX_IMPURE_TRACES
        self._impure.pop(call.kinds, None)
        if reason:
            self._impure[call.kinds] = count = count + 1
            if count >= MAX_IMPURE_TRACES:
                warn(f"{self._name} runs eagerly, which is slower: {reason}.\n  Fix: {_PURE}")
        return traced

    def _require_trace(self, call: _Call, tries: int = MAX_IMPURE_TRACES) -> Traced:
        with self._lock:
            for _ in range(tries):
                try:
                    traced = self._find(call) or self._trace(call)
                    if not (reason := traced.guards.impurity):
                        return traced
                except _Impure as error:
                    reason = str(error)
        raise TraceError(f"{self._name} cannot be traced to a program: {reason}.", fix=_PURE)

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", type(self._function).__name__)

    def _trace(self, call: _Call) -> Traced:
        self.trace_count += 1
        known = self._traces.get(call.key, [])
        if self.trace_count == MAX_TRACES:
            changed = (known and known[0].guards.first_change()) or "an argument"
            warn(
                f"{self._name} has been traced {MAX_TRACES} times, last because {changed} had "
                "changed. Pass what changes as a tensor argument."
            )
        traced, earlier = None, next((each for each in known if each.is_valid()), None)
        shapes = [(None, *x.shape[1:])[: x.ndim] for x in call.feeds]
        if earlier is not None:  # a later axis has changed, so let it vary if the code allows
            varying = [
                tuple(new if new == old else None for new, old in zip(*pair, strict=True))
                for pair in zip(shapes, earlier.shapes, strict=True)
            ]
            with contextlib.suppress(TraceError, ArgumentError):
                traced = Traced(self._function, call.leaves, call.tree, varying)
        traced = traced or Traced(self._function, call.leaves, call.tree, shapes)
        if not traced.guards.impurity:
            self._traces.pop(call.key, None)
            self._traces[call.key] = [traced, *known[: MAX_TRACES - 1]]
            if len(self._traces) > MAX_TRACES:
                del self._traces[next(iter(self._traces))]
        return traced


def widest_traces(compiled: Compiled) -> list[Traced]:
    """For each signature that was called, the valid trace in which the most sizes may vary."""
    with compiled._lock:
        valid = (filter(Traced.is_valid, known) for known in compiled._traces.values())
        return [found for each in valid if (found := next(each, None))]


def widest_trace_for(compiled: Compiled, args: Any, kwargs: Any) -> Traced:
    """The trace that takes these arguments, and in which the most sizes may vary."""
    return compiled._require_trace(_Call(args, kwargs))


@api
def compile(function: Callable[..., Any]) -> Compiled:
    """Trace `function` to a program at its first call, and run that program from then on.

    One program serves every batch size and LoD. Tensors, LoDs, arrays and lists of numbers among
    the arguments are its inputs, and the variables that it uses are its state, written only if the
    call succeeds. It is traced again for other Python arguments, types, ranks or LoD depths, and
    when a global, closure or attribute that it read has changed. A function that draws from
    Python's or NumPy's generators, or keeps changing what it reads, runs eagerly.
    """
    require_callable("compile", function=function)
    return Compiled(function)
