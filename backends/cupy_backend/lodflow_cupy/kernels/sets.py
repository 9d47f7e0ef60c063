"""The two kernel sets. Importing the kernel modules here registers their kernels."""

# ruff: noqa: F401
from lodflow_cupy.kernels import (
    attention,
    crf,
    ctc,
    elementwise,
    formulas,
    indexing,
    layer_norm,
    layout,
    patches,
    pooling,
    products,
    recurrent,
    reductions,
    rewrites,
    softmax,
    transfers,
    updates,
)
from lodflow_cupy.kernels.table import FUSED, PRIMITIVES
