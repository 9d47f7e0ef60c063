"""Fluid's file formats, as plain records and arrays."""

from lodflow_fluid.formats.models import (
    SavedModel,
    has_program,
    is_fluid_path,
    read_model,
    read_weights,
)
from lodflow_fluid.formats.programs import BlockRecord, OpRecord, ProgramRecord, VariableRecord

__all__ = [
    "BlockRecord",
    "OpRecord",
    "ProgramRecord",
    "SavedModel",
    "VariableRecord",
    "has_program",
    "is_fluid_path",
    "read_model",
    "read_weights",
]
