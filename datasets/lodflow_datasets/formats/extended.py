"""Write a file's rows as they stand, with further columns.

A dataset's values are arrays, which have no nulls, times or spellings of numbers. So these writers
go back to the source's own objects, batches and cells.
"""

from __future__ import annotations

import contextlib
import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentError, DataError
from lodflow_core.files import Outputs, system_errors
from lodflow_datasets.formats.cells import ESCAPE, is_numeral
from lodflow_datasets.formats.columnar import ColumnarRows
from lodflow_datasets.formats.detect import TEXT_FILE_TYPES
from lodflow_datasets.formats.exports import is_unsafe, text_file
from lodflow_datasets.formats.json_lines import JsonLinesRows
from lodflow_datasets.formats.text_rows import DelimitedRows

_ROWS_AT_ONCE = 1024
_GROUP_BYTES = 8 << 20  # of a Parquet file's row groups

NewRows = Iterator[Sequence[np.ndarray]]  # for each row, the value of each new column


def can_extend(source: object, file_type: str) -> bool:
    """Whether `write` takes this reader and this format. Cells have no types to give others."""
    if isinstance(source, DelimitedRows):
        return file_type in ("csv", "tsv")
    is_typed = isinstance(source, JsonLinesRows | ColumnarRows)
    return is_typed and file_type in ("parquet", *TEXT_FILE_TYPES)


def first_null(source: object) -> tuple[int, str] | None:
    """The row and the column of the first null among a reader's columns."""
    if isinstance(source, JsonLinesRows):
        for row, (*_, cells) in enumerate(source.records()):
            if None in cells:
                return row, source.columns[cells.index(None)]
    elif isinstance(source, ColumnarRows):
        done = 0
        for batch in (x for path in source.paths for x in source.batches(path, source.columns)):
            for name in (name for name in source.columns if batch[name].null_count):
                return done + batch[name].is_null().to_pylist().index(True), name
            done += batch.num_rows
    return None


def own_names(source: Any) -> list[str]:
    """The source's columns, with structs whole and rare keys included."""
    if isinstance(source, JsonLinesRows):
        return list(dict.fromkeys(key for *_, record in source.objects() for key in record))
    return source.schema().names if isinstance(source, ColumnarRows) else list(source.columns)


def _objects(source: Any) -> Iterator[dict[str, Any]]:
    if isinstance(source, JsonLinesRows):
        return (record for *_, record in source.objects())
    if isinstance(source, ColumnarRows):
        return (row for batch in source.whole_batches() for row in batch.to_pylist())
    return (dict(zip(source.columns, cells, strict=True)) for *_, cells in source.records())


def _spelled(value: Any) -> str:
    """A time, a decimal or the like, as text."""
    if isinstance(value, bytes):
        raise DataError(
            f"A text file cannot hold the bytes {shorten(value)}.", fix="write a Parquet file."
        )
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_spelled).encode


def _cell(value: Any) -> str:
    if isinstance(value, list | dict | int | float):
        return _to_json(value)
    text = "" if value is None else _spelled(value)
    return ESCAPE + text if is_unsafe(text, is_quoted=True) and not is_numeral(text) else text


def _write_text(
    path: Path, source: Any, file_type: str, is_compressed: bool, names: list[str], new: NewRows
) -> None:
    rows = (
        own | {name: x.tolist() for name, x in zip(names, values, strict=True)}
        for own, values in zip(_objects(source), new, strict=True)
    )
    with text_file(path, is_compressed) as file:
        if file_type == "jsonl":
            file.writelines(_to_json(row) + "\n" for row in rows)
            return
        header = [*own_names(source), *names]
        writer = csv.writer(file, delimiter="\t" if file_type == "tsv" else ",")
        writer.writerow(map(_cell, header))
        writer.writerows([_cell(row.get(name)) for name in header] for row in rows)


def _json_chunks(source: JsonLinesRows) -> Iterator[list[dict[str, Any]]]:
    records = _objects(source)
    return iter(lambda: list(islice(records, _ROWS_AT_ONCE)), [])


def _arrow_rows(source: Any) -> tuple[Any, Iterator[Any]]:
    if isinstance(source, ColumnarRows):
        return source.schema(), source.whole_batches()
    schema = pa.schema([])
    for chunk in _json_chunks(source):
        own = pa.schema(list(pa.array(chunk).type))
        schema = pa.unify_schemas([schema, own], promote_options="permissive")
    return schema, (pa.RecordBatch.from_pylist(chunk, schema) for chunk in _json_chunks(source))


def _write_parquet(path: Path, source: Any, examples: Mapping[str, Any], new: NewRows) -> None:
    import pyarrow.parquet  # slow to import, and most runs never need it

    schema, batches = _arrow_rows(source)
    kinds = []
    for name, example in examples.items():
        kind = pa.string() if example.dtype.kind == "U" else pa.from_numpy_dtype(example.dtype)
        kinds.append(pa.list_(kind) if example.ndim else kind)
        schema = schema.append(pa.field(name, kinds[-1]))
    with pyarrow.parquet.ParquetWriter(path, schema, write_page_checksum=True) as writer:
        group: list[Any] = []
        for batch in batches:
            rows = list(islice(new, batch.num_rows))
            added = [pa.array([x[at].tolist() for x in rows], y) for at, y in enumerate(kinds)]
            group.append(pa.record_batch([*batch.columns, *added], schema=schema))
            if sum(each.nbytes for each in group) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group = []
        writer.write_table(pa.Table.from_batches(group, schema))


@contextlib.contextmanager
def _conversions(source: Any, target: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OverflowError, UnicodeEncodeError) as error:
        raise DataError(
            f"{target} cannot hold a value of {source.paths[0]}: {str(error)[:160]}.",
            fix="write the source's own format, or choose columns with --columns.",
        ) from None


def write(
    source: Any,
    target: Path,
    file_type: str,
    examples: Mapping[str, np.ndarray],
    new: NewRows,
    overwrite: bool,
) -> None:
    """Write each row of a reader with its `new` values. `examples` has one of each new column."""
    outputs, is_compressed = Outputs([target], overwrite), target.suffix.lower() == ".gz"
    if is_compressed and file_type == "parquet":
        raise ArgumentError(f"{target}: Parquet is not written with gzip.", fix="drop '.gz'.")
    with outputs, system_errors(target, "written"), _conversions(source, target):
        if file_type == "parquet":
            _write_parquet(outputs.draft(target), source, examples, new)
        else:
            _write_text(outputs.draft(target), source, file_type, is_compressed, [*examples], new)
