"""`Past`: one step's view of a key/value cache.

To `lodflow.compile` it is a dataclass of tensors, so the storage is an input like any other, and
one trace serves all steps and caches. A trace works on a copy, which only notes the new rows in
`stored`. After a call has succeeded, `compile` repeats that assignment on the caller's own `Past`,
which hands the rows to its cache.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

from lodflow_core.base import context, whole_number
from lodflow_core.errors import (
    ArgumentTypeError,
    IndexRangeError,
    LoDError,
    ShapeError,
    TraceError,
    api,
    plural,
)
from lodflow_core.host import check_same_lod, index_maps, merge_lods, require
from lodflow_core.ir import AnyLoD
from lodflow_core.primitives import (
    require_float,
    require_rank,
    require_same_dtype,
    sequence_input,
)
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import leaf

# The storage is cut into pages. A page holds this many keys of layer 0, their values, as many keys
# of layer 1, and so on. So it grows at its end, and one slot number serves all layers.
PAGE = 16

NewRows: TypeAlias = dict[int, tuple[Tensor, Tensor]]  # a key and a value for each layer


def starts_of(layer: int) -> tuple[int, int]:
    """How far a layer's key and value are from their slot, in rows of the storage."""
    return 2 * layer * PAGE, (2 * layer + 1) * PAGE


def keys_and_values(op_name: str, key: Any, value: Any, level: int) -> tuple[Tensor, Tensor, Any]:
    """Both as checked tensors, and the one-level LoD of their sequences at `level`."""
    key, key_level = sequence_input(op_name, require_float(op_name, key), level, "the key")
    value = require_float(op_name, value, "the value")
    require_rank(op_name, "the key", key, "rows", "width")
    require_rank(op_name, "the value", value, "rows", "width")
    require_same_dtype(op_name, key, value)
    merge_lods(f"{op_name} (key and value)", key.lod, value.lod)
    require(
        key.shape[0] == value.shape[0],
        lambda: ShapeError(
            f"{op_name}: the key {key.shape} and value {value.shape} do not fit.",
            fix="give the key and the value the same rows.",
        ),
    )
    return key, value, index_maps.segments(key.lod, key_level)


class Step(Protocol):
    """What a `Past` needs of its cache. Both raise if the cache has moved on."""

    def storage(self) -> Tensor: ...

    def write(self, rows: NewRows) -> None: ...


@dataclasses.dataclass
class _Fields:
    """What `lodflow.compile` sees of a `Past`, in which two of these are properties."""

    layers: int
    storage: Tensor
    slots: Tensor  # of the earlier rows, followed by padding
    cached: AnyLoD  # the earlier rows of each sequence
    positions: Tensor
    stored: NewRows | None


class Past:
    """What `KeyValueCache.extend` returns. `past[layer]` is for `ops.attention(..., past=)`.

    `positions`, int64 [new rows], is each new row's position in its sequence, and has their LoD.
    It is valid until the cache's next `extend`, `select` or `clear`.
    """

    __slots__ = ("_step", "_storage", "_stored", "cached", "layers", "positions", "slots")
    __dataclass_fields__ = _Fields.__dataclass_fields__

    def __init__(
        self, step: Step, layers: int, slots: Tensor, cached: AnyLoD, positions: Tensor
    ) -> None:
        self._step = step  # not a field, so a copy lacks it
        self.layers, self.slots, self.cached, self.positions = layers, slots, cached, positions

    @property
    def storage(self) -> Tensor:
        """[rows, width]: the keys and values of all layers."""
        return self._step.storage() if hasattr(self, "_step") else self._storage

    @storage.setter
    def storage(self, storage: Tensor) -> None:
        self._storage = storage

    @property
    def stored(self) -> NewRows | None:
        """The new rows that the cache has not been given yet."""
        return None if hasattr(self, "_step") else self._stored

    @stored.setter
    def stored(self, rows: NewRows) -> None:
        if hasattr(self, "_step"):
            self._step.write(rows)
        else:
            self._stored = rows

    def __len__(self) -> int:
        return self.layers

    def __iter__(self) -> Iterator[LayerPast]:
        return (LayerPast(self, layer) for layer in range(self.layers))

    @api
    def __getitem__(self, layer: int) -> LayerPast:
        if not -self.layers <= whole_number("past", "the layer", layer, None) < self.layers:
            raise IndexRangeError(
                f"past: there is no layer {layer} in a cache of {plural(self.layers, 'layer')}.",
                fix="make the KeyValueCache with as many layers as the model has.",
            )
        return LayerPast(self, int(layer) % self.layers)

    def __repr__(self) -> str:
        return f"<Past of {plural(self.layers, 'layer')}, with {self.positions.shape[0]} new rows>"


@dataclasses.dataclass(frozen=True, eq=False)
class LayerPast:
    """One layer's part of a `Past`."""

    past: Past
    layer: int

    @property
    def positions(self) -> Tensor:
        """int64 [new rows]: each new row's position in its sequence."""
        return self.past.positions

    @api
    def store(self, key: Any, value: Any, *, level: int = -1) -> None:
        """Store the step's new rows, both [new rows, width], without attending to them."""
        self.keep(*self.new_rows("store", key, value, level)[:2])

    def cached_rows(self) -> tuple[Tensor, Tensor, AnyLoD, int, int]:
        """The storage, the slots and the LoD of the earlier rows, and `starts_of` this layer."""
        return self.past.storage, self.past.slots, self.past.cached, *starts_of(self.layer)

    def require_no_new_rows(self, op_name: str) -> None:
        """Require the step to be one that only reads."""
        rows = self.positions.shape[0]
        require(
            rows == 0,
            lambda: LoDError(
                f"{op_name}: the key and value are None, but the cache expects "
                f"{plural(rows, 'new row')}.",
                fix="pass them, or read with the past of cache.extend([0, ...]).",
            ),
        )

    def new_rows(
        self, op_name: str, key: Any, value: Any, level: int
    ) -> tuple[Tensor, Tensor, AnyLoD]:
        """`keys_and_values`, which must also be those that the cache expects."""
        key, value, lod = keys_and_values(op_name, key, value, level)
        storage = self.past.storage
        require_same_dtype(f"{op_name} (key and cache)", key, storage)
        require(
            (key.shape[1] == storage.shape[1]) & (value.shape[1] == storage.shape[1]),
            lambda: ShapeError(
                f"{op_name}: the key and value have the widths {key.shape[1]} and "
                f"{value.shape[1]}, but the cache has {storage.shape[1]}.",
                fix="make the KeyValueCache with the width kv_heads * head width.",
            ),
        )
        check_same_lod(f"{op_name} (key and cache.extend's lengths)", lod, self.positions.lod)
        return key, value, lod

    def keep(self, key: Tensor, value: Tensor) -> None:
        """Store rows that `new_rows` has checked."""
        earlier = self.past.stored or {}
        if self.layer in earlier:
            raise TraceError(
                f"Layer {self.layer} of the cache is stored twice in one step.",
                fix="give each attention layer a past[layer] of its own.",
            )
        if context.builder is not None:
            key, value = leaf(key), leaf(value)
        self.past.stored = {**earlier, self.layer: (key, value)}


def require_layer_past(op_name: str, past: object) -> LayerPast:
    """Check the argument `past`."""
    if not isinstance(past, LayerPast):
        raise ArgumentTypeError(
            f"{op_name}: past is a {type(past).__name__}, not one layer's part of a cache.",
            fix="pass past[layer]."
            if isinstance(past, Past)
            else "get `past = cache.extend(lengths)` from an nn.KeyValueCache; pass past[layer].",
        )
    return past
