"""Rewrites for Fluid 1.8.5's kernels, so that a written program gives the same results there."""

from __future__ import annotations

from lodflow_fluid.formats.programs import BlockRecord, OpRecord, ProgramRecord, VariableRecord

_SWAPS_A_SMALLER_X = ("elementwise_pow", "elementwise_floordiv", "elementwise_mod")


def _declared(record: ProgramRecord, block: BlockRecord, op: OpRecord, slot: str) -> VariableRecord:
    """The variable in an input slot; one without a shape if there is none."""
    name = next(iter(op.inputs.get(slot, ())), "")
    found = (each.variables[name] for each in record.lineage(block.index) if name in each.variables)
    return next(found, VariableRecord(name))


def _new_like(block: BlockRecord, model: VariableRecord, purpose: str) -> str:
    name = f"{model.name}.{purpose}_{block.index}_{len(block.variables)}"
    block.variables[name] = VariableRecord(name, dtype=model.dtype, shape=model.shape)
    return name


def _widened_base(record: ProgramRecord, block: BlockRecord, op: OpRecord) -> list[OpRecord]:
    """Broadcast a one-element base first, or Fluid would compute `2 ** y` as `y ** 2`."""
    x, y = (_declared(record, block, op, slot) for slot in "XY")
    if x.shape != (1,) or y.shape in ((), (1,)):
        return []
    zeros, wide = _new_like(block, y, "zeros"), _new_like(block, y, "base")
    op.inputs["X"] = [wide]
    role = {"op_role": op.attrs.get("op_role", 0)}
    return [
        OpRecord("fill_zeros_like", {"X": [y.name]}, {"Out": [zeros]}, role),
        OpRecord("elementwise_add", {"X": [zeros], "Y": [x.name]}, {"Out": [wide]}, role),
    ]


def apply(record: ProgramRecord) -> None:
    for block in record.blocks:
        ops = []
        for op in block.ops:
            if op.type in _SWAPS_A_SMALLER_X:
                ops += _widened_base(record, block, op)
            elif op.type.startswith("reduce_"):
                rank = len(_declared(record, block, op, "X").shape)
                if rank > 1 and len(op.attrs.get("dim", ())) == rank:
                    op.attrs["reduce_all"] = True  # with every axis listed, nothing is computed
            elif op.type == "cudnn_lstm":
                op.inputs["Cache"] = [name := f"cudnn_lstm_cache_{block.index}_{len(ops)}"]
                record.blocks[0].variables[name] = VariableRecord(name, "RAW", persistable=True)
            ops.append(op)
        block.ops = ops
