"""`.pdparams` and `.pdopt`: pickled dicts of arrays.

They are read without `pickle.load`. The opcodes that build plain data are followed here, and the
few globals on the allow-list stand for constructors of our own, so a file can neither run code
nor hand NumPy a forged dtype.
"""

from __future__ import annotations

import math
import pickle
import pickletools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentTypeError, CheckpointError
from lodflow_fluid.formats.programs import MAX_DIMENSIONS, MAX_ITEMS, MAX_NESTING
from lodflow_fluid.formats.schema import MalformedError

NAME_TABLE = "StructuredToParameterName@@"

_MAX_OPCODES = 4 * MAX_ITEMS
_PLAIN = (str, bytes, int, float, type(None))
_LITERAL = re.compile(r"(SHORT_)?(BIN)?(INT|LONG|FLOAT|STRING|UNICODE|BYTES|BYTEARRAY)\d?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_ALLOWED = {
    **{
        f"numpy.{core}.{module}.{name}": name
        for core in ("core", "_core")
        for module, name in (
            ("multiarray", "_reconstruct"),
            ("multiarray", "scalar"),
            ("numeric", "_frombuffer"),
        )
    },
    "numpy.ndarray": "_reconstruct",
    "numpy.dtype": "dtype",
    "_codecs.encode": "encode",
    "__builtin__.bytes": "bytes",
    "collections.OrderedDict": "dict",
}


@dataclass
class _Global:
    name: str


@dataclass
class _Built:
    """An array or a dtype, which a pickle first makes and then fills."""

    value: Any = None


