"""A program as JSON and arrays.

Numbers, strings, truth values and null stand for themselves. All else is a list that starts with
a tag. Each block numbers its values from 0, in the order in which they are defined.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from lodflow._compile.guards.conditions import is_same
from lodflow._programs.contents import (
    MAX_NESTING,
    MAX_TEXT_BYTES,
    Contents,
    Slot,
    is_named_tuple,
)
from lodflow_core import dtypes
from lodflow_core.control import TensorArray
from lodflow_core.debug import CHECK
from lodflow_core.errors import (
    STORED_ERRORS,
    ArgumentTypeError,
    CheckpointError,
    LodflowError,
    Site,
)
from lodflow_core.ir import OPS, RECORDS, Block, Op, Residuals, Scalar, Symbol, SymbolicLoD, Value
from lodflow_core.lod import LoD
from lodflow_core.primitives import random_state
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import abstract

Numbers = dict[Value, int]


class _Unstorable(Exception):
    """Holds a description of what is not plain data."""


def _site(site: Site | None) -> Any:
    """Without the folder, which is the saver's own business."""
    return site and [os.path.basename(site.filename), site.line]


def _spec(known: Tensor) -> list[Any]:
    sizes = [None if isinstance(size, Scalar) else int(size) for size in known.shape]
    return [known.dtype.name, sizes, abstract.depth_of(known.lod)]


