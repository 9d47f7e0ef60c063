"""Fluid's layers. Each is defined under the module name that it has in Paddle."""

import sys as _sys
from typing import Any as _Any

from lodflow.fluid._exports import export_submodules as _export_submodules
from lodflow.fluid.layers import detection, utils
from lodflow.fluid.layers.control_flow import *
from lodflow.fluid.layers.io import *
from lodflow.fluid.layers.learning_rate_scheduler import *
from lodflow.fluid.layers.loss import *
from lodflow.fluid.layers.metric_op import *
from lodflow.fluid.layers.nn import *
from lodflow.fluid.layers.ops import *
from lodflow.fluid.layers.rnn import *
from lodflow.fluid.layers.sequence_lod import *
from lodflow.fluid.layers.tensor import *

_LAYERS = _export_submodules(__name__)


def _lend_layers(module: str) -> None:
    """Paddle's modules import each other's layers, and user code takes them from any of those."""

    def find(name: str) -> _Any:
        if name not in _LAYERS:
            raise AttributeError(name)
        return globals()[name]

    vars(_sys.modules[module])["__getattr__"] = find


for _name in (
    "control_flow",
    "detection",
    "io",
    "learning_rate_scheduler",
    "loss",
    "metric_op",
    "nn",
    "ops",
    "rnn",
    "sequence_lod",
    "tensor",
):
    _lend_layers(f"{__name__}.{_name}")
