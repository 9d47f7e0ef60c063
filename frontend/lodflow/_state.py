"""Copying and restoring many variables at once."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from lodflow_core import dispatch, dtypes
from lodflow_core.errors import ArgumentTypeError, CheckpointError, api
from lodflow_core.tensor import Marked, Tensor, Variable
from lodflow_core.tracing import leaf


class Snapshot(Marked):
    """A variable's value at one time. It refuses writes that were meant for the variable."""

    __slots__ = ()

    @api
    def assign(self, value: Any) -> NoReturn:
        """Raises, since a write to a copy would not reach the model."""
        raise ArgumentTypeError(
            "This is a copy from state_dict(), so writing to it would not change the model.",
            fix="take the variable from named_variables(), or write `x = x + y` for a new tensor.",
        )

    data = vars(Tensor)["data"].setter(assign)
    __iadd__ = __isub__ = __imul__ = __itruediv__ = assign
    __ifloordiv__ = __imod__ = __ipow__ = assign


def snapshots(variables: Mapping[str, Variable]) -> dict[str, Tensor]:
    """Copies of the variables' present values, on the devices that hold them."""
    return {name: Snapshot.of(leaf(variable)) for name, variable in variables.items()}


def _some(names: Collection[str]) -> str:
    shown = ", ".join(repr(name)[:80] for name in list(names)[:4])
    return shown if len(names) <= 4 else f"{shown} and {len(names) - 4} more"


def _as_array(name: str, value: Any, source: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise CheckpointError(
            f"{name!r} is not an array in {source}.", fix="give its rows equal lengths."
        ) from None


def has_enclosed(names: Iterable[Any]) -> bool:
    """Whether any name is that of a variable inside a function."""
    return any(".<" in str(name) for name in names)


def is_default(variable: Variable) -> bool:
    """Whether a checkpoint may leave the variable out."""
    return (
        hasattr(variable, "default") and not variable.shape and variable.item() == variable.default
    )


def _with_later_additions(
    variables: Mapping[str, Variable], values: Mapping[str, Any]
) -> tuple[Mapping[str, Variable], Mapping[str, Any]]:
    """Accept files from earlier releases, which lack some optimizer state and enclosed layers."""
    if not has_enclosed(values):
        variables = {name: x for name, x in variables.items() if not has_enclosed([name])}
    defaults = {name: x.default for name, x in variables.items() if hasattr(x, "default")}
    return variables, {**defaults, **values}


def restore(variables: Mapping[str, Variable], values: Mapping[str, Any], source: str) -> None:
    """Set each variable from the value of its name, after checking that all of them fit."""
    if not isinstance(values, Mapping):
        raise ArgumentTypeError(
            f"A dict of arrays is needed, not a {type(values).__name__}.",
            fix="to load from a file, use lodflow.io.load_checkpoint.",
        )
    variables, values = _with_later_additions(variables, values)
    missing = [name for name in variables if name not in values]
    unknown = [name for name in values if name not in variables]
    fix = "build the model and the optimizer as they were when this was saved."
    odd = {*missing, *unknown}
    if any(f"{name}.values" in odd for name in odd):
        fix = "call lodflow.quantize before loading quantised weights, and after loading floats."
    if missing or unknown:
        raise CheckpointError(
            f"The names in {source} do not fit.",
            f"It lacks {_some(missing)}." if missing else "",
            f"Nothing takes its {_some(unknown)}." if unknown else "",
            fix=fix,
        )
    arrays = {name: _as_array(name, value, source) for name, value in values.items()}
    for name, variable in variables.items():
        array = arrays[name]
        if dtypes.is_float(variable.dtype):
            fits = dtypes.is_float(array.dtype) or array.dtype.kind in "iu"
        else:
            fits = array.dtype.kind == variable.dtype.kind
        if array.shape != variable.shape or not fits:
            raise CheckpointError(
                f"{name!r} is {array.dtype}{list(array.shape)} in {source}, but "
                f"{variable.dtype}{list(variable.shape)} here.",
                fix=fix,
            )
    dispatch.assign_all((variable, arrays[name]) for name, variable in variables.items())
