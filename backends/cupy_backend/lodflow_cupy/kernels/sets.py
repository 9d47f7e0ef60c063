"""The two kernel sets. Importing the kernel modules here registers their kernels."""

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
