"""The op that reads a parameter file each time its program is run."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from lodflow_core.errors import UnsupportedError
from lodflow_core.files import settled
from lodflow_fluid.formats import folders
from lodflow_fluid.formats.programs import VariableRecord
from lodflow_fluid.graph.operator import Operator
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.op_table import host_operator
from lodflow_fluid.scope import Scope


@host_operator("load", when="before")
def _load(
    op: Operator, scope: Scope, *, file_path: str, load_as_fp16: bool = False
) -> dict[str, Any]:
    (name,) = op.output_arg_names
    if any(name in x.input_arg_names + x.output_arg_names for x in op.block.ops[: op.idx]):
        raise UnsupportedError(
            f"Files are read before a program starts, but {name!r} is used before its load op.",
            fix="call layers.load, which keeps the order.",
        )
    stored = folders.read_combined(settled(Path(file_path)), [VariableRecord(name)])[name]
    tensor = LoDTensor()
    tensor.set(stored.array.astype(np.float16) if load_as_fp16 else stored.array)
    tensor.set_lod(stored.offsets)
    return {name: tensor}
