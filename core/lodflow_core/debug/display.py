"""How tensors and programs print."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lodflow_core.base.thread_state import override
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import Kind
from lodflow_core.ir.values import Scalar, Symbol, SymbolicLoD, Value
from lodflow_core.lod import LoD
from lodflow_core.tensor import Tensor, Variable

_EDGE_ITEMS = 3
_MAX_SEQUENCES = 64  # however deep the nesting
_WIDTH = 88


def _nested(rows: np.ndarray, lod: LoD, indent: int) -> str:
    budget = _MAX_SEQUENCES

    def show(level: int, start: int, stop: int) -> str:
        nonlocal budget
        margin = indent + level
        if level == lod.depth or start == stop:
            budget -= 1
        if level == lod.depth:
            return np.array2string(
                rows[start:stop],
                separator=", ",
                precision=4,
                threshold=24,
                prefix=" " * margin,
                formatter={"int": str, "bool": str},  # ragged rows have no columns to line up
            )
        offsets, parts = lod.offsets[level], []
        shown: Sequence[int | None] = range(start, stop)
        if len(shown) > 2 * _EDGE_ITEMS + 2:
            shown = [*shown[:_EDGE_ITEMS], None, *shown[-_EDGE_ITEMS:]]
        for i in shown:
            if budget <= 0:
                parts.append("...")
                break
            parts.append("..." if i is None else show(level + 1, offsets[i], offsets[i + 1]))
        line = ", ".join(parts)
        if "\n" in line or margin + len(line) > _WIDTH:
            line = (",\n" + " " * (margin + 1)).join(parts)
        return f"[{line}]"

    return show(0, 0, lod.count(0))


def show_tensor(x: Tensor) -> str:
    """The `repr` of a tensor: its values, nested by its LoD, and its type."""
    prefix = f"{type(x).__name__ if isinstance(x, Variable) else 'tensor'}("
    facts = [f"dtype={x.dtype}"]
    if x.lod is not None:
        facts.append(f"lod_depth={x.lod.depth}")
    if x.needs_grad:
        facts.append("requires_grad=True")
    if x.block is not None:
        return f"{prefix}<traced>, shape={x.shape}, {', '.join(facts)})"
    with override(builder=None):
        rows = np.asarray(x)
    if x.lod is None:
        body = np.array2string(rows, separator=", ", precision=4, threshold=200, prefix=prefix)
    else:
        body = _nested(rows, x.lod, len(prefix))
    if "..." in body or rows.size == 0:
        facts.insert(0, f"shape={x.shape}")
    return f"{prefix}{body}, {', '.join(facts)})"


class _Printer:
    def __init__(self, names: Mapping[Value, str]) -> None:
        self.names = dict(names)
        self.counts: dict[str, int] = {}

    def name(self, value: Any) -> str:
        if not isinstance(value, Value):
            is_long = isinstance(value, np.ndarray)
            return f"<{value.dtype}{list(value.shape)}>" if is_long else repr(value)
        if value not in self.names:
            kinds = ((SymbolicLoD, "lod"), (Scalar, "n"), (Symbol, "index"), (Value, "%"))
            prefix = next(prefix for kind, prefix in kinds if isinstance(value, kind))
            self.counts[prefix] = self.counts.get(prefix, -1) + 1
            self.names[value] = f"{prefix}{self.counts[prefix]}"
        return self.names[value]

    def declare(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return self.name(value)
        lod = "" if value.lod is None else f"@{self.name(value.lod)}"
        return f"{self.name(value)}: {value.dtype}[{', '.join(map(self.name, value.shape))}]{lod}"

    def op(self, op: Op, indent: str) -> Iterator[str]:
        constant = op.attrs.get("value")
        if op.definition.name == "constant" and constant.ndim == 0:  # type: ignore[union-attr]
            self.names[op.outputs[0]] = str(constant)
            return
        blocks = {key: attr for key, attr in op.attrs.items() if isinstance(attr, Block)}
        inputs = op.inputs[: len(op.inputs) - sum(len(each.captured) for each in blocks.values())]
        arguments = [*map(self.name, inputs)]
        arguments += [
            f"{key}={attr if isinstance(attr, np.dtype) else self.name(attr)}"
            for key, attr in op.attrs.items()
            if key not in blocks and attr is not False
        ]
        outputs = ", ".join(map(self.declare, op.outputs))
        line = f"{indent}{outputs}{' = ' if outputs else ''}{op.definition.name}"
        is_placed = op.site is not None and op.definition.kind is not Kind.HOST
        yield f"{line}({', '.join(arguments)})" + (
            f"  # {op.site.place}" if is_placed and op.site else ""
        )
        for key, block in blocks.items():
            yield f"{indent}  {key}({', '.join(map(self.declare, block.params))}):"
            yield from self.body(block, indent + "    ")
            yield f"{indent}    yield {', '.join(map(self.name, block.results))}"

    def body(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            yield from self.op(op, indent)


def show_program(
    block: Block,
    inputs: Mapping[str, Tensor],
    reads: Mapping[Variable, Tensor],
    writes: Mapping[Variable, Tensor],
) -> str:
    """A program's listing: its inputs, its state, one line for each op, and its writes."""
    names: dict[Value, str] = {value: f"%{name}" for name, value in inputs.items()}
    for number, (variable, value) in enumerate(reads.items()):
        name = f"${variable.name or number}"
        names[value] = f"{name}#{number}" if name in names.values() else name
    printer = _Printer(names)
    lines = ["program:"]
    lines += [f"  input {printer.declare(value)}" for value in inputs.values()]
    lines += [f"  state {printer.declare(value)}" for value in reads.values()]
    lines += printer.body(block, "  ")
    lines += [f"  write {names[reads[key]]} = {printer.name(new)}" for key, new in writes.items()]
    if block.results:
        lines.append(f"  return {', '.join(map(printer.name, block.results))}")
    return "\n".join(lines)


Tensor.__repr__ = show_tensor  # type: ignore[assignment,method-assign]
