"""`while` and `recurrent`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.base import context
from lodflow_core.control import scan_op, schedules, while_loop
from lodflow_core.errors import ShapeError, TraceError
from lodflow_core.host import index_maps, require
from lodflow_core.primitives import narrow, require_same_dtype, require_shape, reshaped
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import view
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.host_tensors import size_of
from lodflow_fluid.lowering import scans
from lodflow_fluid.lowering.frames import EFFECTS, Frame
from lodflow_fluid.lowering.loop_carried import Carrier, NotOnHost, add_placeholders, is_unset
from lodflow_fluid.op_table import control_operator, operator
from lodflow_ops import functional as ops

Step = Callable[[Frame, Sequence[Tensor], Sequence[Tensor]], tuple[list[Tensor], list[Tensor]]]


def _traced_while(op: Operator, frame: Frame, block: Block) -> None:
    condition = op.input_var("Condition")
    written = [each for each in dataflow.outer_writes(block) if frame.walk.is_used(each)]
    outliving = [each for each in written if frame.walk.is_used_beyond(each, op)]
    add_placeholders(frame, outliving, lambda trial: trial.run_block(block))
    carrier = Carrier(frame, [each for each in written if not is_unset(frame, each)], counts=True)

    def state_of(now: Frame) -> Any:
        return size_of(now.read(condition)), carrier.pack(now)

    def body(state: Any) -> Any:
        inner = carrier.unpack(frame.branch(), state[1])
        inner.run_block(block)
        return state_of(inner)

    while True:
        try:
            carrier.unpack(frame, while_loop(lambda state: state[0], body, state_of(frame))[1])
            return
        except NotOnHost as error:
            del carrier.counters[error.variable]


@control_operator("while")
def _while(op: Operator, frame: Frame, *, sub_block: Block, is_test: bool = False) -> None:
    if context.builder is None:
        while size_of(frame.input(op, "Condition")):
            frame.run_block(sub_block)
    elif not scans.lowered_as_scan(op, frame):
        _traced_while(op, frame, sub_block)


@operator("rnn_memory_helper")
def _rnn_memory_helper(X: Tensor, *, dtype: int = 5) -> Tensor:
    return X


def _looped(frame: Frame, step: Step, xs: list[Tensor], states: list[Tensor], reverse: bool) -> Any:
    collected, direction = [], -1 if reverse else 1
    for at in range(xs[0].shape[0])[::direction]:
        states, ys = step(frame, states, [x[at] for x in xs])
        collected.append(ys)
    return [ops.stack(column) for column in zip(*collected[::direction], strict=True)]


def _scanned(
    frame: Frame, step: Step, xs: list[Tensor], states: list[Tensor], reverse: bool, block: Block
) -> Any:
    count, changed = xs[0].shape[0], list(filter(frame.walk.is_used, dataflow.outer_writes(block)))
    batch = index_maps.one_row_each(count)

    def body(at: Any, active: Any, carried: list[Tensor], slices: list[Tensor]) -> scan_op.Step:
        inner = frame.branch()
        inner.values.update(zip(changed, carried[len(states) :], strict=True))
        items = [reshaped(narrow(x, 0, 1, axis=0), x.shape[1:]) for x in slices]
        following, ys = step(inner, carried[: len(states)], items)
        if inner.values[EFFECTS] is not frame.values[EFFECTS]:
            raise TraceError("A step of StaticRNN prints, which a scan cannot.")
        following += map(inner.read, changed)
        for old, new in zip(carried, following, strict=True):
            require_same_dtype("StaticRNN", old, new)
            fix = "a memory keeps its shape."
            require_shape("StaticRNN", "a memory's next value", new, old.shape, fix)
        steps = schedules.one_row_a_step(batch)
        return scan_op.Step(
            [view(new, old.shape, None) for old, new in zip(carried, following, strict=True)],
            [(reshaped(y, (1, *y.shape)), steps) for y in ys],
        )

    starts = [*states, *(frame.read(each).values for each in changed)]
    result = scan_op.emit(batch, starts, 0, [(x, batch) for x in xs], body, reverse)
    for variable, value in zip(changed, result.carried[len(states) :], strict=True):
        frame.write(variable, value)
    return [view(y, (count, *y.shape[1:]), None) for y, _ in result.gathered]


@control_operator("recurrent")
def _recurrent(
    op: Operator,
    frame: Frame,
    *,
    sub_block: Block,
    ex_states: Sequence[str] = (),
    states: Sequence[str] = (),
    has_states: bool = False,
    reverse: bool = False,
    is_train: bool = True,
) -> None:
    """The block's variables are paired with the op's inputs and outputs by name."""
    find = sub_block._var_recursive
    xs = [frame.read(each).values for each in op.input_vars("inputs")]
    starts = [frame.read(each).values for each in op.input_vars("initial_states")]
    fits: Any = xs[0].shape[0] > 0
    for x in xs[1:]:
        fits = fits & (x.shape[0] == xs[0].shape[0])
    require(
        fits,
        lambda: ShapeError(
            f"StaticRNN: the step inputs have the shapes {[x.shape for x in xs]}.",
            fix="give each the same number of steps, at least one, along axis 0.",
        ),
    )

    def step(inner: Frame, olds: Sequence[Tensor], items: Sequence[Tensor]) -> Any:
        items = [reshaped(x, x.shape or (1,)) for x in items]
        given = zip(map(find, [*ex_states, *op.input("inputs")]), [*olds, *items], strict=True)
        inner.run_block(sub_block, given)
        return tuple(
            [inner.read(find(name)).values for name in names]
            for names in (states, op.output("outputs"))
        )

    if context.builder is None:
        ys = _looped(frame, step, xs, starts, reverse)
    else:
        ys = _scanned(frame, step, xs, starts, reverse, sub_block)
    for variable, y in zip(op.output_vars("outputs"), ys, strict=True):
        frame.write(variable, y)
