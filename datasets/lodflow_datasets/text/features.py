"""Read tab-separated lines into the values of `FeatureColumns`."""

from __future__ import annotations

import codecs
import io
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from lodflow_core.base import flag, shorten
from lodflow_core.errors import ArgumentError, ArgumentTypeError, DataError, MissingFileError, api
from lodflow_core.files import as_path, existing_file, settled, system_errors
from lodflow_datasets.arguments import column_list
from lodflow_datasets.formats.cells import unescape
from lodflow_datasets.formats.delimited import is_header
from lodflow_datasets.formats.fields import fit_fields, tsv_records
from lodflow_datasets.formats.lines import check_encoding, file_lines, stream_lines
from lodflow_datasets.pipeline.combinators import Repeat
from lodflow_datasets.pipeline.generator import OneShot
from lodflow_datasets.pipeline.node import Node, Run
from lodflow_datasets.pipeline.selection import Shuffle
from lodflow_datasets.sources import FileName
from lodflow_datasets.text.columns import Column, LabelColumn
from lodflow_datasets.text.view import FeatureDataset
from lodflow_datasets.values import Row, UnfitValueError, as_value

_Line = tuple[str, int, list[str], str]  # file, line number, fields, and a hint for an error
_SHUFFLE_ROWS = 1000
_HEADER_HINT = "This is the first line. If it is a header, pass header=True to build_dataset."


class _FeatureRows(Node):
    def __init__(
        self, columns: Sequence[Column], lines: Callable[[Run], Iterator[_Line]], paths: list[Path]
    ) -> None:
        super().__init__(recipe=("features",))
        self.columns = tuple(column.name for column in columns)
        self._features, self._lines, self.paths = columns, lines, paths

    def depths(self) -> dict[str, int]:
        # A user's subclass may return anything, whatever its base declares.
        ours = [c for c in self._features if type(c).__module__ == Column.__module__]
        return {column.name: column.depth for column in ours if column.depth is not None}

    def identity(self) -> object:
        return [path.stat().st_size for path in self.paths] or None

    def count(self, run: Run) -> int:
        return sum(1 for _ in self._lines(run))

    def stream(self, run: Run, start: int) -> Iterator[Row]:
        for file, number, fields, hint in islice(self._lines(run), start, None):
            place, row = f"{file}, line {number}", []
            for column, field in zip(
                self._features, fit_fields(fields, self.columns, place, hint), strict=True
            ):
                try:
                    row.append(as_value(column.raw_to_instance(unescape(field).encode())))
                except UnfitValueError as unfit:
                    error = unfit.at(place, column.name)
                    if not hint and is_header([field], [column.name]):
                        hint = "The line looks like a header, as when files are joined."
                    error.details += [hint] if hint else []
                    raise error from None
                except Exception as error:  # from the user's tokenizer or column
                    error.add_note(f"While reading {place}, column {column.name!r}.")
                    raise
            yield tuple(row)


def _interleaved(sources: Sequence[Iterator[_Line]]) -> Iterator[_Line]:
    waiting = deque(sources)
    while waiting:
        line = next(waiting[0], None)
        if line is None:
            waiting.popleft()
        else:
            waiting.rotate(-1)
            yield line


def _files_in(data_dir: FileName) -> list[Path]:
    folder = settled(as_path("data_dir", data_dir))
    if folder.is_file():
        raise ArgumentError(f"data_dir is the file {folder}.", fix="pass it as data_file.")
    if not folder.is_dir():
        raise MissingFileError(f"The folder {folder} does not exist.", fix="check the path.")
    with system_errors(folder, "read"):
        paths = sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))
    if not paths:
        raise DataError(f"The folder {folder} holds no files.")
    return paths


