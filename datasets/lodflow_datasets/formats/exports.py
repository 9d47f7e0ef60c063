"""Write Parquet, CSV, TSV and JSON Lines."""

from __future__ import annotations

import contextlib
import csv
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from lodflow_core.errors import DataError
from lodflow_datasets.arguments import shorten
from lodflow_datasets.columns import Block, ColumnType, join_blocks
from lodflow_datasets.formats.arrow_columns import arrow_schema, to_record_batch
from lodflow_datasets.formats.parquet_seal import SEAL_KEY, UNSEALED, seal_parquet
from lodflow_datasets.pipeline.node import unpack
from lodflow_datasets.values import UnfitValueError, to_nested_lists

_BLOCKS_PER_ROW_GROUP = 32
_SEPARATORS = re.compile(r"[\t\r\n]")


def write_parquet(path: Path, types: Mapping[str, ColumnType], blocks: Iterable[Block]) -> None:
    import pyarrow.parquet  # slow to import, and most runs never need it

    schema, group = arrow_schema(types), []
    with (
        open(path, "wb") as file,
        pyarrow.parquet.ParquetWriter(file, schema, write_page_checksum=True) as writer,
    ):
        for block in blocks:
            group.append(block)
            if len(group) == _BLOCKS_PER_ROW_GROUP:
                writer.write_batch(to_record_batch(join_blocks(group), schema))
                group = []
        if group:
            writer.write_batch(to_record_batch(join_blocks(group), schema))
        writer.add_key_value_metadata({SEAL_KEY: UNSEALED})
    seal_parquet(path)


class TextLimits:
    """Refuses what a text format would not give back."""

    def __init__(self, file_type: str, columns: Sequence[str]) -> None:
        self._is_tsv, self._columns, self._blank_cells = file_type == "tsv", columns, 0
        if self._is_tsv and any(map(_SEPARATORS.search, columns)):
            raise DataError("TSV cannot hold a column name with a tab or a line end in it.")

    def __call__(self, number: int, name: str, value: Any, column: ColumnType) -> None:
        if column.element == "bytes":
            raise UnfitValueError("a text file cannot hold bytes", "decode them, or use Parquet.")
        if not self._is_tsv:
            return
        text = value.item() if column.element == "str" and not column.shape else "."
        if _SEPARATORS.search(text):
            raise UnfitValueError(
                f"TSV cannot hold the tab or line end in {shorten(text)}", "use CSV."
            )
        earlier = 0 if name == self._columns[0] else self._blank_cells
        self._blank_cells = earlier + (not text.strip())
        if self._blank_cells == len(self._columns):
            raise UnfitValueError("in TSV this row would be a blank line", "use CSV.")


@contextlib.contextmanager
def _text_file(path: Path, is_compressed: bool) -> Iterator[IO[str]]:
    with open(path, "wb") as file:
        stream: Any = gzip.GzipFile("", "wb", 6, file, mtime=0) if is_compressed else file
        with io.TextIOWrapper(stream, "utf-8", newline="") as text:
            yield text


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def write_text(
    path: Path, columns: Sequence[str], blocks: Iterable[Block], file_type: str, is_compressed: bool
) -> None:
    rows = ([to_nested_lists(value) for value in row] for row in unpack(blocks))
    with _text_file(path, is_compressed) as file:
        if file_type == "jsonl":
            file.writelines(_to_json(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
            return
        cells = ([_to_json(v) if isinstance(v, list) else v for v in row] for row in rows)
        if file_type == "tsv":
            file.write("\t".join(columns) + "\n")
            file.writelines("\t".join(map(str, row)) + "\n" for row in cells)
        else:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
            writer.writerow(columns)
            writer.writerows(cells)
