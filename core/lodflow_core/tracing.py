"""Building blocks of ops from Python calls, and replaying them into other blocks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lodflow_core.context import context, current_site, override
from lodflow_core.errors import TraceError
from lodflow_core.program import Block, Cut, Op
from lodflow_core.registry import Kind, OpDef, runtime
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.values import Symbol, SymbolicLoD, Value, identical, same_shape

# A running sum of gradients remembers only so many of the batches that it came from.
MAX_CUT_INPUTS = 16

# The same data under another type: a LoD added or dropped, or equal sizes renamed.
VIEW = runtime("view", lambda op, backend: lambda x: x, aliases=True)
VIEW.gradient(lambda g, out, x: lambda: g)
STOP_GRADIENT = runtime("stop_gradient", lambda op, backend: lambda x: x, aliases=True)


def _constant_runner(op: Op, backend: Any) -> Callable[[], Any]:
    data = backend.device.from_host(op.attrs["value"])
    return lambda: data


CONSTANT = runtime("constant", _constant_runner, aliases=True)


class Trace:
    """What the scopes of one program share."""

    def __init__(self) -> None:
        self.reads: dict[Variable, Tensor] = {}
        self.trained: set[Variable] = set()  # by an optimizer, even if the loss misses them
        self.closers: dict[Hashable, Callable[[], None]] = {}  # each adds a program's last ops


class Scope:
    """A block under construction. Inside `with scope:`, ops are added to it instead of run."""

    def __init__(self, parent: Scope | None = None, always_runs: bool = False) -> None:
        self.block = Block()
        self.parent = parent
        self.trace: Trace = parent.trace if parent else Trace()
        self.writes: dict[Variable, Tensor] = {}
        # Host ops that do not depend on such a block move out of it, checks included.
        self._always_runs = always_runs
        self._memo: dict[Hashable, Any] = {}
        self._outer: list[tuple[Scope | None, Any]] = []

    def __enter__(self) -> Scope:
        self._outer.append((context.scope, context.pending))
        context.scope, context.pending = self, None
        return self

    def __exit__(self, *exception: object) -> None:
        context.scope, context.pending = self._outer.pop()

    @property
    def is_open(self) -> bool:
        return bool(self._outer)

    def _chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def sees(self, value: Value) -> bool:
        return any(scope.block is value.block for scope in self._chain())

    def add_params(self, values: Iterable[Value]) -> None:
        for value in values:
            value.block = self.block
            self.block.params.append(value)

    def close(self, results: Iterable[Any]) -> Block:
        """Finish the block and work out what it captures."""
        self.block.results = [self.lift(result) for result in results]
        self.block.captured = self.block.outer_values()
        return self.block

    def lift(self, value: Any) -> Any:
        """Return `value` as something that this block's ops can take."""
        if not isinstance(value, Value):
            return value
        if value.block is not None:
            if value.block is not self.block and not self.sees(value):
                raise symbolic_misuse(value)
            return value
        if isinstance(value, Variable):
            return self.read(value)
        if isinstance(value, Tensor):
            return self._constant(value)
        return value.traced()  # type: ignore[attr-defined]  # a TensorArray

    def _constant(self, tensor: Tensor) -> Tensor:
        key = ("constant", id(tensor))
        if key not in self._memo:
            output = Tensor.spec(tensor.dtype, tensor.shape, tensor.lod)
            self.append(CONSTANT, (), {"value": np.asarray(tensor)}, (output,))
            if tensor.tracked:  # so that a gradient through it is refused, not lost
                output.tracked = True
                output.node = Op(CAPTURED, (tensor,), {}, (output,), current_site())
            self._memo[key] = tensor, output
        return self._memo[key][1]

    def current(self, variable: Variable) -> Tensor:
        """The value that `variable` has at this point of the program."""
        *_, root = scopes = list(self._chain())
        for scope in scopes:
            if variable in scope.writes:
                return scope.writes[variable]
        if variable not in self.trace.reads:
            value = self.trace.reads[variable] = Tensor.spec(variable.dtype, variable.shape)
            value.variable, value.name = variable, variable.name
            value.tracked = variable.requires_grad
            root.add_params([value])
        return self.trace.reads[variable]

    def read(self, variable: Variable) -> Tensor:
        value = self.current(variable)
        if value.variable is not variable:
            value = leaf(value, variable.requires_grad)
            value.variable = variable
        return value

    def write(self, variable: Variable, value: Tensor) -> None:
        self.current(variable)  # state is always read too: a failed run keeps the old value
        self.writes[variable] = value

    def append(
        self,
        definition: OpDef,
        inputs: Sequence[Any],
        attrs: dict[str, Any],
        outputs: Sequence[Any],
    ) -> Op:
        """Add an op whose inputs are lifted and whose outputs are unbound."""
        op = Op(definition, inputs, attrs, outputs, current_site(), context.grad_enabled)
        self.block.ops.append(op)
        for output in outputs:
            output.block = self.block
        if is_recorded(definition, inputs):
            link(op, outputs)
        return op

    def call_host(self, definition: OpDef, inputs: Sequence[Any]) -> Any:
        """Add a host op, or find the same one among those that ran before it."""
        symbols = [self.lift(value) for value in inputs if isinstance(value, Symbol)]
        key = (definition, *map(_memo_key, inputs))
        for scope in self._chain():
            if key in scope._memo:
                return scope._memo[key]
        home = self
        while home._always_runs and all(symbol.block is not home.block for symbol in symbols):
            assert home.parent is not None
            home = home.parent
        assert definition.host_outputs is not None
        outputs = home._memo[key] = definition.host_outputs(*inputs)
        home.append(definition, inputs, {}, as_tuple(outputs))
        return outputs


