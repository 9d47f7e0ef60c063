"""Files whose rows can be read in any order, and the step that reads a set of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from lodflow_core.base import listed
from lodflow_core.errors import DataError
from lodflow_core.lod import Index, offsets_of
from lodflow_datasets.columns import Block, ColumnType, join_blocks
from lodflow_datasets.pipeline.node import Node, Run

_BLOCK_BYTES = 2**19


class Table(Protocol):
    path: Path
    types: dict[str, ColumnType]
    data_bytes: int
    identity: int  # a checksum of the header or index

    @property
    def set_id(self) -> int | None:
        """The id that the files of one save share."""

    def __len__(self) -> int: ...

    def take(self, rows: Index, columns: Sequence[str]) -> Block:
        """Return a copy of these rows."""

    def verify(self) -> int:
        """Check every checksum, and return how many there are."""

    def shard_paths(self) -> list[Path]:
        """All the files that were saved together with this one, in order."""


def _signature(table: Table) -> dict[str, tuple[object, int]]:
    return {name: (kind.element, len(kind.shape)) for name, kind in table.types.items()}


def _describe(table: Table) -> str:
    return listed(f"{name}: {kind}" for name, kind in table.types.items())


def _common_types(tables: Sequence[Table]) -> dict[str, ColumnType]:
    first = tables[0]
    types = {name: ColumnType(kind.element, kind.shape) for name, kind in first.types.items()}
    for table in tables[1:]:
        if _signature(table) != _signature(first):
            raise DataError(
                f"{table.path} and {first.path} do not have the same columns.",
                f"The first has {_describe(table)}; the second has {_describe(first)}.",
                fix="open them separately.",
            )
        for name, kind in types.items():
            pairs = zip(kind.shape, table.types[name].shape, strict=True)
            kind.shape = tuple(ours if ours == theirs else -1 for ours, theirs in pairs)
    return types


class TableRows(Node):
    """The rows of several tables, one table after another."""

    random_access = packed = True

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self._filled = [table for table in tables if len(table)] or tables[:1]
        self.types = _common_types(self._filled)
        self.columns = tuple(self.types)
        self._starts = offsets_of([len(table) for table in self._filled])
        super().__init__(recipe=("rows", self.size()))
        row_bytes = max(table.data_bytes // max(1, len(table)) for table in self._filled)
        self._block_rows = max(1, _BLOCK_BYTES // max(1, row_bytes))

    def size(self) -> int:
        return int(self._starts[-1])

    def depths(self) -> dict[str, int]:
        return {name: self.types[name].depth for name in self.columns}

    def identity(self) -> object:
        return [table.identity for table in self.tables]

    def read(self, run: Run, chunks: Iterator[Index]) -> Iterator[Block]:
        for chunk in chunks:
            for start in range(0, len(chunk), self._block_rows):
                yield self._take(chunk[start : start + self._block_rows])

    def _take(self, rows: Index) -> Block:
        if len(self._filled) == 1:
            return self._filled[0].take(rows, self.columns)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        blocks = [
            self._filled[owner].take(rows[owners == owner] - self._starts[owner], self.columns)
            for owner in np.unique(owners)
        ]
        if len(blocks) == 1:
            return blocks[0]
        asked_order = np.argsort(np.argsort(owners, kind="stable"))
        return tuple(column.take(asked_order) for column in join_blocks(blocks))
