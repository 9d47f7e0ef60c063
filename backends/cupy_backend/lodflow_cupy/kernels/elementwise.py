"""Elementwise ops, casts and random numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from lodflow_core.backend import is_floating
from lodflow_cupy import sources
from lodflow_cupy.kernels.layout import broadcast_to
from lodflow_cupy.kernels.table import PRIMITIVES, for_floats, fused, primitive
from lodflow_cupy.kernels.transfers import from_host
from lodflow_cupy.launcher import (
    ALL_FLOATS,
    ALL_TYPES,
    BOOL,
    FLOATS,
    INT64,
    NARROW_FLOATS,
    NUMBERS,
    CudaKernel,
)
from lodflow_cupy.memory import Array, empty

_FILE = "elementwise"
_UNARY, _BINARY = (
    CudaKernel(_FILE, name, (*NUMBERS, *NARROW_FLOATS)) for name in ("unary", "binary")
)
_COMPARE = CudaKernel(_FILE, "compare", (*NUMBERS, BOOL))
_WHERE, _CAST = (CudaKernel(_FILE, name, ALL_TYPES) for name in ("where", "cast"))
_ACTIVATE, _ROTARY = (CudaKernel(_FILE, name, ALL_FLOATS) for name in ("activate", "rotary"))
_DROPOUT = CudaKernel(_FILE, "dropout", FLOATS)
_IOTA, _UNIFORM = CudaKernel(_FILE, "iota", [INT64]), CudaKernel(_FILE, "uniform", FLOATS[:1])
_TYPES = {np.dtype(name): number for name, number in sources.enum(_FILE, "Type").items()}
_ACTIVATIONS = sources.enum(_FILE, "Activation")
_NATIVE = frozenset(NUMBERS)


@primitive("cast")
def cast(x: Array, *, dtype: np.dtype) -> Array:
    return _CAST.over(x.dtype, empty(x.shape, dtype), x.size, _TYPES[dtype], x)


def as_type(x: Array, dtype: np.dtype) -> Array:
    """`x` as `dtype`; itself if it has that type."""
    return x if x.dtype == dtype else cast(x, dtype=dtype)


def widened(x: Array) -> Array:
    """`x` in a type that has arithmetic kernels, and holds all its values."""
    if x.dtype in _NATIVE:
        return x
    return cast(x, dtype=FLOATS[0] if is_floating(x.dtype) else INT64)


def for_any_type(
    operands: int = 1, native: Collection[np.dtype] = _NATIVE
) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Let a kernel take narrow dtypes, by widening its first `operands` and casting back."""

    def decorate(run: Callable[..., Array]) -> Callable[..., Array]:
        @functools.wraps(run)
        def run_wide(*inputs: Any, **attrs: Any) -> Array:
            dtype = inputs[0].dtype
            if dtype in native:
                return run(*inputs, **attrs)
            result = run(*map(widened, inputs[:operands]), *inputs[operands:], **attrs)
            return cast(result, dtype=dtype)

        return run_wide

    return decorate


def operand(x: Array, shape: tuple[int, ...]) -> tuple[Array, int, int]:
    """A broadcast operand as (array, repeats, size). See `broadcast_at` in the CUDA source."""
    own, size = x.shape, x.size
    if own == shape or size <= 1:
        return x, 1, size
    axes = [axis - len(own) for axis, length in enumerate(own) if length != 1]
    first, last = len(shape) + axes[0], len(shape) + axes[-1]
    if math.prod(shape[first : last + 1]) == size:
        return x, math.prod(shape[last + 1 :]), size
    x = broadcast_to(x, *shape)
    return x, 1, x.size


def common_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    if a == b or not b:
        return a
    if len(a) < len(b):
        a, b = b, a
    lead = len(a) - len(b)
    return (*a[:lead], *[y if x == 1 else x for x, y in zip(a[lead:], b, strict=True)])


def _unary(op: int) -> Callable[..., Array]:
    return for_any_type(1, _UNARY.dtypes)(lambda x: _UNARY.fill(x.dtype, x.shape, op, x))


def _binary(op: int) -> Callable[..., Array]:
    @for_any_type(2, _BINARY.dtypes)
    def run(a: Array, b: Array) -> Array:
        shape = common_shape(a.shape, b.shape)
        return _BINARY.fill(a.dtype, shape, op, *operand(a, shape), *operand(b, shape))

    return run


def _compare(op: int, a: Array, b: Array) -> Array:
    if a.dtype not in _COMPARE.dtypes:
        a, b = widened(a), widened(b)
    shape = common_shape(a.shape, b.shape)
    out = empty(shape, BOOL)
    return _COMPARE.over(a.dtype, out, out.size, op, *operand(a, shape), *operand(b, shape))


for _name, _op in sources.enum(_FILE, "Unary").items():
    primitive(_name)(_unary(_op))
for _name, _op in sources.enum(_FILE, "Binary").items():
    primitive(_name)(_binary(_op))
for _name, _op in (_COMPARISONS := sources.enum(_FILE, "Comparison")).items():
    primitive(_name)(functools.partial(_compare, _op))
add, divide = (PRIMITIVES.by_op[name].run for name in ("add", "divide"))


@primitive("logical_not")
def logical_not(x: Array) -> Array:
    return _compare(_COMPARISONS["equal"], x, from_host(False, dtype=BOOL))


@primitive("where")
def where(condition: Array, a: Array, b: Array) -> Array:
    shape = common_shape(common_shape(condition.shape, a.shape), b.shape)
    operands = (*operand(condition, shape), *operand(a, shape), *operand(b, shape))
    return _WHERE.fill(a.dtype, shape, *operands)


@primitive("iota")
def iota(count: int) -> Array:
    return _IOTA.fill(INT64, (count,))


@primitive("uniform")
def uniform(key: Array, *shape: int) -> Array:
    return _UNIFORM.fill(FLOATS[0], shape, key)


@fused("dropout")
def dropout(x: Array, key: Array, *, rate: float) -> Array:
    return _DROPOUT.fill(x.dtype, x.shape, x, key, float(rate))


def _activate(name: str, x: Array, g: Array | None = None) -> Array:
    return _ACTIVATE.fill(x.dtype, x.shape, _ACTIVATIONS[name], x, g)


def _register_gelu(name: str) -> None:
    def gradient(
        saved: None,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        needs: Sequence[bool],
    ) -> list[Array]:
        return [_activate(f"{name}_backward", inputs[0], cotangents[0])]

    for_floats(name, gradient=gradient)(lambda x, *, save: (_activate(name, x), None))


for_floats("relu")(functools.partial(_activate, "relu"))
for_floats("relu_backward")(lambda g, y: _activate("relu_backward", y, g))
for_floats("softplus")(functools.partial(_activate, "softplus"))
_register_gelu("gelu")
_register_gelu("gelu_tanh")


@for_floats("rotary")
def rotary(x: Array, positions: Array, frequencies: Array, *, interleaved: bool) -> Array:
    pairs, are_double = len(frequencies), int(frequencies.dtype == FLOATS[1])
    angles = as_type(positions, INT64), frequencies, are_double, x.shape[1] // (2 * pairs), pairs
    return _ROTARY.over(x.dtype, empty(x.shape, x.dtype), x.size // 2, x, *angles, int(interleaved))
