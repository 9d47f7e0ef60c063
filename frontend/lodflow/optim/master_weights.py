"""A float32 copy of a narrow parameter, which keeps the updates that are too small for it."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodflow_core import dispatch
from lodflow_core.ir import OpDef
from lodflow_core.primitives import widened
from lodflow_core.tensor import Variable
from lodflow_core.tracing import as_tuple
from lodflow_ops import functional as ops


class MasterWeights(Variable):
    """The float32 copy of a narrow parameter.

    An element is used only while it rounds to the parameter's, so assigning to the parameter
    overrides it.
    """

    __slots__ = ()

    @property
    def default(self) -> np.ndarray:
        """The value to load from a checkpoint that lacks it."""
        return np.zeros(self.shape, self.dtype)


def update_with(
    master: MasterWeights | None, definition: OpDef, parameter: Variable, *rest: Any, **attrs: Any
) -> None:
    """`dispatch.update`, through `master` if the parameter has one."""
    if master is None:
        dispatch.update(definition, parameter, *rest, **attrs)
        return
    current = ops.where(ops.cast(master, parameter.dtype) == parameter, master, widened(parameter))
    new, *state = as_tuple(definition(current, *map(widened, rest), **attrs))
    pairs = [(master, new), (parameter, ops.cast(new, parameter.dtype))]
    dispatch.assign_all([*pairs, *zip(rest, state, strict=False)])