def _memo_key(value: Any) -> Any:
    is_by_identity = isinstance(value, Symbol | np.ndarray)
    return id(value) if is_by_identity else (type(value), value)


def _refuse_captured(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    raise TraceError(
        "A gradient would have to flow through a tensor that was computed outside the compiled "
        "function.",
        fix="compute that tensor inside the function, or cut it off with .detach().",
    )


CAPTURED = OpDef("captured", Kind.RUNTIME, _refuse_captured, _refuse_captured)


def as_tuple(outputs: Any) -> tuple[Any, ...]:
    return outputs if isinstance(outputs, tuple) else () if outputs is None else (outputs,)


def is_recorded(definition: OpDef, inputs: Sequence[Any]) -> bool:
    """Whether gradients are to flow back through this use of an op."""
    if definition.pullback is None or not context.grad_enabled:
        return False
    return any(isinstance(value, Value) and value.tracked for value in inputs)


def link(op: Op, outputs: Sequence[Any]) -> None:
    """Let gradients flow from `outputs` back through `op`."""
    cut = _shared_cut(op.inputs)
    for index, output in enumerate(outputs):
        if carries_gradient(output):
            output.tracked = True
            output.node, output.index = (op, index) if cut is None else (cut, 0)


def _shared_cut(inputs: Sequence[Any]) -> Cut | None:
    """One `Cut` for all tracked inputs, if all are cut. Sums of gradients then keep no history."""
    cuts = []
    for value in inputs:
        if isinstance(value, Value) and value.tracked:
            if type(value.node) is not Cut:
                return None
            cuts.append(value.node)
    if len(set(cuts)) < 2:
        return cuts[0] if cuts else None
    cuts.sort(key=lambda cut: -cut.serial)
    sources = dict.fromkeys(source for cut in cuts for source in cut.inputs)
    lasting = {x: None for x in sources if isinstance(x, Variable) or x.block is not None}
    passing = [x for x in sources if x not in lasting][:MAX_CUT_INPUTS]
    return Cut([*lasting, *passing], cuts[0].attrs["error"])


def mark_cut(value: Value, cut: Cut) -> None:
    """Give a new value, which has no history, that of `cut`."""
    if carries_gradient(value):
        value.tracked, value.node, value.index = True, cut, 0


def carries_gradient(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    return isinstance(value, Value) and dtype is not None and dtype.kind == "f"


def symbolic_misuse(value: Value) -> TraceError:
    """The error for a traced value that is read, or used outside its block."""
    scope = context.scope
    if scope is not None and scope.sees(value):
        return TraceError(
            "This tensor has no value yet: this code is being traced into a program for any input.",
            fix="return it and read it outside; branch with ops.cond or ops.where, not with `if`.",
        )
    ops = value.block.ops if value.block else []
    site = next((op.site for op in ops if any(value is output for output in op.outputs)), None)
    return TraceError(
        "This value exists only inside the compiled function, program, loop or branch it is from.",
        f"It was made at {site}" if site else "",
        fix="return it from there (or fetch it), and use what comes back.",
    )


def _relabel(definition: OpDef, value: Any, output: Any) -> Any:
    scope = context.scope
    if scope is not None:
        scope.append(definition, (scope.lift(value),), {}, (output,))
        return output
    if value.block is not None:
        raise symbolic_misuse(value)
    if isinstance(value, Variable):  # updates write into a variable's own array
        device = value.device
        output.storage = np.array(value.storage) if device is None else device.copy(value.storage)
    else:
        output.storage = value.storage
    output.device = value.device
    if is_recorded(definition, (value,)):
        link(Op(definition, (value,), {}, (output.clone(keep),), None), (output,))
    return output


def keep(part: Any) -> Any:
    return part


def view(x: Tensor, shape: tuple[Any, ...], lod: Any) -> Tensor:
    """Give `x` a shape that is known to equal its own, and another LoD. Nothing is checked."""
    if identical(x.lod, lod) and same_shape(x.shape, shape):
        return x
    output = _relabel(VIEW, x, Tensor.spec(x.dtype, shape, lod))
    output.name = x.name
    return output


def snapshot(x: Tensor) -> Tensor:
    """`x` as it is now, with its gradient: a later write to a variable leaves the result alone."""
    return alias(x) if isinstance(x, Variable) else x


def alias(x: Tensor) -> Tensor:
    """The same values as a tensor of its own, at which a gradient can be taken apart from `x`'s."""
    return _relabel(VIEW, x, x.clone(keep))


def leaf(value: Any, tracked: bool = False) -> Any:
    """`value` cut off from its history. If `tracked`, gradients can be taken with respect to it."""
    output = _relabel(STOP_GRADIENT, value, value.clone(keep))
    output.tracked = tracked
    return output


def _mention_order(value: Value) -> int:
    """Sizes come first, then the LoDs that know their row count, then what mentions both."""
    return 1 if isinstance(value, SymbolicLoD) else 0 if isinstance(value, Symbol) else 2


class Renaming(dict[Value, Any]):
    """Maps one block's values to another's. Literals and unknown values map to themselves."""

    def __call__(self, value: Any) -> Any:
        return self.get(value, value) if isinstance(value, Value) else value

    def clone(self, values: Sequence[Any]) -> list[Any]:
        """Make and map new values of the same types. These types may mention each other."""
        for value in sorted(values, key=_mention_order):
            self[value] = value.clone(self)
        return [self[value] for value in values]


Rewrite = Callable[[Op, list[Any], list[Any]], Sequence[Any] | None]


def replay(block: Block, arguments: Sequence[Any], rewrite: Rewrite | None = None) -> list[Any]:
    """Add `block`'s ops to the current scope, and return its results there.

    `rewrite(op, inputs, unbound outputs)` may build something else and return its outputs.
    """
    scope = context.scope
    assert scope is not None
    names = Renaming(zip(block.inputs, arguments, strict=True))
    for op in block.ops:
        inputs = [names(value) for value in op.inputs]
        with override(site=op.site, grad_enabled=context.grad_enabled and op.differentiable):
            outputs: Sequence[Any] | None
            if op.definition.kind is Kind.HOST:
                result = call_host(op.definition, inputs)
                outputs = (result,) if len(op.outputs) == 1 else as_tuple(result)
            else:
                fresh = names.clone(op.outputs)
                outputs = rewrite(op, inputs, fresh) if rewrite else None
                if outputs is None:
                    outputs = scope.append(op.definition, inputs, op.attrs, fresh).outputs
        names.update(zip(op.outputs, outputs, strict=True))
    return [names(result) for result in block.results]


def call_host(definition: OpDef, inputs: Sequence[Any]) -> Any:
    """Run a host op now if its inputs are known, and add it to the program otherwise."""
    for value in inputs:
        if isinstance(value, Symbol):
            if context.scope is None:
                raise symbolic_misuse(value)
            return context.scope.call_host(definition, inputs)
    return definition.rule(*inputs)
