"""Gradients that finite differences cannot judge: at ties and kinks, cut off, and sparse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import lodflow as lf
from lodflow import ops
from lodflow_conformance.packed import Array, Packed, keeping_lod
from lodflow_conformance.records import Case


def _gradient_case(name: str, x: Any, function: Callable[..., Any], expected: Any) -> Case:
    def gradient(x: lf.Tensor) -> lf.Tensor:
        x = lf.tensor(x, requires_grad=True)
        return lf.grad(function(x).sum(), x)

    reference = keeping_lod(lambda x: np.array(expected, float))
    return Case(name, lambda d: x, gradient, reference, gradient=False)


def _without_gradient(x: lf.Tensor) -> lf.Tensor:
    with lf.no_grad():
        constant = x * x
    return constant * x


def _handed_on_without_gradient(x: lf.Tensor) -> lf.Tensor:
    array, never = ops.TensorArray([x]), x.sum() > 99
    with lf.no_grad():
        looped = ops.while_loop(lambda _: never, ops.sin, x)
        chosen = ops.cond(never, lambda: -x, lambda: x)
        read = array[0]
    return (looped + chosen + read) * x


def _sparse_gradient(ids: lf.Tensor, table: lf.Tensor) -> Any:
    table = lf.tensor(table, requires_grad=True)
    loss = ops.embedding(ids, table, padding_id=0).sum() + 2 * ops.embedding(ids, table).sum()
    gradient = lf.grad(loss, table, sparse=True)
    return isinstance(gradient, lf.SparseRows), gradient.to_dense()


def _counted_lookups(ids: Packed, table: Array) -> Any:
    gradient = np.zeros_like(table)
    for each in ids.rows:
        gradient[each] += 3 if each else 2
    return True, gradient


@lf.custom_vjp
def _square(x: lf.Tensor) -> lf.Tensor:
    return x * x


# Not the true gradient, so that a backend that differentiates the function itself is caught.
_square.defvjp(lambda x: (x * x, x), lambda x, g: g * (x + 10))


def _pulled_back(x: lf.Tensor) -> Any:
    y, pullback = lf.vjp(lambda x: ops.sequence_pool(x * x, "sum"), x)
    return pullback(y)[0]


def _scaled_by_sums(x: Packed) -> Packed:
    sums = [np.broadcast_to((each**2).sum(0), each.shape) for each in x.sequences()]
    return Packed(2 * x.rows * np.concatenate([x.rows[:0], *sums]), x.lengths)


_AROUND_ZERO = np.array([-1.0, 0, 2])
_TIES = Packed(np.array([3.0, 1, 3, 1, 5, 5]), [[4, 0, 2]])

CASES = [
    _gradient_case("stop_gradient", _AROUND_ZERO, lambda x: ops.stop_gradient(x) * x, [-1, 0, 2]),
    _gradient_case("stop_gradient/no_grad", _AROUND_ZERO, _without_gradient, [1, 0, 4]),
    _gradient_case(
        "stop_gradient/no_grad_around_control_flow",
        _AROUND_ZERO,
        _handed_on_without_gradient,
        [-3, 0, 6],
    ),
    # This gradient needs the result too, so a compiled function cannot drop the op.
    _gradient_case("custom_vjp", _AROUND_ZERO, lambda x: ops.square(_square(x)), [18, 0, 96]),
    Case("vjp", lambda d: d.sequences(3), _pulled_back, _scaled_by_sums, gradient=False),
    _gradient_case("kinks/relu", _AROUND_ZERO, ops.relu, [0, 0, 1]),
    _gradient_case("kinks/abs", _AROUND_ZERO, ops.abs, [-1, 0, 1]),
    _gradient_case("kinks/maximum", _AROUND_ZERO, lambda x: ops.maximum(x, 3 * x), [1, 1, 3]),
    _gradient_case("kinks/minimum", _AROUND_ZERO, lambda x: ops.minimum(x, 3 * x), [3, 1, 1]),
    _gradient_case("kinks/power", _AROUND_ZERO, lambda x: x**3 + x**0 + 0.0 ** (x + 2), [3, 0, 12]),
    _gradient_case("kinks/max", _TIES, ops.max, [0, 0, 0, 0, 0.5, 0.5]),
    _gradient_case(
        "kinks/sequence_pool",
        _TIES,
        lambda x: ops.sequence_pool(x, "max") + 2 * ops.sequence_pool(x, "min"),
        [1, 2, 0, 0, 3, 0],
    ),
    _gradient_case(
        "kinks/saturation",
        np.array([-1e4, 1e4]),
        lambda x: ops.sigmoid(x) + ops.tanh(x) + ops.softplus(x) + ops.gelu(x) + ops.silu(x),
        [0, 3],
    ),
    Case(
        "embedding/sparse_gradient",
        lambda d: (d.ids(0, 7), d.floats(7, 5)),
        _sparse_gradient,
        _counted_lookups,
        gradient=False,
    ),
]
