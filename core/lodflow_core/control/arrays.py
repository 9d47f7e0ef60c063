"""TensorArray: a list of tensors that loops can carry.

While a program runs, an array is a persistent map from indices to (data, LoD) pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lodflow_core.base.thread_state import context
from lodflow_core.control.carried import snapshot_or_detach
from lodflow_core.control.persistent_map import PersistentMap
from lodflow_core.errors import (
    ArgumentTypeError,
    IndexRangeError,
    ShapeError,
    TraceError,
    api,
    plural,
)
from lodflow_core.host.sizes import size_op
from lodflow_core.ir.graph import Op
from lodflow_core.ir.registry import OpDef, runtime
from lodflow_core.ir.values import Dim, Scalar, Value, symbolic_misuse
from lodflow_core.lod import LoD
from lodflow_core.plugins.kernels import Backend, Device
from lodflow_core.primitives.creation import filled
from lodflow_core.primitives.elementwise import add
from lodflow_core.primitives.inputs import as_size, as_tensor, require_shape
from lodflow_core.primitives.shapes import concat_steps, narrow, reshaped, unsqueeze
from lodflow_core.tensor import SizeLike, Tensor, TensorLike
from lodflow_core.tracing import abstract

_ITEM = "An item of a TensorArray"


class TensorArray(Value):
    """An immutable list of tensors of one type and rank, for loops to collect and read back.

    Items may differ in size and LoD. `write` and `append` return a new array, in constant
    time, and leave this one as it was.
    """

    __slots__ = ("_items", "item")

    @api
    def __init__(self, tensors: Iterable[Any] = ()) -> None:
        super().__init__()
        self.item: Tensor | None = None  # the items' abstract value, if there are any
        self._items = PersistentMap()  # unless the array is symbolic
        if not isinstance(tensors, Iterable) or isinstance(tensors, Tensor | np.ndarray):
            raise ArgumentTypeError(
                f"TensorArray: the argument is a {type(tensors).__name__}, not a list of tensors.",
                fix="write TensorArray([x]); an array needs no size in advance.",
            )
        for tensor in tensors:
            self._put(self._items.length, as_tensor("TensorArray", tensor))

    def _put(self, index: int, tensor: Tensor) -> None:
        self.item = _covering(self.item, tensor)
        self._items = self._items.put(index, snapshot_or_detach(tensor))

    @api
    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        if self.block is not None:
            raise symbolic_misuse(self)
        return None, {"_items": dict(self._items.items())}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        TensorArray.__init__(self)
        for index, tensor in state[1]["_items"].items():
            self._put(index, tensor)

    @staticmethod
    def of_items(items: dict[int, Tensor]) -> TensorArray:
        """An array with the given tensor at each index."""
        array = TensorArray()
        for index, tensor in items.items():
            array._put(index, tensor)
        return array

    @property
    def dtype(self) -> Any:
        """The items' element type; None while there are none."""
        return None if self.item is None else self.item.dtype

    def clone(self, rename: Callable[[Any], Any]) -> TensorArray:
        """An unbound array with the same item type."""
        return _unbound(self.item)

    def widened(self, subject: str, other: TensorArray) -> TensorArray:
        """An abstract array that covers the items of both; `self` if it does already."""
        item = self.item if other.item is None else _covering(self.item, other.item)
        return self if item is self.item else _unbound(item)

    def no_gradient(self) -> TensorArray:
        """A zero gradient for this array, which is an empty array."""
        return _emit(_new_op, (), _unbound(None))

    def add_gradient(self, other: TensorArray) -> TensorArray:
        """The itemwise sum of two gradients of one array."""
        return _emit(_add_op, (self, other), _unbound(None))

    def traced(self) -> TensorArray:
        """This array as a value of the program being traced."""
        assert context.builder is not None
        memo, key = context.builder._memo, ("array", self, context.grad_enabled)
        if key not in memo:  # or each use would write all the items again
            array = _emit(_new_op, (), _unbound(None))
            for index, tensor in self._items.items():
                array = array.write(index, tensor)
            memo[key] = array
        return memo[key]

    def _is_symbolic(self, *others: Any) -> bool:
        return self.block is not None or any(isinstance(other, Scalar) for other in others)

    @property
    def length(self) -> Dim:
        """One more than the greatest index written."""
        return _emit(_length_op, (self,), Scalar()) if self._is_symbolic() else self._items.length

    @api
    def __len__(self) -> int:
        return int(self.length)

    @api
    def write(self, index: Any, tensor: Any) -> TensorArray:
        """A new array with `tensor` at `index`, which may lie beyond the end."""
        index, tensor = as_size("TensorArray.write", "the index", index), as_tensor("write", tensor)
        if self._is_symbolic(index):
            output = _unbound(_covering(self.item, tensor))
            return _emit(_write_op, (self, index, tensor, tensor.lod), output)
        array = _unbound(self.item)
        array._items = self._items
        array._put(index, tensor)
        return array

    @api
    def append(self, tensor: TensorLike) -> TensorArray:
        """A new array with `tensor` after the last item."""
        return self.write(self.length, tensor)

    @api
    def read(self, index: SizeLike) -> Tensor:
        """The item at `index`. A negative index counts from the end."""
        index = _resolve_array_index(
            as_size("TensorArray.read", "the index", index, None), self.length
        )
        if not self._is_symbolic(index):
            return snapshot_or_detach(_written(self._items, index))
        return _emit_tensor(_read_op, (self, index), self._known_item())

    __getitem__ = read

    @api
    def __iter__(self) -> Any:
        return (self.read(index) for index in range(len(self)))

    def _known_item(self) -> Tensor:
        if self.item is None:
            raise TraceError(
                "This TensorArray is read before anything has been written to it.",
                fix="write its first item before the loop, and use the array that write returns.",
            )
        return self.item

    @api
    def concat(self) -> Tensor:
        """The items joined along axis 0, as by `ops.concat`."""
        if not self._is_symbolic():
            return concat_steps(_in_order(self._items))
        item = self._known_item()
        if item.ndim == 0:
            raise ShapeError("TensorArray.concat: the items are scalars.", fix="use .stack().")
        sizes = [None, *(None if isinstance(size, Scalar) else size for size in item.shape[1:])]
        joined = abstract.abstract_tensor(item.dtype, sizes, abstract.depth_of(item.lod))
        return _emit_tensor(_join_op, (self,), joined, stacks=False)

    @api
    def stack(self) -> Tensor:
        """The items, all of one shape, joined along a new axis 0."""
        if not self._is_symbolic():
            return _stacked(_in_order(self._items))
        item = self._known_item()
        sizes = [None, *(None if isinstance(size, Scalar) else size for size in item.shape)]
        return _emit_tensor(
            _join_op, (self,), abstract.abstract_tensor(item.dtype, sizes, 0), stacks=True
        )

    def __repr__(self) -> str:
        size = "<traced>" if self._is_symbolic() else plural(self._items.length, "item")
        return f"TensorArray({size}, dtype={self.dtype})"


