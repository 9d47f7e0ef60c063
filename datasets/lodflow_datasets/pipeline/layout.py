"""Decide once, not batch by batch, which columns get a LoD."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from lodflow_core.files import warn
from lodflow_datasets.columns import ColumnType
from lodflow_datasets.pipeline.collate import Pad, collate, pad
from lodflow_datasets.pipeline.workers import Failure, deferring_errors, raising_errors
from lodflow_datasets.values import ELEMENT_TYPES, Row, UnfitValueError

LOOKAHEAD_ROWS = 256
_LOOKAHEAD_BYTES = 64 * 2**20


class Group(NamedTuple):
    """The rows of one batch, as a list of values for each column."""

    number: int
    columns: Sequence[Sequence[Any]]
    pads: Mapping[str, Pad]


class Layout:
    """The number of LoD levels that each column of a batching step gets.

    It comes from the user's `ragged`, else from the source, else from the first rows. In the last
    case, a later row that needs more levels is an error.
    """

    def __init__(self, op_name: str, ragged: Mapping[str, int] | None) -> None:
        self._op_name, self._ragged = op_name, ragged
        self._depths: dict[str, int] = {}
        self._examples: dict[str, ColumnType] = {}  # gives a batch of only `[]` its type
        self._cut: set[str] = set()

    def state(self) -> dict[str, Any]:
        examples = {name: [t.element, list(t.shape)] for name, t in list(self._examples.items())}
        return {"depths": dict(self._depths), "types": examples}

    def restore(self, state: Mapping[str, Any]) -> None:
        depths = {name: int(depth) for name, depth in state["depths"].items()}
        examples = {
            name: ColumnType(element, tuple(map(int, shape)))
            for name, (element, shape) in state["types"].items()
        }
        if not {example.element for example in examples.values()} <= ELEMENT_TYPES:
            raise ValueError("unknown element type")
        self._depths, self._examples = depths, examples

    def depths_if_known(self, names: Sequence[str], known: Mapping[str, int]) -> list[int] | None:
        """The depths to use if `known` has them all and agrees with `ragged`, or else None."""
        if any(name not in known for name in names):
            return None
        if self._ragged is not None and set(self._ragged) != {n for n in names if known[n]}:
            return None
        if any(known[name] < least for name, least in (self._ragged or {}).items()):
            return None
        return [known[name] for name in names]

    def batches(
        self,
        groups: Iterator[Group],
        names: Sequence[str],
        known: Mapping[str, int],
        per_batch: frozenset[str] = frozenset(),
    ) -> Iterator[Row]:
        """Collate each group. Shapes of `per_batch` columns are compared only within a batch."""
        self._depths.update({n: max(depth, self._depths.get(n, 0)) for n, depth in known.items()})
        deferred = deferring_errors(groups)
        head = self._look_ahead(deferred, names, per_batch)
        # Only within a pass, since a map may resize all rows from one epoch to the next.
        first_shapes: dict[str, tuple[int, ...]] = {}
        for group in raising_errors(chain(head, deferred)):
            pairs = zip(names, group.columns, strict=True)
            yield tuple([self._collate(group, *pair, first_shapes) for pair in pairs])
            for name in per_batch:
                first_shapes.pop(name, None)

    def _look_ahead(
        self, groups: Iterator[Group | Failure], names: Sequence[str], per_batch: frozenset[str]
    ) -> Iterator[Group | Failure]:
        """Read groups until each column's type and depth are known, or a limit is reached."""
        candidates = names if self._ragged is None else self._ragged
        depths = {name: 0 for name in candidates if name not in self._depths}
        watched = {n: ColumnType() for n in names if n in depths or n not in self._examples}
        head: list[Group | Failure] = []
        rows = size = 0
        while watched and (len(head) < 2 or (rows < LOOKAHEAD_ROWS and size < _LOOKAHEAD_BYTES)):
            if (group := next(groups, None)) is None:
                break
            head.append(group)
            if isinstance(group, Failure):
                # Too little was seen to call a column fixed.
                depths = {name: depth for name, depth in depths.items() if depth}
                break
            rows += len(group.columns[0])
            for name, values in zip(names, group.columns, strict=True):
                size += sum(value.nbytes for value in values)
                if name not in watched:
                    continue
                column = ColumnType() if name in per_batch else watched[name]
                with contextlib.suppress(UnfitValueError):  # reported with its batch
                    for value in values:
                        column.admit(value)
                if name in depths:
                    depths[name] = max(depths[name], column.depth)
                if column.element is not None:
                    self._examples.setdefault(name, column)
                    rank = len(column.shape)
                    if name in group.pads or depths.get(name, rank) == rank:
                        del watched[name]
        self._depths.update(depths if head else {})
        return iter(head)

    def _collate(
        self,
        group: Group,
        name: str,
        values: Sequence[Any],
        first_shapes: dict[str, tuple[int, ...]],
    ) -> Any:
        column, place = ColumnType(), f"{self._op_name}: batch {group.number}"
        for row, value in enumerate(values):
            try:
                column.admit(value)
            except UnfitValueError as unfit:
                raise unfit.at(f"{place}, row {row}", name) from None
        if column.element is not None:
            self._examples.setdefault(name, column)
        elif name in self._examples:
            example = self._examples[name]
            column = ColumnType(example.element, (0, *(max(n, 0) for n in example.shape[1:])))
        values = [value if value.size else column.typed(value) for value in values]
        try:
            if name in group.pads:
                return self._pad(values, column, name, group.pads[name])
            first_shape = first_shapes.setdefault(name, column.shape)
            return collate(values, column, self._depth(name, column, first_shape))
        except UnfitValueError as unfit:
            raise unfit.at(place, name) from None

    def _pad(self, values: Sequence[Any], column: ColumnType, name: str, how: Pad) -> Any:
        batch, is_cut = pad(values, column, how)
        if is_cut and name not in self._cut:
            self._cut.add(name)
            warn(
                f"{self._op_name}: rows of the column {name!r} are larger than "
                f"{list(batch.shape[1:])}, the shape to pad to, and were cut."
            )
        return batch

    def _depth(self, name: str, column: ColumnType, first_shape: tuple[int, ...]) -> int:
        depth = self._depths.get(name, 0)
        if self._ragged is not None:
            if name not in self._ragged:
                if column.depth:
                    raise UnfitValueError(
                        "its rows differ in shape, so they cannot be stacked",
                        "name it in ragged=, or use padded_batch.",
                    )
                return 0
            if len(column.shape) < (self._ragged[name] if column.element else 1):
                raise UnfitValueError(
                    f"ragged= gives it a LoD of depth {self._ragged[name]}, but its rows "
                    + (f"have rank {len(column.shape)}" if column.shape else "are scalars")
                )
            depth = max(depth, self._ragged[name])
        needed = column.depth
        if column.shape != first_shape and len(column.shape) == len(first_shape):
            pairs = enumerate(zip(column.shape, first_shape, strict=True), 1)
            needed = max(needed, *(axis for axis, (now, first) in pairs if now != first))
        if needed > depth:
            if name in self._depths:
                raise self._varies_late(name, depth, needed, first_shape, column)
            depth = self._depths[name] = needed
        return min(depth, len(column.shape))

    def _varies_late(
        self, name: str, depth: int, needed: int, first_shape: tuple[int, ...], column: ColumnType
    ) -> UnfitValueError:
        depths = {n: d for n, d in {**self._depths, **(self._ragged or {})}.items() if d}
        wanted = {**depths, name: needed}
        fix = f"pass ragged={wanted if needed > 1 else list(wanted)}"
        if not depth and not column.depth:
            fix += f", or ragged={list(depths)} to stack each batch as it is"
        had = f"a LoD of depth {depth}" if depth else "no LoD"
        return UnfitValueError(
            f"its rows are {column} here, but the first were "
            f"{ColumnType(column.element, first_shape)}, so earlier batches got {had}",
            f"{fix}.",
        )
