"""Recognising the `while` that `DynamicRNN` builds, and lowering it to one `scan`.

A scan has no arrays and no host loop, so it is faster, and XLA compiles it whole.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lodflow_core.base import context
from lodflow_core.control import TensorArray, scan, schedules
from lodflow_core.errors import LodflowError
from lodflow_core.host import index_op
from lodflow_core.ir import identical
from lodflow_core.lod import Index, LoD
from lodflow_core.primitives import take_rows
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import BlockBuilder
from lodflow_fluid import op_table
from lodflow_fluid.graph import dataflow
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.host_tensors import HostTensor, as_host_tensor
from lodflow_fluid.lowering.frames import Frame
from lodflow_fluid.lowering.rank_tables import RankTable, Steps, item_count, leading


class _NotAScan(Exception):
    pass


def _expect(condition: Any) -> None:
    if not condition:
        raise _NotAScan


@dataclass
class _Pattern:
    """The ops of a loop's body, grouped by role. Memories are keyed by their array."""

    table: RankTable
    step: Variable
    inputs: dict[Operator, Steps] = field(default_factory=dict)
    memory_reads: dict[Operator, Variable] = field(default_factory=dict)
    shrinks: set[Operator] = field(default_factory=set)
    outputs: list[Operator] = field(default_factory=list)
    updates: dict[Variable, Variable] = field(default_factory=dict)
    body: list[Operator] = field(default_factory=list)


def _loop_control(op: Operator, frame: Frame) -> tuple[Variable, Variable]:
    """The step counter and the rank table of a loop that runs to the table's longest length."""
    *_, test = op.attrs["sub_block"].ops
    condition = op.input_var("Condition")
    _expect(test.type == "less_than" and test.output_var("Out") is condition)
    step, limit = test.input_var("X"), test.input_var("Y")
    _expect(limit.op is not None and limit.op.type == "max_sequence_len")
    start, table = frame.values.get(step), limit.op.input_var("RankTable")
    _expect(isinstance(start, HostTensor) and identical(start.items[0], 0))
    going, longest = frame.values.get(condition), frame.read(table).sequences.longest()
    _expect(isinstance(going, HostTensor) and identical(going.items[0], longest > 0))
    return step, table


def _match(op: Operator, frame: Frame) -> _Pattern:
    block = op.attrs["sub_block"]
    step, table = _loop_control(op, frame)
    found, is_stepped = _Pattern(frame.read(table), step), False
    for inner in block.ops[:-1]:
        x, uses_step = inner.input_var("X"), step in dataflow.reads(inner)
        if is_stepped:
            _expect(
                inner.type == "write_to_array" and inner.input_var("I") is step and x is not step
            )
            found.updates[inner.output_var("Out")] = x
            continue
        if inner.type == "increment" and x is step:
            _expect(inner.attr("step") == 1 and inner.output_var("Out") is step)
            is_stepped = True
            continue
        found.body.append(inner)
        _expect(not uses_step or (inner.input_var("I") is step and x is not step))
        if uses_step and inner.type == "read_from_array":
            held = frame.values.get(x)
            if isinstance(held, Steps) and held.table is found.table:
                found.inputs[inner] = held
            else:
                found.memory_reads[inner] = x
        elif uses_step and inner.type == "shrink_rnn_memory":
            _expect(inner.input_var("RankTable") is table)
            found.shrinks.add(inner)
        elif uses_step:
            _expect(inner.type == "write_to_array")
            found.outputs.append(inner)
        else:
            _expect(all(each.block is block for each in dataflow.writes(inner)))
            _expect(not any(op_table.lookup(x.type).has_effect for x in dataflow.nested([inner])))
    _expect(is_stepped and found.inputs)
    _check_arrays(op, frame, found)
    return found


def _check_arrays(op: Operator, frame: Frame, found: _Pattern) -> None:
    """Require that only the loop uses its arrays, since a scan never builds them."""
    readers, inside = frame.walk.readers, set(dataflow.nested([op]))
    _expect(set(found.memory_reads.values()) == set(found.updates))
    for read, array in found.memory_reads.items():
        held = frame.values.get(array)
        _expect(isinstance(held, TensorArray) and held._items.length == 1)
        _expect(readers[array] == [read] and array not in frame.walk.results)
        _expect(set(readers.get(read.output_var("Out"), ())) <= found.shrinks)
    arrays = [write.output_var("Out") for write in found.outputs]
    _expect(len(set(arrays)) == len(arrays))
    for array in arrays:
        _expect(array not in frame.values and inside.isdisjoint(readers.get(array, ())))


@index_op("ranks")
def _ranks(sequences: LoD) -> Index:
    """Each sequence's place in the rank order; -1 for an empty one, which never runs."""
    return np.where(sequences.lengths() > 0, np.argsort(schedules.longest_first(sequences)), -1)


def _start(array: TensorArray, table: RankTable) -> Tensor:
    """A memory's first value, which Fluid keeps in rank order, in the order of the sequences."""
    first = array.read(0)
    _expect(first.lod is None)
    rows = leading(first, table.running_at(0))
    return take_rows(rows, _ranks(table.sequences), None, table.sequences.count())


def _emit(found: _Pattern, frame: Frame) -> list[Tensor]:
    def step(states: list[Tensor], items: list[Tensor]) -> Any:
        inner, ys = frame.branch(), []
        memories = dict(zip(found.updates, states, strict=True))
        given = dict(zip(found.inputs, items, strict=True))
        given |= {read: memories[array] for read, array in found.memory_reads.items()}
        running = item_count(items[0])
        for at, op in enumerate(found.body):
            if op in given:
                inner.write(op.output_var("Out"), given[op])
            elif op in found.shrinks:
                x = inner.input(op, "X")
                is_memory = op.input_var("X").op in found.memory_reads
                inner.write(op.output_var("Out"), x if is_memory else leading(x, running))
            elif op in found.outputs:
                ys.append(inner.input(op, "X"))
            else:
                inner.run_at(found.body, at)
        following = [inner.read(variable) for variable in found.updates.values()]
        _expect(all(state.lod is None for state in following))
        _expect(all(y.lod is None or any(y.lod is item.lod for item in items) for y in ys))
        return following, ys

    starts = [_start(frame.read(array), found.table) for array in found.updates]
    inputs = [steps.x for steps in found.inputs.values()]
    return scan(step, inputs, starts, level=found.table.level)[0]


def lowered_as_scan(op: Operator, frame: Frame) -> bool:
    """Lower a `while` op as a scan if it is one, and say whether it was."""
    try:
        found = _match(op, frame)
        with BlockBuilder(
            context.builder
        ):  # a trial, since a failure would leave its checks behind
            _emit(found, frame)
    except (_NotAScan, LodflowError):
        return False
    for write, y in zip(found.outputs, _emit(found, frame), strict=True):
        frame.values[write.output_var("Out")] = Steps(y, found.table)
    frame.write(found.step, as_host_tensor([found.table.sequences.longest()]))
    frame.write(op.input_var("Condition"), as_host_tensor([False], "bool"))
    return True
