"""The surface for backends that compile regions: the ops, blocks and values in them."""

from lodflow_core.control.branches import COND
from lodflow_core.control.scan_op import SCAN, Layout
from lodflow_core.execution.passes import count_uses, kernel_of
from lodflow_core.execution.plans import blame, shortcut
from lodflow_core.ir.graph import Block, Op
from lodflow_core.ir.registry import OPS, Kind, OpDef
from lodflow_core.ir.values import (
    Dim,
    Residuals,
    Scalar,
    Shape,
    Symbol,
    SymbolicLoD,
    Value,
    identical,
    same_shape,
)
from lodflow_core.plugins.kernels import split_gradient_inputs
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing.builder import CONSTANT, STOP_GRADIENT, VIEW, as_tuple

__all__ = [
    "COND",
    "CONSTANT",
    "OPS",
    "SCAN",
    "STOP_GRADIENT",
    "VIEW",
    "Block",
    "Dim",
    "Kind",
    "Layout",
    "Op",
    "OpDef",
    "Residuals",
    "Scalar",
    "Shape",
    "Symbol",
    "SymbolicLoD",
    "Tensor",
    "Value",
    "Variable",
    "as_tuple",
    "blame",
    "count_uses",
    "identical",
    "kernel_of",
    "same_shape",
    "shortcut",
    "split_gradient_inputs",
]
