"""Weight decay: a term that is added to each gradient, after clipping."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lodflow.fluid.framework import name_scope
from lodflow_core.base import real_number
from lodflow_core.errors import ArgumentTypeError, api
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarType

__all__ = ["L1Decay", "L1DecayRegularizer", "L2Decay", "L2DecayRegularizer"]


def _appended(block: Block, op_type: str, x: Variable, **attrs: Any) -> Variable:
    out = block.create_var(dtype=x.dtype, shape=x.shape)
    block.append_op(type=op_type, inputs={"X": x}, outputs={"Out": out}, attrs=attrs)
    return out


class WeightDecayRegularizer:
    """Base of the regularizers. Calling one appends the ops of its term, and returns the term."""

    def __call__(self, param: Variable, grad: Variable, block: Block) -> Variable:
        raise NotImplementedError


class _Decay(WeightDecayRegularizer):
    @api
    def __init__(self, regularization_coeff: float = 0.0) -> None:
        op_name = type(self).__name__
        self._regularization_coeff = real_number(op_name, "the coefficient", regularization_coeff)

    def __str__(self) -> str:
        name = type(self).__name__.removesuffix("Regularizer")
        return f"{name}, regularization_coeff={self._regularization_coeff:f}"


class L2DecayRegularizer(_Decay):
    """Adds `regularization_coeff * param` to the gradient."""

    def __call__(self, param: Variable, grad: Variable, block: Block) -> Variable:
        return _appended(block, "scale", param, scale=self._regularization_coeff)


class L1DecayRegularizer(_Decay):
    """Adds `regularization_coeff * sign(param)` to the gradient."""

    def __call__(self, param: Variable, grad: Variable, block: Block) -> Variable:
        signs = _appended(block, "sign", param)
        return _appended(block, "scale", signs, scale=self._regularization_coeff)


L1Decay, L2Decay = L1DecayRegularizer, L2DecayRegularizer


def require_regularizer(label: str, given: Any) -> Any:
    if given is not None and (isinstance(given, type) or not callable(given)):
        raise ArgumentTypeError(
            f"{label} is {given!r:.60}.",
            fix="give a regularizer, such as fluid.regularizer.L2Decay(1e-4), or None.",
        )
    return given


def _regularized(param: Any, grad: Any, regularization: WeightDecayRegularizer | None) -> Any:
    own = require_regularizer(f"The regularizer of {param.name!r}", param.regularizer)
    regularizer = regularization if own is None else own
    if grad is None or regularizer is None:
        return grad
    is_sparse = grad.type == VarType.SELECTED_ROWS
    if not is_sparse and isinstance(regularizer, _Decay) and not regularizer._regularization_coeff:
        return grad
    block, total = grad.block, grad
    with block.program._optimized_guard([param, grad]), name_scope("regularization"):
        term = regularizer(param, grad, block)
        if is_sparse or in_dygraph_mode():  # the term covers every row
            name = f"{grad.name}@DENSE"
            total = block.create_var(name=name, dtype=param.dtype, shape=param.shape)
        block.append_op(type="sum", inputs={"X": [grad, term]}, outputs={"Out": total})
    return total


@api
def append_regularization_ops(
    parameters_and_grads: Iterable[tuple[Any, Any]],
    regularization: WeightDecayRegularizer | None = None,
) -> list[tuple[Any, Any]]:
    """Add to each gradient the term of its parameter's regularizer, or else of `regularization`."""
    return [(x, _regularized(x, grad, regularization)) for x, grad in parameters_and_grads]
