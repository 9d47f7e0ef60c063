"""Decide once, not batch by batch, which columns get a LoD."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from lodflow_datasets.columns import ColumnType
from lodflow_datasets.notices import warn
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

    `ragged` is the user's choice, if there is one. Otherwise the source may know; otherwise the
    first rows tell.
    """

    def __init__(self, call: str, ragged: Sequence[str] | None) -> None:
        self._call, self._ragged = call, ragged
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
        """The depths to use, if `known` settles them and no batch needs a check."""
        if any(name not in known for name in names):
            return None
        if self._ragged is not None and set(self._ragged) != {n for n in names if known[n]}:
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
        self._depths = {**known, **self._depths}
        groups = deferring_errors(groups)
        head = self._look_ahead(groups, names, per_batch)
        for group in raising_errors(chain(head, groups)):
            pairs = zip(names, group.columns, strict=True)
            yield tuple([self._collate(group, name, values) for name, values in pairs])

    def _look_ahead(
        self, groups: Iterator[Any], names: Sequence[str], per_batch: frozenset[str]
    ) -> Iterator[Any]:
        """Read groups until each column's type and depth are known, or a limit is reached."""
        candidates = names if self._ragged is None else self._ragged
        depths = {name: 0 for name in candidates if name not in self._depths}
        watched = {n: ColumnType() for n in names if n in depths or n not in self._examples}
        head: list[Any] = []
        rows = size = 0
        while watched and (len(head) < 2 or (rows < LOOKAHEAD_ROWS and size < _LOOKAHEAD_BYTES)):
            if (group := next(groups, None)) is None:
                break
            head.append(group)
            if type(group) is Failure:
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

    def _collate(self, group: Group, name: str, values: Sequence[Any]) -> Any:
        column, place = ColumnType(), f"{self._call}: batch {group.number}"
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
            return collate(values, column, self._depth(name, column, group.number))
        except UnfitValueError as unfit:
            raise unfit.at(place, name) from None

    def _pad(self, values: Sequence[Any], column: ColumnType, name: str, how: Pad) -> Any:
        batch, is_cut = pad(values, column, how)
        if is_cut and name not in self._cut:
            self._cut.add(name)
            warn(
                f"{self._call}: rows of the column {name!r} are larger than "
                f"{list(batch.shape[1:])}, the shape to pad to, and were cut."
            )
        return batch

    def _depth(self, name: str, column: ColumnType, number: int) -> int:
        depth = self._depths.get(name, 0)
        if self._ragged is not None:
            if name not in self._ragged:
                if column.depth:
                    raise UnfitValueError(
                        "its rows differ in shape, so they cannot be stacked",
                        "name it in ragged=, or use padded_batch.",
                    )
                return 0
            if not column.shape:
                raise UnfitValueError("ragged= names it, but its rows are scalars")
            depth = max(depth, 1)
        if column.depth > depth:
            if name in self._depths:
                warn(
                    f"{self._call}: the rows of the column {name!r} first differ in shape on axis "
                    f"{column.depth - 1} in batch {number}, so from there on it has a LoD of depth "
                    f"{column.depth}."
                    + ("" if depth else f" Pass ragged=[{name!r}] to give every batch a LoD.")
                )
            depth = self._depths[name] = column.depth
        return min(depth, len(column.shape))
