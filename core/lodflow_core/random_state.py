"""The seed and the counter from which every random number follows."""

from __future__ import annotations

import numpy as np

from lodflow_core import convert
from lodflow_core.context import context, override
from lodflow_core.errors import ArgumentError, api
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing import leaf

# [seed, counter]. It is ordinary state, so programs carry it and checkpoints hold it.
STATE = Variable(np.zeros(2, np.int64))
STATE.name = "random_state"
_ADVANCE = convert.from_data([0, 1])
times_seeded = 0  # lets datasets start again too, even from the same seed


@api
def seed(value: int) -> None:
    """Restart initial weights, random ops and shuffling from `value`. A process starts at 0."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 <= value < 2**63:
        raise ArgumentError(f"seed: {value!r} is no seed.", fix="give an int from 0 to 2**63 - 1.")
    global times_seeded
    STATE.assign(np.array([value, 0], np.int64))
    times_seeded += 1


def current_seed() -> int:
    with override(scope=None):
        return int(STATE.numpy()[0])


def next_key() -> Tensor:
    """A key, int64 [2], that no other random op gets."""
    key = leaf(STATE) if context.scope is None else context.scope.read(STATE)
    STATE.assign(key + _ADVANCE)
    return key


def host_generator() -> np.random.Generator:
    """A generator for initial weights, which are the same whatever the backend."""
    with override(scope=None):
        key = STATE.numpy()
        STATE.assign(key + _ADVANCE.numpy())
    return np.random.default_rng(key)
