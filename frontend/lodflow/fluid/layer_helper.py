"""LayerHelper: names a layer, and makes its parameters, variables and ops."""

from __future__ import annotations

import copy
import difflib
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from lodflow.fluid import op_table, unique_name
from lodflow.fluid.framework import Block, Parameter, Program, Variable, program_guard
from lodflow.fluid.graph.building import building
from lodflow.fluid.graph.operator import as_list
from lodflow.fluid.graph.variable import name_of
from lodflow.fluid.param_attr import ParamAttr, WeightNormParamAttr
from lodflow.fluid.var_types import FLOAT_TYPES, VarType, var_type
from lodflow_core.errors import ArgumentError, ArgumentTypeError, DTypeError, UnsupportedError


def _fluid() -> Any:
    return importlib.import_module("lodflow.fluid")  # its layers import this module


class LayerHelperBase:
    """Makes variables whose names start with `name`."""

    def __init__(self, name: str, layer_type: str) -> None:
        self.name, self.layer_type = name, layer_type

    @property
    def main_program(self) -> Program:
        return building.main

    @property
    def startup_program(self) -> Program:
        return building.startup

    def to_variable(self, value: Any, name: str | None = None) -> Variable:
        return _fluid().dygraph.to_variable(value, name)

    def append_op(self, *args: Any, **kwargs: Any) -> Any:
        return building.main.current_block().append_op(*args, **kwargs)

    def emit(
        self,
        op_type: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        outputs: str = "Out",
        stop_gradient: bool = False,
        dtype: Any = None,
    ) -> Any:
        """Append an op with a new variable in each of the `outputs` slots, and return those."""
        if dtype is None:
            given = (each for listed in inputs.values() for each in as_list(listed))
            dtype = getattr(next(given, None), "dtype", None)
            dtype = dtype if isinstance(dtype, VarType) else None
        made = {
            slot: self.create_variable_for_type_inference(dtype, stop_gradient)
            for slot in outputs.split()
        }
        filled = {slot: value for slot, value in inputs.items() if value is not None}
        self.append_op(type=op_type, inputs=filled, outputs=made, attrs=attrs)
        return tuple(made.values()) if len(made) > 1 else made[outputs]

    def create_parameter(
        self,
        attr: Any,
        shape: Any,
        dtype: Any = "float32",
        is_bias: bool = False,
        default_initializer: Any = None,
        stop_gradient: bool = False,
        type: VarType = VarType.LOD_TENSOR,
    ) -> Any:
        """A parameter, initialised by the startup program; None if `attr` is False."""
        attr = copy.copy(ParamAttr._to_attr(attr))
        if attr is False:
            return None
        if isinstance(attr, list):
            raise ArgumentTypeError(
                f"{self.layer_type}: one ParamAttr is needed, not a list.", fix="give one."
            )
        if attr.name is None:
            attr.name = unique_name.generate(f"{self.name}.{'b' if is_bias else 'w'}")
        # An initializer may remember a seed, so each parameter gets its own.
        chosen = copy.copy(attr.initializer) or default_initializer
        attr.initializer = chosen or self._default_initializer(attr.name, dtype, is_bias)
        if isinstance(attr, WeightNormParamAttr):
            return self._normalized_weight(attr, shape, dtype)
        return self._parameter(attr, shape, dtype, stop_gradient=stop_gradient, type=type)

    def _default_initializer(self, name: str, dtype: Any, is_bias: bool) -> Any:
        if is_bias:
            return _fluid().initializer.Constant(0.0)
        if var_type(dtype) not in FLOAT_TYPES:
            raise DTypeError(
                f"{self.layer_type}: the weight {name!r} would hold integers, as its input does.",
                fix="look ids up with an embedding, or cast the input to float32; for an integer "
                "parameter, give an initializer.",
            )
        return _fluid().initializer.Xavier()

    def _parameter(self, attr: ParamAttr, shape: Any, dtype: Any, **fields: Any) -> Any:
        fields.update(shape=shape, dtype=dtype)
        main = building.main.global_block()
        if building.tracer is not None:
            return main.create_parameter(**fields, **attr._to_kwargs(with_initializer=True))
        parameter = main.create_parameter(**fields, **attr._to_kwargs())
        self._startup_block().create_parameter(**fields, **attr._to_kwargs(with_initializer=True))
        return parameter

    def _startup_block(self) -> Block:
        building.main._startup = building.startup
        return building.startup.global_block()

    def _normalized_weight(self, attr: WeightNormParamAttr, shape: Any, dtype: Any) -> Variable:
        if building.tracer is not None:
            raise UnsupportedError(
                "WeightNormParamAttr works only in a static program.",
                fix="keep g and v as parameters, and compute g * v / norm(v) in forward().",
            )
        layers, kept = _fluid().layers, None if attr.dim is None else attr.dim % len(shape)
        axes = [axis for axis in range(len(shape)) if axis != kept]

        def norm(v: Variable) -> Variable:
            if not axes:
                return layers.abs(v)
            return layers.sqrt(layers.reduce_sum(layers.square(v), axes, keep_dim=True))

        def start_at_norm(g: Variable, block: Block) -> None:
            with program_guard(block.program):
                layers.assign(norm(block.var(v.name)), g)

        v_attr, g_attr = copy.copy(attr), copy.copy(attr)
        v_attr.name, g_attr.name = f"{attr.name}_v", f"{attr.name}_g"
        g_shape = [size if axis == kept else 1 for axis, size in enumerate(shape)]
        # Fluid lists g before v, though g starts from v.
        building.main.global_block().create_parameter(g_shape, dtype, **g_attr._to_kwargs())
        v, g_attr.initializer = self._parameter(v_attr, shape, dtype), start_at_norm
        return v * (self._parameter(g_attr, g_shape, dtype) / norm(v))

    def create_variable_for_type_inference(self, dtype: Any, stop_gradient: bool = False) -> Any:
        """A temporary, whose shape the op that writes it declares."""
        name = None if building.tracer is not None else unique_name.generate(f"{self.name}.tmp")
        return self.create_variable(name=name, dtype=dtype, stop_gradient=stop_gradient)

    def create_variable(self, *args: Any, **kwargs: Any) -> Any:
        return building.main.current_block().create_var(*args, **kwargs)

    def create_global_variable(self, persistable: bool = False, *args: Any, **kwargs: Any) -> Any:
        return building.main.global_block().create_var(*args, persistable=persistable, **kwargs)

    def create_or_get_global_variable(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """The global variable of that name, and whether it is new."""
        if building.main.global_block().has_var(name):
            return building.main.global_block().var(name), False
        return self.create_global_variable(*args, name=name, **kwargs), True

    def set_variable_initializer(self, var: Variable, initializer: Any) -> None:
        """Have the startup program give `var` its first value."""
        if building.tracer is not None:
            initializer(var, building.main.global_block())
            return
        self._startup_block().create_var(
            name=var.name,
            type=var.type,
            dtype=var.dtype,
            shape=var.shape,
            persistable=True,
            initializer=initializer,
        )

    def get_parameter(self, name: str) -> Parameter:
        found = building.main.global_block().vars.get(name)
        if not isinstance(found, Parameter):
            raise ArgumentError(
                f"{self.layer_type}: the program has no parameter named {name!r}.",
                fix="name it in the layer that makes it, with ParamAttr(name=...), or make it "
                "with layers.create_parameter.",
            )
        return found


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
