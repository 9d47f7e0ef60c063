"""Quantising a predictor's program, by rewriting the ops that use its weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from lodflow_core.base import listed, shorten
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.graph.program import Program
from lodflow_fluid.scope import Scope
from lodflow_ops.quantized import rounded

_TABLES = ("lookup_table", "lookup_table_v2")
OP_TYPES = ("mul", "matmul", *_TABLES)


class MkldnnQuantizerConfig:
    """Which op types are quantised. Scales are found as the model runs, so no data is needed."""

    def __init__(self) -> None:
        self.op_types: Collection[str] = OP_TYPES

    @api
    def set_enabled_op_types(self, op_types: Iterable[str]) -> None:
        if isinstance(op_types, str) or not isinstance(op_types, Iterable):
            raise ArgumentTypeError(
                f"set_enabled_op_types takes a set of names, not {shorten(op_types)}.",
                fix=f"give a set of some of {listed(OP_TYPES)}.",
            )
        self.op_types = {"mul" if name == "fc" else name for name in op_types} or OP_TYPES

    def set_quant_data(self, data: Any) -> None:
        """Calibration data, which changes nothing here."""

    def set_quant_batch_size(self, size: int) -> None:
        """The batch size of calibration, which changes nothing here."""


def _is_table(op: Operator, name: str, op_types: Collection[str]) -> bool | None:
    """Whether `op` needs a scale for each row of the weight. None if it needs floats."""
    if op.type not in op_types or op.input_arg_names.count(name) != 1:
        return None
    if op.type in _TABLES:
        return True if op.input("W") == [name] else None
    if op.type not in OP_TYPES or op.input("Y") != [name]:
        return None
    if op.type == "mul":
        return False
    is_plain = not op.attrs.get("transpose_X") and op.attrs.get("alpha", 1) == 1
    has_rows = len(op.input_var("X").shape) > 1
    return bool(op.attrs.get("transpose_Y")) if is_plain and has_rows else None


def _rewrite(op: Operator, values: str, scale: str, depth: int) -> None:
    attrs: dict[str, Any]
    if op.type in _TABLES:
        attrs = {"has_column": op.type == "lookup_table", "padding_idx": op.attr("padding_idx")}
        op.type, op.inputs = "quantized_lookup_table", {"Ids": op.input("Ids")}
    else:
        attrs = {"x_num_col_dims": op.attr("x_num_col_dims") if op.type == "mul" else -1}
        op.type, op.inputs = "quantized_mul", {"X": op.input("X")}
    op.attrs.update(attrs, depth=depth)
    op.set_input("Values", [values])
    op.set_input("Scale", [scale])


def quantize(program: Program, scope: Scope, fetches: Collection[str], op_types: Any) -> None:
    """Replace each weight by 8-bit integers, if all of its users can take them."""
    block, users, kept = program.global_block(), dict[str, list[Operator]](), set(fetches)
    for op in (op for each in program.blocks for op in each.ops):
        kept.update(op.output_arg_names)
        # A loop or branch only lists what the ops inside it use.
        for name in () if any(op.sub_blocks()) else dict.fromkeys(op.input_arg_names):
            users.setdefault(name, []).append(op)
    for name, ops in users.items():
        kinds, stored = {_is_table(op, name, op_types) for op in ops}, scope.find_var(name)
        if stored is None or name in kept or not block.has_var(name) or kinds not in ({0}, {1}):
            continue
        matrix = np.asarray(stored.get_tensor().tensor())
        if matrix.ndim != 2 or matrix.dtype.kind != "f":
            continue
        matrix = matrix.T if kinds.pop() else matrix
        values, scale = rounded(matrix)
        arrays = {name: values, f"{name}@SCALE": scale.astype(matrix.dtype)}
        block._remove_var(name)
        for key, array in arrays.items():
            block.create_var(name=key, shape=array.shape, dtype=array.dtype, persistable=True)
            scope.var(key).get_tensor().set(array)
        for op in ops:
            _rewrite(op, name, f"{name}@SCALE", len(matrix))
