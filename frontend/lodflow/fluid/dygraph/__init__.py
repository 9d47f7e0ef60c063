"""Dygraph: Fluid's layers, run at once, with gradients from `backward()`."""

from __future__ import annotations

import importlib
from typing import Any

from lodflow_core.errors import api

# Names load on first use, as static programs need only a few of these modules.
_NAMES_BY_MODULE = {
    "base": "disable_dygraph disable_imperative enable_dygraph enable_imperative enabled grad "
    "guard no_grad to_variable VarBase",
    "checkpoint": "load_dygraph save_dygraph",
    "container": "LayerList ParameterList Sequential",
    "backward_strategy": "BackwardStrategy",
    "jit": "ProgramTranslator TracedLayer declarative dygraph_to_static_func",
    "layers": "Layer",
    "learning_rate_scheduler": "CosineDecay ExponentialDecay InverseTimeDecay LambdaDecay "
    "LinearLrWarmup MultiStepDecay NaturalExpDecay NoamDecay PiecewiseDecay PolynomialDecay "
    "ReduceLROnPlateau StepDecay",
    "nn": "BCELoss BatchNorm BilinearTensorProduct Conv2D Conv2DTranspose Conv3D Conv3DTranspose "
    "Dropout Embedding GRUUnit GroupNorm InstanceNorm L1Loss LayerNorm Linear MSELoss NCE NLLLoss "
    "PRelu Pool2D SpectralNorm TreeConv",
    "parallel": "DataParallel ParallelEnv prepare_context",
    "static_runner": "StaticModelRunner",
    "tracer": "Tracer",
}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


globals()["__getattr__"] = api(__getattr__)  # `@api` would hide it from type checkers


def __dir__() -> list[str]:
    return __all__
