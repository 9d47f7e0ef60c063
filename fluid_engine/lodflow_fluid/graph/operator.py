"""Operator: an op type, with names in its slots and values for its attributes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lodflow_core.errors import ArgumentError, ArgumentTypeError, user_site
from lodflow_fluid import op_table
from lodflow_fluid.graph import text
from lodflow_fluid.graph.context import building
from lodflow_fluid.graph.variable import Variable, name_of
from lodflow_fluid.var_types import AttrType, OpRole

if TYPE_CHECKING:
    from lodflow_fluid.graph.block import Block


def as_list(given: Any) -> list[Any]:
    """One item or several as a list; None as an empty one."""
    return [] if given is None else list(given) if isinstance(given, (list, tuple)) else [given]


def _plain(op_type: str, name: str, value: Any) -> Any:
    if type(value) in (int, float, bool, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        if all(type(each) in (int, float) for each in value):
            return list(value)
        return [_plain(op_type, name, each) for each in value]
    if isinstance(value, Variable):
        raise ArgumentTypeError(
            f"{op_type}: {name} is the variable {value.name!r}, but it must be known when the "
            "program is built.",
            fix="give a Python number.",
        )
    return value


def plain_attributes(op_type: str, attrs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Attributes as Python numbers, strings and lists. Those that are None are left out."""
    given = (attrs or {}).items()
    return {name: _plain(op_type, name, value) for name, value in given if value is not None}


def _names(op_type: str, slots: Mapping[str, Any] | None) -> dict[str, list[str]]:
    return {
        slot: [name_of(f"{op_type}: its {slot}", each) for each in as_list(given)]
        for slot, given in (slots or {}).items()
    }


class Operator:
    """One op of a block. `inputs` and `outputs` map each slot to a list of names."""

    def __init__(
        self,
        block: Block,
        desc: None = None,
        type: str = "",
        inputs: Mapping[str, Any] | None = None,
        outputs: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.block, self.type, self.site = block, type, user_site()
        self.inputs, self.outputs = _names(type, inputs), _names(type, outputs)
        self.attrs = plain_attributes(type, attrs)
        self.attrs.setdefault("op_role", int(block.program._current_role))
        self.attrs.setdefault("op_namescope", building.name_scope)
        if block.program._op_role_var:
            self.attrs.setdefault("op_role_var", list(block.program._op_role_var))
        if building.device:
            self.attrs.setdefault("op_device", building.device)

    def input(self, name: str) -> list[str]:
        return list(self.inputs.get(name, ()))

    def output(self, name: str) -> list[str]:
        return list(self.outputs.get(name, ()))

    def input_vars(self, slot: str) -> list[Variable]:
        return [self.block._var_recursive(name) for name in self.inputs.get(slot, ())]

    def output_vars(self, slot: str) -> list[Variable]:
        return [self.block._var_recursive(name) for name in self.outputs.get(slot, ())]

    def input_var(self, slot: str) -> Any:
        """The first variable in a slot; None if it is empty."""
        return next(iter(self.input_vars(slot)), None)

    def output_var(self, slot: str) -> Any:
        return next(iter(self.output_vars(slot)), None)

    @property
    def input_names(self) -> list[str]:
        return list(self.inputs)

    @property
    def output_names(self) -> list[str]:
        return list(self.outputs)

    @property
    def input_arg_names(self) -> list[str]:
        return [name for names in self.inputs.values() for name in names]

    @property
    def output_arg_names(self) -> list[str]:
        return [name for names in self.outputs.values() for name in names]

    @property
    def idx(self) -> int:
        return self.block.ops.index(self)

    @property
    def desc(self) -> text.OperatorDescription:
        return text.OperatorDescription(self)

    def all_attrs(self) -> dict[str, Any]:
        """Every attribute, with the type's defaults for those that were not given."""
        known = op_table.lookup(self.type).defaults if op_table.is_known(self.type) else {}
        return {**known, "op_role_var": [], **self.attrs}

    @property
    def attr_names(self) -> list[str]:
        return list(self.all_attrs())

    def has_attr(self, name: str) -> bool:
        return name in self.attrs or name in self.all_attrs()

    def attr(self, name: str) -> Any:
        if not self.has_attr(name):
            raise ArgumentError(
                f"The op {self.type} has no attribute {name!r}.",
                fix=f"use one of {', '.join(self.attr_names)}.",
            )
        return self.attrs[name] if name in self.attrs else self.all_attrs()[name]

    def attr_type(self, name: str) -> AttrType:
        return AttrType[op_table.attribute_type(self.type, name, self.attr(name))]

    def _set_attr(self, name: str, val: Any) -> None:
        self.attrs[name] = _plain(self.type, name, val)
        self.block.program._changed()

    _update_desc_attr = _set_attr

    def _remove_attr(self, name: str) -> None:
        self.attrs.pop(name, None)
        self.block.program._changed()

    def _block_attr(self, name: str) -> Block:
        return self.attr(name)

    def _block_attr_id(self, name: str) -> int:
        return self.attr(name).idx

    def sub_blocks(self) -> Iterator[Block]:
        return (value for value in self.attrs.values() if isinstance(value, type(self.block)))

    def set_input(self, slot: str, names: Any) -> None:
        self.inputs.update(_names(self.type, {slot: names}))
        self.block.program._changed()

    def set_output(self, slot: str, names: Any) -> None:
        self.outputs.update(_names(self.type, {slot: names}))
        self.block.program._changed()

    def _rename_input(self, old_name: str, new_name: str) -> None:
        for slot, names in self.inputs.items():
            self.set_input(slot, [new_name if name == old_name else name for name in names])

    def _rename_output(self, old_name: str, new_name: str) -> None:
        for slot, names in self.outputs.items():
            self.set_output(slot, [new_name if name == old_name else name for name in names])

    def has_role(self, roles: int) -> bool:
        return bool(self.attrs.get("op_role", 0) & roles)

    def _is_optimize_op(self) -> bool:
        return self.has_role(OpRole.Optimize)

    def _is_backward_op(self) -> bool:
        return self.has_role(OpRole.Backward)

    def to_string(self, throw_on_error: bool = False) -> str:
        return text.of_operator(self)

    def __repr__(self) -> str:
        return self.to_string()
