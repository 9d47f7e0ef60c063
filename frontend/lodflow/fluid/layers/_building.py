"""What the dense layers share: checking arguments, and passing sizes that may be variables."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lodflow.fluid import op_table, unique_name
from lodflow.fluid.framework import Variable, in_dygraph_mode
from lodflow.fluid.graph.operator import as_list
from lodflow.fluid.graph.variable import name_of
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.var_types import var_type
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, ShapeError, api

_WANTED = {"INT": "an int", "LONG": "an int", "FLOAT": "a number", "BOOL": "True or False"}


def variable(what: str, role: str, x: Any) -> Variable:
    """`x`, which must be a variable."""
    if isinstance(x, Variable):
        return x
    name_of(f"{what}: {role}", x)
    raise ArgumentTypeError(f"{what}: {role} is the name {x!r}.", fix="pass the variable itself.")


def variables(what: str, role: str, given: Any) -> list[Variable]:
    """One variable, or a list of at least one, as a list."""
    listed = [variable(what, role, x) for x in (as_list(given) if given is not None else [None])]
    if not listed:
        raise ArgumentError(f"{what}: {role} is an empty list.", fix="pass at least one variable.")
    return listed


def _setting(what: str, name: str, kind: str, value: Any) -> Any:
    """One attribute's value in the attribute's type."""
    if isinstance(value, Variable) and in_dygraph_mode():
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if kind == "STRING" and isinstance(value, str):
        return value
    if kind == "FLOAT" and isinstance(value, numbers.Real):
        return float(value)
    if kind == "BOOL" and isinstance(value, numbers.Real) and value in (0, 1):
        return bool(value)
    if kind in ("INT", "LONG") and isinstance(value, numbers.Real) and value % 1 == 0:
        return int(value)  # type: ignore[call-overload]
    shown = f"the variable {value.name!r}" if isinstance(value, Variable) else f"{value!r:.60}"
    raise ArgumentTypeError(
        f"{what}: {name} is {shown}.", fix=f"give {_WANTED.get(kind, 'a string')}."
    )


def int_list(what: str, name: str, given: Any) -> list[int]:
    """An int or several as a list."""
    return [_setting(what, name, "INT", each) for each in _listed(given)]


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | range | np.ndarray) else [given]


def pair(what: str, name: str, given: Any, least: int = 1) -> list[int]:
    """One int for both axes of an image, or [height, width]."""
    sizes = int_list(what, name, given)
    if len(sizes) not in (1, 2):
        raise ArgumentError(f"{what}: {name} is {sizes}.", fix="give an int, or [height, width].")
    return [whole_number(what, name, size, least) for size in (sizes * 2)[:2]]


def known_sizes(what: str, x: Variable, axes: slice) -> list[int]:
    """The declared sizes of some axes of `x`, from which a parameter's shape follows."""
    sizes = list(x.shape[axes])
    if not sizes or min(sizes) < 0:
        raise ShapeError(
            f"{what}: the input {x.name!r} is declared with the shape {tuple(x.shape)}, which "
            "does not tell how large the layer's parameters must be.",
            fix="give it a known width, in fluid.data or with layers.reshape(x, [-1, width]).",
        )
    return sizes


class Builder(LayerHelper):
    """A helper that checks what it is given against the op table."""

    def settings(self, op_type: str, attrs: Mapping[str, Any] | None) -> dict[str, Any]:
        known, checked = op_table.lookup(op_type).attrs, {}
        for name, value in (attrs or {}).items():
            kind = known[name].type if name in known else None
            if kind is None or value is None:
                checked[name] = value
            elif kind.endswith("S"):
                checked[name] = [
                    _setting(self.layer_type, name, kind[:-1], x) for x in _listed(value)
                ]
            else:
                checked[name] = _setting(self.layer_type, name, kind, value)
        return checked

    def write(
        self,
        op_type: str,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Append an op whose outputs exist already. Inputs that are None are left out."""
        for slot, given in {**inputs, **outputs}.items():
            for x in as_list(given):
                variable(self.layer_type, f"its {slot}", x)
        filled = {slot: given for slot, given in inputs.items() if given is not None}
        self.append_op(op_type, filled, outputs, self.settings(op_type, attrs))

    def emit(
        self,
        op_type: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        outputs: str = "Out",
        stop_gradient: bool = False,
        dtype: Any = None,
        out: Variable | None = None,
    ) -> Any:
        """As `LayerHelper.emit`. The first output is `out`, if that is given."""
        if dtype is None:
            first = next((x for given in inputs.values() for x in as_list(given)), None)
            dtype = first.dtype if isinstance(first, Variable) else None
        made = [] if out is None else [out]
        slots = outputs.split()
        made += [self.temporary(dtype, stop_gradient) for _ in slots[len(made) :]]
        self.write(op_type, inputs, dict(zip(slots, made, strict=True)), attrs)
        return made[0] if len(made) == 1 else tuple(made)

    def temporary(self, dtype: Any, stop_gradient: bool = False) -> Variable:
        return self.create_variable_for_type_inference(dtype, stop_gradient)

    def sizes(
        self, name: str, given: Any, whole_slot: str, list_slot: str, dtype: str = "int32"
    ) -> tuple[dict[str, Any], list[int]]:
        """The inputs and the attribute for ints in a variable, or in a list that may hold some."""
        if isinstance(given, Variable):
            return {whole_slot: given}, []
        items = _listed(given)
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


def apply(op_type: str, x: Any, name: str | None = None, **attrs: Any) -> Variable:
    """A layer that is one op from X to Out, and is named after it."""
    return Builder(op_type, name=name).emit(
        op_type, {"X": variable(op_type, "the input", x)}, attrs
    )


def named(name: str | None) -> Variable | None:
    """The output of one of the few layers that Fluid calls `name` itself, not `name`.tmp_0."""
    is_plain = name is None or in_dygraph_mode()
    return None if is_plain else LayerHelper("", name=name).create_variable(name=name)


def variable_or(value: Any, slot: str, attribute: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inputs and the attributes for a number that may be given as a variable."""
    return ({slot: value}, {}) if isinstance(value, Variable) else ({}, {attribute: value})


def redeclare(
    x: Variable, shape: Sequence[int] | None = None, lod_level: int | None = None
) -> Variable:
    """Declare what Fluid does, where inference cannot tell. A dygraph variable knows its own."""
    if not in_dygraph_mode():
        x.declare(shape=shape, lod_level=lod_level)
    return x


def generated(name: str, doc: str, build: Callable[..., Any]) -> Any:
    """`build` as the layer `name`, for layers that differ only in their op type."""
    build.__name__, build.__qualname__, build.__doc__ = name, name, doc
    return api(build)
