"""The parts of Fluid's `contrib` that lodflow provides."""

from __future__ import annotations

from typing import Any

from lodflow.fluid._unsupported import missing_name
from lodflow.fluid.contrib import layers, mixed_precision, reader
from lodflow.fluid.contrib.extend_optimizer import extend_with_decoupled_weight_decay
from lodflow.fluid.contrib.memory_usage_calc import memory_usage
from lodflow.fluid.contrib.reader import distributed_batch_reader
from lodflow_core.errors import api

__all__ = [
    "distributed_batch_reader",
    "extend_with_decoupled_weight_decay",
    "layers",
    "memory_usage",
    "mixed_precision",
    "reader",
]


@api
def __getattr__(name: str) -> Any:
    if name not in layers.__all__:
        raise missing_name(__name__, name, [*__all__, *layers.__all__])
    return getattr(layers, name)
