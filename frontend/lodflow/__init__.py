"""Train and run models on variable-length data without padding."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from lodflow import errors, extend, io, metrics, nn, ops, optim
from lodflow._compile.compiled import compile
from lodflow._profiles import profile
from lodflow.exchange import (
    from_arrow,
    from_awkward,
    from_dlpack,
    from_torch,
    to_arrow,
    to_awkward,
    to_torch,
)
from lodflow.nn.quantization import quantize
from lodflow_core.autodiff import custom_vjp, grad, vjp
from lodflow_core.base import no_grad
from lodflow_core.errors import LodflowError
from lodflow_core.executor import Executor
from lodflow_core.lod import LoD
from lodflow_core.plugins import compilations, get_backend, set_backend, use_backend
from lodflow_core.primitives import SparseRows, from_padded, seed, tensor
from lodflow_core.program import Program
from lodflow_core.tensor import Tensor, Variable

if TYPE_CHECKING:
    from lodflow import datasets, distributed, models

__all__ = [
    "Executor",
    "LoD",
    "LodflowError",
    "Program",
    "SparseRows",
    "Tensor",
    "Variable",
    "compilations",
    "compile",
    "custom_vjp",
    "datasets",
    "distributed",
    "errors",
    "extend",
    "from_arrow",
    "from_awkward",
    "from_dlpack",
    "from_padded",
    "from_torch",
    "get_backend",
    "grad",
    "io",
    "metrics",
    "models",
    "nn",
    "no_grad",
    "ops",
    "optim",
    "profile",
    "quantize",
    "seed",
    "set_backend",
    "tensor",
    "to_arrow",
    "to_awkward",
    "to_torch",
    "use_backend",
    "vjp",
]


def __getattr__(name: str) -> Any:
    # These are slow to load, and most programs need none of them at once.
    if name in ("datasets", "distributed", "models", "torch"):
        return importlib.import_module(f"lodflow.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("lodflow")
    raise AttributeError(f"module 'lodflow' has no attribute {name!r}")
