"""Telling a saved program from a Fluid model, and opening either."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lodflow._programs import decoding
from lodflow._programs.contents import Contents
from lodflow._programs.loaded import LoadedProgram
from lodflow._tensor_files import PROGRAM
from lodflow_core import files
from lodflow_core.errors import ArgumentError, CheckpointError


def is_safetensors(path: Path) -> bool:
    """Such a file starts with the length of a JSON object and that object, as MindRecord does."""
    start = files.first_bytes(path, 256) if path.is_file() else b""
    has_header = start[4:10] == b'\0\0\0\0{"'
    is_own = any(key in start for key in (b'"__metadata__"', b'"dtype"', b'"data_offsets"'))
    return path.suffix == ".safetensors" or (has_header and is_own)


def is_fluid(path: Path) -> bool:
    if is_safetensors(path):
        return False
    from lodflow.fluid import formats

    return formats.is_fluid_path(path)


def read_contents(path: Path) -> Contents:
    return decoding.decode(path, *PROGRAM.read(files.existing_file("The program's path", path)))


def open_program(path: Any, model_filename: str | None, params_filename: str | None) -> Any:
    source = files.as_path("The program's path", path)
    if source.suffix in (".pdparams", ".pdopt"):
        raise CheckpointError(
            f"{source} holds weights only, and no program.",
            fix="build the model, and load them with fluid.load or fluid.load_dygraph.",
        )
    if source.is_dir() or is_fluid(source):
        from lodflow._programs.fluid_models import LoadedFluidModel

        return LoadedFluidModel(source, model_filename, params_filename)
    contents = read_contents(source)
    if model_filename is not None or params_filename is not None:
        raise ArgumentError(
            f"load_program: {source} is one file, but file names are given for a Fluid folder.",
            fix="leave out model_filename and params_filename.",
        )
    return LoadedProgram(source, contents)
