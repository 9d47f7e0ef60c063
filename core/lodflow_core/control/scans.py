"""`scan`: one step function, run along all sequences of a batch at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.base import trees
from lodflow_core.base.arguments import flag, require_callable
from lodflow_core.base.thread_state import context as thread
from lodflow_core.base.thread_state import override
from lodflow_core.control import scan_op, schedules
from lodflow_core.control.carried import matching_leaves
from lodflow_core.control.scan_op import Step, Stepped
from lodflow_core.errors import ArgumentError, LoDError, TraceError, api
from lodflow_core.host import index_maps
from lodflow_core.host.sizes import check_same_lod, require, require_level
from lodflow_core.ir.values import AnyLoD, Dim
from lodflow_core.primitives.inputs import as_tensor, require_shape, subject
from lodflow_core.primitives.padding import known_depth
from lodflow_core.primitives.rows import take_rows
from lodflow_core.primitives.segments import sequence_input
from lodflow_core.primitives.shapes import concat, concat_steps, narrow
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import abstract
from lodflow_core.tracing.builder import view

_OP_NAME = "scan"


def _tensors(nest: Any) -> tuple[list[Tensor], trees.Tree]:
    leaves, tree = trees.flatten(nest)
    return [as_tensor(_OP_NAME, leaf) for leaf in leaves], tree


class _Order:
    """Puts tensors into the order in which a scan visits them, and back."""

    def __init__(self, inputs: Sequence[Tensor], level: int, reverse: bool) -> None:
        first, self.level = sequence_input(_OP_NAME, inputs[0], level)
        if self.level != -1:
            known_depth(_OP_NAME, first.lod)
        self.reverse = reverse
        self.through = (
            first.lod if self.level == -1 else index_maps.levels(first.lod, 0, self.level + 1)
        )
        self.sequences = index_maps.segments(self.through)  # its rows are the scanned items
        self.count = self.sequences.count()
        self.batch = schedules.time_major(self.sequences, reverse)[2]
        self.tails = [self._tail(x) for x in inputs]
        self.deepest = max(zip(self.tails, inputs, strict=True), key=lambda pair: pair[0].depth)

    def _tail(self, x: Tensor) -> Any:
        """The LoD of `x` from the scanned level inwards."""
        if x.lod is None or self.level == -1 or known_depth(_OP_NAME, x.lod) == self.level + 1:
            check_same_lod(_OP_NAME, self.through, x.lod)
            shape = (self.sequences.rows, *x.shape[1:])
            require_shape(_OP_NAME, "an input", x, shape, "give every input the same sequences.")
            return self.sequences
        require_level(_OP_NAME, subject(x, "an input"), x.lod, self.level)
        check_same_lod(_OP_NAME, self.through, index_maps.levels(x.lod, 0, self.level + 1))
        return index_maps.levels(x.lod, self.level, None)

    def stepped(self, x: Tensor, tail: AnyLoD) -> Stepped:
        rows, _, steps = schedules.time_major(tail, self.reverse)
        return take_rows(x, rows, None, steps.rows), steps

    def step_view(self, rows: Tensor, tail: AnyLoD, step: Dim) -> Tensor:
        lod = None if tail.depth == 1 else schedules.step_lod(tail, self.reverse, step)
        return view(rows, rows.shape, lod)

    def sorted_rows(self, role: str, x: Tensor) -> Tensor:
        """`x` [sequences, ...], sorted so that the longest sequence's row comes first."""
        fix = "give one row for each scanned sequence; x.lod.count() is their number."
        require_shape(_OP_NAME, role, x, (self.count, *x.shape[1:]), fix)
        return take_rows(x, schedules.longest_first(self.sequences), None, self.count)

    def sorted_context(self, x: Tensor) -> Tensor:
        level = max(self.level, 0)
        if x.lod is None or known_depth(_OP_NAME, x.lod) <= level:
            return self.sorted_rows("the context", x)
        lod = index_maps.levels(x.lod, level, None)
        count = lod.count(0)
        require(
            count == self.count,
            lambda: LoDError(
                f"{_OP_NAME}: the context has {count} sequences, but {self.count} are scanned.",
                fix="give one context sequence for each scanned sequence.",
            ),
        )
        rows, sorted_lod = index_maps.picked_sequences(lod, schedules.longest_first(self.sequences))
        return take_rows(x, rows, sorted_lod, x.shape[0])

    def output_tail(self, y: Tensor, step: Dim, active: Dim) -> Any:
        """Check a step's output, and return the LoD of all outputs from the level inwards."""
        if y.lod is None:
            fix = "return one row for each sequence that the step was given."
            require_shape(_OP_NAME, "an output of the step", y, (active, *y.shape[1:]), fix)
            return self.sequences
        if known_depth(_OP_NAME, y.lod) >= self.deepest[0].depth:
            raise LoDError(
                f"{_OP_NAME}: an output of the step has a LoD that the step's input does not have.",
                fix="pool it to one row for each sequence, or give it the input's LoD.",
            )
        tail = index_maps.levels(self.deepest[0], 0, y.lod.depth + 1)
        check_same_lod(_OP_NAME, schedules.step_lod(tail, self.reverse, step), y.lod)
        return tail

    def restored(self, y: Tensor, tail: Any) -> Tensor:
        lod = self.through
        if tail.depth > 1:
            lod = index_maps.levels(self.deepest[1].lod, 0, self.level + tail.depth)
        return take_rows(y, schedules.time_major(tail, self.reverse)[1], lod)

    def final(self, states: Tensor, initial: Tensor) -> Tensor:
        every = concat([states, view(initial, initial.shape, None)])
        lod = index_maps.levels(self.through, 0, -1)
        return take_rows(every, schedules.final_rows(self.sequences), lod, self.count)


