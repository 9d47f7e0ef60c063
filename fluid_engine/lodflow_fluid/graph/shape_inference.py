"""Infers the declarations of an op's outputs, by running its translation without data.

Valid programs often declare wrong shapes and LoD levels. So a failure here is raised only if the
inputs' declarations can be trusted; otherwise it is left to the run.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lodflow_core.base import override
from lodflow_core.control import TensorArray
from lodflow_core.errors import ArgumentError, DTypeError, LoDError, ShapeError, UnsupportedError
from lodflow_core.primitives import dense
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import BlockBuilder, abstract
from lodflow_fluid import op_table
from lodflow_fluid.graph.variable import Trust, Variable
from lodflow_fluid.var_types import VarType, numpy_dtype, var_type

if TYPE_CHECKING:
    from lodflow_fluid.graph.operator import Operator

# Fluid, too, holds these to the shapes that `layers.data` declares.
_CHECKED_BY_FLUID = ("mul", "matmul", "concat", "conv2d", "transpose2", "elementwise_")
_STAND_INS = (48, 96)


def _symbolic(
    scope: BlockBuilder, variable: Variable, least_depth: int, stand_in: int | None
) -> Any:
    sizes = [stand_in if size < 0 else size for size in variable.shape]
    depth = max(variable.lod_level, least_depth * (None in sizes[:1]))
    known = abstract.abstract_tensor(numpy_dtype(variable.dtype), sizes, depth)
    (tensor,), parts = abstract.instantiate([known])
    scope.add_params(parts)
    tensor.name = variable.name if variable.is_data else None
    return TensorArray([tensor]) if variable.type == VarType.LOD_TENSOR_ARRAY else tensor


def _run(op: Operator, least_depth: int, stand_in: int | None = None) -> dict[str, list[Any]]:
    with BlockBuilder() as scope, override(grad_enabled=False, site=op.site):
        values: dict[Variable, Any] = {}
        for slot in op.inputs:
            for variable in op.input_vars(slot):
                if variable not in values:
                    values[variable] = _symbolic(scope, variable, least_depth, stand_in)
        inputs = {slot: [values[each] for each in op.input_vars(slot)] for slot in op.inputs}
        results = op_table.lookup(op.type).run(inputs, op.attrs, op.outputs)
        return {slot: list(map(dense, listed)) for slot, listed in results.items()}


def _with_stand_ins(op: Operator) -> dict[str, list[Any]] | None:
    """Infer with two sets of made-up sizes, and keep what both results agree on."""
    try:
        first, second = (_run(op, 0, size) for size in _STAND_INS)
        return {
            slot: [abstract.join(op.type, *pair) for pair in zip(listed, second[slot], strict=True)]
            for slot, listed in first.items()
        }
    except Exception:
        return None


def _is_users_error(op: Operator, error: Exception, trust: Trust) -> bool:
    if isinstance(error, ShapeError) and op.type.startswith(_CHECKED_BY_FLUID):
        return trust >= Trust.DECLARED
    if isinstance(error, ShapeError | DTypeError):
        return trust == Trust.EXACT
    return isinstance(error, ArgumentError | UnsupportedError) and trust >= Trust.DECLARED


def _inferred(op: Operator, trust: Trust) -> tuple[dict[str, list[Any]] | None, bool]:
    """The outputs, if they can be worked out, and whether that took LoDs that were not declared."""
    for least_depth in range(3):
        try:
            return _run(op, least_depth), least_depth > 0
        except LoDError:
            continue
        except Exception as error:
            if least_depth == 0 and _is_users_error(op, error, trust):
                raise
            return _with_stand_ins(op), False
    return None, False


def _declare(variable: Variable, value: Any, trust: Trust) -> None:
    if isinstance(value, TensorArray):
        variable.type, value, trust = VarType.LOD_TENSOR_ARRAY, value.item, Trust.GUESSED
    if not isinstance(value, Tensor) or (variable.persistable and variable._shape):
        return
    shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)
    if variable.op is not None or variable.is_data:  # it has other values at other times
        trust = min(trust, variable._trust) if shape == variable._shape else Trust.GUESSED
    if variable.is_data:  # its feeds are still held to the declaration
        variable._trust = trust
        return
    variable._shape, variable._dtype, variable._trust = shape, var_type(value.dtype), trust
    variable._lod_level = abstract.depth_of(value.lod) or 0


def _guess(op: Operator, inputs: list[Variable]) -> None:
    for slot in op.outputs:
        for variable in op.output_vars(slot):
            if variable._shape is None:
                variable._trust = Trust.GUESSED
                if inputs and inputs[0].type == variable.type:
                    variable._shape, variable._lod_level = inputs[0]._shape, inputs[0].lod_level


def declare_outputs(op: Operator) -> None:
    """Set the shape, type and LoD level of the outputs of an op that is being added."""
    entry = op_table.lookup(op.type)
    inputs = [variable for slot in op.inputs for variable in op.input_vars(slot)]
    if entry.infers:
        trust = min((variable._trust for variable in inputs), default=Trust.EXACT)
        is_declared = all(variable._shape for variable in inputs)
        results, assumed_lods = _inferred(op, trust) if is_declared else (None, False)
        if results is None:
            _guess(op, inputs)
        for slot, values in (results or {}).items():
            for variable, value in zip(op.output_vars(slot), values, strict=False):
                _declare(variable, value, trust)
                if assumed_lods:
                    variable._lod_level = min(variable.lod_level, inputs[0].lod_level)
    if entry.declare is not None:
        entry.declare(op)
