"""Eager ops. Each runs as a region of one op, so it is compiled per bucket and not per batch."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lodflow_core.backend import Backend, LoD, Region
from lodflow_core.compiler import (
    Block,
    Op,
    Residuals,
    Scalar,
    Symbol,
    SymbolicLoD,
    Tensor,
    Variable,
)
from lodflow_jax.arrays import DeviceArray
from lodflow_jax.buckets import bucket
from lodflow_jax.padding import Array
from lodflow_jax.regions import RegionProgram

if TYPE_CHECKING:
    from lodflow_jax.device import XlaDevice

# Each executable holds memory mappings, of which a process gets only so many.
_MAX_PROGRAMS = 1024
_MOST_JOINED_AT_ONCE = 3


def _row_counts(op: Op) -> list[int]:
    """The sizes to bucket: those that stand only at axis 0, and not in a variable's shape."""
    tensors = [x for x in (*op.inputs, *op.outputs) if isinstance(x, Tensor)]
    fixed = {size for x in tensors for size in x.shape[0 if isinstance(x, Variable) else 1 :]}
    leading = dict.fromkeys(x.shape[0] for x in tensors if x.shape)
    return [size for size in leading if size > 1 and size not in fixed]


def _form(value: Any, rows: list[int]) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, tuple(
            ~rows.index(size) if size in rows else size for size in value.shape
        )
    return type(value)


def _symbolic(value: Any, sizes: dict[int, Scalar]) -> Any:
    if isinstance(value, Tensor):
        return Tensor.spec(value.dtype, tuple(sizes.get(size, size) for size in value.shape))
    if isinstance(value, int | float | np.number):
        return Scalar(float if isinstance(value, float | np.floating) else int)
    if isinstance(value, LoD):
        return SymbolicLoD(None)
    return None if value is None else Residuals() if isinstance(value, Residuals) else Symbol()


def _placed(out: Array, part: Array, start: Array) -> Array:
    return out.at[start + np.arange(len(part))].set(part, mode="drop")


class EagerOps:
    def __init__(self) -> None:
        self._programs: OrderedDict[Hashable, RegionProgram] = OrderedDict()
        self._placers: dict[Hashable, Any] = {}

    def _joined(self, device: XlaDevice, like: Tensor, parts: Sequence[DeviceArray]) -> DeviceArray:
        """Write the parts one by one, or each number of them, as of a scan's steps, is compiled."""
        tail, start = like.shape[1:], 0
        out: Any = np.zeros((bucket(like.shape[0]), *tail), like.dtype)
        for part in parts:
            # The next part overwrites this one's padding.
            is_on_host = isinstance(part.buffer, np.ndarray)
            rows = bucket(part.shape[0]) if is_on_host else len(part.buffer)
            inputs = out, device.buffer(part, (rows, *tail)), np.int64(start)
            key = like.dtype, out.shape, inputs[1].shape
            if key not in self._placers:
                reason = f"rows of {inputs[1].shape} are to be placed in {out.shape}"
                self._placers[key] = device.compile(_placed, inputs, "concat", reason)
            out, start = self._placers[key](*inputs), start + part.shape[0]
        device.note_launch([out])
        return DeviceArray(out, like.shape)

    def run(self, backend: Backend, op: Op, arguments: Sequence[Any]) -> Sequence[Any]:
        is_many = op.definition.name == "concat" and len(arguments) > _MOST_JOINED_AT_ONCE
        if is_many and op.attrs["axis"] == 0:
            return [self._joined(cast("XlaDevice", backend.device), op.outputs[0], arguments)]
        rows = _row_counts(op)
        forms = tuple(_form(value, rows) for value in (*op.inputs, *op.outputs))
        key = (backend, op.definition, tuple(op.attrs.items()), forms)
        program = self._programs.pop(key, None)
        if program is None:
            sizes = {size: Scalar() for size in rows}
            inputs, outputs = ([_symbolic(x, sizes) for x in xs] for xs in (op.inputs, op.outputs))
            params = [*sizes.values(), *(x for x in inputs if x is not None)]
            block = Block(params, [Op(op.definition, inputs, op.attrs, outputs, None)], outputs)
            program = RegionProgram(backend, Region(block))
        self._programs[key] = program  # now the most recently used
        if len(self._programs) > _MAX_PROGRAMS:
            self._programs.popitem(last=False)
        given = (data for x, data in zip(op.inputs, arguments, strict=True) if x is not None)
        results, error = program(*rows, *given)()
        if error is not None:
            raise error
        return results