def _leading(x: Tensor, active: Dim) -> Tensor:
    """The part of a sorted context that belongs to the first `active` sequences."""
    lod = None if x.lod is None else schedules.leading_sequences(x.lod, active)
    rows = narrow(x, 0, active if lod is None else lod.rows, axis=0)
    return view(rows, rows.shape, lod)


def _run_now(
    batch: AnyLoD, carried: Sequence[Tensor], sliced: Sequence[Stepped], body: Callable[..., Any]
) -> list[Tensor]:
    if batch.count() == 0:
        # Run one step on zero rows to learn the outputs' shapes, and drop its writes to state.
        with override(pending=[]):
            nothing = [scan_op.fit_rows(x, 0) for x in carried]
            return [y.values for y, _ in body(0, 0, nothing, [x for x, _ in sliced]).gathered]
    collected = []
    for step, active in enumerate(batch.lengths().tolist()):
        slices = [
            narrow(x, int(steps.offsets[0][step]), int(steps.lengths()[step]), axis=0)
            for x, steps in sliced
        ]
        carried, gathered, _ = body(
            step, active, [scan_op.fit_rows(x, active) for x in carried], slices
        )
        collected.append([y.values for y, _ in gathered])
    return [concat_steps(parts) for parts in zip(*collected, strict=True)]


@api
def scan(
    step: Callable[..., tuple[Any, Any]],
    inputs: Any,
    initial: Any,
    *,
    context: Any = None,
    reverse: bool = False,
    level: int = -1,
) -> tuple[Any, Any]:
    """Run `state, output = step(state, item)` along every sequence; return `(outputs, final)`.

    `inputs` is a tensor with a LoD, or any nesting of such tensors; so may the state and the output
    be. `initial` has one row a sequence. Step t gets item t of each sequence that is still running,
    longest first, as [active, ...]. The outputs have the inputs' order and LoD, and `final` has
    each sequence's last state, which for an empty one is its initial state.

    With an outer `level`, the items are inner sequences, so the step gets a tensor with a LoD; its
    outputs have one row an item, or that LoD.

    `context` holds tensors with one row, or one sequence, for each scanned sequence, such as an
    encoder's states. If given, the step is called as `step(state, item, context)`, with the part
    that belongs to the active sequences. Anything else may be used from the enclosing code.
    """
    require_callable(_OP_NAME, step=step)
    (xs, input_tree), (starts, state_tree) = _tensors(inputs), _tensors(initial)
    if not xs:
        raise ArgumentError(f"{_OP_NAME}: there is no input.", fix="pass a tensor with a LoD.")
    order = _Order(xs, level, flag(_OP_NAME, "reverse", reverse))
    sliced = [order.stepped(x, tail) for x, tail in zip(xs, order.tails, strict=True)]
    carried = [order.sorted_rows("the initial state", x) for x in starts]
    contexts, context_tree = _tensors(context)
    contexts = [order.sorted_context(x) for x in contexts]
    output_tree: Any = ...
    output_tails: list[Any] = []

    def body(at: Dim, active: Dim, states: list[Tensor], slices: list[Tensor]) -> Step:
        nonlocal output_tree, output_tails
        items = (order.step_view(x, tail, at) for x, tail in zip(slices, order.tails, strict=True))
        arguments = [trees.unflatten(state_tree, states), trees.unflatten(input_tree, items)]
        if context is not None:
            arguments.append(trees.unflatten(context_tree, (_leading(x, active) for x in contexts)))
        result = step(*arguments)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TraceError(
                f"{_OP_NAME}: the step did not return a pair.",
                fix="return (state, output); either may be None.",
            )
        following = _next_states(state_tree, states, result[0])
        output_tree = trees.flatten(result[1])[1] if output_tree is ... else output_tree
        fix = "return the same nesting at every step."
        ys = [
            as_tensor(_OP_NAME, y)
            for y in matching_leaves(_OP_NAME, "the output", output_tree, result[1], fix)
        ]
        output_tails = [order.output_tail(y, at, active) for y in ys]
        steps = [schedules.time_major(tail, order.reverse)[2] for tail in output_tails]
        return Step(
            following, [*zip(ys, steps, strict=True), *((x, order.batch) for x in following)]
        )

    if thread.builder is None:
        gathered = _run_now(order.batch, carried, sliced, body)
    else:
        gathered = [
            y for y, _ in scan_op.emit(order.batch, carried, len(carried), sliced, body).gathered
        ]
    outputs = map(order.restored, gathered, output_tails)
    finals = map(order.final, gathered[len(output_tails) :], starts)
    return trees.unflatten(output_tree, outputs), trees.unflatten(state_tree, finals)


def _next_states(tree: trees.Tree, states: Sequence[Tensor], result: Any) -> list[Tensor]:
    fix = "return (state, output), with the state nested as the initial one is."
    following = []
    for old, new in zip(
        states, matching_leaves(_OP_NAME, "the step's state", tree, result, fix), strict=True
    ):
        new = as_tensor(_OP_NAME, new)
        abstract.require_alike(f"{_OP_NAME}: the state", old, new)
        require_shape(_OP_NAME, "the step's new state", new, old.shape, "a state keeps its shape.")
        following.append(view(new, old.shape, None))
    return following