class FeatureColumns:
    """The columns of tab-separated text, in order. A quote is text, except in R's files."""

    @api
    def __init__(self, columns: Sequence[Column]) -> None:
        if not isinstance(columns, list | tuple) or not all(isinstance(c, Column) for c in columns):
            raise ArgumentTypeError(
                f"columns is {shorten(columns)}, not a list of columns such as TextColumn."
            )
        self._columns = list(columns)
        self._names = column_list("FeatureColumns", [column.name for column in columns])

    def _is_header(self, fields: list[str]) -> bool:
        """It names all the columns, or a label column that has no such label."""
        return is_header(fields, self._names) or any(
            isinstance(column, LabelColumn)
            and is_header([field], [column.name])
            and field.strip().encode() not in (column.vocab or ())
            for column, field in zip(self._columns, fields, strict=False)
        )

    def _data_lines(
        self, file: str, lines: Iterator[tuple[int, str]], header: bool | None
    ) -> Iterator[_Line]:
        def is_first_a_header(fields: list[str]) -> bool:
            return self._is_header(fields) if header is None else header

        # Only a file whose first line has a quoted field can be R's. Others are never read ahead.
        first = next((line for line in lines if line[1].strip()), (0, ""))
        quoted = None if re.search(r'(^|\t)".*"(\t|\s*$)', first[1]) else False
        records = tsv_records(chain([first], lines), file, is_first_a_header, quoted=quoted)
        has_row_names = False
        for place, (number, fields, source) in enumerate(records):
            if place == 0 and is_first_a_header(fields):
                has_row_names = bool(source) and len(fields) == len(self._names)
                continue
            if has_row_names and len(fields) == len(self._names) + 1 and fields[0].isdecimal():
                fields = fields[1:] if fields[-1] else fields
            yield file, number, fields, _HEADER_HINT if place == 0 and header is None else ""

    def _prepare(self, encoding: str | None, header: bool | None) -> None:
        is_recoded = not codecs.lookup(check_encoding(encoding) or "utf-8").name.startswith("utf-8")
        flag("build_dataset", "header", header or False)
        for column in self._columns:
            if column._vocabulary is not None and column._vocabulary.ids and is_recoded:
                column._vocabulary.check_keys()

    @api
    def build_dataset(
        self,
        name: str,
        use_gz: bool = True,
        data_dir: FileName | None = None,
        gz_dir: FileName | None = None,
        data_file: FileName | None = None,
        shuffle: bool = False,
        repeat: bool = True,
        *,
        encoding: str | None = None,
        header: bool | None = None,
    ) -> FeatureDataset:
        """Read `data_file`, or a line from each file of `data_dir` in turn, for ever unless
        `repeat=False`. `shuffle` uses a buffer of 1000 rows.

        A first line that names the columns is passed over; `header` says outright whether there
        is one. `use_gz` and `gz_dir` tune a cache that is not needed here, and none is written.
        """
        if (data_dir is None) == (data_file is None):
            raise ArgumentError(
                "build_dataset needs either data_dir or data_file.",
                "A cache that propeller left in gz_dir cannot be read." if gz_dir else "",
            )
        if data_dir is None:
            paths = [existing_file("data_file", settled(as_path("data_file", data_file)))]
        else:
            paths = _files_in(data_dir)
        self._prepare(encoding, header)

        def lines(run: Run) -> Iterator[_Line]:
            files = [self._data_lines(str(p), file_lines(p, encoding), header) for p in paths]
            return _interleaved(files)

        node: Node = _FeatureRows(self._columns, lines, paths)
        if flag("build_dataset", "shuffle", shuffle):
            node = Shuffle(node, _SHUFFLE_ROWS)
        return FeatureDataset(
            Repeat(node, None) if flag("build_dataset", "repeat", repeat) else node, name
        )

    @api
    def build_dataset_from_stdin(
        self, name: str, *, encoding: str | None = None, header: bool | None = None
    ) -> FeatureDataset:
        """Read standard input, once."""
        self._prepare(encoding, header)

        def read() -> Iterator[_Line]:
            stream, its_encoding = getattr(sys.stdin, "buffer", None), encoding
            if stream is None:  # replaced by a text stream, as in a notebook
                stream = io.BytesIO(sys.stdin.read().encode())
                its_encoding = None
            if isinstance(stream, io.BytesIO):  # has no peek
                stream = io.BufferedReader(io.BytesIO(stream.read()))
            lines = stream_lines(stream, "Standard input", its_encoding)
            yield from self._data_lines("Standard input", lines, header)

        source = OneShot(read(), "Standard input", "read a file with build_dataset.")
        node = _FeatureRows(self._columns, lambda run: source.open(run.is_preview), [])
        node.is_countable = False
        return FeatureDataset(node, name)
