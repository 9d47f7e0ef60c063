"""Checkpoints, which hold a model's state, and saved programs, which also hold what it computes."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lodflow import _state
from lodflow._programs import export
from lodflow._programs.loaded_program import LoadedProgram
from lodflow._tensor_files import CHECKPOINT, PROGRAM
from lodflow.nn.module import Module, members, uncompiled
from lodflow.optim import Optimizer
from lodflow.optim.groups import is_rate
from lodflow_core.base import context, flag, require_callable
from lodflow_core.errors import ArgumentTypeError, CheckpointError, TraceError, api
from lodflow_core.primitives import random_state
from lodflow_core.program import Program
from lodflow_core.tensor import Tensor, Variable

__all__ = ["LoadedProgram", "load_checkpoint", "load_program", "save_checkpoint", "save_program"]

_MAX_EXTRA_BYTES = 16 << 20
_RANDOM_STATE = "random_state"
_OUTSIDE_MODEL = "parameter"  # ends the name of a parameter that only an optimizer has


def _sections(caller: str, optimizer: Any) -> dict[str, Optimizer]:
    """Each optimizer under the name of its part of the file."""
    listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    listed = [] if optimizer is None else listed
    found = {f"optimizer.{at}" if at else "optimizer": each for at, each in enumerate(listed)}
    for each in found.values():
        if not isinstance(each, Optimizer):
            raise ArgumentTypeError(
                f"{caller}: a {type(each).__name__} is not an optimizer.",
                fix="pass one optimizer or a list of them; anything else goes in extra=.",
            )
    return found


def _is_model(model: object) -> bool:
    if isinstance(model, dict | list | tuple):
        parts = model.values() if isinstance(model, dict) else model
        return bool(parts) and all(isinstance(uncompiled(x), Module | Variable) for x in parts)
    return isinstance(model, Module)


def _require_eager(caller: str) -> None:
    if context.builder is not None:
        raise TraceError(f"{caller} cannot be part of a program.", fix="call it between steps.")


def _variables(
    caller: str, model: Any, sections: Mapping[str, Optimizer], with_enclosed: bool = True
) -> dict[str, Variable]:
    """The variables of a model and its optimizers, under their names in the file."""
    _require_eager(caller)
    model = uncompiled(model)
    if not _is_model(model):
        raise ArgumentTypeError(
            f"{caller}: the model is a {type(model).__name__}, but a module is needed, or "
            "a dict or list that holds only modules and variables.",
            fix=f"call {caller}(path, model, optimizer); the epoch and the like are `extra`.",
        )
    names = {x: name for name, x in members(model) if isinstance(x, Variable)}
    names = {
        x: name for x, name in names.items() if with_enclosed or not _state.has_enclosed([name])
    }
    named = {f"model/{name}": variable for variable, name in names.items()}
    for section, optimizer in sections.items():
        own = optimizer.named_variables(names)
        named.update({f"{section}/{name}": x for name, x in own.items()})
        for at, parameter in enumerate(optimizer.parameters):
            if parameter not in names:
                named[f"{section}/#{at}/{_OUTSIDE_MODEL}"] = parameter
    return named


def _as_plain(value: Any) -> Any:
    if not isinstance(value, Tensor | np.ndarray | np.number | np.bool_):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def _as_json(extra: Any) -> str:
    try:
        if not isinstance(extra, Mapping | None):
            raise TypeError(f"it is a {type(extra).__name__}")
        text = json.dumps(dict(extra or {}), default=_as_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(
            f"save_checkpoint: extra cannot be stored as JSON: {error}.",
            fix="give a dict of strings, numbers, lists and dicts.",
        ) from None
    if len(text) > _MAX_EXTRA_BYTES:
        raise CheckpointError(
            f"save_checkpoint: extra takes more than the limit of {_MAX_EXTRA_BYTES >> 20} MiB.",
            fix="keep large arrays in variables of the model.",
        )
    return text


@api
def save_checkpoint(
    path: str | os.PathLike[str],
    model: Any,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write `model` (a module, or a dict or list of them), `optimizer` and the random state.

    `optimizer` may be a list of them, and its parameters are saved even if the model lacks them.
    `extra` is a dict of what JSON can hold, such as the epoch.
    A file already at `path` is replaced only once the new one is whole.
    """
    from lodflow_core import files

    variables = {
        **_variables("save_checkpoint", model, _sections("save_checkpoint", optimizer)),
        _RANDOM_STATE: random_state.STATE,
    }
    arrays = {name: x.numpy() for name, x in variables.items() if not _state.is_default(x)}
    text, target = _as_json(extra), files.as_path("The checkpoint's path", path)
    CHECKPOINT.write(target, arrays, text)


