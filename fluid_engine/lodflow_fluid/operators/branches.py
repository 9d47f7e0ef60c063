"""`conditional_block`, `select_input` and `select_output`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lodflow_core.base import context
from lodflow_core.control import cond
from lodflow_core.errors import IndexRangeError
from lodflow_core.host import require
from lodflow_core.tensor import Tensor
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.variable import Trust, Variable
from lodflow_fluid.host_tensors import HostTensor, size_of
from lodflow_fluid.lowering.frames import Frame
from lodflow_fluid.lowering.loop_carried import Carrier, add_placeholders, is_unset
from lodflow_fluid.op_table import control_operator
from lodflow_fluid.operators.arrays import declared_like

Body = Callable[[Frame], None]


def _nothing(frame: Frame) -> None:
    pass


def _choose(
    frame: Frame,
    flag: Any,
    bodies: tuple[Body, Body],
    written: Sequence[Variable],
    always_written: Sequence[Variable] = (),
) -> None:
    """Run the first body if `flag` holds, and the second if not."""
    if isinstance(flag, Tensor) and (context.builder is None or isinstance(flag, HostTensor)):
        flag = size_of(flag)
    if isinstance(flag, int):
        bodies[not flag](frame)
        return
    written = list(filter(frame.walk.is_used, written))
    for body in bodies:
        add_placeholders(frame, written, body)
    written = [each for each in written if not is_unset(frame, each)]
    carrier = Carrier(frame, [*written, *always_written])

    def branch(body: Body) -> Any:
        body(inner := frame.branch())
        return carrier.pack(inner)

    carrier.unpack(frame, cond(flag, *(functools.partial(branch, body) for body in bodies)))


def _other_half(op: Operator, following: Sequence[Operator]) -> Operator | None:
    """The block that runs exactly when that of `op` does not, if it comes next, as in `cond`."""
    if [each.type for each in following[:2]] != ["logical_not", "conditional_block"]:
        return None
    negation, other, flag = *following[:2], op.input_var("Cond")
    is_opposite = negation.input_var("X") is flag and flag not in dataflow.writes(op)
    is_opposite = is_opposite and other.input_var("Cond") is negation.output_var("Out")
    return other if is_opposite and other.attr("is_scalar_condition") else None


def _selections(op: Operator, other: Operator, frame: Frame) -> list[Operator]:
    """The `select_input`s right after a pair of blocks that only pick between their results."""
    found = []
    for later in frame.following[2:]:
        if later.type not in ("cast", "fill_constant", "select_input"):
            break
        if later.type == "select_input" and len(choices := later.input_vars("X")) == 2:
            cast = later.input_var("Mask").op
            is_by_flag = (
                cast and cast.type == "cast" and cast.input_var("X") is op.input_var("Cond")
            )
            is_private = not any(frame.walk.is_used_beyond(each, later) for each in choices)
            if is_by_flag and is_private and choices[0] in dataflow.writes(other):
                found += [later] if choices[1] in dataflow.writes(op) else []
    return found


@control_operator("conditional_block")
def _conditional_block(
    op: Operator, frame: Frame, *, sub_block: Block, is_scalar_condition: bool = False
) -> None:
    if not is_scalar_condition:  # a block of IfElse, which runs even if it has no rows
        frame.run_block(sub_block)
        return
    flag, other = frame.input(op, "Cond"), _other_half(op, frame.following)
    if other is None:
        bodies = (lambda inner: inner.run_block(sub_block), _nothing)
        _choose(frame, flag, bodies, list(dataflow.outer_writes(sub_block)))
        return
    selections, blocks = _selections(op, other, frame), (other.attr("sub_block"), sub_block)
    negation = frame.following[0]
    frame.run([negation])

    def side(index: int, inner: Frame) -> None:
        inner.run_block(blocks[index])
        for each in selections:
            inner.write(each.output_var("Out"), inner.read(each.input_vars("X")[index]))

    private = {choice for each in selections for choice in each.input_vars("X")}
    written = dataflow.outer_writes(blocks[1]) | dataflow.outer_writes(blocks[0])
    _choose(
        frame,
        flag,
        (functools.partial(side, 1), functools.partial(side, 0)),
        [each for each in written if each not in private],
        [each.output_var("Out") for each in selections],
    )
    frame.done.update([negation, other, *selections])


def _mask(op: Operator, frame: Frame, count: int) -> Any:
    index = size_of(frame.input(op, "Mask"))
    require(
        (index >= 0) & (index < count),
        lambda: IndexRangeError(
            f"{op.type}: the mask is {index}, but there are {count} choices.",
            fix=f"keep it from 0 to {count - 1}.",
        ),
    )
    return index


def _copy(source: Variable, target: Variable, frame: Frame) -> None:
    frame.write(target, frame.read(source))


def _declare_selected(op: Operator) -> None:
    choices, out = op.input_vars("X"), op.output_var("Out")
    shape = choices[0]._shape
    if len({len(each.shape) for each in choices}) == 1:
        columns = zip(*(each.shape for each in choices), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in columns)
    out.declare(shape, choices[0].dtype, choices[0].lod_level)
    out._trust = Trust.GUESSED


@control_operator("select_input", declare=_declare_selected)
def _select_input(op: Operator, frame: Frame) -> None:
    choices, out = op.input_vars("X"), op.output_var("Out")
    index = _mask(op, frame, len(choices))

    def pick(start: int, inner: Frame) -> None:
        take = functools.partial(_copy, choices[start], out)
        if start == len(choices) - 1:
            take(inner)
        else:
            _choose(inner, index == start, (take, functools.partial(pick, start + 1)), [], [out])

    pick(0, frame)


@control_operator("select_output", declare=declared_like("X"))
def _select_output(op: Operator, frame: Frame) -> None:
    outs = op.output_vars("Out")
    index = _mask(op, frame, len(outs))
    for at, out in enumerate(outs):
        put = functools.partial(_copy, op.input_var("X"), out)
        _choose(frame, index == at, (put, _nothing), [out])
