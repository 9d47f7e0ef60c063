"""Layers that reduce along dense axes, or find the largest or the distinct elements."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._arguments import int_list, require_variable
from lodflow.fluid.layer_helper import LayerHelper
from lodflow.fluid.layers._common import apply, generated, variable_or
from lodflow.fluid.layers.ops import exp
from lodflow_core.errors import api
from lodflow_fluid.graph.layer_replay import replayed_layer
from lodflow_fluid.graph.variable import Variable
from lodflow_fluid.var_types import VarTypeLike, var_type

__all__ = [
    "logsumexp",
    "mean",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "topk",
    "unique",
    "unique_with_counts",
]


def _reduction(op_type: str, meaning: str) -> Any:
    def layer(
        input: Variable, dim: Any = None, keep_dim: bool = False, name: str | None = None
    ) -> Variable:
        axes = [] if dim is None else int_list(op_type, "dim", dim)
        return apply(op_type, input, name, dim=axes or [0], keep_dim=keep_dim, reduce_all=not axes)

    rule = "over the axes `dim`, by default all. Without an axis left, the shape is [1]."
    return generated(op_type, f"{meaning} {rule}", layer)


reduce_sum = _reduction("reduce_sum", "The sum")
reduce_mean = _reduction("reduce_mean", "The mean")
reduce_max = _reduction("reduce_max", "The greatest element")
reduce_min = _reduction("reduce_min", "The least element")
reduce_prod = _reduction("reduce_prod", "The product")
reduce_all = _reduction("reduce_all", "Whether every element is true,")
reduce_any = _reduction("reduce_any", "Whether some element is true,")


@replayed_layer
def mean(x: Variable, name: str | None = None) -> Variable:
    """The mean of all elements: [1]."""
    return apply("mean", x, name)


@api
def logsumexp(
    x: Variable,
    dim: Any = None,
    keepdim: bool = False,
    out: Variable | None = None,
    name: str | None = None,
) -> Variable:
    """log(reduce_sum(exp(x), dim)), written to `out` if given."""
    total = reduce_sum(exp(x), dim, keepdim)
    return LayerHelper("log", name=name).emit("log", {"X": total}, out=out)


@replayed_layer
def topk(input: Variable, k: Any, name: str | None = None) -> tuple[Variable, Variable]:
    """The `k` greatest of each vector [..., n] and their indices: [..., k].

    A gradient passes only if `stop_gradient` of the values is set to False.
    """
    inputs, attrs = variable_or(k, "K", "k")
    values, indices = LayerHelper("top_k", name=name).emit(
        "top_k", {"X": input, **inputs}, attrs, "Out Indices"
    )
    values.stop_gradient = indices.stop_gradient = True
    return values, indices


@api
def unique(x: Variable, dtype: VarTypeLike = "int32") -> tuple[Variable, Variable]:
    """The distinct elements of a vector in order of appearance, and each one's place in them."""
    inputs = {"X": require_variable("unique", "x", x)}
    return LayerHelper("unique").emit("unique", inputs, {"dtype": var_type(dtype)}, "Out Index")


@api
def unique_with_counts(
    x: Variable, dtype: VarTypeLike = "int32"
) -> tuple[Variable, Variable, Variable]:
    """As `unique`, and how often each distinct element occurs."""
    op_name = "unique_with_counts"
    return LayerHelper(op_name).emit(
        op_name, {"X": x}, {"dtype": var_type(dtype)}, "Out Index Count"
    )
