"""Op types on 8-bit weights, which a predictor puts in place of `mul` and `lookup_table`."""

from __future__ import annotations

from lodflow_core.primitives import reshaped
from lodflow_core.tensor import Tensor
from lodflow_fluid.op_table import Long, operator
from lodflow_fluid.operators._dense import as_matrix
from lodflow_fluid.operators.indices import without_last_axis
from lodflow_ops import functional as ops
from lodflow_ops.linear import checked_linear
from lodflow_ops.quantized import Quantized


@operator("quantized_mul")
def _mul(X: Tensor, Values: Tensor, Scale: Tensor, *, depth: int, x_num_col_dims: int) -> Tensor:
    weight = Quantized(Values, Scale, (depth, Scale.shape[0]), is_table=False)
    rows = checked_linear("mul (fc)", as_matrix(X, x_num_col_dims), weight, None)
    return reshaped(rows, (*X.shape[:x_num_col_dims], Scale.shape[0]), X.lod)


@operator("quantized_lookup_table")
def _lookup_table(
    Ids: Tensor, Values: Tensor, Scale: Tensor, *, depth: int, has_column: bool, padding_idx: Long
) -> Tensor:
    table = Quantized(Values, Scale, (Scale.shape[0], depth), is_table=True)
    ids = without_last_axis("embedding", Ids) if has_column else Ids
    return ops.embedding(ids, table, padding_id=None if padding_idx == -1 else padding_idx)
