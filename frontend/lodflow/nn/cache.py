"""The ragged key/value cache."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np

from lodflow_core import dtypes
from lodflow_core.base import context, override, whole_number
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentError, DTypeError, ShapeError, TraceError, api, plural
from lodflow_core.execution import Runner
from lodflow_core.host import index_maps, spans
from lodflow_core.lod import Index, LoD, frozen
from lodflow_core.plugins import Backend, Device, current_backend
from lodflow_core.primitives import as_shape, as_tensor, pad
from lodflow_core.program import Program
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_ops.attention_ops import put_rows
from lodflow_ops.past import PAGE, NewRows, Past, starts_of

_NAME = "KeyValueCache"
_FIRST_CAPACITY = 128  # each growth makes a backend such as XLA compile the step again


@functools.lru_cache(maxsize=32)
def _writer(backend: Backend, dtype: np.dtype, width: int, count: int) -> Runner:
    """`put_rows` of `count` parts as a plan, which writes in place for a table of any height."""
    with override(builder=None, pending=None), Program() as program:
        table = program.input("table", [None, width], dtype)
        ids = program.input("ids", [None, count], "int64")
        parts = [program.input(f"part {at}", [None, width], dtype) for at in range(count)]
        written = put_rows(table, ids, *parts)
    runner = Runner(program, program.input_names[1:], [], backend, {"table": written})
    runner.plan.may_write_weights = False
    return runner


def _require_eager(action: str) -> None:
    if context.builder is not None:
        raise TraceError(
            f"{_NAME}: {action} inside a compiled function, which would not repeat that.",
            fix="call cache.extend and cache.select outside, and pass `past` as an argument.",
        )


def _flat(method: str, name: str, given: TensorLike, kinds: str) -> np.ndarray:
    array = np.asarray(as_tensor(f"{_NAME}.{method}", given, dense=True))
    if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
        raise ArgumentError(
            f"{_NAME}.{method}: the {name} are {array.dtype}{list(array.shape)}.",
            fix="give a flat list of ints.",
        )
    return array if array.size else array.astype(np.int64)


class _Storage:
    """The pages of a cache, and which of their slots are known to be free."""

    def __init__(self, layers: int, width: int, dtype: np.dtype) -> None:
        self.table = Tensor.wrap(np.zeros((0, width), dtype))
        self._page_rows = 2 * layers * PAGE
        self._free = np.zeros(0, np.int64)

    @property
    def capacity(self) -> int:
        return self.table.shape[0] // self._page_rows * PAGE

    def doubled_to(self, rows: int) -> int:
        """The capacity, doubled until it holds `rows`."""
        start = self.capacity or _FIRST_CAPACITY
        return start << (max(rows - 1, 0) // start).bit_length()

    def _all_slots(self, first_row: int = 0) -> Index:
        pages = np.arange(first_row, self.table.shape[0], self._page_rows)
        return (pages[:, None] + np.arange(PAGE)).reshape(-1)

    def grow(self, capacity: int) -> None:
        before, width = self.table.shape
        rows, _ = as_shape(_NAME, (-(-capacity // PAGE) * self._page_rows, width))
        if rows > before:
            self.table = pad(self.table, 0, rows, axis=0)
            self._free = np.concatenate([self._free, self._all_slots(before)])

    def allocate(self, count: int, used: Index) -> Index:
        """`count` slots that are not among the `used`."""
        if count > len(self._free):  # only now look for the rows that `select` has dropped
            is_free = np.ones(self.capacity, bool)
            is_free[used // self._page_rows * PAGE + used % PAGE] = False
            self._free = self._all_slots()[is_free]
        if count > len(self._free):
            self.grow(self.doubled_to(self.capacity + count - len(self._free)))
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def put(self, ids: Index, parts: list[Tensor]) -> None:
        backend, table = current_backend(), self.table
        writer = _writer(backend, table.dtype, table.shape[1], len(parts))
        arguments = writer.arguments([Tensor.wrap(ids), *parts])
        writer([*arguments, table.shape[0], table.data_on(backend.device)], [self])

    def adopt(self, data: Any, device: Device | None, changed: bool = True) -> None:
        self.table = Tensor.wrap(data, None, device)


class _Step:
    """The rows that one `extend` made room for, and the layers that have yet to store theirs."""

    def __init__(self, storage: _Storage, slots: Index, layers: int) -> None:
        self._storage, self._slots = storage, slots
        self.waiting = set(range(layers) if len(slots) else ())
        self.ended_by = ""

    def storage(self) -> Tensor:
        _require_eager("a past that is not among the arguments is used")
        if self.ended_by:
            raise ArgumentError(
                f"{_NAME}: this past is stale, as cache.{self.ended_by} has been called since.",
                fix="use what the latest cache.extend returned; cache.extend([0, ...]) only reads.",
            )
        return self._storage.table

    def write(self, rows: NewRows) -> None:
        self.storage()
        if not len(self._slots):
            return
        # Until then a layer may store again, so that a step that failed halfway can be repeated.
        if not self.waiting:
            raise ArgumentError(
                f"{_NAME}: layer {min(rows)} is stored again, though this step is complete.",
                fix="call cache.extend for each step, and give each layer its own past[layer].",
            )
        starts = np.array([start for layer in rows for start in starts_of(layer)])
        self._storage.put(self._slots[:, None] + starts, [x for two in rows.values() for x in two])
        self.waiting.difference_update(rows)


class KeyValueCache:
    """The keys and values of a batch of growing sequences, for each of a decoder's `layers`.

    `width` is that of a key and of a value: kv_heads * head width. Rows are written in place and
    never moved, except that the storage doubles when it is full.

    >>> import lodflow as lf
    >>> cache = lf.nn.KeyValueCache(layers=1, width=2)
    >>> for x in (lf.tensor([[[1.0, 0], [0, 1]], [[2, 2]]]), lf.tensor([[], [[4.0, 0]]])):
    ...     past = cache.extend(x.lod.lengths())
    ...     y = lf.ops.attention(0 * x, x, x, causal=True, past=past[0])
    >>> y.tolist(), past.positions.tolist(), cache.lengths.tolist()
    ([[], [[3.0, 1.0]]], [[], [1]], [2, 2])
    """

    @api
    def __init__(self, layers: int, width: int, *, dtype: DTypeLike = "float32") -> None:
        self.layers = whole_number(_NAME, "layers", layers, 1)
        self.width = whole_number(_NAME, "width", width, 1)
        self.dtype = dtypes.as_dtype(dtype)
        if not dtypes.is_float(self.dtype):
            raise DTypeError(f"{_NAME}: the dtype is {self.dtype}.", fix="give a type of floats.")
        self._storage = _Storage(self.layers, self.width, self.dtype)
        self._step: _Step | None = None
        self._lod: LoD | None = None  # None until the number of sequences is set
        self._slots = np.zeros(0, np.int64)  # of each sequence's rows, in order

    @property
    def lengths(self) -> Index:
        """int64 [sequences]: each one's rows, including those of the latest `extend`."""
        return frozen([]) if self._lod is None else self._lod.lengths()

    @property
    def capacity(self) -> int:
        """How many rows fit before the storage grows. A row that sequences share counts once."""
        return self._storage.capacity

    @api
    def reserve(self, rows: int) -> None:
        """Make room for `rows` rows in all, so that the storage need not grow later."""
        _require_eager("reserve is called")
        self._storage.grow(whole_number(f"{_NAME}.reserve", "rows", rows))

    @api
    def extend(self, lengths: TensorLike) -> Past:
        """Begin a step that adds `lengths[i]` rows to sequence i, which every layer must store.

        The first call sets the number of sequences.
        """
        self._require_complete("extend")
        new = LoD.from_lengths([_flat("extend", "lengths", lengths, "iu").tolist()])
        old = self._lod or LoD.from_lengths([[0] * new.count()])
        if new.count() != old.count():
            raise ShapeError(
                f"{_NAME}.extend: there are {new.count()} lengths for a cache of "
                f"{plural(old.count(), 'sequence')}.",
                fix="give one for each; cache.select drops sequences, and cache.clear all of them.",
            )
        slots, taken = self._slots, self._storage.allocate(new.rows, self._slots)
        _, positions = spans(old.lengths(), new.lengths())
        places = np.repeat(old.offsets[0][1:], new.lengths())
        lod = index_maps.derive([old.offsets[0] + new.offsets[0]], new)
        step = _Step(self._storage, taken, self.layers)
        self._move_on("extend", lod, np.insert(slots, places, taken) if new.rows else slots, step)
        padded = np.zeros(self._storage.doubled_to(len(slots)), np.int64)  # rarely a new shape
        padded[: len(slots)] = slots
        return Past(step, self.layers, Tensor.wrap(padded), old, Tensor.wrap(positions, new))

    @api
    def select(self, indices: TensorLike) -> None:
        """Make sequence i what sequence `indices[i]` was; a mask keeps those where it is true.

        No row is copied: repeated sequences share theirs, and dropped rows are used again.
        """
        self._require_complete("select")
        lod, given = self._lod or LoD([0]), _flat("select", "indices", indices, "biu")
        chosen = index_maps.resolve_indices(f"{_NAME}.select", given, lod.count(), "sequence")
        rows, picked = index_maps.picked_sequences(lod, chosen)
        self._move_on("select", self._lod and picked, self._slots[rows])

    @api
    def clear(self) -> None:
        """Forget all sequences and their number. The storage is kept."""
        _require_eager("clear is called")
        self._move_on("clear", None, np.zeros(0, np.int64))

    def _require_complete(self, method: str) -> None:
        _require_eager(f"{method} is called")
        if self._step is not None and self._step.waiting:
            raise ArgumentError(
                f"{_NAME}.{method}: layer {min(self._step.waiting)} of {self.layers} never stored "
                "the rows of the last extend.",
                fix="pass each past[layer] to ops.attention or call its store; after a step that "
                "failed, repeat it with the same past, or call cache.clear().",
            )

    def _move_on(self, method: str, lod: LoD | None, slots: Index, step: Any = None) -> None:
        if self._step is not None:
            self._step.ended_by = method
        self._lod, self._slots, self._step = lod, slots, step

    def __copy__(self) -> KeyValueCache:
        return copy.deepcopy(self)  # two caches on one storage would overwrite each other's rows

    def __repr__(self) -> str:
        return (
            f"<{_NAME} of {plural(self.layers, 'layer')}, width {self.width}: "
            f"{plural(len(self._slots), 'row')} in {plural(len(self.lengths), 'sequence')}>"
        )
