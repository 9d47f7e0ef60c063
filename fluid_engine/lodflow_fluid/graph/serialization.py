"""Converts between a `Program` and the records of a model file."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from lodflow_core.base import shorten
from lodflow_core.errors import UnsupportedError, plural
from lodflow_core.files import warn
from lodflow_fluid import op_table
from lodflow_fluid.formats import programs, signatures, workarounds
from lodflow_fluid.formats.programs import (
    BlockIndex,
    BlockRecord,
    OpRecord,
    ProgramRecord,
    VariableRecord,
)
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType, numpy_dtype

if TYPE_CHECKING:
    from lodflow_fluid.graph.program import Program

GRADIENT_MARK = "@GRAD"
MAX_ELEMENTS = 1 << 32
_SIZE_ATTRIBUTES = frozenset({"shape", "expand_times", "ksize", "kernels", "maxlen", "depth"})
_TRAINING_ROLES = 0b11  # OpRole.Backward and OpRole.Optimize
# These would let a file call the process's own functions, or read a path of its choice.
_NEVER_FROM_FILES = frozenset({"py_func", "load"})
_MAX_LISTED_TYPES = 500  # more than Fluid has


def variable_record(variable: Variable) -> VariableRecord:
    kind = VarType(variable.type).name
    record = VariableRecord(variable.name, kind, persistable=bool(variable.persistable))
    if kind in ("LOD_TENSOR", "SELECTED_ROWS", "LOD_TENSOR_ARRAY"):
        record.dtype = None if variable.dtype is None else numpy_dtype(variable.dtype)
        record.shape = tuple(int(size) for size in variable.shape or ())
        record.lod_level = variable.lod_level or 0
        record.need_check_feed = bool(variable.need_check_feed)
    return record


def _stored_attribute(value: Any) -> Any:
    if isinstance(value, Block):
        return BlockIndex(value.idx)
    if isinstance(value, np.ndarray):
        return value.reshape(-1).tolist()
    return [_stored_attribute(each) for each in value] if isinstance(value, list | tuple) else value


def op_record(op: Operator) -> OpRecord:
    return OpRecord(
        op.type,
        {slot: list(names) for slot, names in op.inputs.items()},
        {slot: list(names) for slot, names in op.outputs.items()},
        {name: _stored_attribute(value) for name, value in op.all_attrs().items()},
    )


def to_record(program: Program) -> ProgramRecord:
    record = ProgramRecord(
        [
            BlockRecord(
                block.idx,
                block.parent_idx,
                {name: variable_record(variable) for name, variable in block.vars.items()},
                [op_record(op) for op in block.ops],
            )
            for block in program.blocks
        ]
    )
    workarounds.apply(record)
    return record


def _trains(op: OpRecord) -> bool:
    role = op.attrs.get("op_role")
    return op.type.endswith("_grad") or (isinstance(role, int) and bool(role & _TRAINING_ROLES))


def without_training(record: ProgramRecord) -> ProgramRecord:
    """Leave out gradient and optimizer ops, and empty the blocks that nothing runs any more."""
    running, blocks = {0}, []
    for block in record.blocks:
        ops = [op for op in block.ops if not _trains(op)] if block.index in running else []
        running.update(inner for op in ops for inner in op.sub_blocks)
        blocks.append(dataclasses.replace(block, ops=ops))
    return ProgramRecord(blocks, record.version)


def _can_run(op_type: str) -> bool:
    return op_table.is_known(op_type) and op_type not in _NEVER_FROM_FILES


def _require_known_ops(record: ProgramRecord, source: object) -> None:
    counts = Counter(op.type for op in record.all_ops())
    unknown = sorted(op_type for op_type in counts if not _can_run(op_type))
    if not unknown:
        return

    def line(start: str, in_fluid: bool) -> str:
        types = [x for x in unknown if (x in signatures.signatures()) == in_fluid]
        entries = [f"{shorten(x)} ({plural(counts[x], 'op')})" for x in types[:_MAX_LISTED_TYPES]]
        return f"{start}: {', '.join(entries)}." if entries else ""

    raise UnsupportedError(
        f"{source}, written by {record.writer}, has {plural(len(unknown), 'op type')} that lodflow "
        "cannot run from a file.",
        line("Not provided", in_fluid=True),
        line("Not part of Fluid 1.8", in_fluid=False),
        fix="export the model without those ops, or build the network from fluid.layers and load "
        "the weights with fluid.io.load_vars.",
    )


def _require_declared_variables(record: ProgramRecord, source: object) -> None:
    for block in record.blocks:
        scopes = [each.variables for each in record.lineage(block.index)]
        for op in block.ops:
            for name in () if op.sub_blocks else op.reads + op.writes:
                if name != programs.NO_VARIABLE and not any(name in scope for scope in scopes):
                    reason = f"a {op.type!r} op uses {shorten(name)}, which is not declared"
                    raise programs.not_a_program(source, reason)


def _require_possible_sizes(record: ProgramRecord, source: object) -> None:
    """Refuse absurd sizes in attributes. Unlike weights, they are not bounded by a file's size."""
    for op in record.all_ops():
        for name in _SIZE_ATTRIBUTES & op.attrs.keys():
            sizes = op.attrs[name] if isinstance(op.attrs[name], list) else [op.attrs[name]]
            if len(sizes) > programs.MAX_DIMENSIONS or (
                math.prod(max(size, 1) for size in sizes if isinstance(size, int)) > MAX_ELEMENTS
            ):
                raise programs.not_a_program(
                    source,
                    f"a {op.type!r} op has {name}={shorten(op.attrs[name])}, beyond the limit of "
                    f"{programs.MAX_DIMENSIONS} dimensions and {MAX_ELEMENTS:,} elements",
                )


