"""A `__model__` or `.pdmodel` file as plain records, checked when read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentError, CheckpointError
from lodflow_fluid.formats import schema, signatures
from lodflow_fluid.formats.schema import MalformedError

FLUID_VERSION = 1_008_005
MAX_PROGRAM_BYTES = 128 << 20
MAX_ITEMS = 1_000_000  # blocks, variables and ops together
MAX_NESTING = 32
MAX_DIMENSIONS = 32  # and levels of LoD

NO_VARIABLE = "@EMPTY@"  # stands in a gradient op's slot


class BlockIndex(int):
    """An attribute that names a sub-block."""


@dataclass
class VariableRecord:
    name: str
    kind: str = "LOD_TENSOR"
    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()
    lod_level: int = 0
    persistable: bool = False
    need_check_feed: bool = False

    @property
    def has_file(self) -> bool:
        return self.persistable and self.kind in ("LOD_TENSOR", "SELECTED_ROWS")


@dataclass
class OpRecord:
    type: str
    inputs: dict[str, list[str]] = field(default_factory=dict)
    outputs: dict[str, list[str]] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)

    @property
    def reads(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def writes(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]

    @property
    def sub_blocks(self) -> list[int]:
        values = [x if isinstance(x, list) else [x] for x in self.attrs.values()]
        return [x for xs in values if xs and isinstance(xs[0], BlockIndex) for x in xs]


@dataclass
class BlockRecord:
    index: int
    parent: int
    variables: dict[str, VariableRecord] = field(default_factory=dict)
    ops: list[OpRecord] = field(default_factory=list)


@dataclass
class ProgramRecord:
    blocks: list[BlockRecord]
    version: int = FLUID_VERSION  # 1008005 is 1.8.5; 0 in files older than 1.6

    @property
    def writer(self) -> str:
        """The version of Paddle that wrote the file, in words."""
        major, rest = divmod(self.version, 1_000_000)
        return f"Paddle {major}.{rest // 1000}.{rest % 1000}" if major > 0 else "an early Paddle"

    def all_ops(self) -> Iterator[OpRecord]:
        return (op for block in self.blocks for op in block.ops)

    def lineage(self, index: int) -> Iterator[BlockRecord]:
        """A block and those around it, innermost first."""
        while index >= 0:
            yield self.blocks[index]
            index = self.blocks[index].parent

    def stored_variables(self) -> list[VariableRecord]:
        """The variables that have weights, in the order of a combined file."""
        found = {
            name: variable
            for block in reversed(self.blocks)
            for name, variable in block.variables.items()
            if variable.has_file
        }
        return [found[name] for name in sorted(found)]

    def _columns(self, op_type: str) -> list[OpRecord]:
        ops = (op for op in self.blocks[0].ops if op.type == op_type)
        return sorted(ops, key=lambda op: op.attrs["col"])

    @property
    def feeds(self) -> list[str]:
        return [op.writes[0] for op in self._columns("feed")]

    @property
    def fetches(self) -> list[str]:
        return [op.reads[0] for op in self._columns("fetch")]


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise MalformedError(f"the name {shorten(data)} is not UTF-8") from None


def _read_variable(message: Any) -> VariableRecord:
    name, described = _text(message.name), message.type
    if described.kind not in schema.KINDS:
        raise MalformedError(f"the variable {shorten(name)} is of no known kind")
    variable = VariableRecord(name, schema.KINDS[described.kind])
    variable.persistable, variable.need_check_feed = message.persistable, message.need_check_feed
    holder = described.tensor_array if variable.kind == "LOD_TENSOR_ARRAY" else described.lod_tensor
    tensor = described.selected_rows if variable.kind == "SELECTED_ROWS" else holder.tensor
    if len(tensor.dims) > MAX_DIMENSIONS or not 0 <= holder.lod_level <= MAX_DIMENSIONS:
        raise MalformedError(
            f"{shorten(name)} has more than the limit of {MAX_DIMENSIONS} dimensions or LoD levels"
        )
    # Some of Fluid's layers declare a kind of variable where the element type belongs.
    if tensor.HasField("dtype") and tensor.dtype not in schema.KINDS:
        variable.dtype = schema.element_type(tensor)
    variable.shape, variable.lod_level = tuple(tensor.dims), holder.lod_level
    return variable


def _read_attribute(op_type: str, name: str, message: Any) -> Any:
    label = f"the attribute {shorten(name)} of a {shorten(op_type)} op"
    if not message.HasField("type") or not 0 <= message.type < len(schema.ATTRIBUTE_TYPES):
        raise MalformedError(f"{label} is of no type that Fluid 1.8 has")
    kind = schema.ATTRIBUTE_TYPES[message.type]
    many, stored = kind.endswith("S"), getattr(message, kind)
    if not many and not message.HasField(kind):
        raise MalformedError(f"{label} has no value")
    items = list(stored) if many else [stored]
    if kind.startswith("STRING"):
        items = [item.decode(errors="replace") for item in items]
    if kind.startswith("BLOCK"):
        items = [BlockIndex(item) for item in items]
    value = items if many else items[0]
    declared = signatures.declared_type(op_type, name)
    if declared is None or declared == kind:
        return value
    if declared.startswith("BLOCK"):
        raise MalformedError(f"{label} names no block")
    return signatures.as_type(declared, value, label)


def _read_op(message: Any) -> OpRecord:
    op = OpRecord(_text(message.type))
    for slots, stored in ((op.inputs, message.inputs), (op.outputs, message.outputs)):
        slots.update({_text(slot.name): [_text(x) for x in slot.arguments] for slot in stored})
    op.attrs = signatures.defaults(op.type)
    for attribute in message.attributes:
        name = _text(attribute.name)
        if name != "op_callstack":  # a traceback on the author's machine, and most of the file
            op.attrs[name] = _read_attribute(op.type, name, attribute)
    return op


def _check_nesting(program: ProgramRecord) -> None:
    scope_depths: dict[int, int] = {-1: -1}
    call_depths: dict[int, int] = {}
    for index, block in enumerate(program.blocks):
        if block.index != index or not (0 <= block.parent < index or block.parent == -1 == ~index):
            raise MalformedError(f"block {index} has a wrong index or parent")
        scope_depths[index] = scope_depths[block.parent] + 1
        if max(scope_depths[index], call_depths.get(index, 0)) > MAX_NESTING:
            raise MalformedError(f"its blocks nest deeper than the limit of {MAX_NESTING}")
        for op in block.ops:
            for inner in op.sub_blocks:
                if not index < inner < len(program.blocks) or inner in call_depths:
                    raise MalformedError(
                        f"a {shorten(op.type)} op runs block {inner}, which is missing or taken"
                    )
                call_depths[inner] = call_depths.get(index, 0) + 1


def _check_ends(program: ProgramRecord) -> None:
    block = program.blocks[0]
    for op_type in ("feed", "fetch"):
        ops = [op for op in block.ops if op.type == op_type]
        for op in ops:
            names = op.writes if op_type == "feed" else op.reads
            if len(names) != 1 or names[0] not in block.variables:
                raise MalformedError(f"a {op_type} op names no variable of the program")
        if sorted(op.attrs.get("col", -1) for op in ops) != list(range(len(ops))):
            raise MalformedError(f"its {op_type} ops are not numbered 0, 1, 2 and so on")


def _read_program(data: bytes) -> ProgramRecord:
    message = schema.parse_message("Program", data)
    if not message.blocks:
        raise MalformedError("it holds no block" if data else "it is empty")
    if len(message.blocks) > MAX_ITEMS or (
        sum(1 + len(block.variables) + len(block.ops) for block in message.blocks) > MAX_ITEMS
    ):
        raise MalformedError(f"it has more than the limit of {MAX_ITEMS:,} variables and ops")
    program = ProgramRecord([], message.version.number)
    for block in message.blocks:
        variables = {each.name: each for each in map(_read_variable, block.variables)}
        ops = [_read_op(op) for op in block.ops]
        program.blocks.append(BlockRecord(block.index, block.parent, variables, ops))
    _check_nesting(program)
    _check_ends(program)
    return program


def not_a_program(source: object, reason: object) -> CheckpointError:
    return CheckpointError(
        f"{source} is truncated, damaged or not a Fluid program: {reason}.",
        fix="copy or save the model again. The program is the file __model__ or NAME.pdmodel.",
    )


def check_program_size(source: object, size: int) -> None:
    if size > MAX_PROGRAM_BYTES:
        raise not_a_program(source, f"it is larger than the limit of {MAX_PROGRAM_BYTES >> 20} MiB")


def parse_program(data: bytes, source: object) -> ProgramRecord:
    """Read a serialised ProgramDesc. Attributes that it omits get Fluid's defaults."""
    check_program_size(source, len(data))
    try:
        return _read_program(data)
    except MalformedError as error:
        raise not_a_program(source, error) from None


