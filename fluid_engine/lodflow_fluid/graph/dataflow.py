"""Which variables an op reads and writes, and which ops a result needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from lodflow_fluid.var_types import VarType

if TYPE_CHECKING:
    from lodflow_fluid.graph.block import Block
    from lodflow_fluid.graph.operator import Operator
    from lodflow_fluid.graph.variable import Variable

BACKWARD = "backward"  # the type of the op that stands for all gradient ops
# Ordered, and searched by identity: `==` on variables appends an op.
Variables = dict["Variable", None]


def _resolved(block: Block, names: Iterable[str]) -> Variables:
    found = map(block._find_var_recursive, names)
    return dict.fromkeys(variable for variable in found if variable is not None)


def _outer(block: Block, groups: Iterable[Variables]) -> Variables:
    return {variable: None for group in groups for variable in group if variable.block is not block}


def outer_reads(block: Block) -> Variables:
    """The variables of enclosing blocks that the ops of `block` read."""
    return _outer(block, map(reads, block.ops))


def outer_writes(block: Block) -> Variables:
    return _outer(block, map(writes, block.ops))


def own_reads(op: Operator) -> Variables:
    """What the op itself reads, apart from the ops inside it and the sources of its gradients."""
    listed = {BACKWARD: "X", "while": "X", "conditional_block": "Input"}.get(op.type)
    slots = (names for slot, names in op.inputs.items() if slot != listed)
    found = _resolved(op.block, (name for names in slots for name in names))
    if op.type == "recurrent":  # it finds its step's results by name
        found |= _resolved(op.attrs["sub_block"], [*op.attrs["states"], *op.outputs["outputs"]])
    return found


def reads(op: Operator) -> Variables:
    found = _resolved(op.block, op.input_arg_names)
    for block in op.sub_blocks():
        found |= outer_reads(block)
    return found


def writes(op: Operator) -> Variables:
    found = _resolved(op.block, op.output_arg_names)
    for block in op.sub_blocks():
        found |= outer_writes(block)
    return found


def overwrites(op: Operator) -> Variables:
    """The variables that the op replaces whole, so that their earlier values are dead."""
    if any(op.sub_blocks()):
        return {}
    return {each: None for each in writes(op) if each.type != VarType.LOD_TENSOR_ARRAY}


def nested(ops: Iterable[Operator]) -> Iterator[Operator]:
    """The ops, each followed by those inside it."""
    for op in ops:
        yield op
        for block in op.sub_blocks():
            yield from nested(block.ops)


def needed_ops(
    ops: Sequence[Operator],
    results: Iterable[Variable],
    kept: Collection[Operator] = (),
    given: Collection[Variable] = (),
) -> tuple[list[Operator], Variables]:
    """The ops behind `results` and `kept`, and the variables whose first values they may need.

    No op is kept for the sake of a variable in `given`.
    """
    live, found = dict.fromkeys(results), []
    for op in reversed(ops):
        if op in kept or any(each in live and each not in given for each in writes(op)):
            found.append(op)
            needs = _marker_reads(op, live) if op.type == BACKWARD else reads(op)
            for each in overwrites(op):
                live.pop(each, None)
            live |= needs
    return found[::-1], live


def _marker_reads(op: Operator, live: Variables) -> Variables:
    pairs = zip(op.input_vars("X"), op.output_vars("Out"), strict=True)
    sources = [source for source, gradient in pairs if gradient in live]
    return dict.fromkeys([*op.input_vars("Targets"), *op.input_vars("TargetGradients"), *sources])
