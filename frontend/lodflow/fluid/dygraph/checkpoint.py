"""State dicts of layers and optimizers, as `.pdparams` and `.pdopt` files."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lodflow.fluid.io._states import prefix_of, state_writer
from lodflow_core.base import flag
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_fluid.eager.state_dicts import is_of_an_optimizer
from lodflow_fluid.formats import folders, models, pickles
from lodflow_fluid.formats.models import OPTIMIZER, PARAMETERS, PathLike
from lodflow_fluid.graph.variable import Parameter, Variable

__all__ = ["load_dygraph", "save_dygraph"]


def _is_of_a_layer(state: Mapping[str, Any]) -> bool:
    variables = [value for value in state.values() if isinstance(value, Variable)]
    if variables:
        return any(isinstance(variable, Parameter) for variable in variables)
    # What load_dygraph gave can be saved again. An optimizer's arrays are known by their names.
    return not is_of_an_optimizer(state)


@api
def save_dygraph(state_dict: Mapping[str, Any], model_path: PathLike) -> None:
    """Write a layer's state dict to `model_path` + `.pdparams`, or an optimizer's to `.pdopt`."""
    prefix = prefix_of("save_dygraph", model_path, saving=True)
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise ArgumentTypeError(
            f"save_dygraph needs a dict keyed by names, not this {type(state_dict).__name__}.",
            fix="call save_dygraph(layer.state_dict(), path).",
        )
    if not state_dict:
        raise ArgumentError(
            "save_dygraph: the state dict is empty.",
            fix="an optimizer has state only after a step, and plain SGD has none.",
        )
    variables = {key: value for key, value in state_dict.items() if isinstance(value, Variable)}
    state = {**state_dict, **{key: np.asarray(value.numpy()) for key, value in variables.items()}}
    names = {key: variable.name for key, variable in variables.items()}
    state[pickles.NAME_TABLE] = {**state_dict.get(pickles.NAME_TABLE, {}), **names}
    suffix = PARAMETERS if _is_of_a_layer(state_dict) else OPTIMIZER
    folders.write_files([state_writer(prefix + suffix, state)])


@api
def load_dygraph(
    model_path: PathLike, keep_name_table: bool = False
) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """Return the dicts of arrays in `.pdparams` and `.pdopt`; None for the one that is absent.

    `keep_name_table` keeps, in the first, the entry that maps its keys to variable names.
    """
    prefix = prefix_of("load_dygraph", model_path, saving=False)
    parameters_path, optimizer_path = Path(prefix + PARAMETERS), Path(prefix + OPTIMIZER)
    optimizer = models.read_state(optimizer_path) if folders.is_file(optimizer_path) else None
    if optimizer is not None and not parameters_path.exists():
        return None, optimizer
    parameters = models.read_state(parameters_path)
    if not flag("load_dygraph", "keep_name_table", keep_name_table):
        parameters.pop(pickles.NAME_TABLE, None)
    return parameters, optimizer
