"""Checkpoints: a model, its optimizer and the random state in one safetensors file."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lodflow import _state
from lodflow.nn.module import Module, members, uncompiled
from lodflow.optim import Optimizer
from lodflow_core import random_state
from lodflow_core.context import context
from lodflow_core.errors import ArgumentTypeError, CheckpointError, TraceError, api
from lodflow_core.ops.inputs import flag
from lodflow_core.tensor import Tensor, Variable

__all__ = ["load_checkpoint", "save_checkpoint"]

_FORMAT, _VERSION = "lodflow.checkpoint", 1
_MOST_EXTRA_BYTES = 16 << 20
_RANDOM_STATE = "random_state"


def _sections(what: str, optimizer: Any) -> dict[str, Optimizer]:
    """Each optimizer under the name of its part of the file."""
    listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    listed = [] if optimizer is None else listed
    found = {f"optimizer.{at}" if at else "optimizer": each for at, each in enumerate(listed)}
    for each in found.values():
        if not isinstance(each, Optimizer):
            raise ArgumentTypeError(
                f"{what}: a {type(each).__name__} is not an optimizer.",
                fix="pass one optimizer or a list of them; anything else goes in extra=.",
            )
    return found


def _is_model(model: Any) -> bool:
    if isinstance(model, dict | list | tuple):
        parts = model.values() if isinstance(model, dict) else model
        return bool(parts) and all(isinstance(uncompiled(x), Module | Variable) for x in parts)
    return isinstance(model, Module)


def _variables(what: str, model: Any, sections: Mapping[str, Optimizer]) -> dict[str, Variable]:
    """The variables of a model and its optimizers, under their names in the file."""
    if context.scope is not None:
        raise TraceError(f"{what} cannot be part of a program.", fix="call it between steps.")
    model = uncompiled(model)
    if not _is_model(model):
        raise ArgumentTypeError(
            f"{what}: the model is a {type(model).__name__}, but a module is needed, or a dict or "
            "list that holds only modules and variables.",
            fix=f"call {what}(path, model, optimizer); the epoch and the like are `extra`.",
        )
    names = {x: name for name, x in members(model) if isinstance(x, Variable)}
    named = {f"model/{name}": variable for variable, name in names.items()}
    for section, optimizer in sections.items():
        named.update({f"{section}/{name}": x for name, x in optimizer.state_dict(names).items()})
    return named


def _checksum(arrays: Mapping[str, np.ndarray], extra: str) -> str:
    total = zlib.crc32(extra.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}:{array.dtype.name}{list(array.shape)}".encode(), total)
        total = zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes(), total)
    return f"{total:08x}"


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
    if len(text) > _MOST_EXTRA_BYTES:
        raise CheckpointError(
            f"save_checkpoint: extra takes more than the limit of {_MOST_EXTRA_BYTES >> 20} MiB.",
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

    `optimizer` may be a list of them. `extra` is a dict of what JSON can hold, such as the epoch.
    A file already at `path` is replaced only once the new one is whole.
    """
    import safetensors.numpy

    from lodflow_datasets.formats import files

    variables = {
        **_variables("save_checkpoint", model, _sections("save_checkpoint", optimizer)),
        _RANDOM_STATE: random_state.STATE,
    }
    arrays = {name: variable.numpy() for name, variable in variables.items()}
    text, target = _as_json(extra), files.as_path("The checkpoint's path", path)
    about = {
        "format": _FORMAT,
        "version": str(_VERSION),
        "extra": text,
        "crc32": _checksum(arrays, text),
    }
    with files.Outputs([target], overwrite=True) as outputs, files.system_errors(target, "written"):
        outputs.draft(target).write_bytes(safetensors.numpy.save(arrays, about))


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    def damaged(reason: object) -> CheckpointError:
        return CheckpointError(
            f"{path} is truncated, damaged or not a checkpoint: {str(reason)[:120]}.",
            fix="copy it again, or resume from an earlier checkpoint.",
        )

    try:
        with safe_open(path, framework="np") as file:
            about = file.metadata() or {}
            _require_our_format(path, about)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
        if about.get("crc32") != _checksum(arrays, about.get("extra", "")):
            raise damaged("its checksum does not match")
        return arrays, json.loads(about["extra"])
    except CheckpointError:
        raise
    except (
        SafetensorError,
        TypeError,
        ValueError,
        KeyError,
        AttributeError,
        RecursionError,
    ) as error:
        raise damaged(error) from None


def _require_our_format(path: Path, about: Mapping[str, str]) -> None:
    if about.get("format") != _FORMAT:
        raise CheckpointError(
            f"{path} is a safetensors file, but not a lodflow checkpoint.",
            fix="load bare weights with model.load_state_dict(safetensors.numpy.load_file(path)).",
        )
    if about.get("version") != str(_VERSION):
        raise CheckpointError(
            f"{path} has the format version {about.get('version', '')[:20]!r}, but this lodflow "
            f"reads version {_VERSION}.",
            fix="upgrade lodflow.",
        )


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
    from lodflow_datasets.formats import files

    what = "load_checkpoint"
    optimizers = _sections(what, optimizer)
    variables = _variables(what, model, optimizers)
    source = files.existing_file("The checkpoint's path", path)
    with files.system_errors(source, "read"):
        arrays, extra = _read(source)
    if flag(what, "restore_random_state", restore_random_state):
        variables[_RANDOM_STATE] = random_state.STATE
    if optimizers and "optimizer/step" not in arrays:
        raise CheckpointError(
            f"{source} was saved without an optimizer.", fix="load it into the model alone."
        )
    sections = {"model", *(name.partition("/")[0] for name in variables)}
    wanted = {name: array for name, array in arrays.items() if name.partition("/")[0] in sections}
    # A constant rate is state, but a schedule is code: the optimizer at hand says which applies.
    for rate in (f"{section}/lr" for section in optimizers):
        if (rate in variables) != (rate in wanted):
            variables.pop(rate, None)
            wanted.pop(rate, None)
    _state.restore(variables, wanted, str(source))
    return extra
