"""Optimizers, gradient clipping and learning-rate schedules."""

from lodflow.optim.clipping import clip_by_global_norm, clip_by_value, global_norm
from lodflow.optim.optimizers import SGD, Adam, AdamW, Optimizer
from lodflow.optim.schedules import (
    cosine_decay,
    exponential_decay,
    inverse_sqrt_decay,
    linear_decay,
    piecewise_constant,
    warmup,
)

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "inverse_sqrt_decay",
    "linear_decay",
    "piecewise_constant",
    "warmup",
]
