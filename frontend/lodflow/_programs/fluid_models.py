"""A Fluid model with the attributes of a `LoadedProgram`."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.inference import LoadedModel
from lodflow_core.base import context
from lodflow_core.errors import TraceError, api
from lodflow_core.tensor import Tensor


class LoadedFluidModel(LoadedModel):
    """Call it with its inputs, in order or by name. It returns a list of tensors."""

    @api
    def __call__(self, /, *inputs: Any, **named: Any) -> list[Tensor]:
        if context.builder is not None:
            raise TraceError(
                "A Fluid model cannot be part of a compiled function or a saved program.",
                fix="call it outside and pass its results in; it is compiled already.",
            )
        return super().__call__(*inputs, **named)

    @property
    def input_names(self) -> list[str]:
        return list(self.feed_names)

    @property
    def output_names(self) -> list[str]:
        return list(self.fetch_names)

    @property
    def weights(self) -> dict[str, Tensor]:
        holders = {name: self.scope.var(name).get_tensor() for name in self.scope.local_var_names()}
        return {name: each.tensor() for name, each in holders.items() if each._is_initialized()}
