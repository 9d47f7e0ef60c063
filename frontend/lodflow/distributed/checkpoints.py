"""Checkpoints of a whole job. Only rank 0 touches the file, so no shared disk is needed."""

from __future__ import annotations

import base64
import json
import os
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lodflow import io
from lodflow._tensor_files import CHECKPOINT
from lodflow.distributed.batches import Batches
from lodflow.distributed.collectives import copy_from_first_rank
from lodflow.distributed.data_parallel import DataParallel, separate_random_streams
from lodflow.distributed.ranks import job, rendezvous, run_on_all_ranks
from lodflow_core import files
from lodflow_core.errors import ArgumentTypeError, CheckpointError, api, plural
from lodflow_core.primitives import random_state
from lodflow_core.tensor import Variable

_KEY, _VERSION = "lodflow.distributed", 1


def _unwrapped(optimizer: Any) -> Any:
    if isinstance(optimizer, list | tuple):
        return [_unwrapped(each) for each in optimizer]
    return optimizer.optimizer if isinstance(optimizer, DataParallel) else optimizer


def _state(
    op_name: str, model: Any, optimizer: Any, batches: Batches | None
) -> dict[str, Variable]:
    if not isinstance(batches, Batches | None):
        raise ArgumentTypeError(
            f"{op_name}: batches is a {type(batches).__name__}.",
            fix="wrap the data in distributed.Batches, and loop over that.",
        )
    variables = io._variables(op_name, model, io._sections(op_name, optimizer))
    return {**variables, io._RANDOM_STATE: random_state.STATE}


def _own_values(op_name: str, variables: Mapping[str, Variable]) -> dict[str, str]:
    """The state in which this rank differs from rank 0, such as a batch norm's statistics."""
    arrays = {
        name: x.numpy().astype(x.dtype.newbyteorder("<")).tobytes()
        for name, x in variables.items()
        if not x.requires_grad and not name.startswith("optimizer")
    }
    first = rendezvous(op_name, {name: zlib.crc32(raw) for name, raw in arrays.items()})[0]
    return {
        name: base64.b64encode(raw).decode()
        for name, raw in arrays.items()
        if zlib.crc32(raw) != first.get(name)
    }


@api
def save_checkpoint(
    path: str | os.PathLike[str],
    model: Any,
    optimizer: Any = None,
    batches: Batches | None = None,
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """`lodflow.io.save_checkpoint`, plus each rank's place in `batches` and its random state.

    Every rank calls it, and it returns once the file is whole. `extra` is that of rank 0.
    """
    op_name, optimizer = "save_checkpoint", _unwrapped(optimizer)
    own = _own_values(op_name, _state(op_name, model, optimizer, batches))
    ranks = rendezvous(op_name, {"state": own, "batches": batches and batches.state_dict()})

    def write() -> None:
        if job().rank == 0:
            whole = {**json.loads(io._as_json(extra)), _KEY: {"version": _VERSION, "ranks": ranks}}
            io.save_checkpoint(path, model, optimizer, extra=whole)

    run_on_all_ranks(op_name, write)


def _read_extra(path: str | os.PathLike[str]) -> dict[str, Any]:
    source = files.existing_file("The checkpoint's path", path)
    try:
        return dict(json.loads(CHECKPOINT.read(source)[1]))
    except CheckpointError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise CHECKPOINT.damaged(source, error) from None


def _own_part(path: str | os.PathLike[str], saved: Any, batches: Batches | None) -> dict[str, Any]:
    """What this rank saved; nothing if the file is from another number of ranks."""
    if saved["version"] != _VERSION:
        raise CheckpointError(
            f"The ranks' state in {path} has version {saved['version']!r:.20}, and this lodflow "
            f"reads version {_VERSION}.",
            fix="upgrade lodflow.",
        )
    ranks, fix = saved["ranks"], "leave batches out, to load the rest and begin an epoch anew."
    if batches is not None and (not ranks or ranks[0]["batches"] is None):
        raise CheckpointError(f"{path} holds no position in the data.", fix=fix)
    if len(ranks) == job().size:
        return ranks[job().rank]
    if batches is not None:
        raise CheckpointError(
            f"{path} holds the data positions of {plural(len(ranks), 'rank')}, but this job has "
            f"{job().size}.",
            fix=f"start {plural(len(ranks), 'rank')}, or {fix}",
        )
    return {"state": {}}


def _decoded(text: str, like: Variable) -> np.ndarray:
    flat = np.frombuffer(base64.b64decode(text), like.dtype.newbyteorder("<"))
    return flat.astype(like.dtype).reshape(like.numpy().shape)


@api
def load_checkpoint(
    path: str | os.PathLike[str], model: Any, optimizer: Any = None, batches: Batches | None = None
) -> dict[str, Any]:
    """Restore every rank from rank 0's file, and return the saved `extra`; or change nothing.

    Without `batches`, the file may be from any number of ranks, or from `lodflow.io`.
    """
    op_name, optimizer, is_first = "load_checkpoint", _unwrapped(optimizer), job().rank == 0
    variables = _state(op_name, model, optimizer, batches)
    extra = run_on_all_ranks(op_name, lambda: _read_extra(path) if is_first else None)[0]
    saved = extra.pop(_KEY, {"version": _VERSION, "ranks": []})
    before, own = batches.state_dict() if batches else None, {}

    def prepare() -> None:
        try:
            part = _own_part(path, saved, batches)
            for name, text in part["state"].items():
                own[name] = _decoded(text, variables[name])
            if batches is not None:
                batches.load_state_dict(part["batches"])
        except CheckpointError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The state of rank {job().rank} in {path} is damaged or does not fit: {error}.",
                fix="build the model and the batches as they were when this was saved.",
            ) from None

    def load() -> None:
        if is_first:
            io.load_checkpoint(path, model, optimizer)

    try:
        run_on_all_ranks(op_name, prepare)
        run_on_all_ranks(op_name, load)
    except Exception:
        if batches is not None and before is not None:
            batches.load_state_dict(before)
        raise
    copy_from_first_rank(op_name, variables)
    separate_random_streams()
    for name, array in own.items():
        variables[name].assign(array)
    return extra
