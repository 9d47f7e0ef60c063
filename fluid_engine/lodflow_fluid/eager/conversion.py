"""Making dygraph variables from arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core.errors import (
    ArgumentTypeError,
    TraceError,
    api,
)
from lodflow_core.primitives import from_data
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf
from lodflow_fluid.eager.variable import VarBase
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.default_programs import in_dygraph_mode
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.lod_tensor import LoDTensor
from lodflow_fluid.var_types import numpy_dtype


def require_dygraph(op_name: str, otherwise: str) -> None:
    if not in_dygraph_mode():
        raise TraceError(
            f"{op_name} works only in dygraph.",
            fix=f"use it inside `with fluid.dygraph.guard():`, {otherwise}.",
        )


def _as_tensor(value: Any, is_shared: bool) -> Tensor:
    if isinstance(value, LoDTensor):
        return value.tensor()
    if isinstance(value, np.ndarray) and value.dtype != object:
        dtype = numpy_dtype(value.dtype.newbyteorder("="))
        return Tensor.wrap(
            np.array(value, dtype, copy=None if is_shared else True, order="C", ndmin=1)
        )
    if not isinstance(value, Tensor | np.ndarray | np.generic | list | tuple | int | float):
        raise ArgumentTypeError(
            f"to_variable: the value is {value!r:.60}.",
            fix="give a NumPy array.",
        )
    if isinstance(value, Tensor) and value.ndim:
        return leaf(value)
    found = from_data(value, dense=True)
    return Tensor.wrap(np.array(found, numpy_dtype(found.dtype), ndmin=1), found.lod)


@api
def to_variable(value: Any, name: str | None = None, zero_copy: bool | None = None) -> Any:
    """A variable with the values of an array, whose `stop_gradient` is set.

    Except on a GPU or with `zero_copy=False`, it follows later changes to that array. A list, a
    LoDTensor or a lodflow tensor may be given too, and a variable is returned as it is.
    """
    if isinstance(value, Variable):
        return value
    require_dygraph("to_variable", "or feed a static program through fluid.data")
    is_shared = zero_copy is not False and not building.tracer.is_on_gpu
    variable = VarBase.of(_as_tensor(value, is_shared), name)
    variable._value.name = name
    if is_shared and isinstance(value, np.ndarray):
        variable._shared = variable._value.storage
    return variable
