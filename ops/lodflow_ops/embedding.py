"""From ids to vectors."""

from __future__ import annotations

from typing import Any

from lodflow_core.base import whole_number
from lodflow_core.dispatch import replayed
from lodflow_core.primitives import (
    RangeReport,
    as_size,
    cast,
    checked_ids,
    iota,
    require_integer,
    subject,
    take,
    unsqueeze,
)
from lodflow_core.tensor import Tensor
from lodflow_ops.linear import checked_matrix
from lodflow_ops.quantized import Quantized, dequantize_columns


@replayed
def embedding(ids: Any, table: Any, *, padding_id: int | None = None) -> Tensor:
    """The rows of `table` [vocabulary, width] at `ids` [...]: [..., width], with the ids' LoD.

    `padding_id` gives zeros and no gradient. The table's gradient is sparse in rows.
    """
    ids = require_integer("embedding", ids, "the ids")
    table = checked_matrix("embedding", "the table", table, is_table=True)
    if padding_id is not None:
        padding_id = whole_number("embedding", "padding_id", padding_id, None)
    report = RangeReport(
        "embedding",
        "id",
        "the table, which has {limit} rows",
        subject(ids, "the ids"),
        "make the table as large as the vocabulary, or map unknown words to an id of their own.",
    )
    ids = checked_ids(ids, table.shape[0], report, ignore=padding_id)
    if isinstance(table, Quantized):
        return dequantize_columns(table.values, table.scale, ids, table.shape[1])
    return take(table, ids)


@replayed
def one_hot(ids: Any, classes: Any, dtype: Any = "float32") -> Tensor:
    """For `ids` [...], vectors [..., classes] that are 1 at the id and 0 elsewhere."""
    ids, classes = (
        require_integer("one_hot", ids, "the ids"),
        as_size("one_hot", "classes", classes),
    )
    fix = "ids run from 0 to classes - 1."
    report = RangeReport("one_hot", "id", "the {limit} classes", subject(ids, "the ids"), fix)
    return cast(unsqueeze(checked_ids(ids, classes, report), -1) == iota(classes), dtype)
