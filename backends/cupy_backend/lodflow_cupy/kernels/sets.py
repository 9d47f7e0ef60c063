"""The kernel sets, complete."""

# ruff: noqa: F401
from lodflow_cupy.kernels import (
    attention,
    elementwise,
    indexing,
    labelling,
    layout,
    normalising,
    patches,
    products,
    recurrent,
    reductions,
    transfers,
    updates,
)
from lodflow_cupy.kernels.table import FUSED, PRIMITIVES
