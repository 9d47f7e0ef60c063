"""The parts of Fluid's `contrib` that lodflow provides."""

from __future__ import annotations

from lodflow.fluid.contrib import layers, mixed_precision, reader
from lodflow.fluid.contrib.extend_optimizer import extend_with_decoupled_weight_decay
from lodflow.fluid.contrib.memory_usage_calc import memory_usage
from lodflow.fluid.contrib.reader import distributed_batch_reader

__all__ = [
    "distributed_batch_reader",
    "extend_with_decoupled_weight_decay",
    "layers",
    "memory_usage",
    "mixed_precision",
    "reader",
]
