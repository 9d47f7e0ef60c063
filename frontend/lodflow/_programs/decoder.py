"""A program from JSON and arrays. Names in the file only pick from lodflow's own tables."""

from __future__ import annotations

import json
import math
import os
from collections import namedtuple
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lodflow._programs import model_formats, verifier
from lodflow._programs.contents import (
    MAX_AXES,
    MAX_ELEMENTS,
    MAX_NESTING,
    MAX_TEXT_BYTES,
    Contents,
    Slot,
)
from lodflow._programs.verifier import Malformed, expect
from lodflow._tensor_files import PROGRAM
from lodflow_core import dtypes
from lodflow_core.base import override
from lodflow_core.control import TensorArray
from lodflow_core.errors import STORED_ERRORS, CheckpointError, LodflowError, Site, plural
from lodflow_core.ir import OPS, RECORDS, Block, Op, Residuals, Scalar, Symbol, SymbolicLoD, Value
from lodflow_core.lod import MAX_DEPTH, LoD
from lodflow_core.primitives import RangeReport, random_state
from lodflow_core.program import Input
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import BlockBuilder, abstract

_T = TypeVar("_T")
_KINDS = {"bool": bool, "int": int, "float": float}
_MAX_LISTED = 20
# What Python raises when JSON of the wrong form is taken apart.
_WRONG_FORM = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)


def _a(kind: type[_T], item: Any) -> _T:
    expect(type(item) is kind, f"a {type(item).__name__} stands where a {kind.__name__} belongs")
    return item


def _count(item: Any, most: int) -> int:
    expect(0 <= _a(int, item) <= most, f"a count is outside the limits of 0 and {most}")
    return item


def _dtype(name: Any) -> np.dtype:
    expect(_a(str, name).isalnum(), "an element type is unknown")
    return dtypes.as_dtype(name)


def _checked_shape(shape: list[Any]) -> tuple[Any, ...]:
    _count(len(shape), MAX_AXES)
    known = [size for size in shape if size is not None and not isinstance(size, Scalar)]
    _count(math.prod(_count(size, MAX_ELEMENTS) for size in known), MAX_ELEMENTS)
    return tuple(shape)


def _depth(item: Any) -> int | None:
    return None if item is None else _count(item, MAX_DEPTH)


def _spec(dtype: Any, shape: Any, depth: Any) -> Tensor:
    sizes = _checked_shape(_a(list, shape))
    return abstract.abstract_tensor(_dtype(dtype), sizes, _depth(depth))


def _unknown_ops(block: Any, depth: int = 0) -> set[str]:
    expect(depth < MAX_NESTING, f"blocks nest deeper than the limit of {MAX_NESTING}")
    found = {_a(str, op["op"]) for op in block["ops"]} - OPS.keys()
    for op in block["ops"]:
        for attr in op.get("attrs", {}).values():
            if isinstance(attr, list) and attr[0] == "block":
                found |= _unknown_ops(attr[1], depth + 1)
    return found


def _require_known_ops(path: Path, block: Any) -> None:
    if _unknown_ops(block):
        list(model_formats.all_formats())  # importing a format defines the ops that it adds
    if unknown := sorted(_unknown_ops(block)):
        names = ", ".join(repr(name[:60]) for name in unknown[:_MAX_LISTED])
        raise CheckpointError(
            f"{path} uses {plural(len(unknown), 'op')} that this lodflow lacks: {names}"
            f"{' and more' if len(unknown) > _MAX_LISTED else ''}.",
            fix="upgrade lodflow, or import the package that defines them first.",
        )


