"""Groups of parameters, each with its own learning rate and settings."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from lodflow.optim.schedules import Schedule
from lodflow.optim.settings import setting
from lodflow_core import dtypes
from lodflow_core.base import guard, listed, nearest, override, set_guarded
from lodflow_core.errors import ArgumentError, ArgumentTypeError, UnknownAttributeError, api
from lodflow_core.primitives import require_shape
from lodflow_core.tensor import Tensor, Variable
from lodflow_ops import functional as ops


class ParameterGroup(Mapping[str, Any]):
    """Some of an optimizer's parameters. It reads as the dict that made it; "lr" can be set."""

    def __init__(
        self,
        caller: str,
        parameters: tuple[Variable, ...],
        lr: float | Schedule,
        settings: dict[str, Any],
        has_own_lr: bool,
        step: Variable,
    ) -> None:
        self._caller, self.parameters, self.settings = caller, parameters, settings
        self.has_own_lr, self.step = has_own_lr, step
        self.rate = Variable(0.0, dtypes.FLOAT64)
        self.rate.name = "lr"
        self.schedule: Schedule | None = None
        with override(builder=None):
            self["lr"] = lr

    def current_rate(self) -> Tensor:
        """The learning rate of the next update: a scalar."""
        guard(self, "schedule")
        if self.schedule is None:
            return self.rate
        rate = self.schedule(ops.cast(self.step, dtypes.FLOAT64))
        if not isinstance(rate, Tensor):
            rate = ops.full((), setting("lr", "the schedule's rate", rate), dtypes.FLOAT64)
        require_shape("lr", "the schedule's rate", rate, (), "return one number.")
        return rate

    @api
    def __getitem__(self, key: str) -> Any:
        if key == "lr":
            return float(self.current_rate())
        return self.parameters if key == "params" else self.settings[key]

    @api
    def __setitem__(self, key: str, lr: Any) -> None:
        if key != "lr":
            raise fixed_setting(self._caller, key)
        if isinstance(lr, Tensor) and lr.block is not None:  # computed by a compiled step
            self.rate.assign(ops.cast(lr, dtypes.FLOAT64))
        elif not callable(lr):
            self.rate.assign(setting(self._caller, "lr", lr))
        set_guarded(self, "schedule", lr if callable(lr) else None)

    def __iter__(self) -> Iterator[str]:
        return iter(("params", "lr", *self.settings))

    def __len__(self) -> int:
        return 2 + len(self.settings)

    def __repr__(self) -> str:
        return f"<group of {len(self.parameters)} parameters, {self.settings}>"

    __eq__, __hash__ = object.__eq__, object.__hash__


def fixed_setting(caller: str, name: str) -> UnknownAttributeError:
    """The error for setting anything but the learning rate."""
    return UnknownAttributeError(
        f"{caller}: {name} is fixed once the optimizer is built.",
        fix="only lr can be set; for anything else, build a new optimizer.",
    )


def _no_parameters(caller: str) -> ArgumentTypeError:
    return ArgumentTypeError(
        f"{caller} needs a list of one or more parameters.",
        fix='pass model.parameters(), a list of nn.Parameter, or a list of {"params": ...} groups.',
    )


def _as_list(caller: str, items: Any) -> list[Any]:
    if not isinstance(items, Iterable) or isinstance(items, Tensor | Mapping):
        raise _no_parameters(caller)
    return list(items)


def _checked_group(caller: str, at: int, given: Mapping[str, Any], names: Sequence[str]) -> Any:
    for key in given:
        if key not in (known := ("params", "lr", *names)):
            is_clip = key in ("clip_norm", "clip_value")
            raise ArgumentError(
                f"{caller}: group {at} has the key {key!r}, which is no setting of a group.",
                nearest(str(key), known),
                fix=f"pass {key} to {caller} itself; it clips all groups together."
                if is_clip
                else f"choose among {listed(known)}.",
            )
    members = given.get("params")
    members = [members] if isinstance(members, Variable) else _as_list(caller, members)
    if not all(isinstance(x, Variable) and dtypes.is_float(x.dtype) for x in members):
        raise _no_parameters(caller)
    chosen = {key: value for key, value in given.items() if value is not None}
    return {**chosen, "params": tuple(dict.fromkeys(members))}


def as_groups(caller: str, parameters: Any, names: Sequence[str]) -> list[dict[str, Any]]:
    """Read parameters, or dicts of "params", "lr" and the settings `names`, as such dicts."""
    given = _as_list(caller, parameters)
    if not all(isinstance(each, Mapping) for each in given):
        given = [{"params": given}]
    groups = [_checked_group(caller, at, each, names) for at, each in enumerate(given)]
    owners: dict[Variable, int] = {}
    for at, group in enumerate(groups):
        for x in group["params"]:
            if owners.setdefault(x, at) != at:
                raise ArgumentError(
                    f"{caller}: a parameter of the shape {x.shape} is in group {owners[x]} and in "
                    f"group {at}.",
                    fix="put each parameter in one group; tied layers share theirs.",
                )
    if not owners:
        raise _no_parameters(caller)
    return groups


def rate_name(members: Sequence[str], at: int) -> str:
    """The stored name of the rate of group `at`, which has the parameters of these names.

    It follows from the members, so that a rate is never loaded into a group of other parameters.
    """
    return f"lr.{zlib.crc32(repr(sorted(members)).encode()):08x}" if members else f"lr.{at}"


def is_rate(name: object) -> bool:
    """Whether this name in an optimizer's state is that of a group's constant learning rate."""
    return isinstance(name, str) and name.partition(".")[0] == "lr" and "/" not in name
