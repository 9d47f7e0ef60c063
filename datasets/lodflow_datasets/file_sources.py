"""Datasets over CSV, TSV, JSON Lines, CoNLL, Parquet and Arrow files."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lodflow_core.base import flag, listed, shorten, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_core.files import existing_file
from lodflow_datasets import arguments
from lodflow_datasets.arguments import column_list
from lodflow_datasets.dataset import Columns, Dataset
from lodflow_datasets.formats.columnar import ColumnarRows
from lodflow_datasets.formats.conll import ConllRows
from lodflow_datasets.formats.delimited import Dialect
from lodflow_datasets.formats.detect import check_file_type, detect_type, type_from_content
from lodflow_datasets.formats.json_lines import JsonLinesRows
from lodflow_datasets.formats.lines import check_encoding
from lodflow_datasets.formats.record_reader import has_index
from lodflow_datasets.formats.shards import existing_files, first_of_set
from lodflow_datasets.formats.text_rows import DelimitedRows, TextRows
from lodflow_datasets.pipeline.node import Node
from lodflow_datasets.sources import (
    FileName,
    Files,
    MindDataset,
    RecordDataset,
    choose_columns,
    open_tables,
    sampled,
)

Types = Mapping[str, Any] | None
_DEFAULT_TYPES = {str: "str", int: np.dtype(np.int32), float: np.dtype(np.float32)}


def _declare(node: TextRows, column_types: Types) -> None:
    if column_types is not None and not isinstance(column_types, Mapping):
        raise ArgumentTypeError(
            f"column_types is {shorten(column_types)}, not a dict.", fix="write {'label': 'int32'}."
        )
    for name, given in (column_types or {}).items():
        arguments.column_places("column_types", name, node.columns)
        dtype = arguments.element_dtype("column_types", given)
        node.declared[name] = "str" if dtype.kind == "U" else dtype


def _delimited(
    op_name: str,
    dataset_files: Files,
    is_csv: bool,
    field_delim: str | None,
    column_names: Columns | None,
    header: bool | None,
    skip_lines: int,
    encoding: str | None,
    quoted: bool | None = None,
) -> DelimitedRows:
    if field_delim is not None and not (
        isinstance(field_delim, str) and len(field_delim) == 1 and field_delim not in '"\r\n'
    ):
        raise ArgumentError(f"field_delim is {shorten(field_delim)}, not one separating character.")
    if header is not None and not flag(op_name, "header", header) and column_names is None:
        raise ArgumentError(
            "Without a header line the columns have no names.", fix="give column_names."
        )
    names = None if column_names is None else column_list("column_names", column_names)
    skipped = whole_number(op_name, "skip_lines", skip_lines)
    quoted = None if quoted is None else flag(op_name, "quoted", quoted)
    dialect = Dialect(is_csv, field_delim, check_encoding(encoding), names, header, skipped, quoted)
    return DelimitedRows(existing_files("dataset_files", dataset_files), dialect)


class CSVDataset(Dataset):
    """Rows of CSV files, with MindSpore's arguments. As there, rows are shuffled unless
    `shuffle=False`, and cells are strings unless `column_defaults` has an int (int32) or a float
    (float32) for their column, which also stands in for an empty cell.

    `infer_types` finds numbers and JSON lists instead, and `column_types` declares some. The first
    line names the columns; with `column_names` it is data, unless it repeats them or `header` is
    set. A title above it is passed over; `skip_lines` says outright how many lines that has.
    """

    @api
    def __init__(
        self,
        dataset_files: Files,
        field_delim: str | None = None,
        column_defaults: Sequence[Any] | None = None,
        column_names: Columns | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool = True,
        num_shards: int | None = None,
        shard_id: int | None = None,
        cache: None = None,
        *,
        columns_list: Columns | None = None,
        column_types: Types = None,
        infer_types: bool = False,
        header: bool | None = None,
        skip_lines: int = 0,
        encoding: str | None = None,
        equal_shards: bool = False,
    ) -> None:
        arguments.unsupported("CSVDataset", cache=cache)
        arguments.worker_count("CSVDataset", num_parallel_workers)
        node = _delimited(
            "CSVDataset",
            dataset_files,
            True,
            field_delim,
            column_names,
            header,
            skip_lines,
            encoding,
        )
        if not flag("CSVDataset", "infer_types", infer_types):
            node.declared = dict.fromkeys(node.columns, "str")
        if column_defaults is not None:
            kinds = [_DEFAULT_TYPES.get(type(default)) for default in column_defaults]
            if len(kinds) != len(node.columns) or any(kind is None for kind in kinds):
                raise ArgumentError(
                    f"column_defaults needs an int, a float or a str for each of the columns "
                    f"{listed(node.columns)}."
                )
            node.declared = dict(zip(node.columns, kinds, strict=True))
            node.defaults = dict(zip(node.columns, column_defaults, strict=True))
            node.dialect.keeps_empty_rows = True
        _declare(node, column_types)
        choose_columns(node, columns_list)
        super().__init__(
            sampled("CSVDataset", node, shuffle, num_shards, shard_id, equal_shards, num_samples)
        )


class TSVDataset(Dataset):
    """Rows of tab-separated files, with arguments as for `CSVDataset`, but in order unless
    `shuffle` is set.

    A quote is text, unless the file is quoted as R, pandas or a spreadsheet does it. `quoted` says
    outright whether quotes enclose fields.
    """

    @api
    def __init__(
        self,
        dataset_files: Files,
        columns_list: Columns | None = None,
        *,
        column_names: Columns | None = None,
        column_types: Types = None,
        infer_types: bool = False,
        field_delim: str | None = None,
        header: bool | None = None,
        skip_lines: int = 0,
        encoding: str | None = None,
        quoted: bool | None = None,
        shuffle: bool = False,
    ) -> None:
        node = _delimited(
            "TSVDataset",
            dataset_files,
            False,
            field_delim,
            column_names,
            header,
            skip_lines,
            encoding,
            quoted,
        )
        if not flag("TSVDataset", "infer_types", infer_types):
            node.declared = dict.fromkeys(node.columns, "str")
        _declare(node, column_types)
        choose_columns(node, columns_list)
        super().__init__(_ordered("TSVDataset", node, shuffle))


def _ordered(op_name: str, node: Node, shuffle: bool) -> Node:
    return sampled(op_name, node, flag(op_name, "shuffle", shuffle), None, None, False, None)


def _choose_fields(node: Node, columns_list: Columns | None) -> None:
    """Narrow a source, where the name of a struct stands for all its fields."""
    if columns_list is not None:
        chosen: list[str] = []
        for name in column_list("columns_list", columns_list):
            fields = [column for column in node.columns if column.startswith(f"{name}.")]
            chosen += fields if fields and name not in node.columns else [name]
        choose_columns(node, chosen)


class JSONLinesDataset(Dataset):
    """Rows of files with one JSON object a line. Lists become arrays, ragged ones with a LoD.

    A nested object gives a column for each key, named as in "answers.text". Unless `column_types`
    declares them all, types are found in a first pass over the files.
    """

    @api
    def __init__(
        self,
        dataset_files: Files,
        columns_list: Columns | None = None,
        *,
        column_types: Types = None,
        encoding: str | None = None,
        shuffle: bool = False,
    ) -> None:
        paths = existing_files("dataset_files", dataset_files)
        node = JsonLinesRows(paths, check_encoding(encoding), columns_list is not None)
        _declare(node, column_types)
        _choose_fields(node, columns_list)
        super().__init__(_ordered("JSONLinesDataset", node, shuffle))


class CoNLLDataset(Dataset):
    """The sentences of files with one word a line, as the columns "words" and "tags" of strings.

    It reads CoNLL-2003, CoNLL-U, Universal NER, WNUT and other such files. `word_column` and
    `tag_column` count from 0, or from -1 for the last, and are needed only where the file leaves
    a doubt. The tags of CoNLL-U are its universal parts of speech.
    """

    @api
    def __init__(
        self,
        dataset_files: Files,
        columns_list: Columns | None = None,
        *,
        word_column: int | None = None,
        tag_column: int | None = None,
        encoding: str | None = None,
        shuffle: bool = False,
    ) -> None:
        word, tag = (
            None if place is None else whole_number("CoNLLDataset", name, place, None)
            for name, place in (("word_column", word_column), ("tag_column", tag_column))
        )
        paths = existing_files("dataset_files", dataset_files)
        node = ConllRows(paths, check_encoding(encoding), word, tag)
        choose_columns(node, columns_list)
        node.find_layouts()
        super().__init__(_ordered("CoNLLDataset", node, shuffle))


class _ColumnarDataset(Dataset):
    @api
    def __init__(
        self, dataset_files: Files, columns_list: Columns | None = None, *, shuffle: bool = False
    ) -> None:
        paths = existing_files("dataset_files", dataset_files)
        node: Node
        if all(type_from_content(path) == "record" and has_index(path) for path in paths):
            node = open_tables(dataset_files)
        else:
            node = ColumnarRows(paths)
        _choose_fields(node, columns_list)
        super().__init__(_ordered(type(self).__name__, node, shuffle))


class ParquetDataset(_ColumnarDataset):
    """Rows of Parquet files. Lists become arrays, ragged ones with a LoD. A struct gives a column
    for each field, named as in "answers.text"."""


class ArrowDataset(_ColumnarDataset):
    """Rows of Arrow IPC files or streams, such as Feather files and Hugging Face's caches."""


def file_and_type(path: FileName, file_type: str | None) -> tuple[Path, str]:
    check_file_type(file_type)
    file = existing_file("path", first_of_set(path))
    return file, file_type or detect_type(file)


@api
def open_dataset(path: FileName, file_type: str | None = None, **options: Any) -> Dataset:
    """Open a file of any supported format, in order and with its types inferred.

    The format is told by the file's first bytes or its suffix, unless `file_type` names it.
    `options` go to that format's dataset class.
    """
    file, file_type = file_and_type(path, file_type)
    reader, usual = _READERS[file_type]
    for name in options.keys() - inspect.signature(reader.__init__).parameters.keys():
        raise ArgumentError(f"{file} is read as {file_type}, for which {name} has no meaning.")
    return reader(file, **{**usual, **options})


_READERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "record": (RecordDataset, {}),
    "mindrecord": (MindDataset, {"shuffle": False}),
    "parquet": (ParquetDataset, {}),
    "arrow": (ArrowDataset, {}),
    "csv": (CSVDataset, {"shuffle": False, "infer_types": True}),
    "tsv": (TSVDataset, {"infer_types": True}),
    "jsonl": (JSONLinesDataset, {}),
    "conll": (CoNLLDataset, {}),
}