class _Machine:
    """The stack machine of a pickle, cut down to data."""

    def __init__(self, size: int) -> None:
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        # A pickle can refer to one string many times, so the bytes copied are limited.
        self._bytes_left = 2 * size + 4096

    def _spend(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise MalformedError("it expands to more data than it holds")

    def _bytes(self, data: Any) -> bytes | bytearray:
        if isinstance(data, str):  # Python 2's bytes, and how Python 3 wraps bytes for it
            self._spend(len(data))
            return data.encode("latin-1")
        if not isinstance(data, bytes | bytearray):
            raise MalformedError("an array's elements are not numbers")
        return data

    def _array(self, data: Any, dtype: _Built, shape: Any, order: Any) -> np.ndarray:
        data, element = self._bytes(data), dtype.value
        if not isinstance(element, np.dtype) or len(shape) > MAX_DIMENSIONS:
            raise MalformedError("an array has no element type, or too many dimensions")
        if not all(type(size) is int and 0 <= size < 1 << 48 for size in shape):
            raise MalformedError("an array's shape is impossible")
        if math.prod(shape) * element.itemsize != len(data):
            raise MalformedError(f"an array of {element}{list(shape)} has {len(data):,} bytes")
        self._spend(len(data))
        array = np.frombuffer(data, np.uint8 if element.kind == "b" else element)
        return array.reshape(shape, order=order).astype(element.newbyteorder("="), order="C")

    def _global(self, module: Any, name: Any) -> _Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise MalformedError("it is garbled")
        if f"{module}.{name}" not in _ALLOWED:
            raise MalformedError(
                f"it refers to {shorten(f'{module}.{name}')}, and only arrays and plain data are "
                "allowed"
            )
        return _Global(_ALLOWED[f"{module}.{name}"])

    def _call(self, function: _Global, arguments: tuple[Any, ...]) -> Any:
        match function.name, arguments:
            case "_reconstruct", _:
                return _Built()
            case "dtype", (str(code), *_):
                if not re.fullmatch("b1|[iu][1248]|f[248]", code):
                    raise MalformedError(f"it holds an array of the type {shorten(code)}")
                return _Built(np.dtype(code))
            case "encode", (str(text), "latin1"):
                return self._bytes(text)
            case "bytes", ():
                return b""
            case "dict", ():
                return {}
            case "scalar", (dtype, data):
                return self._array(data, dtype, (), "C").item()
            case "_frombuffer", (data, dtype, shape, "C" | "F" as order):
                return _Built(self._array(data, dtype, shape, order))
        raise MalformedError("it is garbled")

    def _fill(self, target: _Built, state: tuple[Any, ...]) -> None:
        if isinstance(target.value, np.dtype):
            target.value = target.value.newbyteorder(">" if state[1] == ">" else "<")
        else:
            _, shape, dtype, fortran, data = state
            target.value = self._array(data, dtype, shape, "F" if fortran is True else "C")

    def _since_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer.pop()
        return items

    def _last(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    @staticmethod
    def _paired(items: list[Any]) -> dict[Any, Any]:
        if not all(isinstance(key, str | int) for key in items[::2]):
            raise MalformedError("a dict has a key that is not a name")
        return dict(zip(items[::2], items[1::2], strict=True))

    def _made(self, name: str, argument: Any) -> Any:
        """The value that an opcode pushes."""
        match name:
            case "EMPTY_DICT" | "DICT":
                return self._paired(self._since_mark() if name == "DICT" else [])
            case "EMPTY_LIST" | "LIST":
                return self._since_mark() if name == "LIST" else []
            case "TUPLE":
                return tuple(self._since_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._last(int(name[-1])))
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "GLOBAL":
                return self._global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._global(*self._last(2))
            case "REDUCE":
                return self._call(*self._last(2))
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if _LITERAL.fullmatch(name):
            return argument
        raise MalformedError(f"it uses pickle's {name}, and only arrays and plain data are allowed")

    def step(self, name: str, argument: Any) -> None:
        match name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                self._outer.append(self._stack)
                self._stack = []
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if name == "MEMOIZE" else argument] = self._stack[-1]
            case "SETITEM" | "SETITEMS":
                items = self._last(2) if name == "SETITEM" else self._since_mark()
                self._stack[-1].update(self._paired(items))
            case "APPEND" | "APPENDS":
                items = self._last(1) if name == "APPEND" else self._since_mark()
                list.extend(self._stack[-1], items)
            case "BUILD":
                state = self._stack.pop()
                self._fill(self._stack[-1], state)
            case _:
                value = self._made(name, argument)
                self._stack.append(value)

    def result(self) -> Any:
        (value,) = self._stack
        return value


def _rebuilt(value: Any, leaf: Callable[[Any], Any], most_items: int = MAX_ITEMS) -> Any:
    """Copy nested dicts, lists and tuples, with `leaf` applied to all else."""
    count = 0

    def copy(item: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if depth > MAX_NESTING or count > most_items:
            raise MalformedError(
                f"it exceeds the limit of {MAX_NESTING} levels or {most_items:,} items"
            )
        if isinstance(item, Mapping):
            return {leaf(key): copy(each, depth + 1) for key, each in item.items()}
        if isinstance(item, list | tuple):
            items = [copy(each, depth + 1) for each in item]
            return items if isinstance(item, list) else tuple(items)
        return leaf(item)

    return copy(value, 0)


def _finished(value: Any) -> Any:
    if isinstance(value, _Built) and isinstance(value.value, np.ndarray):
        return value.value
    if isinstance(value, _PLAIN):
        return value
    raise MalformedError("it holds something other than arrays and plain data")


def _unpickle(data: bytes) -> dict[str, Any]:
    machine = _Machine(len(data))
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count > _MAX_OPCODES:
                raise MalformedError(f"it has more than the limit of {_MAX_OPCODES:,} opcodes")
            machine.step(opcode.name, argument)
        state = _rebuilt(machine.result(), _finished, min(MAX_ITEMS, 16 * len(data)))
    except (ValueError, TypeError, LookupError, AttributeError, DeprecationWarning):
        raise MalformedError("its pickle breaks off or is garbled") from None
    if not isinstance(state, dict) or not all(isinstance(key, str) for key in state):
        raise MalformedError("it holds no dict from names to arrays")
    return state


def parse_state(data: bytes, source: object) -> dict[str, Any]:
    try:
        return _unpickle(data)
    except MalformedError as error:
        raise CheckpointError(
            f"{source} is truncated, damaged or not a Fluid state dict: {error}.",
            fix="copy it again, or write it with fluid.save or fluid.save_dygraph.",
        ) from None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not np.ndarray:
            return NotImplemented
        # NumPy 2's own recipe names numpy._core, which the NumPy beside Fluid cannot import.
        return np.ndarray, ((0,), "b"), (1, value.shape, value.dtype, False, value.tobytes())


def _storable(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        if value.nbytes >= 1 << 31:
            raise MalformedError("it holds an array of 2 GiB or more")
        return np.asarray(value)
    if type(value) in (*_PLAIN, bool):
        return value
    kind = f"{value.dtype} array" if isinstance(value, np.ndarray) else type(value).__name__
    raise MalformedError(f"it holds a {kind}")


def write_state(stream: IO[bytes], state: Mapping[str, Any]) -> None:
    try:
        plain = _rebuilt(state, _storable)
    except MalformedError as error:
        raise ArgumentTypeError(
            f"The state cannot be saved in Fluid's format: {error}.",
            fix="keep to variables, numeric arrays, numbers, strings, and lists or dicts of them.",
        ) from None
    pickler = _Pickler(stream, protocol=2)
    pickler.fast = True  # the memo would keep two more copies of every array
    pickler.dump(plain)
