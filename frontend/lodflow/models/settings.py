"""Reading a model's JSON settings into dataclasses, and refusing what is not implemented."""

from __future__ import annotations

import math
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, Self

from lodflow_core.base import listed, shorten
from lodflow_core.errors import CheckpointError, UnsupportedError

MAX_SIZE = 1 << 24  # of any width or count


def unsupported(source: str, name: str, value: object, known: object = ()) -> UnsupportedError:
    """The error for a setting that would change the result, and is not implemented."""
    return UnsupportedError(
        f"{source} sets {name} to {shorten(value)}, which lodflow does not implement.",
        f"It implements {listed(known)}." if known and isinstance(known, Mapping | tuple) else "",
        fix="choose a model without this setting, or run this one with transformers.",
    )


def _fits(value: object, kind: Any, name: str) -> bool:
    if kind is int:
        least = 0 if name.endswith("_id") or name.startswith(("min_", "no_", "top_")) else 1
        return type(value) is int and least <= value <= MAX_SIZE
    if kind is float:
        return type(value) in (int, float) and abs(typing.cast(float, value)) < math.inf
    return isinstance(value, typing.get_origin(kind) or kind)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Fields have the names and the defaults of the file's keys.

    `FIXED` has the other keys that bear on the result, with the one value that is implemented.
    """

    FIXED: ClassVar[Mapping[str, Any]] = {}

    source: str = field(default="", repr=False)  # the file, for messages

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        """Check the file's `values`, and keep those that are fields. Null means the default."""
        for name, only in cls.FIXED.items():
            if values.get(name) not in (only, None, [], {}):
                raise unsupported(source, name, values[name])
        kinds, found = typing.get_type_hints(cls), {}
        for each in fields(cls)[1:]:
            name, value, kind = each.name, values.get(each.name), kinds[each.name]
            value = None if name.endswith("_id") and value == -1 else value  # "there is none"
            if value is None and (each.default is not MISSING or callable(each.default_factory)):
                continue
            if not any(_fits(value, one, name) for one in typing.get_args(kind) or [kind]):
                raise CheckpointError(
                    f"In {source}, {name} is {shorten(value)}, which is not a valid value.",
                    fix="mend it, or download the model again.",
                )
            found[name] = value
        return cls(source=source, **found)

    def choose(self, name: str, table: Mapping[str, Any]) -> Any:
        """The entry of `table` that the setting `name` names."""
        if (value := getattr(self, name)) not in table:
            raise unsupported(self.source, name, value, table)
        return table[value]