def _live_attribute(value: Any, program: Program) -> Any:
    if isinstance(value, BlockIndex):
        return program.block(value)
    return [_live_attribute(each, program) for each in value] if isinstance(value, list) else value


def _without_readers(record: ProgramRecord) -> ProgramRecord:
    """Drop the reader ops. A file holds no queue, so their outputs must be fed."""
    outer, *inner = record.blocks
    readers = {name for name, variable in outer.variables.items() if variable.kind == "READER"}
    ops = [op for op in outer.ops if readers.isdisjoint(op.reads + op.writes)]
    return ProgramRecord([dataclasses.replace(outer, ops=ops), *inner], record.version)


def _live_inputs(op: OpRecord) -> dict[str, list[str]]:
    """The op's inputs without `Cache`, the workspace of Fluid's cuDNN kernel."""
    return {k: v for k, v in op.inputs.items() if (op.type, k) != ("cudnn_lstm", "Cache")}


def _variable(block: Block, stored: VariableRecord, is_fed: bool) -> Variable:
    return Variable(
        block,
        VarType[stored.kind],
        stored.name,
        stored.shape or None,
        stored.dtype,
        stored.lod_level,
        persistable=stored.persistable,
        need_check_feed=stored.need_check_feed,
        is_data=stored.need_check_feed or is_fed,
    )


def from_record(program: Program, record: ProgramRecord, source: object) -> Program:
    """Fill an empty program with the record's forward ops, if all of them can be run."""
    record = _without_readers(without_training(record))
    _require_known_ops(record, source)
    _require_declared_variables(record, source)
    _require_possible_sizes(record, source)
    if record.version >= 2_000_000:
        warn(f"{source} was written by {record.writer}. Its ops are run as Fluid 1.8 defines them.")
    # Not through append_op, which would run the ops if any thread were in dygraph mode.
    feeds = set(record.feeds)
    program.blocks = [Block(program, stored.index, stored.parent) for stored in record.blocks]
    for block, stored in zip(program.blocks, record.blocks, strict=True):
        block.vars = {
            x.name: _variable(block, x, x.name in feeds) for x in stored.variables.values()
        }
        for op in stored.ops:
            attrs = {name: _live_attribute(value, program) for name, value in op.attrs.items()}
            made = Operator(block, None, op.type, _live_inputs(op), op.outputs, attrs)
            block.ops.append(made)
            for variable in map(block._find_var_recursive, op.writes):
                if variable is not None:
                    variable.op = made
    return program


def serialize(program: Program) -> bytes:
    """The program as a ProgramDesc, without its gradient and optimizer ops."""
    return programs.serialize_program(without_training(to_record(program)))


def parse(program: Program, data: bytes) -> Program:
    """Fill an empty program from a ProgramDesc."""
    record = programs.parse_program(data, "The data given")
    from_record(program, record, "The program")
    program._lost_training = any(GRADIENT_MARK in name for name in record.blocks[0].variables)
    return program
