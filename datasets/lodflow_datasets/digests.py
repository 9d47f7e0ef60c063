"""Checksums that let a resumed iterator detect changed data."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lodflow_core.errors import DataError
from lodflow_datasets.formats.mindrecord_reader import MindRecordFile
from lodflow_datasets.formats.tables import TableRows
from lodflow_datasets.pipeline.generator import IndexedSource
from lodflow_datasets.pipeline.node import Node, Run

# Larger data is sampled evenly, so that saving a state stays quick.
_MAX_ROWS = 2**17
_MAX_ELEMENTS = 4096
_MAX_BLOCKS, _BLOCK_BYTES = 1024, 2**16


def _even_sample(size: int, limit: int) -> range:
    return range(0, size, -(-size // limit) or 1)


def row_digest(row: Iterable[Any]) -> int:
    """A checksum of the values of a row or a batch."""
    digest = 0
    for value in map(np.asarray, row):
        if value.size > _MAX_ELEMENTS:
            value = value.flat[:: value.size // _MAX_ELEMENTS]
        is_text = value.dtype.kind in "OSU"
        digest = zlib.crc32(ascii(value.tolist()).encode() if is_text else value.tobytes(), digest)
    return digest


def _file_digest(path: Path) -> int:
    digest = 0
    with path.open("rb") as file:
        for block in _even_sample(path.stat().st_size // _BLOCK_BYTES + 1, _MAX_BLOCKS):
            file.seek(block * _BLOCK_BYTES)
            digest = zlib.crc32(file.read(_BLOCK_BYTES), digest)
    return digest


def _list_digests(node: IndexedSource) -> list[int]:
    with Run.preview(0) as run:
        positions = iter([np.array(_even_sample(node.size(), _MAX_ROWS), np.int64)])
        try:
            return [row_digest(row) for row in node.read(run, positions)]
        except DataError:  # reported if that row is ever used
            return []


def _files_of(node: Node) -> Sequence[Path] | None:
    if isinstance(node, TableRows):  # the checksums of a record file are in its `identity`
        return [table.path for table in node.tables if isinstance(table, MindRecordFile)]
    return getattr(node, "paths", None)


def _is_list(node: Node) -> bool:
    return isinstance(node, IndexedSource) and node.is_in_memory


def covers(pipeline: Node) -> bool:
    """Whether all the data comes from lists and files, and none from the user's code."""
    sources = (node for node in pipeline.walk() if not node.inputs)
    return pipeline.is_countable and all(_is_list(n) or n.identity() is not None for n in sources)


def source_digests(pipeline: Node) -> list[tuple[int, int]]:
    """Two checksums for each source that is a list or files: without and with the order."""
    digests = []
    for node in pipeline.walk():
        if isinstance(node, IndexedSource) and node.is_in_memory:
            parts = _list_digests(node)
        elif paths := _files_of(node):
            parts = [_file_digest(path) for path in paths]
        else:
            continue
        digests.append((sum(parts), zlib.crc32(np.array(parts, "<u4").data)))
    return digests
