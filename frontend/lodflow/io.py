"""Checkpoints: a model, its optimizer and the random state in one safetensors file."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lodflow import _state
from lodflow.nn.module import Module, members
from lodflow.optim import Optimizer
from lodflow_core import random_state
from lodflow_core.context import context
from lodflow_core.errors import ArgumentTypeError, CheckpointError, TraceError, api
from lodflow_core.tensor import Variable

__all__ = ["load_checkpoint", "save_checkpoint"]

_FORMAT, _VERSION = "lodflow.checkpoint", 1
_MOST_EXTRA_BYTES = 16 << 20
_RANDOM_STATE = "random_state"


def _variables(what: str, model: Any, optimizer: Optimizer | None) -> dict[str, Variable]:
    """The variables of a model and an optimizer, under their names in the file."""
    if context.scope is not None:
        raise TraceError(f"{what} cannot be part of a program.", fix="call it between steps.")
    is_model = isinstance(model, Module | dict | list | tuple)
    found = {name: x for name, x in members(model) if isinstance(x, Variable)} if is_model else {}
    if not (found or isinstance(model, Module)) or not isinstance(optimizer, Optimizer | None):
        raise ArgumentTypeError(
            f"{what} takes a model and maybe an optimizer, not a {type(model).__name__} and a "
            f"{type(optimizer).__name__}.",
            fix=f"call {what}(path, model, optimizer); a dict of modules is a model too.",
        )
    named = {f"model/{name}": variable for name, variable in found.items()}
    if optimizer is not None:
        state = optimizer.state_dict({variable: name for name, variable in found.items()})
        named.update({f"optimizer/{name}": variable for name, variable in state.items()})
    return named


def _checksum(arrays: Mapping[str, np.ndarray], extra: str) -> str:
    total = zlib.crc32(extra.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}:{array.dtype.name}{list(array.shape)}".encode(), total)
        total = zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes(), total)
    return f"{total:08x}"


def _as_json(extra: Any) -> str:
    try:
        text = json.dumps(dict(extra or {}))
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentTypeError(
            f"save_checkpoint: extra cannot be stored as JSON: {error}.",
            fix="give a dict of strings, numbers, lists and dicts; tensors have .tolist().",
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
    optimizer: Optimizer | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write `model` (a module, or a dict or list of them), `optimizer` and the random state.

    `extra` is anything that JSON can hold, such as the epoch. A file already at `path` is replaced
    only once the new one is whole.
    """
    import safetensors.numpy

    from lodflow_datasets.formats import files

    variables = {
        **_variables("save_checkpoint", model, optimizer),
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
    optimizer: Optimizer | None = None,
    *,
    restore_random_state: bool = True,
) -> dict[str, Any]:
    """Restore `model`, `optimizer` if given, and the random state; return the saved `extra`.

    Everything is checked first, so a file that is damaged or does not fit changes nothing. The
    file is the same whatever backend wrote it.
    """
    from lodflow_datasets.formats import files

    variables = _variables("load_checkpoint", model, optimizer)
    source = files.existing_file("The checkpoint's path", path)
    with files.system_errors(source, "read"):
        arrays, extra = _read(source)
    if restore_random_state:
        variables[_RANDOM_STATE] = random_state.STATE
    if optimizer is not None and "optimizer/step" not in arrays:
        raise CheckpointError(
            f"{source} was saved without an optimizer.", fix="load it into the model alone."
        )
    sections = {"model", *(name.partition("/")[0] for name in variables)}
    wanted = {name: array for name, array in arrays.items() if name.partition("/")[0] in sections}
    # A constant rate is state, but a schedule is code: the optimizer at hand says which applies.
    if ("optimizer/lr" in variables) != ("optimizer/lr" in wanted):
        variables.pop("optimizer/lr", None)
        wanted.pop("optimizer/lr", None)
    _state.restore(variables, wanted, str(source))
    return extra
