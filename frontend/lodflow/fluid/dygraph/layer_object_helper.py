"""The helper of a dygraph Layer. It lasts as long as the layer, so each call names its inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layer_helper_base import LayerHelperBase
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.errors import ArgumentTypeError, api


class LayerObjectHelper(LayerHelperBase):
    """Makes a layer's parameters and appends its ops, as `Layer._helper`."""

    def __init__(self, name: str) -> None:
        super().__init__(name, name)

    def _call(self, **arguments: Any) -> LayerHelper:
        return LayerHelper(self.layer_type, name=self.name, **arguments)

    @api
    def iter_inputs_and_params(self, inputs_in: Any, param_attr_in: Any = None) -> Iterator[Any]:
        """Each input, paired with its ParamAttr."""
        return self._call(input=inputs_in, param_attr=param_attr_in).iter_inputs_and_params()

    @api
    def input_dtype(self, inputs_in: Any) -> Any:
        return self._call(input=inputs_in).input_dtype()

    @api
    def append_bias_op(
        self,
        input_var: Any,
        dim_start: int = 1,
        dim_end: int | None = None,
        bias_attr: ParamAttrLike = None,
    ) -> Any:
        """Add a new bias over the axes `dim_start:dim_end`, if `bias_attr` asks for one."""
        if not bias_attr:
            return input_var
        return self._call(bias_attr=bias_attr).append_bias_op(input_var, dim_start, dim_end)

    @api
    def append_activation(
        self, input_var: Any, act: str | None = None, use_cudnn: Any = None, use_mkl_dnn: Any = None
    ) -> Any:
        """Apply the op type that `act` names, if any."""
        return input_var if act is None else self._call(act=act).append_activation(input_var)

    def is_instance(self, param: Any, cls: type) -> None:
        if not isinstance(param, cls):
            raise ArgumentTypeError(f"{self.layer_type}: {param!r:.60} is not a {cls.__name__}.")
