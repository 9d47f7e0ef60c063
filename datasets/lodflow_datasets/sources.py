"""Datasets over Python objects, record files and MindRecord files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lodflow_core.base import flag, listed, shorten, whole_number
from lodflow_core.errors import ArgumentError, ArgumentTypeError, DataError, api, runs_user_code
from lodflow_core.files import warn
from lodflow_datasets import arguments
from lodflow_datasets.arguments import column_list, column_places
from lodflow_datasets.dataset import Columns, Dataset
from lodflow_datasets.formats.detect import type_from_content, type_from_name
from lodflow_datasets.formats.mindrecord_header import is_shape
from lodflow_datasets.formats.mindrecord_reader import MindRecordFile, resolve_shapes
from lodflow_datasets.formats.record_reader import RecordFile
from lodflow_datasets.formats.shards import existing_files, missing_shard
from lodflow_datasets.formats.tables import Table, TableRows
from lodflow_datasets.pipeline import generator, selection
from lodflow_datasets.pipeline.node import Node
from lodflow_datasets.readable import Readable
from lodflow_datasets.samplers import Sampler
from lodflow_datasets.values import Row

FileName = str | os.PathLike[str]
Files = FileName | Sequence[FileName]


def sampled(
    op_name: str,
    node: Node,
    shuffle: bool | None,
    num_shards: int | None,
    shard_id: int | None,
    equal_shards: bool,
    num_samples: int | None,
    sampler: Sampler | Iterable[int] | None = None,
) -> Node:
    """Apply the arguments that all sources share. `shuffle=None` shuffles."""
    if sampler is not None:
        if shuffle or num_shards is not None or shard_id is not None:
            raise ArgumentError(
                "A sampler decides the order, so shuffle and shards cannot be given."
            )
        if isinstance(sampler, Sampler):
            node = sampler._apply(node)
        elif isinstance(sampler, Iterable):
            node = selection.SamplerOrder(node, sampler)
        else:
            raise ArgumentTypeError(f"sampler is {shorten(sampler)}, not an iterable of indices.")
        shuffle = False
    if (num_shards is None) != (shard_id is None) or (equal_shards and num_shards is None):
        raise ArgumentError("Shards need both num_shards and shard_id.")
    if num_shards is not None:
        # Before the shuffle, so that shards cannot overlap even if their seeds differ.
        node = selection.shard(
            node, num_shards, shard_id, flag(op_name, "equal_shards", equal_shards)
        )
    if shuffle is None or flag(op_name, "shuffle", shuffle):
        node = selection.shuffle_all(node)
    if num_samples is not None and whole_number(op_name, "num_samples", num_samples):  # 0 is all
        node = selection.Slice(node, take=num_samples)
    return node


def choose_columns(node: Node, columns_list: Columns | None) -> None:
    """Narrow a source that reads only the columns it is asked for."""
    if columns_list is not None:
        column_places("columns_list", columns_list, node.columns)
        node.columns = column_list("columns_list", columns_list)


class GeneratorDataset(Dataset):
    """Rows from a Python object. A row is a tuple, or a dict, with one value for each column.

    `source` is a function that returns an iterator, an iterable, or an object with `__getitem__`
    and `__len__`. The last kind is shuffled unless `shuffle=False`, and only it is read by
    `num_parallel_workers` processes (threads, without `python_multiprocessing`). Values are cast
    to `column_types`. Each row is in exactly one shard unless `equal_shards` is set.
    """

    @runs_user_code
    def __init__(
        self,
        source: Any,
        column_names: Columns | None = None,
        column_types: Sequence[Any] | None = None,
        schema: None = None,
        num_samples: int | None = None,
        num_parallel_workers: int = 1,
        shuffle: bool | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: Any = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        collate_fn: Callable[..., Any] | None = None,
        *,
        equal_shards: bool = False,
    ) -> None:
        arguments.unsupported("GeneratorDataset", schema=schema)
        reader = _row_reader(column_list("column_names", column_names), column_types)
        workers = arguments.worker_count("GeneratorDataset", num_parallel_workers)
        processes = flag("GeneratorDataset", "python_multiprocessing", python_multiprocessing)
        node: Node
        is_usable = (
            callable(source) or isinstance(source, Iterable) or generator.is_indexable(source)
        )
        if not is_usable or isinstance(source, str | bytes):
            raise ArgumentTypeError(
                f"source is {shorten(source)}, which gives no rows.",
                fix="pass a generator function, an iterable, or an object with __getitem__ and "
                "__len__.",
            )
        if generator.is_indexable(source) and not isinstance(source, Readable):
            node = generator.IndexedSource(source, reader, workers, processes)
        elif sampler is None and batch_sampler is None:
            node, shuffle = generator.IterableSource(source, reader), shuffle or False
        else:
            raise ArgumentError("A sampler needs a source with __getitem__ and __len__.")
        if batch_sampler is None:
            if collate_fn is not None:
                raise ArgumentError(
                    "collate_fn needs a batch_sampler.", fix="or use batch(per_batch_map=...)."
                )
        elif shuffle or any(a is not None for a in (sampler, num_samples, num_shards, shard_id)):
            raise ArgumentError("A batch_sampler decides the order, so nothing else may.")
        else:
            collate = collate_fn and arguments.function("collate_fn", collate_fn)
            node, shuffle = generator.SampledBatch(node, batch_sampler, collate), False
        super().__init__(
            sampled(
                "GeneratorDataset",
                node,
                shuffle,
                num_shards,
                shard_id,
                equal_shards,
                num_samples,
                sampler,
            )
        )


def _row_reader(columns: tuple[str, ...], column_types: Any) -> generator.RowReader:
    if column_types is None:
        return generator.RowReader(columns)
    given = column_types if isinstance(column_types, list | tuple) else [column_types]
    if len(given) != len(columns):
        raise ArgumentError(f"column_types has {len(given)} types for {len(columns)} columns.")
    return generator.RowReader(columns, [arguments.element_dtype("column_types", t) for t in given])


def _open_table(path: Path) -> Table:
    kind = type_from_content(path)
    if kind == "record":
        return RecordFile(path)
    if kind in ("parquet", "arrow"):
        raise DataError(
            f"{path} is {kind.title()} data from another program, not a record file.",
            fix=f"open it with {kind.title()}Dataset.",
        )
    if kind is None and type_from_name(path) != "mindrecord":
        raise DataError(
            f"{path} is damaged, or is neither a lodflow record file nor a MindRecord file.",
            fix="`lodflow inspect` tells other formats; for MindRecord, name the file without .db.",
        )
    return MindRecordFile(path)


def _with_other_shards(table: Table) -> list[Table]:
    tables = []
    for path in table.shard_paths():
        if not path.exists():
            raise missing_shard(path, table.path)
        tables.append(table if path == table.path else _open_table(path))
        if tables[-1].set_id != table.set_id or tables[-1].shard_paths() != table.shard_paths():
            raise DataError(
                f"{path} and {table.path} come from different saves.", fix="save the set again."
            )
    return tables


def _given_shapes(shapes: Any) -> dict[str, tuple[int, ...]]:
    if shapes is not None and not (
        isinstance(shapes, Mapping)
        and all(isinstance(s, list | tuple) and s and is_shape(list(s)) for s in shapes.values())
    ):
        raise ArgumentError(
            f"shapes is {shorten(shapes)}.", fix="write shapes={'x': (2, -1)}, with at most one -1."
        )
    return {name: tuple(shape) for name, shape in (shapes or {}).items()}


def open_tables(dataset_files: Files, shapes: Any = None) -> TableRows:
    """Open a list of files, or one file and those that were saved together with it."""
    if isinstance(dataset_files, list | tuple):
        tables = [_open_table(path) for path in existing_files("dataset_files", dataset_files)]
    else:
        path = existing_files("dataset_files", dataset_files)[0]
        tables = _with_other_shards(_open_table(path))
    mindrecords = [table for table in tables if isinstance(table, MindRecordFile)]
    if warning := resolve_shapes(mindrecords, _given_shapes(shapes)):
        warn(warning)
    return TableRows(tables)


class RecordDataset(Dataset):
    """Rows of files that `save` wrote, memory-mapped, in their saved order unless `shuffle`.

    One name opens that file and those saved with it; a list opens only the files listed. Each
    row is in exactly one shard unless `equal_shards` is set.
    """

    @api
    def __init__(
        self,
        dataset_files: Files,
        columns_list: Columns | None = None,
        *,
        shuffle: bool = False,
        num_shards: int | None = None,
        shard_id: int | None = None,
        equal_shards: bool = False,
        num_samples: int | None = None,
    ) -> None:
        node = open_tables(dataset_files)
        choose_columns(node, columns_list)
        shuffle = flag("RecordDataset", "shuffle", shuffle)
        super().__init__(
            sampled("RecordDataset", node, shuffle, num_shards, shard_id, equal_shards, num_samples)
        )


class MindDataset(Dataset):
    """Rows of MindRecord files or of lodflow's record files, with MindSpore's arguments.

    As there, rows are shuffled unless `shuffle=False`, and columns are sorted by name. `shapes`
    gives `{column: shape}`, with -1 on the axis that varies, for a MindRecord file whose header
    holds only the first row's shape.
    """

    @api
    def __init__(
        self,
        dataset_files: Files,
        columns_list: Columns | None = None,
        num_parallel_workers: int | None = None,
        shuffle: bool | None = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        sampler: Sampler | Iterable[int] | None = None,
        padded_sample: Mapping[str, Any] | None = None,
        num_padded: int | None = None,
        num_samples: int | None = None,
        cache: None = None,
        *,
        equal_shards: bool = False,
        shapes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        arguments.unsupported("MindDataset", cache=cache)
        arguments.worker_count("MindDataset", num_parallel_workers)
        tables = open_tables(dataset_files, shapes)
        choose_columns(tables, sorted(tables.columns) if columns_list is None else columns_list)
        node: Node = tables
        if (padded_sample is None) != (num_padded is None):
            raise ArgumentError("padded_sample and num_padded go together.")
        if padded_sample is not None:
            copies = whole_number("MindDataset", "num_padded", num_padded)
            node = generator.PaddedSource(tables, _padding_row(tables, padded_sample), copies)
        super().__init__(
            sampled(
                "MindDataset",
                node,
                shuffle,
                num_shards,
                shard_id,
                equal_shards,
                num_samples,
                sampler,
            )
        )


def _padding_row(tables: TableRows, sample: Mapping[str, Any]) -> Row:
    if not isinstance(sample, Mapping) or set(tables.columns) - sample.keys():
        raise ArgumentError(f"padded_sample needs the keys {listed(tables.columns)}.")
    dtypes = [arguments.element_dtype("A column", tables.types[n].element) for n in tables.columns]
    values = tuple(sample[name] for name in tables.columns)
    return generator.RowReader(tables.columns, dtypes)(tables.size(), values)
