"""An estimate of the memory that a program needs."""

from __future__ import annotations

import math

from lodflow_core.base import whole_number
from lodflow_core.errors import api
from lodflow_fluid.graph.default_programs import require_program
from lodflow_fluid.graph.program import Program
from lodflow_fluid.var_types import VarType, numpy_dtype

__all__ = ["memory_usage"]


@api
def memory_usage(program: Program, batch_size: int) -> tuple[float, float, str]:
    """The size of all that the ops write, plus 5% and plus 10%, and the unit: "B", "KB" or "MB".

    Each size that varies counts as `batch_size`. A run frees values early, so it may need less.
    """
    block = require_program("memory_usage", program).global_block()
    batch_size = whole_number("memory_usage", "batch_size", batch_size, 1)
    names = {name for op in block.ops for name in op.output_arg_names}
    size = float(
        sum(
            math.prod(batch_size * -size if size < 0 else size for size in variable.shape)
            * numpy_dtype(variable.dtype).itemsize
            for name, variable in block.vars.items()
            if name in names and variable.type == VarType.LOD_TENSOR
        )
    )
    unit = "B"
    for larger in ("KB", "MB"):
        if size > 1024:
            size, unit = size / 1024, larger
    return size * 1.05, size * 1.1, unit
