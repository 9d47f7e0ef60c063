"""Save rows in any format.

Rows always go to a record file first. That checks them, and tells the other writers each column's
final shape and the number of rows. For one record file, it is also the result.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from lodflow_core.errors import ArgumentError, DataError, FileAccessError, plural
from lodflow_core.files import Outputs, map_file, settled, system_errors
from lodflow_datasets.columns import Block, ColumnType, Packed
from lodflow_datasets.formats import shards
from lodflow_datasets.formats.detect import TEXT_FILE_TYPES, type_from_content, type_from_name
from lodflow_datasets.formats.exports import TextLimits, write_parquet, write_text
from lodflow_datasets.formats.mindrecord_header import Header
from lodflow_datasets.formats.mindrecord_writer import MindRecordLimits, MindRecordWriter
from lodflow_datasets.formats.record_reader import MAX_FILES, RecordFile
from lodflow_datasets.formats.record_writer import RecordWriter
from lodflow_datasets.formats.tables import TableRows
from lodflow_datasets.pipeline.node import Run, position_chunks, unpack
from lodflow_datasets.values import MAX_RANK, Row, UnfitValueError

Progress = Callable[[str, int], None]  # a stage, "read" or "write", and its rows so far

_BATCH_ROWS = 8192
_BATCH_BYTES = 2**20
_MAX_UNTYPED_ROWS = 2**20  # rows


def _check_storable(value: Any, column: ColumnType) -> None:
    if len(column.shape) > MAX_RANK:
        raise UnfitValueError(f"the value has more than {MAX_RANK} axes")
    if column.element == "str":
        try:
            "".join(value.ravel().tolist()).encode()
        except UnicodeEncodeError:
            raise UnfitValueError("the text is not valid Unicode", "save it as bytes.") from None


def _set_of(path: Path) -> list[Path]:
    """The files that were saved together with `path`, in whatever format it has."""
    with contextlib.suppress(DataError):  # a damaged file gives no rows anyway
        kind = type_from_content(path)
        if kind == "record":
            return RecordFile(path).shard_paths()
        if kind == "mindrecord":
            return [path.with_name(name) for name in Header(path, map_file(path)).shard_names]
    return shards.saved_with(path)


def _earlier_files(name: Path) -> list[Path]:
    """What earlier saves have left under this name: one file or shards, and their companions."""
    found = [name] if os.path.isfile(name) else []
    numbered = re.compile(re.escape(name.name) + "[0-9]+")
    listing = os.listdir(name.parent) if os.access(name.parent, os.R_OK) else []
    for path in map(name.with_name, sorted(filter(numbered.fullmatch, listing))):
        paths = _set_of(path) if path.is_file() and os.access(path, os.R_OK) else []
        if len(paths) > 1 and path in paths and paths[0] == shards.shard_path(name, 0):
            found.append(path)
    indexed = [x for x in found if os.path.isfile(f"{x}.db") and _is_mindrecord(x)]
    return [*found, *(Path(f"{path}.db") for path in indexed)]


def _is_mindrecord(path: Path) -> bool:
    with contextlib.suppress(DataError):
        return type_from_content(path) == "mindrecord"
    return False


class Saver:
    def __init__(
        self,
        path: Path,
        columns: Sequence[str],
        file_type: str | None,
        num_files: int,
        overwrite: bool,
        progress: Progress | None,
    ) -> None:
        if num_files > MAX_FILES:
            raise ArgumentError(f"num_files is {num_files}, and the limit is {MAX_FILES}.")
        if not path.name:
            raise FileAccessError(f"{path} is a folder, not a file.", fix="add the file's name.")
        file_type = file_type or type_from_name(path)
        if file_type == "conll":
            raise ArgumentError(
                f"{path}: CoNLL files are read, but not written.",
                fix="choose a format that keeps lists, such as .jsonl or .parquet.",
            )
        self._file_type = "record" if file_type in (None, "arrow") else str(file_type)
        self._is_compressed = path.suffix.lower() == ".gz"
        if self._is_compressed and self._file_type not in TEXT_FILE_TYPES:
            raise ArgumentError(
                f"{path}: only CSV, TSV and JSON Lines are written with gzip.", fix="drop '.gz'."
            )
        numbers = [""] if num_files == 1 else range(num_files)
        self._path, self._targets = path, [Path(f"{path}{number}") for number in numbers]
        self._types = {name: ColumnType() for name in columns}
        self._progress = progress or (lambda stage, rows: None)
        self._limits: MindRecordLimits | TextLimits | None = None
        indexes = []
        if self._file_type == "mindrecord":
            self._limits = MindRecordLimits(columns)
            indexes = [Path(f"{target}.db") for target in self._targets]
        elif self._file_type in TEXT_FILE_TYPES:
            self._limits = TextLimits(self._file_type, columns)
        # The first file appears last, so that other programs too find a new set complete.
        outputs, manifest = [*indexes, *reversed(self._targets)], shards.manifest_path(path)
        self._has_manifest = self._file_type not in ("record", "mindrecord") and (
            num_files > 1 or shards.is_numbered(path)
        )
        with system_errors(path, "written"):
            with contextlib.suppress(DataError):  # this save replaces the broken set
                settled(path.parent)
            obsolete = _earlier_files(path)
            if not obsolete and os.path.isfile(manifest):
                manifest.unlink()  # it is stale, and must not count as an existing file
        obsolete += [manifest] if os.path.isfile(manifest) else []
        self._outputs = Outputs(outputs + [manifest] * self._has_manifest, overwrite, obsolete)

    def save(self, rows: Iterator[Row]) -> None:
        with self._outputs:
            if self._file_type == "record" and len(self._targets) == 1:
                with self._opened(lambda: self._outputs.open_draft(self._path)) as file:
                    self._write_record(file, self._blocks(rows))
                    with system_errors(self._path, "written"):
                        self._outputs.name_draft(self._path, file)
                return
            folder = self._outputs.draft(self._targets[0]).parent
            with self._opened(lambda: tempfile.TemporaryFile(dir=folder)) as file:
                self._write_record(file, self._blocks(rows))
                with system_errors(self._path, "written"):
                    self._export(RecordFile(self._path, file))
                    if self._has_manifest:
                        draft = self._outputs.draft(shards.manifest_path(self._path))
                        shards.write_manifest(draft, [*map(self._outputs.draft, self._targets)])
        if isinstance(self._limits, MindRecordLimits):
            self._limits.warn_of_empty_values(self._path)

    @contextlib.contextmanager
    def _opened(self, opener: Callable[[], IO[bytes]]) -> Iterator[IO[bytes]]:
        """Open a file without relabelling an OSError of the user's own code as ours."""
        with system_errors(self._path, "written"):
            file = opener()
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):  # a whole file was flushed, and another is dropped
                file.close()

    def _blocks(self, rows: Iterator[Row]) -> Iterator[Block]:
        waiting: list[Row] = []
        size = 0
        for number, row in enumerate(rows):
            for (name, column), value in zip(self._types.items(), row, strict=True):
                try:
                    column.admit(value, exact=True)
                    _check_storable(value, column)
                    if self._limits is not None:
                        self._limits(number, name, value, column)
                except UnfitValueError as unfit:
                    raise unfit.at(f"Cannot save {self._path}: row {number}", name) from None
                size += value.nbytes
            waiting.append(row)
            if len(waiting) >= _BATCH_ROWS or size >= _BATCH_BYTES:
                is_typed = all(column.element for column in self._types.values())
                if is_typed or len(waiting) >= _MAX_UNTYPED_ROWS or size >= 256 * _BATCH_BYTES:
                    yield self._pack(waiting)
                    waiting, size = [], 0
                    self._progress("read", number + 1)
        if waiting:
            yield self._pack(waiting)
            self._progress("read", number + 1)

    def _apply_default_types(self) -> None:
        for column in self._types.values():
            column.apply_default_type()

    def _pack(self, rows: list[Row]) -> Block:
        self._apply_default_types()
        columns = zip(zip(*rows, strict=True), self._types.values(), strict=True)
        return tuple(Packed.of_values(values, column) for values, column in columns)

    def _write_record(
        self, file: IO[bytes], blocks: Iterable[Block], shard: tuple[int, int, int] = (0, 1, 0)
    ) -> None:
        writer = None
        for block in blocks:
            with system_errors(self._path, "written"):
                writer = writer or RecordWriter(file, self._types)
                writer.write(block)
        self._apply_default_types()
        with system_errors(self._path, "written"):
            (writer or RecordWriter(file, self._types)).finish(shard)

    def _export(self, spool: RecordFile) -> None:
        source, files = TableRows([spool]), len(self._targets)
        if self._file_type == "mindrecord" and len(spool) < files:
            raise ArgumentError(
                f"Cannot save {self._path}: there are {plural(len(spool), 'row')} for "
                f"{plural(files, 'file')}, and MindSpore cannot open a file with none."
            )
        for shard, target in enumerate(self._targets):
            start, stop = (-(-len(spool) * n // files) for n in (shard, shard + 1))
            blocks, draft = self._spooled(source, start, stop), self._outputs.draft(target)
            if self._file_type == "record":
                with open(draft, "wb") as file:
                    self._write_record(file, blocks, (shard, files, spool.identity))
            elif isinstance(self._limits, MindRecordLimits):
                names = [target.name for target in self._targets]
                index = self._outputs.draft(Path(f"{target}.db"))
                writer = MindRecordWriter(self._types, self._limits)
                writer.write(draft, index, unpack(blocks), names, shard, spool.identity)
            elif self._file_type == "parquet":
                write_parquet(draft, self._types, blocks)
            else:
                write_text(draft, source.columns, blocks, self._file_type, self._is_compressed)

    def _spooled(self, source: TableRows, start: int, stop: int) -> Iterator[Block]:
        for block in source.read(Run.begin(0, 0), position_chunks(start, stop)):
            yield block
            start += len(block[0])
            self._progress("write", start)
