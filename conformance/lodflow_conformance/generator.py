"""The documented random generator, in Python's own integers."""

from __future__ import annotations

import math

import numpy as np

from lodflow_conformance.packed import Array

SEED = 2**40 + 12345  # every run of a case starts from it; both halves of the 64 bits matter

_GOLDEN = 0x9E3779B97F4A7C15
_MODULUS = 2**64


def _mix(bits: int) -> int:
    bits %= _MODULUS
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % _MODULUS
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % _MODULUS
    return bits ^ bits >> 31


def uniform(counter: int, *shape: int) -> Array:
    """What the random op number `counter` after `lodflow.seed(SEED)` draws, as float64."""
    stream = _mix(_mix(SEED + _GOLDEN) + counter)
    bits = [_mix(stream + _GOLDEN * (index + 1)) >> 40 for index in range(math.prod(shape))]
    return np.array(bits, float).reshape(shape) / 2**24


def dropout(counter: int, x: Array, rate: float) -> Array:
    return np.where(uniform(counter, *x.shape) >= rate, x / (1 - rate), 0)
