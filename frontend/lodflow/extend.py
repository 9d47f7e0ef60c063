"""Defining an op of your own. lodflow's op library is written with the same calls."""

from lodflow_core.autodiff import fused_compound
from lodflow_core.base import flag, one_of, real_number, whole_number
from lodflow_core.errors import api
from lodflow_core.host import require
from lodflow_core.ir import OpDef, compound
from lodflow_core.plugins import kernel
from lodflow_core.primitives import (
    as_tensor,
    require_float,
    require_integer,
    require_rank,
    require_shape,
    sequence_input,
)

__all__ = [
    "OpDef",
    "api",
    "as_tensor",
    "compound",
    "flag",
    "fused_compound",
    "kernel",
    "one_of",
    "real_number",
    "require",
    "require_float",
    "require_integer",
    "require_rank",
    "require_shape",
    "sequence_input",
    "whole_number",
]