class _Decoder:
    def __init__(self, path: Path, arrays: Mapping[str, np.ndarray]) -> None:
        self._path, self._arrays = os.path.abspath(path), arrays

    def array(self, name: Any) -> np.ndarray:
        expect(_a(str, name) in self._arrays, f"the array {name[:60]!r} is missing")
        array = self._arrays[name].view()
        expect(dtypes.is_supported(array.dtype), f"an array holds {array.dtype}")
        array.flags.writeable = False
        return array

    def site(self, item: Any) -> Site | None:
        """A place inside the file itself, so that no line of a local file is shown for it."""
        if item is None:
            return None
        name, line = item
        shown = "".join(c if c.isprintable() and c not in "/\\:" else "_" for c in _a(str, name))
        return Site(os.path.join(self._path, shown[:100]), _count(line, 2**31))

    def _record(self, name: str, fields: dict[str, Any]) -> Any:
        is_known = name in RECORDS and list(fields) == list(RECORDS[name].fields)
        expect(is_known, f"the record {name[:60]!r} is unknown")
        _, kind, attributes = RECORDS[name]
        if issubclass(kind, RangeReport):  # str.format would follow attributes that the text names
            expect("{" not in fields["outside"].replace("{limit}", ""), "a message is malformed")
        if issubclass(kind, tuple):
            return tuple.__new__(kind, fields.values())
        record = object.__new__(kind)
        for key, value in fields.items():
            object.__setattr__(record, attributes[key], value)
        return record

    def item(self, item: Any, values: list[Value], depth: int = 0) -> Any:
        def each(items: Any) -> list[Any]:
            return [self.item(inner, values, depth + 1) for inner in items]

        expect(depth <= MAX_NESTING, f"lists nest deeper than the limit of {MAX_NESTING}")
        match item:
            case None | int() | float() | str():
                return item
            case ["%", int(number)]:
                expect(0 <= number < len(values), "a value is used before it is defined")
                return values[number]
            case ["float", "inf" | "-inf" | "nan" as text]:
                return float(text)
            case ["number", dtype, number]:
                return _dtype(dtype).type(*each([number]))
            case ["tuple", *items]:
                return tuple(each(items))
            case ["list", *items]:
                return each(items)
            case ["dict", list(keys), list(items)]:
                return dict(zip(each(keys), each(items), strict=True))
            case ["fields", dict(fields)]:
                return namedtuple("Fields", fields, rename=True)(*each(fields.values()))
            case ["record", str(name), dict(fields)]:
                return self._record(name, dict(zip(fields, each(fields.values()), strict=True)))
            case ["slice", *bounds]:
                return slice(*each(bounds))
            case ["array", name]:
                return self.array(name)
            case ["lod", *names]:
                lod = LoD([self.array(name) for name in names])
                lod.site = None
                return lod
            case ["dtype", name]:
                return _dtype(name)
            case ["error", str(name)]:
                return STORED_ERRORS[name]
            case ["prototype", *parts]:
                return _spec(*parts)
            case ["site", site]:
                return self.site(site)
            case ["slot", int(index)]:
                return Slot(index)
            case ["..."]:
                return ...
        raise Malformed("an item is of no known kind")

    def _define(self, types: Any, values: list[Value], block: Block) -> list[Any]:
        """Make the values first and fill them in then, since their types mention each other."""
        fresh = [_blank(_a(list, each)) for each in _a(list, types)]
        values += fresh
        for value, (_, *parts) in zip(fresh, types, strict=True):
            value.block = block
            if isinstance(value, Tensor):
                sizes = [self.item(size, values) for size in _a(list, parts[1])]
                expect(all(size is not None for size in sizes), "a size is missing")
                value._shape, value._lod = _checked_shape(sizes), self.item(parts[2], values)
                expect(isinstance(value.lod, LoD | SymbolicLoD | None), "a LoD is not a LoD")
            elif isinstance(value, SymbolicLoD) and parts[1] is not None:
                value.known_rows = _a(Scalar, self.item(parts[1], values))
        return fresh

    def _op(self, item: dict[str, Any], values: list[Value], block: Block) -> Op:
        inputs = [self.item(each, values) for each in _a(list, item.get("in", []))]
        attrs = {
            key: self.block(attr[1])
            if isinstance(attr, list) and attr[0] == "block"
            else self.item(attr, [])
            for key, attr in item.get("attrs", {}).items()
        }
        outputs = self._define(item.get("out", []), values, block)
        site = self.site(item.get("at"))
        definition = OPS[item["op"]]
        return Op(
            definition, inputs, definition.defaults | attrs, outputs, site, not item.get("no_grad")
        )

    def block(self, item: Any) -> Block:
        builder, values = BlockBuilder(), list[Value]()
        block = builder.block
        inputs = self._define(item["inputs"], values, block)
        split = len(inputs) - _count(item["captured"], len(inputs))
        block.params, block.captured = inputs[:split], inputs[split:]
        for each in item["ops"]:
            block.ops.append(self._op(each, values, block))
            verifier.check_op(block.ops[-1], builder)
        block.results = [self.item(each, values) for each in _a(list, item["results"])]
        return block

    def variable(self, item: Any) -> Variable:
        if item["random"]:
            return random_state.STATE
        variable = Variable(self.array(f"state/{item['name']}"))
        variable.name = item["name"]
        return variable


def _blank(described: list[Any]) -> Value:
    match described:
        case ["tensor", dtype, _, _]:
            return Tensor.spec(_dtype(dtype), ())
        case ["tensors", item]:
            array = TensorArray()
            array.item = None if item is None else _spec(*item)
            return array
        case ["lod", depth, _]:
            return SymbolicLoD(_depth(depth))
        case ["bool" | "int" | "float" as kind]:
            return Scalar(_KINDS[kind])
        case ["host"]:
            return Symbol()
        case ["opaque"]:
            return Residuals()
    raise Malformed("a value is of no known type")


def _decode(path: Path, arrays: Mapping[str, np.ndarray], text: str) -> Contents:
    expect(len(text) <= MAX_TEXT_BYTES, f"its ops take more than {MAX_TEXT_BYTES >> 20} MiB")
    document = json.loads(text)
    _require_known_ops(path, document["block"])
    decoder = _Decoder(path, arrays)
    contents = Contents(
        {name: decoder.item(nest, []) for name, nest in document["arguments"].items()},
        decoder.item(document["returned"], []),
        [
            Input(_a(str, each["name"]), _spec(*each["type"]), decoder.site(each["at"]))
            for each in document["inputs"]
        ],
        {_a(str, each["name"]): decoder.variable(each) for each in document["state"]},
        [_a(str, name) for name in _a(list, document["written"])],
        decoder.block(document["block"]),
    )
    verifier.check_interface(contents)
    return contents


def decode(path: Path, arrays: Mapping[str, np.ndarray], text: str) -> Contents:
    """The program of the file at `path`, checked op by op. None of its ops is run."""
    try:
        with override(builder=None, grad_enabled=False):
            return _decode(path, arrays, text)
    except CheckpointError:
        raise
    except (Malformed, LodflowError) as error:
        raise PROGRAM.damaged(path, getattr(error, "cause", error)) from None
    except _WRONG_FORM as error:
        raise PROGRAM.damaged(path, f"its ops are malformed ({error!r:.80})") from None
