"""`BlockBuilder`, which records ops; and the views and gradient links that eager code shares."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base.thread_state import context, current_site, guard, override
from lodflow_core.errors import TraceError
from lodflow_core.ir.graph import Block, Cut, Op
from lodflow_core.ir.registry import Kind, OpDef, runtime
from lodflow_core.ir.values import (
    AnyLoD,
    Shape,
    Symbol,
    Value,
    identical,
    keep,
    same_shape,
    symbolic_misuse,
)
from lodflow_core.tensor import Tensor, Variable

# The most temporary sources that a merged `Cut` keeps, so that a running sum stays small.
MAX_CUT_INPUTS = 16

# The same data under another type: a LoD added or dropped, or equal sizes renamed.
VIEW = runtime("view", lambda op, backend: lambda x: x, aliases=True)
VIEW.gradient(lambda g, out, x: lambda: g)
STOP_GRADIENT = runtime("stop_gradient", lambda op, backend: lambda x: x, aliases=True)


def _constant_runner(op: Op, backend: Any) -> Callable[[], Any]:
    data = backend.device.from_host(op.attrs["value"])
    return lambda: data


CONSTANT = runtime("constant", _constant_runner, aliases=True)


_leaf_serials = itertools.count(1)


class Trace:
    """What the builders of one program share."""

    def __init__(self) -> None:
        self.reads: dict[Variable, Tensor] = {}
        self.trained: set[Variable] = set()  # by an optimizer, even if the loss misses them
        self.closers: dict[Hashable, Callable[[], None]] = {}  # called as the program closes
        self.is_recipe = False  # whether it is of one eager call, and so has no state of its own


class BlockBuilder:
    """A block under construction. Inside `with builder:`, ops are added to it instead of run."""

    def __init__(self, parent: BlockBuilder | None = None, always_runs: bool = False) -> None:
        self.block = Block()
        self.parent = parent
        self.trace: Trace = parent.trace if parent else Trace()
        self.writes: dict[Variable, Tensor] = {}
        # If the block always runs, host ops and checks that do not depend on it are hoisted out.
        self._always_runs = always_runs
        self._memo: dict[Hashable, Any] = {}
        self._outer: list[tuple[BlockBuilder | None, Any]] = []

    def __enter__(self) -> BlockBuilder:
        self._outer.append((context.builder, context.pending))
        context.builder, context.pending = self, None
        return self

    def __exit__(self, *exception: object) -> None:
        context.builder, context.pending = self._outer.pop()

    @property
    def is_open(self) -> bool:
        """Whether a `with` block of this builder has been entered and not left."""
        return bool(self._outer)

    def _chain(self) -> Iterator[BlockBuilder]:
        builder: BlockBuilder | None = self
        while builder is not None:
            yield builder
            builder = builder.parent

    def sees(self, value: Value) -> bool:
        """Whether `value` belongs to this block or to an enclosing one."""
        return any(builder.block is value.block for builder in self._chain())

    def add_params(self, values: Iterable[Value]) -> None:
        """Make unbound values the block's next params."""
        for value in values:
            value.block = self.block
            self.block.params.append(value)

    def close(self, results: Iterable[Any]) -> Block:
        """Finish the block and work out what it captures."""
        self.block.results = [self.lift(result) for result in results]
        self.block.captured = self.block.outer_values()
        return self.block

    def lift(self, value: Any) -> Any:
        """`value` as an input in this block. A concrete tensor becomes a constant."""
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
            with override(builder=None):
                value = np.asarray(tensor)
            self.append(CONSTANT, (), {"value": value}, (output,))
            if tensor.needs_grad:  # so that a gradient through it is refused, not lost
                output.needs_grad = True
                output.node = Op(CAPTURED, (tensor,), {}, (output,), current_site())
            self._memo[key] = tensor, output
        return self._memo[key][1]

    def current(self, variable: Variable) -> Tensor:
        """The value that `variable` has at this point of the program."""
        *_, root = builders = list(self._chain())
        for builder in builders:
            if variable in builder.writes:
                return builder.writes[variable]
        if variable not in self.trace.reads:
            value = self.trace.reads[variable] = Tensor.spec(variable.dtype, variable.shape)
            value.variable, value.name = variable, variable.name
            value.needs_grad = variable.requires_grad
            guard(variable, "_dtype")  # an owner may convert it
            root.add_params([value])
        return self.trace.reads[variable]

    def read(self, variable: Variable) -> Tensor:
        """The variable's current value, whose gradient counts as that of the variable."""
        value = self.current(variable)
        if value.variable is not variable:
            value = leaf(value, variable.requires_grad)
            value.variable, value.index = variable, 0
        return value

    def write(self, variable: Variable, value: Tensor) -> None:
        """Make `value` the variable's value from here on."""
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
        for builder in self._chain():
            if key in builder._memo:
                return builder._memo[key]
        home = self
        while home._always_runs and all(symbol.block is not home.block for symbol in symbols):
            assert home.parent is not None
            home = home.parent
        assert definition.host_outputs is not None
        outputs = home._memo[key] = definition.host_outputs(*inputs)
        home.append(definition, inputs, {}, as_tuple(outputs))
        return outputs


