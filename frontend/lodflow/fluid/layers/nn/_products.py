"""Layers that multiply matrices and vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lodflow.fluid._arguments import known_sizes, require_variable, require_variables
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import named
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import whole_number
from lodflow_core.errors import ShapeError, api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable

__all__ = ["addmm", "bilinear_tensor_product", "bmm", "cos_sim", "dot", "fc", "matmul", "mul"]


@api
def fc(
    input: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """act(input @ weight + bias): the axes from `num_flatten_dims` on become one of `size`.

    Several inputs get a weight each, and their products are added.
    """
    inputs, size = require_variables("fc", "the input", input), whole_number("fc", "size", size, 1)
    kept = whole_number("fc", "num_flatten_dims", num_flatten_dims, -1)
    helper = LayerHelper(
        "fc", name=name, input=inputs, param_attr=param_attr, bias_attr=bias_attr, act=act
    )
    dtype, terms = helper.input_dtype(), []
    kept = len(inputs[0].shape) - 1 if kept == -1 else kept
    for x, attr in helper.iter_inputs_and_params():
        if not 0 < kept < len(x.shape):
            raise ShapeError(
                f"fc: the input {x.name!r} has the shape {tuple(x.shape)}, and num_flatten_dims "
                f"is {num_flatten_dims}, which leaves no axis for the rows or the features.",
                fix="give [rows, features]; layers.reshape(x, [-1, 1]) makes a vector a column.",
            )
        width = math.prod(known_sizes("fc", x, slice(kept, None)))
        weight = helper.create_parameter(attr, [width, size], dtype)
        terms.append(helper.emit("mul", {"X": x, "Y": weight}, {"x_num_col_dims": kept}))
    total = terms[0] if len(terms) == 1 else helper.emit("sum", {"X": terms})
    bias = helper.create_parameter(helper.bias_attr, [size], dtype, is_bias=True)
    if bias is not None:
        total = helper.emit("elementwise_add", {"X": total, "Y": bias}, {"axis": kept})
    return helper.append_activation(total)


@replayed_layer
def mul(
    x: Variable,
    y: Variable,
    x_num_col_dims: int = 1,
    y_num_col_dims: int = 1,
    name: str | None = None,
) -> Variable:
    """The product of `x` and `y` as matrices, whose rows are their first so many axes."""
    attrs = {"x_num_col_dims": x_num_col_dims, "y_num_col_dims": y_num_col_dims}
    return LayerHelper("mul", name=name).emit("mul", {"X": x, "Y": y}, attrs)


@replayed_layer
def matmul(
    x: Variable,
    y: Variable,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Variable:
    """alpha * x @ y: [..., n, k] by [..., k, m] gives [..., n, m]. Two vectors give [1]."""
    attrs = {"transpose_X": transpose_x, "transpose_Y": transpose_y, "alpha": alpha}
    return LayerHelper("matmul", name=name).emit("matmul", {"X": x, "Y": y}, attrs)


@api
def bmm(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """[batch, n, k] by [batch, k, m] gives [batch, n, m]."""
    return LayerHelper("bmm", name=name).emit("bmm", {"X": x, "Y": y})


@api
def dot(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """The inner products of vectors [..., n]: [..., 1]."""
    return LayerHelper("dot", name=name).emit("dot", {"X": x, "Y": y}, out=named(name))


@api
def addmm(
    input: Variable,
    x: Variable,
    y: Variable,
    alpha: float = 1.0,
    beta: float = 1.0,
    name: str | None = None,
) -> Variable:
    """beta * input + alpha * x @ y, for matrices."""
    inputs = {"Input": input, "X": x, "Y": y}
    return LayerHelper("addmm", name=name).emit("addmm", inputs, {"Alpha": alpha, "Beta": beta})


@api
def bilinear_tensor_product(
    x: Variable,
    y: Variable,
    size: int,
    act: str | None = None,
    name: str | None = None,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
) -> Variable:
    """x[r] @ weight[i] @ y[r] + bias[i], for `x` [rows, m] and `y` [rows, n]: [rows, size]."""
    op_name = "bilinear_tensor_product"
    size = whole_number(op_name, "size", size, 1)
    widths = [
        known_sizes(op_name, require_variable(op_name, "an input", each), slice(1, 2))[0]
        for each in (x, y)
    ]
    helper = LayerHelper(op_name, name=name, act=act)
    weight = helper.create_parameter(param_attr, [size, *widths], x.dtype)
    bias = helper.create_parameter(bias_attr, [1, size], x.dtype, is_bias=True)
    inputs = {"X": x, "Y": y, "Weight": weight, "Bias": bias}
    return helper.append_activation(helper.emit(op_name, inputs))


@api
def cos_sim(X: Variable, Y: Variable) -> Variable:
    """The cosine between each row of `X` and that of `Y`, or its only one: [rows, 1]."""
    return LayerHelper("cos_sim").emit("cos_sim", {"X": X, "Y": Y}, outputs="Out XNorm YNorm")[0]
