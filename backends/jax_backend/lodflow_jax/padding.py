"""Working with padded arrays while XLA code is traced.

Each axis is padded to the padded size of its dimension. The padding may hold anything, including
NaN. So a kernel that reads across an axis masks it first, with `where` and not by multiplying.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lodflow_core.backend import is_floating

Array = jax.Array


def resize(x: Array, shape: Sequence[int], fill: Any = 0) -> Array:
    """Cut or pad the end of every axis."""
    if x.shape == tuple(shape):
        return x
    x = lax.slice(x, (0,) * x.ndim, tuple(map(min, x.shape, shape)))
    widths = [(0, want - have, 0) for have, want in zip(x.shape, shape, strict=True)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def resize_axis(x: Array, axis: int, padded_size: int, fill: Any = 0) -> Array:
    return resize(x, (*x.shape[:axis], padded_size, *x.shape[axis + 1 :]), fill)


def places(shape: Sequence[int], axis: int) -> Array:
    """The index along `axis`, shaped to broadcast against `shape`."""
    return lax.broadcasted_iota(
        np.int32, [n if at == axis else 1 for at, n in enumerate(shape)], axis
    )


def lowest(dtype: Any, sign: int = 1) -> Any:
    """The least value of a type, or with `sign` -1 the greatest."""
    if dtype.kind not in "iu":
        return -sign * np.inf if is_floating(dtype) else sign < 0
    return np.iinfo(dtype).min if sign > 0 else np.iinfo(dtype).max


def rows_at(x: Array, ids: Array) -> Array:
    """Rows of `x`, and zeros for a negative id. One that is too large reads some row."""
    if x.shape[0] == 0:
        return jnp.zeros((*ids.shape, *x.shape[1:]), x.dtype)
    is_real = (ids >= 0).reshape(*ids.shape, *(1,) * (x.ndim - 1))
    return jnp.where(is_real, jnp.take(x, ids, axis=0, mode="clip"), jnp.zeros((), x.dtype))