def _too_deep() -> CheckpointError:
    return CheckpointError(
        f"save_program: loops, branches or lists nest deeper than the limit of {MAX_NESTING}.",
        fix="flatten the innermost ones.",
    )


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._array_names: dict[int, tuple[str, np.ndarray]] = {}  # the array keeps its id taken
        self._open_blocks = 0
        self._records = {record.kind: record for record in RECORDS.values()}

    def _array(self, array: np.ndarray) -> str:
        if not dtypes.is_supported(array.dtype):
            raise _Unstorable(f"an array of {array.dtype}")
        fresh = f"constant/{len(self._array_names)}", array
        name, _ = self._array_names.setdefault(id(array), fresh)
        self.arrays[name] = array
        return name

    def item(self, item: Any, numbers: Numbers, depth: int = 0) -> Any:
        def each(items: Iterable[Any]) -> list[Any]:
            return [self.item(inner, numbers, depth + 1) for inner in items]

        if depth > MAX_NESTING:
            raise _too_deep()
        if isinstance(item, np.generic) and dtypes.is_supported(item.dtype):
            return ["number", item.dtype.name, *each([item.item()])]
        if isinstance(item, float) and not math.isfinite(item):
            return ["float", str(item)]
        if item is None or isinstance(item, int | float | str):
            return item
        if isinstance(item, Value):
            if item in numbers:
                return ["%", numbers[item]]
            if isinstance(item, Tensor) and item.block is None and item.storage is None:
                return ["prototype", *_spec(item)]
        elif isinstance(item, Block):
            return ["block", self.block(item)]
        elif isinstance(item, Slot):
            return ["slot", item.index]
        elif isinstance(item, Site):
            return ["site", _site(item)]
        elif isinstance(item, np.ndarray):
            return ["array", self._array(item)]
        elif isinstance(item, LoD):
            return ["lod", *map(self._array, item.offsets)]
        elif isinstance(item, np.dtype):
            return ["dtype", item.name]
        elif isinstance(item, type) and issubclass(item, LodflowError):
            names = {kind: name for name, kind in STORED_ERRORS.items()}
            return ["error", next(names[kind] for kind in item.__mro__ if kind in names)]
        elif (record := self._records.get(type(item))) is not None:
            values = each(getattr(item, name) for name in record.fields.values())
            return ["record", record.name, dict(zip(record.fields, values, strict=True))]
        elif is_named_tuple(item):
            return ["fields", dict(zip(item._fields, each(item), strict=True))]
        elif type(item) in (tuple, list):
            return [type(item).__name__, *each(item)]
        elif type(item) is dict:
            return ["dict", each(item), each(item.values())]
        elif isinstance(item, slice):
            return ["slice", *each((item.start, item.stop, item.step))]
        elif item is Ellipsis:
            return ["..."]
        raise _Unstorable("a Python function" if callable(item) else f"a {type(item).__name__}")

    def _type(self, value: Value, numbers: Numbers) -> list[Any]:
        if isinstance(value, Tensor):
            sizes = [size if isinstance(size, Scalar) else int(size) for size in value.shape]
            shape = [self.item(size, numbers) for size in sizes]
            return ["tensor", value.dtype.name, shape, self.item(value.lod, numbers)]
        if isinstance(value, TensorArray):
            return ["tensors", None if value.item is None else _spec(value.item)]
        if isinstance(value, Scalar):
            return [value.kind.__name__]
        if isinstance(value, SymbolicLoD):
            rows = numbers.get(value.known_rows) if isinstance(value.known_rows, Scalar) else None
            return ["lod", value.depth, None if rows is None else ["%", rows]]
        if type(value) in (Symbol, Residuals):
            return ["host" if type(value) is Symbol else "opaque"]
        raise _Unstorable(f"a {type(value).__name__}")

    def _define(self, values: Iterable[Value], numbers: Numbers) -> list[Any]:
        values = list(values)
        numbers.update({value: len(numbers) + at for at, value in enumerate(values)})
        return [self._type(value, numbers) for value in values]

    def _op(self, op: Op, numbers: Numbers) -> dict[str, Any]:
        defaults = op.definition.defaults  # left out, so that an earlier release can read the op
        try:
            if OPS.get(op.definition.name) is not op.definition:
                raise _Unstorable("a Python function")
            found = {
                "op": op.definition.name,
                "in": [self.item(value, numbers) for value in op.inputs],
                "attrs": {
                    key: self.item(attr, numbers)
                    for key, attr in op.attrs.items()
                    if key not in defaults or not is_same(attr, defaults[key])
                },
                "out": self._define(op.outputs, numbers),
                "at": _site(op.site),
                "no_grad": not op.differentiable,
            }
        except _Unstorable as error:
            raise ArgumentTypeError(
                f"save_program: the op {op.definition.name} holds {error}, and a saved program "
                "holds only data.",
                fix="compute this with lodflow's ops, or outside the saved function.",
                site=op.site,
            ) from None
        return {key: entry for key, entry in found.items() if entry}

    def block(self, block: Block) -> dict[str, Any]:
        self._open_blocks += 1
        if self._open_blocks > MAX_NESTING:
            raise _too_deep()
        numbers: Numbers = {}
        found = {
            "inputs": self._define(block.inputs, numbers),
            "captured": len(block.captured),
            "ops": [self._op(op, numbers) for op in block.ops if op.definition is not CHECK],
            "results": [self.item(value, numbers) for value in block.results],
        }
        self._open_blocks -= 1
        return found


def encode(contents: Contents) -> tuple[dict[str, np.ndarray], str]:
    """The arrays and the text of a file."""
    encoder, state = _Encoder(), []
    for name, variable in contents.variables.items():
        is_random = variable is random_state.STATE  # the loader's own seed applies
        state.append({"name": name, "random": is_random})
        if not is_random:
            encoder.arrays[f"state/{name}"] = variable.numpy()
    try:
        document = {
            "arguments": {key: encoder.item(x, {}) for key, x in contents.arguments.items()},
            "returned": encoder.item(contents.returned, {}),
            "inputs": [
                {"name": each.tensor.name, "type": _spec(each.spec), "at": _site(each.site)}
                for each in contents.inputs
            ],
            "state": state,
            "written": contents.written,
            "block": encoder.block(contents.block),
        }
    except _Unstorable as error:
        raise ArgumentTypeError(
            f"save_program: the function takes or returns {error}, which is not plain data.",
            fix="use tensors, numbers and strings, in tuples, lists, dicts or dataclasses.",
        ) from None
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    if len(text) > MAX_TEXT_BYTES:
        raise CheckpointError(
            f"save_program: the ops take more than the limit of {MAX_TEXT_BYTES >> 20} MiB.",
            fix="write long Python loops with ops.scan or ops.while_loop.",
        )
    return encoder.arrays, text
