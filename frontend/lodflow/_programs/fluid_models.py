"""A Fluid model with the attributes of a `LoadedProgram`."""

from __future__ import annotations

from lodflow.fluid.inference import LoadedModel
from lodflow_core.tensor import Tensor


class LoadedFluidModel(LoadedModel):
    """Call it with its inputs, in order or by name. It returns a list of tensors."""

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
