"""Contributed layers on LoD tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid._arguments import whole_numbers, width_of
from lodflow.fluid._nests import convert_to_list
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import whole_number
from lodflow_core.errors import api
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike

__all__ = [
    "fused_embedding_seq_pool",
    "match_matrix_tensor",
    "sequence_topk_avg_pooling",
    "var_conv_2d",
]


@api
def fused_embedding_seq_pool(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    padding_idx: int | None = None,
    combiner: str = "sum",
    param_attr: ParamAttrLike = None,
    dtype: VarTypeLike = "float32",
) -> Variable:
    """The sum of the embeddings of each sequence of ids [rows, 1]: [sequences, size[1]].

    The table has the shape `size`. `padding_idx`, which may count from the end, adds nothing.
    """
    op_name = "fused_embedding_seq_pool"
    helper = LayerHelper(op_name)
    table = helper.create_parameter(param_attr, size, dtype)
    if padding_idx is None or padding_idx < 0:
        padding_idx = -1 if padding_idx is None else size[0] + padding_idx
    attrs = {"is_sparse": is_sparse, "combiner": combiner, "padding_idx": padding_idx}
    return helper.emit(op_name, {"W": table, "Ids": input}, attrs)


@api
def match_matrix_tensor(
    x: Variable,
    y: Variable,
    channel_num: int,
    act: str | None = None,
    param_attr: ParamAttrLike = None,
    dtype: VarTypeLike = "float32",
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """For each pair of sequences a of `x` and b of `y`, and each channel c, the grid a W[c] b^T.

    Returns the grids, each [channel_num, len(a), len(b)] laid out as one sequence of [values, 1],
    and the products x W as [values, 1].
    """
    op_name = "match_matrix_tensor"
    helper = LayerHelper(op_name, name=name, act=act)
    channels = whole_number(op_name, "channel_num", channel_num, 1)
    shape = [width_of(op_name, x, "x"), channels, width_of(op_name, y, "y")]
    inputs = {"X": x, "Y": y, "W": helper.create_parameter(param_attr, shape, dtype)}
    grids, products = helper.emit(op_name, inputs, {"dim_t": channels}, "Out Tmp")
    products.stop_gradient = True
    return helper.append_activation(grids), products


@api
def var_conv_2d(
    input: Variable,
    row: Variable,
    col: Variable,
    input_channel: int,
    output_channel: int,
    filter_size: Any,
    stride: Any = 1,
    param_attr: ParamAttrLike = None,
    act: str | None = None,
    dtype: VarTypeLike = "float32",
    name: str | None = None,
) -> Variable:
    """Convolve grids like those of `match_matrix_tensor`, with centred, zero-padded windows.

    The sequences of `row` and `col` give each grid's height and width, which `stride` divides.
    """
    op_name = "var_conv_2d"
    helper = LayerHelper(op_name, name=name, act=act)
    size, step = (
        convert_to_list(filter_size, 2, "filter_size"),
        convert_to_list(stride, 2, "stride"),
    )
    attrs = {
        "InputChannel": whole_number(op_name, "input_channel", input_channel, 1),
        "OutputChannel": whole_number(op_name, "output_channel", output_channel, 1),
        "KernelH": size[0],
        "KernelW": size[1],
        "StrideH": step[0],
        "StrideW": step[1],
    }
    shape = [output_channel, input_channel * size[0] * size[1]]
    weight = helper.create_parameter(param_attr, shape, dtype)
    inputs = {"X": input, "ROW": row, "COLUMN": col, "W": weight}
    return helper.append_activation(helper.emit(op_name, inputs, attrs, "Out Col")[0])


@api
def sequence_topk_avg_pooling(
    input: Variable, row: Variable, col: Variable, topks: Sequence[int], channel_num: int
) -> Variable:
    """For each row and channel of such grids, the sum of its k largest values divided by k.

    The result is [rows, channel_num * len(topks)], with the LoD of `row`.
    """
    op_name = "sequence_topk_avg_pooling"
    attrs = {"topks": whole_numbers(op_name, "topks", topks), "channel_num": channel_num}
    inputs = {"X": input, "ROW": row, "COLUMN": col}
    return LayerHelper(op_name).emit(op_name, inputs, attrs, "Out pos")[0]
