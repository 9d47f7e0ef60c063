"""The seed and the counter from which every random number follows."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import numpy as np

from lodflow_core.base.thread_state import context, override, updates
from lodflow_core.errors import ArgumentError, api
from lodflow_core.ir.registry import Kind, OpDef
from lodflow_core.plugins.discovery import current_backend, installed
from lodflow_core.primitives import methods  # noqa: F401 (it binds Variable.__init__)
from lodflow_core.primitives.conversion import from_data
from lodflow_core.tensor import Tensor, Variable
from lodflow_core.tracing.builder import leaf

# A seed that nobody chose starts with these bits, so that it is still known as such when it comes
# back from a checkpoint, from an iterator's state, or through `seed`.
_FRESH_PREFIX, _FRESH_BITS = 0x6C6F64, 40


def _fresh_seed(entropy: int | None = None) -> int:
    entropy = int.from_bytes(os.urandom(8)) if entropy is None else entropy
    return (_FRESH_PREFIX << _FRESH_BITS) + entropy % 2**_FRESH_BITS


def is_fresh(value: int) -> bool:
    """Whether this seed was drawn by lodflow, and not chosen by the user."""
    return value >> _FRESH_BITS == _FRESH_PREFIX


_own_seed: int | None = _fresh_seed()  # None once the user has given one
_seeded_pid: int | None = None  # the process that has used `_own_seed`

# [seed, counter]. It is ordinary state, so programs carry it and checkpoints hold it.
STATE = Variable(np.array([_own_seed, 0], np.int64))
STATE.name = "random_state"
_ADVANCE = from_data([0, 1])
times_seeded = 0  # lets datasets restart their shuffling, even for the same seed


@api
def seed(value: int) -> None:
    """Restart initial weights, random ops and shuffling from `value`.

    Without this call each process draws a fresh seed, which the ranks of one job share.
    """
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 0 <= value < 2**63:
        raise ArgumentError(f"seed: {value!r} is no seed.", fix="give an int from 0 to 2**63 - 1.")
    global times_seeded, _own_seed
    STATE.assign(np.array([value, 0], np.int64))
    times_seeded, _own_seed = times_seeded + 1, None


def replace_own_seed(value: int) -> None:
    """Replace the drawn seed by `value`, unless `seed` or a checkpoint has set another."""
    global _own_seed
    with override(builder=None):
        current, counter = STATE.numpy().tolist()
    if current == _own_seed:
        STATE.adopt(np.array([value, counter], np.int64), None)
        _own_seed = value


def _initialize_seed() -> None:
    """Take the job's seed at the first use, and draw a new one at the first use after a fork."""
    global _seeded_pid
    if _own_seed is not None and _seeded_pid != os.getpid():
        hook = installed().manager.hook
        replace_own_seed(_fresh_seed(hook.lodflow_job_id() if _seeded_pid is None else None))
        _seeded_pid = os.getpid()


def current_seed() -> int:
    """The seed in use, whether given or drawn."""
    _initialize_seed()
    with override(builder=None):
        return int(STATE.numpy()[0])


def next_key() -> Tensor:
    """A key, int64 [2], that no other random op gets."""
    if context.seeds is not None and context.builder is None:
        return Tensor.wrap(np.array([context.seeds(), 0], np.int64))
    builder = context.builder
    if builder is not None and builder.trace.is_recipe:  # each replay draws its own
        builder.append(_DRAW, (), {}, (key := Tensor.spec(STATE.dtype, STATE.shape),))
        return key
    _initialize_seed()
    with updates.lock:
        key = leaf(STATE) if builder is None else builder.read(STATE)
        STATE.assign(key + _ADVANCE)
    return key


_DRAW = OpDef("next_key", Kind.HOST, lambda: next_key().data_on(current_backend().device))


@contextlib.contextmanager
def borrowed_seed() -> Iterator[None]:
    """Run a program with a seed from `context.seeds`, and keep our own. Hold `updates.lock`."""
    own = STATE.storage, STATE.device
    try:
        STATE.adopt(next_key().storage, None, changed=False)
        yield
    finally:
        STATE.adopt(*own, changed=False)


def host_generator() -> np.random.Generator:
    """A generator for initial weights, which are the same whatever the backend."""
    _initialize_seed()
    with updates.lock, override(builder=None):
        key = STATE.numpy()
        STATE.assign(key + _ADVANCE.numpy())
    return np.random.default_rng(key)
