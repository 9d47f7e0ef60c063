"""What a kernel is given while XLA code is traced: its op, and the true and padded sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from lodflow_core.compiler import Dim, Op, Scalar, Shape, identical
from lodflow_jax.padding import Array, places, resize, resize_axis

NO_FAILURE = -1


@dataclass
class Frame:
    """What is known while one block is traced."""

    padded_sizes: dict[Scalar, int]
    numbers: dict[Scalar, Array]  # the true values of host scalars
    # [which check failed first, where, on what value, then the step of each enclosing scan]
    failure: Array
    steps: tuple[Array, ...] = ()
    precision: Any = None

    def padded_shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(self.padded_sizes[dim] if isinstance(dim, Scalar) else dim for dim in shape)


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

    def padded_shape(self, shape: Shape) -> tuple[int, ...]:
        return self.frame.padded_shape(shape)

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
                resized = resize_axis(x, axis, self.padded_shape((want,))[0])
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
        padded_sizes = self.padded_shape(shape)
        index = jnp.zeros(padded_sizes, np.int64)
        for axis, dim in enumerate(shape):
            index = index * self.size(dim) + places(padded_sizes, axis)
        return index

    def fail_if(self, condition: Array, place: Any = 0, value: Any = 0) -> None:
        """Record this op's check as failed, unless an earlier one has."""
        frame = self.frame
        facts = jnp.stack(
            [jnp.asarray(x, np.int64) for x in (self.check_number, place, value, *frame.steps)]
        )
        is_first = condition & (frame.failure[0] == NO_FAILURE)
        frame.failure = jnp.where(is_first, resize(facts, frame.failure.shape), frame.failure)
