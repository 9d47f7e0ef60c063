"""Loaded models whose weights another model has replaced, as they share names and a scope."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from lodflow_core.errors import CheckpointError, Site, user_site
from lodflow_fluid.scope import Scope


class Overwritten(NamedTuple):
    """One weight that a model has lost, with its value, in case the user puts that back."""

    name: str
    value: np.ndarray
    writer: str
    site: Site | None


def _value(scope: Scope, name: str) -> np.ndarray | None:
    found = scope.find_var(name)
    return np.array(found.get_tensor()) if found and found.get_tensor()._is_initialized() else None


def _holds(scope: Scope, name: str, value: np.ndarray) -> bool:
    present = _value(scope, name)
    return present is None or np.array_equal(present, value, equal_nan=True)


@contextmanager
def writing(
    scope: Scope, names: Collection[str], writer: str, source: str | None = None
) -> Iterator[None]:
    """Note which loaded models, other than `source`, lose weights inside a `with` block."""
    rivals = {
        model: sorted(weights.intersection(names))
        for model, weights in scope._models.items()
        if model != source and model not in scope._overwritten
    }
    olds = {name: _value(scope, name) for shared in rivals.values() for name in shared}
    yield
    for model, shared in rivals.items():
        for name in shared:
            if (old := olds[name]) is not None and not _holds(scope, name, old):
                scope._overwritten[model] = Overwritten(name, old, writer, user_site())
                break


def require_own_weights(scope: Scope, source: str) -> None:
    """Refuse to run the model from `source` with another's weights."""
    lost = scope._overwritten[source]
    if not _holds(scope, lost.name, lost.value):
        raise CheckpointError(
            f"The model from {source} has lost its weight {lost.name!r}: {lost.writer} wrote one "
            "of that name into the same scope.",
            f"That happened at {lost.site}" if lost.site else "",
            fix="give each model its own fluid.Scope(), and load and run it under "
            "fluid.scope_guard(that_scope).",
        )
    del scope._overwritten[source]