def _write_variable(message: Any, variable: VariableRecord) -> None:
    message.name, message.persistable = variable.name.encode(), variable.persistable
    if variable.need_check_feed:
        message.need_check_feed = True
    described = message.type
    described.kind = schema.KIND_NUMBERS[variable.kind]
    if variable.kind == "SELECTED_ROWS":
        tensor = described.selected_rows
    elif variable.kind in ("LOD_TENSOR", "LOD_TENSOR_ARRAY"):
        holder = described.lod_tensor if variable.kind == "LOD_TENSOR" else described.tensor_array
        tensor, holder.lod_level = holder.tensor, variable.lod_level
    else:
        return
    tensor.dtype = schema.DTYPE_NUMBERS[variable.dtype or np.dtype("float32")]
    tensor.dims.extend(variable.shape)


def _write_slots(messages: Any, slots: Mapping[str, list[str]], declared: Sequence[str]) -> None:
    # Fluid's kernels look up optional slots too, so each is written, if only empty.
    for name in sorted({*slots, *declared}):
        messages.add(name=name.encode(), arguments=[x.encode() for x in slots.get(name, ())])


def _write_op(message: Any, op: OpRecord) -> None:
    signature = signatures.signatures().get(op.type, signatures.Signature([], [], {}))
    message.type = op.type.encode()
    _write_slots(message.inputs, op.inputs, signature.inputs)
    _write_slots(message.outputs, op.outputs, signature.outputs)
    given = {name: value for name, value in op.attrs.items() if value is not None}
    for name, value in sorted({**signatures.defaults(op.type), **given}.items()):
        kind = signatures.declared_type(op.type, name) or signatures.evident_type(value)
        kind = "BLOCK" if isinstance(value, BlockIndex) else kind
        value = signatures.as_type(kind, value, f"the attribute {name!r} of a {op.type!r} op")
        if kind.startswith("STRING"):
            value = value.encode() if kind == "STRING" else [item.encode() for item in value]
        number = schema.ATTRIBUTE_TYPES.index(kind)
        message.attributes.add(name=name.encode(), type=number, **{kind: value})


def serialize_program(program: ProgramRecord) -> bytes:
    """Write a ProgramDesc, with each op's attributes complete and of the types that Fluid wants."""
    message = schema.new_message("Program")
    message.version.number = program.version
    try:
        for block in program.blocks:
            stored = message.blocks.add(index=block.index, parent=block.parent)
            for variable in block.variables.values():
                _write_variable(stored.variables.add(), variable)
            for op in block.ops:
                _write_op(stored.ops.add(), op)
    except MalformedError as error:
        raise ArgumentError(
            f"The program cannot be written in Fluid's format: {error}.",
            fix="give the op numbers, strings or lists of them as attributes.",
        ) from None
    return bytes(message.SerializeToString())
