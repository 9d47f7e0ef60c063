"""Working with padded arrays while XLA code is traced.

Each axis is padded to the padded size of its dimension. The padding may hold anything, including
NaN. So a kernel that reads across an axis masks it first, with `where` and not by multiplying.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lodflow_core.compiler import Dim, Op, Scalar, Shape, identical

Array = jax.Array
NO_FAILURE = -1


def resize(x: Array, shape: Sequence[int], fill: Any = 0) -> Array:
    """Cut or pad the end of every axis."""
    if x.shape == tuple(shape):
        return x
    x = lax.slice(x, (0,) * x.ndim, tuple(map(min, x.shape, shape)))
    widths = [(0, want - have, 0) for have, want in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def resize_axis(x: Array, axis: int, extent: int, fill: Any = 0) -> Array:
    return resize(x, (*x.shape[:axis], extent, *x.shape[axis + 1 :]), fill)


def places(shape: Sequence[int], axis: int) -> Array:
    """The index along `axis`, shaped to broadcast against `shape`."""
    return lax.broadcasted_iota(
        np.int32, [n if at == axis else 1 for at, n in enumerate(shape)], axis
    )


def lowest(dtype: Any, sign: int = 1) -> Any:
    """The least value of a type, or with `sign` -1 the greatest."""
    if dtype.kind in "fb":
        return -sign * np.inf if dtype.kind == "f" else sign < 0
    return np.iinfo(dtype).min if sign > 0 else np.iinfo(dtype).max


def rows_at(x: Array, ids: Array) -> Array:
    """Rows of `x`, and zeros for a negative id. One that is too large reads some row."""
    if x.shape[0] == 0:
        return jnp.zeros((*ids.shape, *x.shape[1:]), x.dtype)
    is_real = (ids >= 0).reshape(*ids.shape, *(1,) * (x.ndim - 1))
    return jnp.where(is_real, jnp.take(x, ids, axis=0, mode="clip"), jnp.zeros((), x.dtype))


@dataclass
class Frame:
    """What is known while one block is traced."""

    extents: dict[Scalar, int]
    numbers: dict[Scalar, Array]  # the true values of host scalars
    # [which check failed first, where, on what value, then the step of each enclosing scan]
    failure: Array
    steps: tuple[Array, ...] = ()
    precision: Any = None

    def extents_of(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.extents[dim] if isinstance(dim, Scalar) else dim for dim in shape)


@dataclass
class Call:
    """A kernel's first argument: the op with its types, and the tables that it asked for."""

    op: Op
    frame: Frame
    tables: Sequence[Array] = ()
    check_number: int = NO_FAILURE
    # Set for an update that runs after all checks. If it is true, the update must change nothing.
    failed: Array | None = None

    def size(self, dim: Dim) -> Any:
        return self.frame.numbers[dim] if isinstance(dim, Scalar) else dim

    def extents(self, shape: Shape) -> tuple[int, ...]:
        return self.frame.extents_of(shape)

    @property
    def shape(self) -> Shape:
        """The true shape of the first output."""
        return self.op.outputs[0].shape

    def masked(self, x: Array, shape: Shape, axes: Iterable[int], fill: Any = 0) -> Array:
        """`x`, whose true shape is `shape`, with `fill` in the padding of `axes`."""
        for axis in axes:
            if isinstance(shape[axis], Scalar):
                is_real = places(x.shape, axis) < self.size(shape[axis])
                x = jnp.where(is_real, x, jnp.asarray(fill, x.dtype))
        return x

    def aligned(self, x: Array, shape: Shape, target: Shape) -> Array:
        """`x` ready to broadcast against `target`, whose axes line up with its leading ones."""
        for axis, (have, want) in enumerate(zip(shape, target, strict=False)):
            if not (identical(have, want) or identical(have, 1)):
                resized = resize_axis(x, axis, self.extents((want,))[0])
                if isinstance(have, Scalar):  # it broadcasts if it is 1 at run time
                    resized = jnp.where(self.size(have) == 1, resize_axis(x, axis, 1), resized)
                x = resized
        return x

    def broadcast_input(self, x: Array, position: int) -> Array:
        """An input, ready to broadcast against the output."""
        shape = self.op.inputs[position].shape
        return self.aligned(x, shape, self.shape[len(self.shape) - len(shape) :])

    def flat_places(self, shape: Shape) -> Array:
        """Each element's flat index in the unpadded array."""
        extents = self.extents(shape)
        index = jnp.zeros(extents, np.int64)
        for axis, dim in enumerate(shape):
            index = index * self.size(dim) + places(extents, axis)
        return index

    def fail_if(self, condition: Array, place: Any = 0, value: Any = 0) -> None:
        """Record this op's check as failed, unless an earlier one has."""
        frame = self.frame
        facts = jnp.stack(
            [jnp.asarray(x, np.int64) for x in (self.check_number, place, value, *frame.steps)]
        )
        is_first = condition & (frame.failure[0] == NO_FAILURE)
        frame.failure = jnp.where(is_first, resize(facts, frame.failure.shape), frame.failure)
