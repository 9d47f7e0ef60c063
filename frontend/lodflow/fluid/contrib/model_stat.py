"""A table of a program's layers, with their parameters and arithmetic."""

from __future__ import annotations

import math
from typing import Any

from rich.console import Console
from rich.table import Table

from lodflow_core.errors import api
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.program import Program

__all__ = ["summary"]

_ACTIVATIONS = ("leaky_relu", "prelu", "relu", "sigmoid", "tanh")


def _row(op: Operator) -> tuple[Any, Any, int, int] | None:
    """One sample's input and output shapes, the op's parameters, and its operations."""

    def shape(names: list[str]) -> tuple[int, ...]:
        return tuple(op.block._var_recursive(names[0]).shape)

    def size(*slots: str) -> int:
        return sum(math.prod(shape(op.input(slot))) for slot in slots if op.input(slot))

    if op.type in ("conv2d", "depthwise_conv2d"):
        source, result, weights = "Input", "Output", size("Filter")
        per_element = 2 * math.prod(shape(op.input("Filter"))[1:])
    elif op.type == "mul" and op.block._var_recursive(op.input("Y")[0]).persistable:
        source, result, weights, per_element = "X", "Out", size("Y"), shape(op.input("Y"))[0]
    elif op.type == "batch_norm":
        source, result, weights, per_element = "X", "Y", size("Scale", "Bias"), 2
    elif op.type == "pool2d":
        source, result, weights, per_element = "X", "Out", 0, math.prod(op.attr("ksize"))
    elif op.type in _ACTIVATIONS:
        source, result, per_element = "X", "Out", 1
        weights = size("Alpha") if op.type == "prelu" else 0
    else:
        return None
    output = shape(op.output(result))[1:]
    return shape(op.input(source))[1:], output, weights, per_element * abs(math.prod(output))


@api
def summary(main_prog: Program) -> None:
    """Print the convolutions, fc layers, batch norms, poolings and activations, for one sample.

    A size that is not known counts as 1. Biases, which are ops of their own, are left out.
    """
    ops = (op for block in main_prog.blocks for op in block.ops)
    rows = [(op.type, *found) for op in ops if (found := _row(op))]
    table = Table("No.", "TYPE", "INPUT", "OUTPUT", "PARAMs", "FLOPs")
    for number, cells in enumerate(rows):
        table.add_row(*map(str, (number, *cells)))
    Console(width=120).print(table)
    weights, operations = sum(row[3] for row in rows), sum(row[4] for row in rows)
    print(f"Total PARAMs: {weights}({weights / 1e6:.4f}M)")
    print(f"Total FLOPs: {operations}({operations / 1e9:.2f}G)")