def _unbound(item: Tensor | None) -> TensorArray:
    array = TensorArray()
    array.item = item
    return array


def _covering(item: Tensor | None, tensor: Tensor) -> Tensor:
    """An abstract value that covers `item` and `tensor`, and refers to no block's symbols."""
    if item is not None:
        return abstract.join(_ITEM, item, tensor)
    sizes = [None if isinstance(size, Scalar) else size for size in tensor.shape]
    return abstract.abstract_tensor(tensor.dtype, sizes, abstract.depth_of(tensor.lod))


def _emit(definition: OpDef, inputs: Sequence[Any], *outputs: Any, **attrs: Any) -> Any:
    builder = context.builder
    if builder is None:
        raise symbolic_misuse(next(x for x in inputs if getattr(x, "block", None)))
    builder.append(definition, [builder.lift(value) for value in inputs], attrs, outputs)
    return outputs[-1]


def _emit_tensor(definition: OpDef, inputs: Sequence[Any], item: Tensor, **attrs: Any) -> Tensor:
    return _emit(definition, inputs, *abstract.instantiate([item])[1], item=item, **attrs)


@size_op("resolve_array_index")
def _resolve_array_index(index: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexRangeError(
            f"TensorArray: index {index} is out of range for {plural(length, 'item')}.",
            fix="write an item before reading it, and use the array that write returns.",
        )
    return index % length


def _written(items: PersistentMap, index: int) -> Any:
    if (item := items.get(index)) is None:
        raise IndexRangeError(
            f"TensorArray: nothing was written at index {index}.",
            fix="write an item before reading it, and use the array that write returns.",
        )
    return item


def _in_order(items: PersistentMap) -> list[Any]:
    return [_written(items, index) for index in range(max(items.length, 1))]


def _stacked(items: Sequence[Tensor]) -> Tensor:
    for x in items:
        fix = "pad them, or join them with .concat()."
        require_shape("TensorArray.stack", "an item", x, items[0].shape, fix)
    return concat_steps([unsqueeze(x, 0) for x in items])


def _array_op(name: str, **options: Any) -> Callable[[Callable[..., Any]], OpDef]:
    """Define an op from `function(device, *inputs, **attrs)`."""

    def decorate(function: Callable[..., Any]) -> OpDef:
        def runner(op: Op, backend: Backend) -> Callable[..., Any]:
            return lambda *inputs: function(backend.device, *inputs, **op.attrs)

        return runtime(name, runner, aliases=True, **options)

    return decorate


def _write_vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    _, index, tensor, _ = op.inputs
    inputs = (cotangents[0], index, *tensor.shape)
    return [
        _emit(_drop_op, (cotangents[0], index), _unbound(None)),
        None,
        _emit(
            _read_or_zeros_op, inputs, Tensor.spec(tensor.dtype, tensor.shape), dtype=tensor.dtype
        ),
    ]


def _read_vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    return [
        _emit(
            _write_op,
            (op.inputs[0].no_gradient(), op.inputs[1], cotangents[-1], None),
            _unbound(None),
        )
    ]


def _join_vjp(op: Op, cotangents: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    return [
        _emit(_split_op, (cotangents[-1], op.inputs[0]), _unbound(None), stacks=op.attrs["stacks"])
    ]


_new_op = _array_op("array_new")(lambda device: PersistentMap())
_length_op = _array_op("array_length")(lambda device, items: items.length)


@_array_op("array_write", vjp=_write_vjp)
def _write_op(device: Device, items: PersistentMap, index: int, data: Any, lod: LoD | None) -> Any:
    return items.put(index, (data, lod))


@_array_op("array_read", vjp=_read_vjp, many=True)
def _read_op(device: Device, items: PersistentMap, index: int, *, item: Tensor) -> Any:
    return abstract.flatten_raw(item, *_written(items, index))


@_array_op("array_join", vjp=_join_vjp, many=True)
def _join_op(device: Device, items: PersistentMap, *, item: Tensor, stacks: bool) -> Any:
    tensors = [Tensor.wrap(data, lod, device) for data, lod in _in_order(items)]
    joined = _stacked(tensors) if stacks else concat_steps(tensors)
    return abstract.flatten_raw(item, joined.storage, joined.lod)


# The gradient of an array is an array whose missing items are zeros.


@_array_op("array_drop")
def _drop_op(device: Device, items: PersistentMap, index: int) -> Any:
    return items.put(index, None)


@_array_op("array_read_or_zeros")
def _read_or_zeros_op(
    device: Device, items: PersistentMap, index: int, *shape: int, dtype: np.dtype
) -> Any:
    found = items.get(index)
    return filled(shape, 0, dtype).data_on(device) if found is None else found[0]


@_array_op("array_split")
def _split_op(device: Device, joined: Any, like: PersistentMap, *, stacks: bool) -> Any:
    whole, start, items = Tensor.wrap(joined, None, device), 0, []
    for data, _ in _in_order(like):
        size = 1 if stacks else data.shape[0]
        items.append((reshaped(narrow(whole, start, size, axis=0), data.shape).storage, None))
        start += size
    return PersistentMap.of(enumerate(items))


@_array_op("array_add")
def _add_op(device: Device, first: PersistentMap, second: PersistentMap) -> Any:
    def total(*entries: Any) -> Any:
        return add(*(Tensor.wrap(data, None, device) for data, _ in entries)).storage, None

    return first.merged(second, total)
