"""Reverse-mode gradients. Rules are written in ops, so one engine serves eager and traced code."""

from lodflow_core.autodiff.backward import (
    backpropagate,
    block_vjp,
    cut_values,
    history,
    leaves_of,
    second_derivative,
    typed_like,
)
from lodflow_core.autodiff.custom import custom_vjp
from lodflow_core.autodiff.fused import fused_compound
from lodflow_core.autodiff.public import Unreached, grad, gradients, published
from lodflow_core.autodiff.pullbacks import vjp
from lodflow_core.autodiff.totals import gradient_key
from lodflow_core.primitives.rows import SparseRows

__all__ = [
    "SparseRows",
    "Unreached",
    "backpropagate",
    "block_vjp",
    "custom_vjp",
    "cut_values",
    "fused_compound",
    "grad",
    "gradient_key",
    "gradients",
    "history",
    "leaves_of",
    "published",
    "second_derivative",
    "typed_like",
    "vjp",
]
