"""The base class of datasets: iteration, sizes, shapes and saving."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from lodflow_core.base import flag, shorten, whole_number
from lodflow_core.errors import (
    ArgumentError,
    ArgumentTypeError,
    IndexRangeError,
    hide_frames,
    runs_user_code,
)
from lodflow_core.files import as_path
from lodflow_datasets import arguments, config
from lodflow_datasets.formats.detect import check_file_type
from lodflow_datasets.formats.saver import Progress, Saver
from lodflow_datasets.iterators import DatasetIterator, EpochCounter
from lodflow_datasets.pipeline.layout import LOOKAHEAD_ROWS
from lodflow_datasets.pipeline.node import ENDLESS, Node, Run
from lodflow_datasets.values import Row, to_tensor


def _calling_instruction() -> tuple[int, int]:
    caller = sys._getframe(2)
    return id(caller), caller.f_lasti


class Readable:
    """The calls that consume a pipeline."""

    _plain_loops_give_numpy = False

    def __init__(self, node: Node) -> None:
        self._node, self._epochs = node, EpochCounter()
        self._counted: int | None = None
        self._last_iter_call: tuple[int, int] | None = None

    def _finish(self, row: Row) -> Row:
        return row

    def _iterator(
        self, arrange: Callable[[Any], Any], num_epochs: int, output_numpy: bool, epoch: int | None
    ) -> DatasetIterator:
        finish, keeps_arrays = self._finish, flag("iterator", "output_numpy", output_numpy)

        def present(row: Row) -> Any:
            return arrange(finish(row) if keeps_arrays else [to_tensor(v) for v in finish(row)])

        epochs = arguments.count_or_all("iterator", "num_epochs", num_epochs, 1)
        return DatasetIterator(self._node, present, epochs, self._epochs, epoch)

    @staticmethod
    def _first_epoch(epoch: int | None) -> int | None:
        if epoch is None:
            return None if config._seed is None else 0
        return whole_number("iterator", "epoch", epoch)

    @runs_user_code
    def create_dict_iterator(
        self,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = False,
        *,
        epoch: int | None = None,
    ) -> DatasetIterator:
        """Iterate over `{column: Tensor}`, for at most `num_epochs` loops (-1: no limit).

        `output_numpy` gives arrays instead. Values are always copies, whatever `do_copy` says.
        `epoch` is the first epoch, by default this dataset's next one.
        """
        names = self._node.columns

        def arrange(values: Sequence[Any]) -> dict[str, Any]:
            return dict(zip(names, values, strict=True))

        return self._iterator(arrange, num_epochs, output_numpy, self._first_epoch(epoch))

    @runs_user_code
    def create_tuple_iterator(
        self,
        columns: Sequence[str] | None = None,
        num_epochs: int = -1,
        output_numpy: bool = False,
        do_copy: bool = False,
        *,
        epoch: int | None = None,
    ) -> DatasetIterator:
        """Like `create_dict_iterator`, but each row is a list of all columns, or of `columns`."""
        if columns is None:
            return self._iterator(list, num_epochs, output_numpy, self._first_epoch(epoch))
        places = arguments.column_places("columns", columns, self._node.columns)

        def arrange(values: Sequence[Any]) -> list[Any]:
            return [values[place] for place in places]

        return self._iterator(arrange, num_epochs, output_numpy, self._first_epoch(epoch))

    def __iter__(self) -> Iterator[Any]:
        self._last_iter_call = _calling_instruction()
        return iter(self._iterator(list, 1, self._plain_loops_give_numpy, None))

    def __len__(self) -> int:
        # list(dataset) calls iter() and then len() as a hint, which must not run the pipeline.
        is_hint = self._last_iter_call == _calling_instruction()
        try:
            if is_hint and self._node.size() is None:
                raise TypeError("the size is not known")
            return self.get_dataset_size()
        except Exception as error:
            hide_frames(error)
            raise

    def __bool__(self) -> bool:
        return True

    @runs_user_code
    def get_dataset_size(self) -> int:
        """Return the number of rows (or batches) in an epoch. Unless known, it takes one pass."""
        size = self._node.size()
        if size is None:
            if self._counted is None:
                with Run.preview(config.current_seed()) as run:
                    self._counted = self._node.count(run)
            size = self._counted
        if size >= ENDLESS:
            raise ArgumentTypeError(
                "This dataset repeats for ever, so it has no size.",
                fix="ask before repeat(), or give repeat() a count.",
            )
        return size

    @runs_user_code
    def __getitem__(self, index: int) -> list[Any]:
        """Return one row of epoch 0. With random access, no other row is read."""
        if isinstance(index, bool) or not isinstance(index, int | np.integer):
            raise ArgumentTypeError(
                f"The index {shorten(index)} is not a whole number.",
                fix="use skip and take for a range of rows, and project for columns.",
            )
        position = int(index) if index >= 0 else index + self.get_dataset_size()
        with Run.preview(config.current_seed()) as run:
            row = None
            if self._node.random_access and 0 <= position < self._node.count(run):
                row = next(self._node.rows_at(run, iter([np.array([position])])))
            elif 0 <= position < ENDLESS:
                row = next(self._node.rows(run, position), None)
        if row is None:
            raise IndexRangeError(f"There is no row {index}, among {self.get_dataset_size()}.")
        row = self._finish(row)
        return list(row if self._plain_loops_give_numpy else map(to_tensor, row))

    @runs_user_code
    def get_col_names(self) -> list[str]:
        """Return the columns' names, in order."""
        return list(self._node.columns)

    def _first_rows(self, count: int) -> list[Row]:
        with Run.preview(config.current_seed()) as run:
            return [self._finish(row) for row in islice(self._node.rows(run), count)]

    @runs_user_code
    def output_shapes(self, estimate: bool = False) -> list[list[int | None]]:
        """Return the first row's shapes. `estimate` puts None where the first 256 rows differ."""
        rows = self._first_rows(
            LOOKAHEAD_ROWS if flag("output_shapes", "estimate", estimate) else 1
        )
        return [
            [
                sizes[0] if len(set(sizes)) == 1 else None
                for sizes in zip(*(value.shape for value in values), strict=False)
            ]
            for values in zip(*rows, strict=True)
        ]

    @runs_user_code
    def output_types(self) -> list[np.dtype[Any]]:
        """Return the first row's dtypes."""
        return [value.dtype for row in self._first_rows(1) for value in row]

    @runs_user_code
    def save(
        self,
        file_name: str | os.PathLike[str],
        num_files: int = 1,
        file_type: str | None = None,
        *,
        overwrite: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Write epoch 0 to a file, or in order to `num_files` files named NAME0, NAME1, ...

        `file_type` is "record", "mindrecord", "parquet", "csv", "tsv" or "jsonl". By default the
        name's suffix decides, and any other name gets lodflow's record format. Either all files
        appear or none does. `progress(stage, rows)` is told of the stages "read" and "write".
        """
        check_file_type(file_type)
        if self._node.size() == ENDLESS:
            raise ArgumentError(
                "This dataset repeats for ever, so it cannot be saved.",
                fix="save it before repeat(), or pass repeat=False to build_dataset.",
            )
        saver = Saver(
            as_path("file_name", file_name),
            self._node.columns,
            file_type,
            whole_number("save", "num_files", num_files, 1),
            flag("save", "overwrite", overwrite),
            progress and arguments.function("progress", progress),
        )
        run = Run.begin(config.current_seed(), 0)
        with contextlib.closing(run.workers):
            saver.save(map(self._finish, self._node.rows(run)))
