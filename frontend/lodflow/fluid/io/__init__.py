"""Saving and loading in Fluid's formats, and the readers that Fluid keeps beside them."""

from __future__ import annotations

from typing import Any

from lodflow.fluid.io._inference_models import (
    append_fetch_ops,
    load_inference_model,
    prepend_feed_ops,
    save_inference_model,
)
from lodflow.fluid.io._states import load, load_program_state, save, set_program_state
from lodflow.fluid.io._values import (
    get_parameter_value,
    get_parameter_value_by_name,
    get_program_parameter,
    get_program_persistable_vars,
    is_belong_to_optimizer,
    is_parameter,
    is_persistable,
)
from lodflow.fluid.io._variables import (
    load_params,
    load_persistables,
    load_vars,
    save_params,
    save_persistables,
    save_vars,
)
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

# These load on first use, so that serving a model does not import the loaders.
_DECORATORS = (
    *("ComposeNotAligned", "buffered", "cache", "chain", "compose", "firstn", "map_readers"),
    *("multiprocess_reader", "shuffle", "xmap_readers"),
)
_LOADERS = ("BatchSampler", "DataLoader", "Dataset", "PyReader", "default_collate_fn")
__all__ += ["batch", *_DECORATORS, *_LOADERS]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    from lodflow.fluid import reader
    from lodflow.fluid._readers import batches, decorators

    return getattr(
        reader if name in _LOADERS else decorators if name in _DECORATORS else batches, name
    )


globals()["__getattr__"] = api(__getattr__)  # `@api` would hide it from type checkers


def __dir__() -> list[str]:
    return __all__
