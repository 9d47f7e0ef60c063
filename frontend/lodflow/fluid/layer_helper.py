"""LayerHelper: names a layer, and makes its parameters, variables and ops."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lodflow.fluid._arguments import as_items, attribute_value, int_list, require_variable
from lodflow.fluid.initializer import array_attributes
from lodflow.fluid.layer_helper_base import LayerHelperBase
from lodflow.fluid.param_attr import ParamAttr
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    UnsupportedError,
)
from lodflow_fluid import op_table, unique_name
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.var_types import VarTypeLike, var_type


class LayerHelper(LayerHelperBase):
    """The helper of one call of a layer. `kwargs` are that call's arguments."""

    def __init__(self, layer_type: str, /, **kwargs: Any) -> None:
        if kwargs.get("name") is None:
            kwargs["name"] = unique_name.generate(layer_type)
        self.kwargs = kwargs
        super().__init__(kwargs["name"], layer_type)

    def multiple_input(self, input_param_name: str = "input") -> list[Variable]:
        inputs = as_list(self.kwargs.get(input_param_name))
        for each in inputs:
            if not isinstance(each, Variable):
                name_of(f"{self.layer_type}: {input_param_name}", each)
        return inputs

    def input(self, input_param_name: str = "input") -> Variable:
        inputs = self.multiple_input(input_param_name)
        if len(inputs) != 1:
            raise ArgumentTypeError(
                f"{self.layer_type} takes one variable as {input_param_name}, not {len(inputs)}.",
                fix="pass one variable; join several with layers.concat.",
            )
        return inputs[0]

    def input_dtype(self, input_param_name: str = "input") -> Any:
        types = list(dict.fromkeys(each.dtype for each in self.multiple_input(input_param_name)))
        if len(types) > 1:
            raise DTypeError(
                f"{self.layer_type}: one input is {types[0]} and another is {types[1]}.",
                fix="give them one type, with layers.cast.",
            )
        return types[0] if types else None

    @property
    def param_attr(self) -> Any:
        return ParamAttr._to_attr(self.kwargs.get("param_attr"))

    @property
    def bias_attr(self) -> Any:
        return ParamAttr._to_attr(self.kwargs.get("bias_attr"))

    def multiple_param_attr(self, length: int) -> list[Any]:
        attrs = as_list(self.param_attr)
        if len(attrs) not in (1, length):
            raise ArgumentError(
                f"{self.layer_type}: there are {len(attrs)} ParamAttrs for {length} inputs.",
                fix="give one for each input, or one for all.",
            )
        return attrs * length if len(attrs) == 1 else attrs

    def iter_inputs_and_params(self, input_param_name: str = "input") -> Iterator[tuple[Any, Any]]:
        inputs = self.multiple_input(input_param_name)
        return zip(inputs, self.multiple_param_attr(len(inputs)), strict=True)

    def append_bias_op(
        self, input_var: Variable, dim_start: int = 1, dim_end: int | None = None
    ) -> Variable:
        """Add a bias over the axes `dim_start:dim_end`, unless `bias_attr` is False."""
        shape = input_var.shape[dim_start:dim_end]
        bias = self.create_parameter(self.bias_attr, shape, input_var.dtype, is_bias=True)
        if bias is None:
            return input_var
        return self.emit("elementwise_add", {"X": input_var, "Y": bias}, {"axis": dim_start})

    def append_activation(self, input_var: Variable) -> Variable:
        """Apply the op type that `act` names, if any."""
        act = self.kwargs.get("act")
        if act is None:
            return input_var
        if not isinstance(act, str):
            raise ArgumentTypeError(
                f"{self.layer_type}: act is {act!r:.60}.", fix="give a name, such as 'relu'."
            )
        if not op_table.is_known(act):
            close = difflib.get_close_matches(act.lower(), op_table.known_types(), n=1, cutoff=0.7)
            raise UnsupportedError(
                f"{self.layer_type}: act is {act!r}, which is no activation.",
                fix=f"did you mean {close[0]!r}?"
                if close
                else "give a name such as 'relu', or None.",
            )
        return self.emit(act, {"X": input_var})

    def settings(self, op_type: str, attrs: Mapping[str, Any] | None) -> dict[str, Any]:
        known, checked = op_table.lookup(op_type).attrs, {}
        for name, value in (attrs or {}).items():
            kind = known[name].type if name in known else ""
            if kind in ("", "BLOCK") or value is None:
                checked[name] = value
            elif kind.endswith("S"):
                checked[name] = [
                    attribute_value(self.layer_type, name, kind[:-1], x) for x in as_items(value)
                ]
            else:
                checked[name] = attribute_value(self.layer_type, name, kind, value)
        return checked

    def write(
        self,
        op_type: str,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Check the variables and attributes against the op table, and append the op."""
        for slot, given in {**inputs, **outputs}.items():
            for x in as_list(given):
                require_variable(self.layer_type, f"its {slot}", x)
        super().write(op_type, inputs, outputs, self.settings(op_type, attrs))

    def assign_value(self, values: np.ndarray, out: Variable | None = None) -> Variable:
        """A variable that holds `values`, which are stored in the op's attributes."""
        out = self.temporary(values.dtype) if out is None else out
        self.append_op("assign_value", outputs={"Out": out}, attrs=array_attributes(values))
        return out

    def temporary(self, dtype: VarTypeLike, stop_gradient: bool = False) -> Variable:
        return self.create_variable_for_type_inference(dtype, stop_gradient)

    def sizes(
        self, name: str, given: Any, whole_slot: str, list_slot: str, dtype: str = "int32"
    ) -> tuple[dict[str, Any], list[int]]:
        """The inputs and the attribute for ints in a variable, or in a list that may hold some."""
        if isinstance(given, Variable):
            return {whole_slot: given}, []
        items = as_items(given)
        listed = int_list(
            self.layer_type, name, [-1 if isinstance(x, Variable) else x for x in items]
        )
        if not any(isinstance(x, Variable) for x in items):
            return {}, listed
        parts = [
            x if isinstance(x, Variable) else self._constant(size, dtype)
            for x, size in zip(items, listed, strict=True)
        ]
        return {list_slot: parts}, listed

    def _constant(self, value: int, dtype: str) -> Variable:
        unique_name.generate("fill_constant")  # Fluid calls that layer, which uses a number up
        attrs = {"shape": [1], "dtype": var_type(dtype), "value": value, "str_value": str(value)}
        return self.emit("fill_constant", {}, attrs, stop_gradient=True, dtype=dtype)
