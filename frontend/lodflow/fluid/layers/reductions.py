"""Layers that reduce, accumulate or sort along dense axes."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.framework import Variable
from lodflow.fluid.layers._building import (
    Builder,
    apply,
    generated,
    int_list,
    variable,
    variable_or,
)
from lodflow.fluid.layers.activations import exp
from lodflow.fluid.var_types import var_type
from lodflow_core.errors import api

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "cumsum",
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


@api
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
    return Builder("log", name=name).emit("log", {"X": total}, out=out)


@api
def cumsum(
    x: Variable, axis: int | None = None, exclusive: bool | None = None, reverse: bool | None = None
) -> Variable:
    """Running sums along `axis`, by default the last. `exclusive` leaves each element out."""
    return apply("cumsum", x, axis=axis, exclusive=exclusive, reverse=reverse)


def _position(op_type: str, x: Variable, axis: int) -> Variable:
    return Builder(op_type).emit(op_type, {"X": x}, {"axis": axis}, "Out", True, "int64")


@api
def argmax(x: Variable, axis: int = 0) -> Variable:
    """The int64 index of the first greatest element along `axis`, which is dropped."""
    return _position("arg_max", x, axis)


@api
def argmin(x: Variable, axis: int = 0) -> Variable:
    """The int64 index of the first least element along `axis`, which is dropped."""
    return _position("arg_min", x, axis)


@api
def argsort(
    input: Variable, axis: int = -1, descending: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """`input` sorted along `axis`, and the int64 indices that sort it. No gradient passes."""
    attrs = {"axis": axis, "descending": descending}
    return Builder("argsort", name=name).emit("argsort", {"X": input}, attrs, "Out Indices", True)


@api
def topk(input: Variable, k: Any, name: str | None = None) -> tuple[Variable, Variable]:
    """The `k` greatest of each vector [..., n] and their indices: [..., k]. No gradient passes."""
    inputs, attrs = variable_or(k, "K", "k")
    return Builder("top_k", name=name).emit(
        "top_k", {"X": input, **inputs}, attrs, "Out Indices", True
    )


@api
def unique(x: Variable, dtype: Any = "int32") -> tuple[Variable, Variable]:
    """The distinct elements of a vector in order of appearance, and each one's place in them."""
    inputs = {"X": variable("unique", "x", x)}
    return Builder("unique").emit("unique", inputs, {"dtype": var_type(dtype)}, "Out Index")


@api
def unique_with_counts(x: Variable, dtype: Any = "int32") -> tuple[Variable, Variable, Variable]:
    """As `unique`, and how often each distinct element occurs."""
    what = "unique_with_counts"
    return Builder(what).emit(what, {"X": x}, {"dtype": var_type(dtype)}, "Out Index Count")