def _memo_key(value: object) -> Any:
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
    """An op's result as a tuple of outputs; None is no output."""
    return outputs if isinstance(outputs, tuple) else () if outputs is None else (outputs,)


def is_recorded(definition: OpDef, inputs: Sequence[Any]) -> bool:
    """Whether gradients are to flow back through this use of an op."""
    if not context.grad_enabled or not (definition.vjp or definition.decompose):
        return False
    for value in inputs:  # noqa: SIM110 (`any` takes three times as long)
        if isinstance(value, Value) and value.needs_grad:
            return True
    return False


def link(op: Op, outputs: Sequence[Any]) -> None:
    """Let gradients flow from `outputs` back through `op`."""
    cut = _shared_cut(op.inputs)
    for index, output in enumerate(outputs):
        if carries_gradient(output):
            output.needs_grad = True
            output.node, output.index = (op, index) if cut is None else (cut, 0)


def _shared_cut(inputs: Sequence[Any]) -> Cut | None:
    """If each input is constant or has a `Cut` as its history, one `Cut` for all; else None.

    This keeps a running sum of gradients from building up a graph.
    """
    cuts = []
    for value in inputs:
        if isinstance(value, Value) and value.needs_grad:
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
    """Make `cut` the history of a new value, so that differentiating through it raises."""
    if carries_gradient(value):
        value.needs_grad, value.node, value.index = True, cut, 0


def carries_gradient(value: object) -> bool:
    """Whether `value` is a tensor or a tensor array of floats."""
    dtype = getattr(value, "dtype", None)
    return isinstance(value, Value) and dtype is not None and dtypes.is_float(dtype)


def _apply_identity(definition: OpDef, value: Any, output: Any) -> Any:
    builder = context.builder
    if builder is not None:
        builder.append(definition, (builder.lift(value),), {}, (output,))
        return output
    if value.block is not None:
        raise symbolic_misuse(value)
    if isinstance(value, Variable):  # updates write into a variable's own array
        device = value.device
        output.storage = value.numpy() if device is None else device.copy(value.storage)
    else:
        output.storage = value.storage
    output.device = value.device
    if value.needs_grad and is_recorded(definition, (value,)):
        link(Op(definition, (value,), {}, (output.clone(keep),), None), (output,))
    return output


def view(x: Tensor, shape: Shape, lod: AnyLoD | None) -> Tensor:
    """Give `x` a shape that is known to equal its own, and another LoD. Nothing is checked."""
    if (x._lod is lod or identical(x._lod, lod)) and same_shape(x._shape, shape):
        return x
    output = _apply_identity(VIEW, x, Tensor.spec(x._dtype, shape, lod))
    output.name = x.name
    return output


def snapshot(x: Tensor) -> Tensor:
    """A copy of a variable that later writes leave alone, with its gradient; a tensor as it is."""
    return alias(x) if isinstance(x, Variable) else x


def alias(x: Tensor) -> Tensor:
    """A new tensor with the values of `x`, and a node of its own in the gradient graph."""
    return _apply_identity(VIEW, x, x.clone(keep))


def leaf(value: Any, needs_grad: bool = False) -> Any:
    """`value` detached from its history. With `needs_grad`, gradients can be taken for it."""
    output = _apply_identity(STOP_GRADIENT, value, value.clone(keep))
    output.needs_grad = needs_grad
    if needs_grad:
        output.index = next(_leaf_serials)
    return output


def call_host(definition: OpDef, inputs: Sequence[Any]) -> Any:
    """Run a host op now if its inputs are known, and add it to the program otherwise."""
    for value in inputs:
        if isinstance(value, Symbol):
            if context.builder is None:
                raise symbolic_misuse(value)
            return context.builder.call_host(definition, inputs)
    return definition.rule(*inputs)
