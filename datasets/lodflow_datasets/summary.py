"""Read a whole data file and describe it, for `lodflow inspect`."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from lodflow_datasets.columns import TEXT_TYPES, ColumnType
from lodflow_datasets.dataset import Dataset
from lodflow_datasets.formats.tables import TableRows
from lodflow_datasets.pipeline.node import Node, Run
from lodflow_datasets.values import UnfitValueError, shape_of


@dataclass
class ColumnSummary:
    """`lengths` counts the rows by the size of their first varying axis, or of their text."""

    type: ColumnType = field(default_factory=ColumnType)
    _sizes: list[Counter[int]] = field(default_factory=list)

    def count(self, sizes_by_axis: Iterable[Iterable[int]]) -> None:
        for axis, sizes in enumerate(sizes_by_axis):
            if axis == len(self._sizes):
                self._sizes.append(Counter())
            self._sizes[axis].update(sizes)

    @property
    def axis(self) -> int:
        return self.type.shape.index(-1) if self.type.depth else 0

    @property
    def lengths(self) -> Counter[int]:
        sizes = self._sizes[self.axis] if self._sizes else Counter()
        return sizes if -1 not in sizes else self._sizes[0]  # -1 marks a LoD level


@dataclass
class Summary:
    rows: int
    columns: dict[str, ColumnSummary]
    files: list[Path]
    checksums: int | None  # how many were verified; None if lodflow checks none in this format


def summarize(dataset: Dataset, path: Path) -> Summary:
    """Decode every row of an unshuffled source, so that any damage raises."""
    node, run = dataset._node, Run.begin(0, 0)
    summary = Summary(0, {name: ColumnSummary() for name in node.columns}, [path], None)
    with contextlib.closing(run.workers):
        if isinstance(node, TableRows):
            _add_tables(summary, node, run)
        else:
            summary.files = list(getattr(node, "paths", summary.files))
            _add_rows(summary, node, run)
    return summary


def _add_tables(summary: Summary, node: TableRows, run: Run) -> None:
    summary.rows, summary.files = node.size(), [table.path for table in node.tables]
    summary.checksums = sum(table.verify() for table in node.tables)
    for name, column in summary.columns.items():
        column.type = node.types[name]
    for block in node.stream(run, 0):
        for column, packed in zip(summary.columns.values(), block, strict=True):
            is_text = not column.type.shape and column.type.element in TEXT_TYPES
            column.count([map(len, packed.values)] if is_text else packed.shapes.T.tolist())


def _add_rows(summary: Summary, node: Node, run: Run) -> None:
    for row in node.rows(run):
        for (name, column), value in zip(summary.columns.items(), row, strict=True):
            try:
                column.type.admit(value)
            except UnfitValueError as unfit:
                raise unfit.at(f"{summary.files[0]}, row {summary.rows}", name) from None
            is_text = not value.shape and column.type.element in TEXT_TYPES
            column.count([[len(value.item())]] if is_text else [[n] for n in shape_of(value)])
        summary.rows += 1
    for column in summary.columns.values():
        column.type.apply_default_type()