@api
def load_checkpoint(
    path: str | os.PathLike[str],
    model: Any,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    restore_random_state: bool = True,
) -> dict[str, Any]:
    """Restore `model`, `optimizer` if given, and the random state; return the saved `extra`.

    Everything is checked first, so a file that is damaged or does not fit changes nothing. The
    file is the same whatever backend wrote it.
    """
    from lodflow_core import files

    caller = "load_checkpoint"
    optimizers = _sections(caller, optimizer)
    variables = _variables(caller, model, optimizers)
    source = files.existing_file("The checkpoint's path", path)
    arrays, text = CHECKPOINT.read(source)
    if any("/#" in name for name in arrays) and not _state.has_enclosed(arrays):
        variables = _variables(caller, model, optimizers, with_enclosed=False)
    try:
        extra = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CHECKPOINT.damaged(source, error) from None
    if flag(caller, "restore_random_state", restore_random_state):
        variables[_RANDOM_STATE] = random_state.STATE
    if optimizers and "optimizer/step" not in arrays:
        raise CheckpointError(
            f"{source} was saved without an optimizer.", fix="load it into the model alone."
        )
    sections = {"model", *(name.partition("/")[0] for name in variables)}
    wanted = {name: array for name, array in arrays.items() if name.partition("/")[0] in sections}
    # A constant rate is state, but a schedule is code: the optimizer at hand says which applies.
    for name in variables.keys() ^ wanted.keys():
        section, _, rest = name.partition("/")
        if section in optimizers and is_rate(rest):
            variables.pop(name, None)
            wanted.pop(name, None)
    for name in [name for name in variables if name not in arrays]:
        if not name.startswith("model/") and name.endswith(f"/{_OUTSIDE_MODEL}"):
            del variables[name]  # the first release did not save these
    _state.restore(variables, wanted, str(source))
    return extra


@api
def save_program(path: str | os.PathLike[str], function: Any, /, *args: Any, **kwargs: Any) -> None:
    """Write `function` and its present weights to one file, which runs without their source.

    `function` is a module or a function, compiled or not, and the other arguments are one example
    call; nothing is run. The saved program takes any batch size and LoD. A compiled function that
    has been called in only one way needs no example. For a `Program`, give its fetches instead.
    Unless the function updates a parameter, its modules are saved as they are after `eval()`.
    A file already at `path` is replaced only once the new one is whole.
    """
    from lodflow._programs import decoder, encoder
    from lodflow_core import files

    _require_eager("save_program")
    target = files.as_path("The program's path", path)
    if isinstance(function, Program):
        contents = export.from_program(function, args, kwargs)
    else:
        require_callable("save_program", function=function)
        contents = export.from_function(function, args, kwargs)
    arrays, text = encoder.encode(contents)
    decoder.decode(target, arrays, text)  # what could not be loaded is not written
    PROGRAM.write(target, arrays, text)


@api
def load_program(
    path: str | os.PathLike[str],
    *,
    model_filename: str | None = None,
    params_filename: str | None = None,
) -> Any:
    """Open what `save_program` wrote, or a Fluid model folder, as a function for any backend.

    Loading runs no code from the file. The two file names are for a Fluid folder whose files
    cannot be found by themselves; a Fluid model returns a list of tensors.
    """
    from lodflow._programs import load

    return load.open_program(path, model_filename, params_filename)
