"""Hoisting the gradients of weights out of a loop.

Each step contributes `a.T @ g`, which is as large as the weight however few rows the step has. It
is cheaper to collect `a` and `g` over the steps, and to multiply once after the loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lodflow_core.base.thread_state import context
from lodflow_core.host.sizes import product
from lodflow_core.ir.graph import Op
from lodflow_core.ir.values import Scalar, Shape, Value, same_shape
from lodflow_core.primitives.elementwise import add
from lodflow_core.primitives.products import multiply_matrices
from lodflow_core.primitives.shapes import reshaped
from lodflow_core.tensor import Tensor
from lodflow_core.tracing.builder import VIEW, view


def producers() -> dict[Value, Op]:
    """The op that produces each value of the block that is being traced."""
    assert context.builder is not None
    return {output: op for op in context.builder.block.ops for output in op.outputs}


def terms_of(gradient: Tensor, made_by: dict[Value, Op]) -> list[Op]:
    """The ops whose outputs add up to `gradient`; none if a term comes twice or from outside."""
    terms, waiting, seen = [], [gradient], set()
    while waiting:
        x = waiting.pop()
        op = made_by.get(x)
        if op is None or x in seen:
            return []
        seen.add(x)
        is_sum = op.definition.name == "add" and all(
            same_shape(term.shape, x.shape) for term in op.inputs
        )
        if is_sum or op.definition is VIEW:
            waiting += op.inputs[::-1]
        else:
            terms.append(op)
    return terms


class Factors:
    """Finds the gradients of the form `a.T @ g` in the step that is being traced."""

    def __init__(self, stepped: Callable[[Tensor], Any]) -> None:
        """`stepped(x)` is how to gather `x` over the steps, or None if that cannot be done."""
        self._producers, self._stepped = producers(), stepped

    def of(self, gradient: Tensor) -> list[Any] | None:
        """[a, g, a, g, ...] to gather, if `gradient` is nothing but a sum of `a.T @ g`."""
        if gradient.ndim != 2 or not all(isinstance(size, int) for size in gradient.shape):
            return None
        terms = terms_of(gradient, self._producers)
        if not all(map(_is_outer_product, terms)):
            return None
        found = [self._stepped(x) for op in terms for x in op.inputs]
        return None if None in found else found


def _is_outer_product(op: Op) -> bool:
    return (
        op.definition.name == "matmul" and op.attrs["transpose_a"] and not op.attrs["transpose_b"]
    )


def is_fixed(shape: Shape) -> bool:
    """Whether the sizes are the same at every step."""
    assert context.builder is not None
    return not any(
        isinstance(size, Scalar) and size.block is context.builder.block for size in shape
    )


def total(factors: list[Tensor]) -> Tensor:
    """The gradient, from the gathered results of `Factors.of`."""
    flat = [reshaped(x, (product(x.shape[:-1]), x.shape[-1])) for x in factors]
    products = [
        multiply_matrices(a, view(g, (a.shape[0], g.shape[1]), None), flip_a=True)
        for a, g in zip(flat[::2], flat[1::2], strict=True)
    ]
    return functools.reduce(add, products)
