"""Saving and loading in Fluid's formats, and the readers that Fluid keeps beside them."""

from __future__ import annotations

import importlib
from typing import Any

from lodflow.fluid.io.inference_models import (
    append_fetch_ops,
    load_inference_model,
    prepend_feed_ops,
    save_inference_model,
)
from lodflow.fluid.io.states import load, load_program_state, save, set_program_state
from lodflow.fluid.io.values import (
    get_parameter_value,
    get_parameter_value_by_name,
    get_program_parameter,
    get_program_persistable_vars,
    is_belong_to_optimizer,
    is_parameter,
    is_persistable,
)
from lodflow.fluid.io.variables import (
    load_params,
    load_persistables,
    load_vars,
    save_params,
    save_persistables,
    save_vars,
)
from lodflow.fluid.unsupported import missing_name
from lodflow_core.errors import api

__all__ = [
    "append_fetch_ops",
    "get_parameter_value",
    "get_parameter_value_by_name",
    "get_program_parameter",
    "get_program_persistable_vars",
    "is_belong_to_optimizer",
    "is_parameter",
    "is_persistable",
    "load",
    "load_inference_model",
    "load_params",
    "load_persistables",
    "load_program_state",
    "load_vars",
    "prepend_feed_ops",
    "save",
    "save_inference_model",
    "save_params",
    "save_persistables",
    "save_vars",
    "set_program_state",
]

# Loaded on first use, so that serving a model does not import the loaders.
_READERS_BY_MODULE = {
    "paddle.batch": "batch",
    "paddle.reader": "ComposeNotAligned buffered cache chain compose firstn map_readers "
    "multiprocess_reader shuffle xmap_readers",
    "reader": "BatchSampler DataLoader Dataset PyReader default_collate_fn",
}
_HOMES = {name: module for module, names in _READERS_BY_MODULE.items() for name in names.split()}
__all__ += sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise missing_name(__name__, name, __all__)
    return getattr(importlib.import_module(f"lodflow.fluid.{_HOMES[name]}"), name)


globals()["__getattr__"] = api(__getattr__)  # as a decorator, it would hide it from type checkers


def __dir__() -> list[str]:
    return __all__
