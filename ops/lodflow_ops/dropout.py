"""Dropout."""

from __future__ import annotations

from typing import Any

from lodflow_core.base import flag, real_number
from lodflow_core.dispatch import replayed
from lodflow_core.ir import compound
from lodflow_core.primitives import random_state, require_float, uniform, where
from lodflow_core.tensor import Tensor
from lodflow_core.tracing import snapshot


@compound("dropout")
def masked_by_key(x: Tensor, key: Tensor, *, rate: float) -> Tensor:
    """Dropout with the mask that the random `key` determines. The result has the shape of `x`."""
    return Tensor.spec(x.dtype, x.shape, x.lod)


@masked_by_key.decomposition
def _dropout(x: Tensor, key: Tensor, *, rate: float) -> Tensor:
    return where(uniform(key, *x.shape) >= rate, x * keep_scale(rate), 0)


masked_by_key.gradient(lambda g, y, x, key, rate: lambda: masked_by_key(g, key, rate=rate))


def keep_scale(rate: float) -> float:
    """The factor for the elements that dropout keeps."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def dropout_rate(op_name: str, rate: Any) -> float:
    """`rate` as a float, checked to be from 0 to 1."""
    return real_number(op_name, "the dropout rate", rate, 0, 1)


@replayed
def dropout(x: Any, rate: float = 0.5, *, training: bool = True) -> Tensor:
    """Zero each element of `x` with probability `rate`, and scale the rest by 1 / (1 - rate)."""
    x, rate = require_float("dropout", x), dropout_rate("dropout", rate)
    drops = flag("dropout", "training", training) and rate > 0
    return snapshot(masked_by_key(x, random_state.next_key(), rate=rate) if drops else x)
