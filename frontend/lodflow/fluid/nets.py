"""Small networks that are often needed, built from layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lodflow.fluid import layers
from lodflow.fluid._arguments import known_sizes, require_variable
from lodflow.fluid.param_attr import ParamAttrLike
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, ShapeError, api
from lodflow_fluid.graph.variable import Variable

__all__ = [
    "glu",
    "img_conv_group",
    "scaled_dot_product_attention",
    "sequence_conv_pool",
    "simple_img_conv_pool",
]


@api
def simple_img_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: Any,
    pool_size: Any,
    pool_stride: Any,
    pool_padding: Any = 0,
    pool_type: str = "max",
    global_pooling: bool = False,
    conv_stride: Any = 1,
    conv_padding: Any = 0,
    conv_dilation: Any = 1,
    conv_groups: int = 1,
    param_attr: ParamAttrLike = None,
    bias_attr: ParamAttrLike = None,
    act: str | None = None,
    use_cudnn: bool = True,
) -> Variable:
    """`conv2d`, then `pool2d`."""
    geometry = (filter_size, conv_stride, conv_padding, conv_dilation, conv_groups)
    features = layers.conv2d(input, num_filters, *geometry, param_attr, bias_attr, use_cudnn, act)
    pooling = (pool_size, pool_type, pool_stride, pool_padding, global_pooling)
    return layers.pool2d(features, *pooling, use_cudnn)


@api
def img_conv_group(
    input: Variable,
    conv_num_filter: Sequence[int],
    pool_size: Any,
    conv_padding: Any = 1,
    conv_filter_size: Any = 3,
    conv_act: str | None = None,
    param_attr: ParamAttrLike = None,
    conv_with_batchnorm: Any = False,
    conv_batchnorm_drop_rate: Any = 0.0,
    pool_stride: Any = 1,
    pool_type: str = "max",
    use_cudnn: bool = True,
) -> Variable:
    """A `conv2d` for each of `conv_num_filter`, maybe with batch norm and dropout, then `pool2d`.

    A convolution's settings are given once for all, or as a list with one for each.
    """
    if not isinstance(conv_num_filter, list | tuple):
        raise ArgumentError(
            f"img_conv_group: conv_num_filter is {conv_num_filter!r:.60}.",
            fix="give a list with each convolution's number of filters.",
        )
    count = len(conv_num_filter)
    given = (
        conv_padding,
        conv_filter_size,
        param_attr,
        conv_with_batchnorm,
        conv_batchnorm_drop_rate,
    )
    settings = [each if isinstance(each, list | tuple) else [each] * count for each in given]
    if any(len(each) != count for each in settings):
        raise ArgumentError(
            f"img_conv_group: a list of settings does not have {count} entries.",
            fix="give one for each of conv_num_filter, or one value for all.",
        )
    x = input
    for filters, padding, size, attr, normalises, rate in zip(
        conv_num_filter, *settings, strict=True
    ):
        act = None if normalises else conv_act
        x = layers.conv2d(
            x, filters, size, padding=padding, param_attr=attr, use_cudnn=use_cudnn, act=act
        )
        if normalises:
            x = layers.batch_norm(x, conv_act)
            x = layers.dropout(x, rate) if rate else x
    return layers.pool2d(x, pool_size, pool_type, pool_stride, use_cudnn=use_cudnn)


@api
def sequence_conv_pool(
    input: Variable,
    num_filters: int,
    filter_size: int,
    param_attr: ParamAttrLike = None,
    act: str | None = "sigmoid",
    pool_type: str = "max",
    bias_attr: ParamAttrLike = None,
) -> Variable:
    """`sequence_conv` of [rows, width], then `sequence_pool`: [sequences, num_filters]."""
    features = layers.sequence_conv(
        input, num_filters, filter_size, param_attr=param_attr, bias_attr=bias_attr, act=act
    )
    return layers.sequence_pool(features, pool_type)


@api
def glu(input: Variable, dim: int = -1) -> Variable:
    """The first half of `input` along `dim`, times the sigmoid of the second."""
    values, gates = layers.split(input, 2, dim)
    return layers.elementwise_mul(values, layers.sigmoid(gates))


@api
def scaled_dot_product_attention(
    queries: Variable,
    keys: Variable,
    values: Variable,
    num_heads: int = 1,
    dropout_rate: float = 0.0,
) -> Variable:
    """Attention of `queries` [batch, n, width] over `keys` and `values` [batch, m, ...].

    With several heads, each input first goes through an `fc` of its own width.
    """
    op_name, inputs = "scaled_dot_product_attention", [queries, keys, values]
    heads = whole_number(op_name, "num_heads", num_heads, 1)
    widths = [
        known_sizes(op_name, require_variable(op_name, "an input", x), slice(-1, None))[0]
        for x in inputs
    ]
    if (
        any(len(x.shape) != 3 for x in inputs)
        or widths[0] != widths[1]
        or any(w % heads for w in widths)
    ):
        raise ShapeError(
            f"{op_name}: the shapes {', '.join(str(tuple(x.shape)) for x in inputs)} do not suit "
            f"{heads} heads.",
            fix="give each as [batch, time, width], with widths that num_heads divides, and one "
            "width for queries and keys.",
        )
    if heads > 1:
        projected = [layers.fc(x, width, 2) for x, width in zip(inputs, widths, strict=True)]
        queries, keys, values = (
            layers.transpose(layers.reshape(x, [0, 0, heads, width // heads]), [0, 2, 1, 3])
            for x, width in zip(projected, widths, strict=True)
        )
    scores = layers.matmul(
        layers.scale(queries, (widths[1] // heads) ** -0.5), keys, transpose_y=True
    )
    weights = layers.softmax(scores)
    mixed = layers.matmul(
        layers.dropout(weights, dropout_rate) if dropout_rate else weights, values
    )
    if heads == 1:
        return mixed
    return layers.reshape(layers.transpose(mixed, [0, 2, 1, 3]), [0, 0, widths[2]])
