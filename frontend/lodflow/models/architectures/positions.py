"""Rotary frequencies and buckets of relative positions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

import lodflow as lf
from lodflow import nn, ops
from lodflow.models.settings import Settings
from lodflow_core.errors import CheckpointError
from lodflow_core.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class _Rope(Settings):
    FIXED: ClassVar = {"partial_rotary_factor": 1.0}

    rope_type: str = "default"
    rope_theta: float
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


def _llama3(frequencies: np.ndarray, rope: _Rope) -> np.ndarray:
    """Slow the low frequencies down, keep the high ones, and blend those between."""
    turns = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return frequencies * (kept + (1 - kept) / rope.factor)


_SCALINGS = {
    # Dynamic scaling begins only beyond the model's length, where texts are cut.
    **dict.fromkeys(("default", "dynamic"), lambda frequencies, rope: frequencies),
    "linear": lambda frequencies, rope: frequencies / rope.factor,
    "llama3": _llama3,
}


def rotary_frequencies(
    source: str, head_width: int, theta: float, *parameters: Mapping[str, Any] | None
) -> Tensor:
    """[head_width / 2], from the dicts `rope_parameters` or `rope_scaling` of a config."""
    values: dict[str, Any] = {"rope_theta": theta}
    for each in parameters:
        values.update(each if isinstance(each, Mapping) else {})
    rope = _Rope.parse({"rope_type": values.get("type"), **values}, source)
    if head_width % 2 or min(rope.rope_theta, rope.factor) <= 0:
        raise CheckpointError(
            f"In {source}, the rotary positions have an odd head width, or no positive base or "
            "factor.",
            fix="mend it, or download the model again.",
        )
    frequencies = float(rope.rope_theta) ** -(np.arange(0, head_width, 2) / head_width)
    return lf.tensor(rope.choose("rope_type", _SCALINGS)(frequencies, rope), "float32")


def distance_buckets(buckets: int, max_distance: int, is_causal: bool) -> np.ndarray:
    """The bucket of each key position less query position, from -max_distance to max_distance.

    Near distances have one each; far ones share buckets that grow geometrically.
    """
    offsets = np.arange(-max_distance, max_distance + 1)
    count = buckets if is_causal else buckets // 2
    distances, exact = np.maximum(-offsets, 0) if is_causal else np.abs(offsets), count // 2
    share = np.log(np.maximum(distances, 1) / exact) / math.log(max_distance / exact)
    # A distance that is exactly on a border must not fall below it by rounding.
    far = np.minimum(exact + (share * (count - exact) + 1e-9).astype(np.int64), count - 1)
    return np.where(distances < exact, distances, far) + (0 if is_causal else count * (offsets > 0))


class RelativeBias(nn.Module):
    """A call gives the `bias` of `ops.attention`, from a `table` [buckets, heads]."""

    def __init__(
        self, source: str, table: nn.Embedding, buckets: int, max_distance: int, is_causal: bool
    ) -> None:
        if not 4 <= buckets < (2 if is_causal else 4) * max_distance:
            raise CheckpointError(
                f"In {source}, {buckets} buckets do not fit the distance {max_distance}.",
                fix="mend it, or download the model again.",
            )
        self.table = table
        self.buckets = lf.tensor(distance_buckets(buckets, max_distance, is_causal))

    def forward(self) -> Tensor:
        return ops.gather(self.table.weight, self.buckets)
