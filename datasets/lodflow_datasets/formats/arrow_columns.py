"""How a column is laid out in Arrow, for record files and Parquet alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from lodflow_datasets.columns import Block, ColumnType, Packed

SHAPED_FIELDS = ["data", "shape", "lengths"]


def _element_type(element: str | None) -> Any:
    if element in ("str", "bytes"):
        return pa.large_string() if element == "str" else pa.large_binary()
    return pa.from_numpy_dtype(element)


def arrow_type(column: ColumnType) -> Any:
    element, rank = _element_type(column.element), len(column.shape)
    if rank < 2:
        return pa.large_list(element) if rank else element
    parts = pa.large_list(element), pa.list_(pa.int64(), rank), pa.large_list(pa.int64())
    return pa.struct(zip(SHAPED_FIELDS, parts, strict=True))


def arrow_schema(types: Mapping[str, ColumnType], metadata: Any = None) -> Any:
    return pa.schema([(name, arrow_type(column)) for name, column in types.items()], metadata)


def _to_arrow(packed: Packed) -> Any:
    elements, rank = pa.array(packed.values, _element_type(packed.element)), packed.shapes.shape[1]
    if rank == 0:
        return elements
    data = pa.LargeListArray.from_arrays(packed.offsets, elements)
    if rank == 1:
        return data
    shapes = pa.FixedSizeListArray.from_arrays(packed.shapes.ravel(), rank)
    return pa.StructArray.from_arrays(
        [data, shapes, _to_arrow(packed.lod_lengths())], SHAPED_FIELDS
    )


def to_record_batch(block: Block, schema: Any) -> Any:
    return pa.RecordBatch.from_arrays([_to_arrow(packed) for packed in block], schema=schema)
