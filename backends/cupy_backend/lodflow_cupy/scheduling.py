"""Replacing several ops of a plan by one, and moving the ops between them out of its way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lodflow_core.compiler import STOP_GRADIENT, VIEW, Block, Kind, Op, OpDef, Value


class Joint(NamedTuple):
    """`run(*inputs)` gives the `outputs`. It stands for `members`, in the plan's order."""

    members: Sequence[Op]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    run: Callable[..., Sequence[Any]]


class _JointOp(OpDef):
    """The definition of an op that stands for several."""


def drop_views(block: Block) -> None:
    """Read each view's source in its place, since a plan gives both the same data."""
    sources: dict[Value, Value] = {}

    def resolved(values: Iterable[Any]) -> list[Any]:
        return [sources.get(x, x) if isinstance(x, Value) else x for x in values]

    for op in block.ops:
        op.inputs = tuple(resolved(op.inputs))
        if op.definition in (VIEW, STOP_GRADIENT):
            sources[op.outputs[0]] = op.inputs[0]
    block.ops = [op for op in block.ops if op.definition not in (VIEW, STOP_GRADIENT)]
    block.results[:] = resolved(block.results)


def _can_wait(op: Op) -> bool:
    """Whether the op only computes on the device, so that nothing but its outputs depends on it."""
    is_kernel = op.definition.kind in (Kind.PRIMITIVE, Kind.COMPOUND)
    if is_kernel:
        return bool(op.outputs)
    return isinstance(op.definition, _JointOp)


def independent(
    ops: Sequence[Op], key_of: Callable[[Op], Hashable], most: int
) -> Iterator[list[Op]]:
    """Groups of two to `most` ops that have one key other than None, and can run at once."""
    group: list[Op] = []
    waiting: set[Value] = set()
    for op in ops:
        key, waits = key_of(op), not waiting.isdisjoint(op.reads())
        if key is None:
            ends = waits and not _can_wait(op)
        else:
            ends = waits or len(group) == most or (bool(group) and key != key_of(group[0]))
        if ends:
            yield from [group] * (len(group) > 1)
            group, waiting, waits = [], set(), False
        if key is not None:
            group.append(op)
        if key is not None or waits:
            waiting.update(op.outputs)
    yield from [group] * (len(group) > 1)


def _gathered(span: Sequence[Op], joint: Joint) -> list[Op] | None:
    """`span` with one op for the members, or None if an op between them has to stay there."""
    before, after = [], []
    made: set[Value] = set()
    late: set[Value] = set()
    for op in span:
        is_late = not late.isdisjoint(op.reads())
        if op in joint.members:
            if is_late:
                return None
            made.update(op.outputs)
        elif is_late or not made.isdisjoint(op.reads()):
            if not _can_wait(op):
                return None
            after.append(op)
            late.update(op.outputs)
        else:
            before.append(op)

    def runner(op: Op, backend: Any) -> Any:
        return joint.run

    name = "+".join(dict.fromkeys(op.definition.name for op in joint.members))
    definition = _JointOp(name, Kind.RUNTIME, runner, runner=runner, many=True)
    return [*before, Op(definition, joint.inputs, {}, joint.outputs, span[-1].site), *after]


def join(block: Block, joints: Iterable[Joint]) -> None:
    """Put in the `joints`, which are in the plan's order. One that overlaps another is left out."""
    places, ops, done = {op: at for at, op in enumerate(block.ops)}, [], 0
    for joint in joints:
        start, stop = places[joint.members[0]], places[joint.members[-1]] + 1
        if start >= done and (span := _gathered(block.ops[start:stop], joint)):
            ops += [*block.ops[done:start], *span]
            done = stop
    block.ops = [*ops, *block.ops[done:]]
