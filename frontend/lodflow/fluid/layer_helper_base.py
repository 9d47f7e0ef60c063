"""LayerHelperBase: makes a layer's parameters, variables and ops."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from lodflow.fluid import initializer
from lodflow.fluid.param_attr import ParamAttr, WeightNormParamAttr
from lodflow_core.dispatch import HOLDERS
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    DTypeError,
    UnsupportedError,
    is_own_module,
)
from lodflow_fluid import unique_name
from lodflow_fluid.eager.conversion import to_variable
from lodflow_fluid.graph.block import Block
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.default_programs import program_guard
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.operator import as_list
from lodflow_fluid.graph.program import Program
from lodflow_fluid.graph.variable import Parameter, Variable
from lodflow_fluid.var_types import FLOAT_TYPES, VarType, VarTypeLike, var_type


def _apply(
    op_type: str, x: Variable, attrs: Mapping[str, Any] | None = None, out: Variable | None = None
) -> Variable:
    """What the layer of that name appends. `fluid.layers` is built on this module."""
    helper = LayerHelperBase(unique_name.generate(op_type), op_type)
    return helper.emit(op_type, {"X": x}, attrs, out=out)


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
        return to_variable(value, name)

    def append_op(self, *args: Any, **kwargs: Any) -> Any:
        return building.main.current_block().append_op(*args, **kwargs)

    def write(
        self,
        op_type: str,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Append an op whose outputs exist already. Inputs that are None are left out."""
        filled = {slot: given for slot, given in inputs.items() if given is not None}
        building.main.current_block().append_op(op_type, filled, outputs, attrs)

    def _held(self, key: list[Any]) -> str:
        """For `replayed_layer`: in dygraph, `emit` uses no more of a helper than this."""
        key.append(type(self))
        return ""

    def _holding(self, value: str) -> LayerHelperBase:
        return self

    def __init_subclass__(cls) -> None:
        if is_own_module(cls.__module__):
            HOLDERS.add(cls)

    @replayed_layer
    def emit(
        self,
        op_type: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        outputs: str = "Out",
        stop_gradient: bool = False,
        dtype: VarTypeLike = None,
        out: Variable | None = None,
    ) -> Any:
        """Append an op with a new variable in each of the `outputs` slots, and return those.

        If `out` is given, it takes the first slot.
        """
        if dtype is None:
            first = next((x for given in inputs.values() for x in as_list(given)), None)
            dtype = first.dtype if isinstance(first, Variable) else None
        slots, made = outputs.split(), [] if out is None else [out]
        for _ in slots[len(made) :]:
            made.append(self.create_variable_for_type_inference(dtype, stop_gradient))
        self.write(op_type, inputs, dict(zip(slots, made, strict=True)), attrs)
        return made[0] if len(made) == 1 else tuple(made)

    def create_parameter(
        self,
        attr: Any,
        shape: Any,
        dtype: VarTypeLike = "float32",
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
        key = f"{self.name}.{'b' if is_bias else 'w'}"
        while attr.name is None:
            name = unique_name.generate(key)
            # A layer that is added to a loaded model must not take one of its weights' names.
            is_loaded = building.main._source and building.main.global_block().has_var(name)
            attr.name = None if is_loaded else name
        # An initializer may remember a seed, so each parameter gets its own.
        chosen = copy.copy(attr.initializer) or default_initializer
        attr.initializer = chosen or self._default_initializer(attr.name, dtype, is_bias)
        if isinstance(attr, WeightNormParamAttr):
            return self._normalized_weight(attr, shape, dtype)
        return self._parameter(attr, shape, dtype, stop_gradient=stop_gradient, type=type)

    def _default_initializer(self, name: str, dtype: VarTypeLike, is_bias: bool) -> Any:
        if is_bias:
            return initializer.Constant(0.0)
        if var_type(dtype) not in FLOAT_TYPES:
            raise DTypeError(
                f"{self.layer_type}: the weight {name!r} would hold integers, as its input does.",
                fix="look ids up with an embedding, or cast the input to float32; for an integer "
                "parameter, give an initializer.",
            )
        return initializer.Xavier()

    def _parameter(self, attr: ParamAttr, shape: Any, dtype: VarTypeLike, **fields: Any) -> Any:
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

    def _normalized_weight(
        self, attr: WeightNormParamAttr, shape: Any, dtype: VarTypeLike
    ) -> Variable:
        if building.tracer is not None:
            raise UnsupportedError(
                "WeightNormParamAttr works only in a static program.",
                fix="keep g and v as parameters, and compute g * v / norm(v) in forward().",
            )
        kept = None if attr.dim is None else attr.dim % len(shape)
        axes = [axis for axis in range(len(shape)) if axis != kept]

        def norm(v: Variable) -> Variable:
            if not axes:
                return _apply("abs", v)
            attrs = {"dim": axes, "keep_dim": True, "reduce_all": False}
            return _apply("sqrt", _apply("reduce_sum", _apply("square", v), attrs))

        def start_at_norm(g: Variable, block: Block) -> None:
            with program_guard(block.program):
                _apply("assign", norm(block.var(v.name)), out=g)

        v_attr, g_attr = copy.copy(attr), copy.copy(attr)
        v_attr.name, g_attr.name = f"{attr.name}_v", f"{attr.name}_g"
        g_shape = [size if axis == kept else 1 for axis, size in enumerate(shape)]
        # Fluid lists g before v, though g starts from v.
        building.main.global_block().create_parameter(g_shape, dtype, **g_attr._to_kwargs())
        v, g_attr.initializer = self._parameter(v_attr, shape, dtype), start_at_norm
        return v * (self._parameter(g_attr, g_shape, dtype) / norm(v))

    def create_variable_for_type_inference(
        self, dtype: VarTypeLike, stop_gradient: bool = False
    ) -> Any:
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
