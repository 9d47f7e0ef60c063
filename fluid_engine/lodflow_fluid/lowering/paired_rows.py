"""The check that predictions and labels pair up row by row."""

from __future__ import annotations

from lodflow_core.errors import ShapeError
from lodflow_core.host import require
from lodflow_core.ir import identical
from lodflow_core.primitives import subject
from lodflow_core.tensor import Tensor


def require_paired_rows(x: Tensor, label: Tensor, op_name: str = "square_error_cost") -> None:
    """Refuse a column against a flat vector, which would pair every row with every label."""
    flat_one, column = sorted((x.shape, label.shape), key=len)
    if flat_one and len(column) == len(flat_one) + 1 and identical(column[-1], 1):
        names = subject(x), subject(label, "the label")
        require(
            flat_one[-1] == 1,
            lambda: ShapeError(
                f"{op_name}: {names[0]} has the shape {tuple(x.shape)} and {names[1]} has "
                f"{tuple(label.shape)}, so every row would be compared with every label.",
                fix="give both the shape [rows, 1], as reshape(-1, 1) does.",
            ),
        )
