"""Stray parameters: those held on a model's class or in a plain object, and so not listed.

They may belong to another model, such as a teacher in a shared config, so they are not adopted. But
if a loss depends on one that no model has ever listed, nothing trains, saves or loads it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from lodflow_core.autodiff import leaves_of
from lodflow_core.errors import GradientError
from lodflow_core.tensor import Tensor

# Keyed by id, since comparing tensors gives tensors.
_claimed: WeakValueDictionary[int, Any] = WeakValueDictionary()
_strays: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()


def _parameters(items: Iterable[Any]) -> list[Any]:
    return [x for x in items if isinstance(x, Tensor) and hasattr(x, "__weakref__")]


def claim(items: Iterable[Any]) -> None:
    """Note that a model or an optimizer has listed the parameters among `items`."""
    _claimed.update({id(x): x for x in _parameters(items)})


def note(place: str, items: Iterable[Any]) -> None:
    """Note the unclaimed parameters among `items` as strays, found at the path `place`."""
    _strays.update({(id(x), place): x for x in _parameters(items) if id(x) not in _claimed})


def require_none_in(loss: Tensor) -> None:
    """Raise if `loss` depends on a stray parameter that was never claimed or written to."""
    if not _strays:
        return
    places = {
        key: place for (key, place), x in _strays.items() if key not in _claimed and not x.version
    }
    for source in leaves_of([loss]) if places else ():
        if place := places.get(id(_variable(source))):
            raise GradientError(
                f"The loss depends on {place}, which is not among the model's parameters, so it "
                "would be neither trained nor saved.",
                fix="set it as an attribute of the module itself, or in a list or dict there; or "
                "freeze it with .requires_grad_(False).",
            )


def _variable(source: Any) -> Any:
    return source if source.variable is None else source.variable
