"""Programs as text, and the `desc` objects through which Fluid code reaches their fields."""

from __future__ import annotations

import json
import textwrap
from typing import Any

from lodflow_fluid.var_types import VarType

_TENSOR_FIELDS = {VarType.LOD_TENSOR: "lod_tensor", VarType.LOD_TENSOR_ARRAY: "tensor_array"}
_PARAMETER_DETAILS = ("trainable", "optimize_attr", "regularizer", "do_model_average")


def _group(name: str, body: str) -> str:
    return f"{name} {{\n{textwrap.indent(body, '  ')}}}\n"


def _fields(name: str, values: Any) -> str:
    listed = values if isinstance(values, list | tuple) else [values]
    shown = (getattr(value, "idx", value) for value in listed)
    return "".join(f"{name}: {json.dumps(x, ensure_ascii=False, default=str)}\n" for x in shown)


def of_variable(variable: Any, with_details: bool) -> str:
    kind = f"type: {variable.type.name}\n"
    if variable.type in _TENSOR_FIELDS:
        tensor = f"data_type: {variable.dtype.name}\n{_fields('dims', variable.shape)}"
        levels = _fields("lod_level", variable.lod_level)
        kind += _group(_TENSOR_FIELDS[variable.type], _group("tensor", tensor) + levels)
    lines = _fields("name", variable.name) + _group("type", kind)
    lines += _fields("persistable", variable.persistable)
    for name in ("error_clip", "stop_gradient", *_PARAMETER_DETAILS) if with_details else ():
        if hasattr(variable, name):
            lines += f"{name}: {getattr(variable, name)}\n"
    return lines


def of_operator(op: Any) -> str:
    lines = ""
    for side, slots in (("inputs", op.inputs), ("outputs", op.outputs)):
        for slot, names in slots.items():
            lines += _group(side, _fields("parameter", slot) + _fields("arguments", names))
    lines += _fields("type", op.type)
    for name, value in op.attrs.items():
        about = f"{_fields('name', name)}type: {op.attr_type(name).name}\n"
        lines += _group("attrs", about + _fields("value", value))
    return lines


def of_block(block: Any, with_details: bool) -> str:
    lines = _fields("idx", block.idx) + _fields("parent_idx", block.parent_idx)
    lines += "".join(_group("vars", of_variable(x, with_details)) for x in block.vars.values())
    return _group("blocks", lines + "".join(_group("ops", of_operator(op)) for op in block.ops))


class VariableDescription:
    """`variable.desc`: its fields as methods."""

    def __init__(self, variable: Any) -> None:
        self._variable = variable

    def shape(self) -> list[int]:
        return list(self._variable.shape)

    def __getattr__(self, name: str) -> Any:
        field = name.removeprefix("set_")
        if field not in (*_DECLARED, "name", "persistable", "need_check_feed"):
            raise AttributeError(f"lodflow does not provide VarDesc.{name}.")
        if field == name:
            return lambda: getattr(self._variable, field)
        if field in _DECLARED:
            return lambda value: self._variable.declare(**{field: value})
        return lambda value: self._assign(field, value)

    def _assign(self, field: str, value: Any) -> None:
        variable = self._variable
        if field == "name":
            variable.block._rename_var(variable.name, value)
        setattr(variable, field, value)
        variable.block.program._changed()


_DECLARED = ("shape", "dtype", "lod_level", "type")


class OperatorDescription:
    """`op.desc`: the op itself, with the accessors that Fluid's description has as methods."""

    def __init__(self, op: Any) -> None:
        self._op = op

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._op, name)
        return found if callable(found) else lambda: found
