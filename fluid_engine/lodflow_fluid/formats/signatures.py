"""What Fluid 1.8.5 declares for each op type: its slots, and its attributes' types and defaults.

`signatures.json` is recorded from Fluid's op registry by tests/fluid/record_signatures.py.
"""

from __future__ import annotations

import copy
import functools
import json
import numbers
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from lodflow_core.base import shorten
from lodflow_fluid.formats.schema import MalformedError

_ON_EVERY_OP: dict[str, list[Any]] = {"op_role": ["INT", 0], "op_role_var": ["STRINGS", []]}
_INTEGER_BITS = {"INT": 32, "BLOCK": 32, "LONG": 64}


class Signature(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, list[Any]]  # [type] or [type, default]


@functools.cache
def signatures() -> Mapping[str, Signature]:
    text = resources.files(__package__).joinpath("signatures.json").read_text(encoding="utf-8")
    return {
        op_type: Signature(inputs.split(), outputs.split(), {**attrs, **_ON_EVERY_OP})
        for op_type, (inputs, outputs, attrs) in json.loads(text).items()
    }


def defaults(op_type: str) -> dict[str, Any]:
    declared = signatures()[op_type].attrs if op_type in signatures() else {}
    return {name: copy.copy(entry[1]) for name, entry in declared.items() if len(entry) > 1}


def declared_type(op_type: str, attribute: str) -> str | None:
    signature = signatures().get(op_type)
    return signature.attrs[attribute][0] if signature and attribute in signature.attrs else None


def evident_type(value: Any) -> str:
    """The type for an attribute that its op does not declare."""
    if isinstance(value, list | tuple):
        kinds = {evident_type(item) for item in value}
        widest = [kind for kind in ("STRING", "FLOAT", "LONG", "INT", "BOOLEAN") if kind in kinds]
        return f"{widest[0] if widest else 'INT'}S"
    if isinstance(value, bool | np.bool_):
        return "BOOLEAN"
    if isinstance(value, numbers.Integral):
        return "INT" if -(2**31) <= int(value) < 2**31 else "LONG"
    return "FLOAT" if isinstance(value, numbers.Real) else "STRING"


def as_type(kind: str, value: Any, label: str) -> Any:
    """Convert `value` to the attribute type `kind`, where that keeps its meaning."""
    if kind.endswith("S"):
        items = value if isinstance(value, list | tuple) else [value]
        return [as_type(kind[:-1], item, label) for item in items]
    if kind == "STRING":
        if isinstance(value, str):
            return value
    elif isinstance(value, numbers.Real | np.bool_):
        number: Any = value
        if kind == "FLOAT":
            return float(number)
        if kind == "BOOLEAN":
            return bool(number)
        bound = 1 << (_INTEGER_BITS[kind] - 1)
        if -bound <= float(number) <= bound and int(number) == number and int(number) < bound:
            return int(number)
    raise MalformedError(f"{label} holds {shorten(value)}, where Fluid has the type {kind}")
