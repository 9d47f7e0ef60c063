"""Opens a model: one of lodflow's own files, or else one of a format in `model_formats`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lodflow._programs import decoder, model_formats
from lodflow._programs.contents import Contents
from lodflow._programs.loaded_program import LoadedProgram
from lodflow._programs.model_formats import ModelFormat
from lodflow._programs.summary import Summary, of_program
from lodflow._tensor_files import CHECKPOINT, PROGRAM, read_arrays
from lodflow_core import files
from lodflow_core.errors import ArgumentError


def is_safetensors(path: Path) -> bool:
    """Such a file starts with the length of a JSON object and that object, as MindRecord does."""
    start = files.first_bytes(path, 256) if path.is_file() else b""
    has_header = start[4:10] == b'\0\0\0\0{"'
    is_own = any(key in start for key in (b'"__metadata__"', b'"dtype"', b'"data_offsets"'))
    return path.suffix == ".safetensors" or (has_header and is_own)


def _foreign_format(path: Path) -> ModelFormat | None:
    if is_safetensors(path):
        return None
    fallback = model_formats.get(model_formats.FOLDER_FORMAT) if path.is_dir() else None
    return model_formats.recognized(path) or fallback


def _refuse_file_names(path: Path, *names: str | None) -> None:
    if any(name is not None for name in names):
        raise ArgumentError(
            f"{path} is one file, but file names are given for a Fluid folder.",
            fix="leave out model_filename and params_filename.",
        )


def read_contents(path: Path) -> Contents:
    return decoder.decode(path, *PROGRAM.read(files.existing_file("The program's path", path)))


def open_program(path: Any, model_filename: str | None, params_filename: str | None) -> Any:
    source = files.as_path("The program's path", path)
    if (foreign := _foreign_format(source)) is not None:
        return foreign.load(source, model_filename, params_filename)
    contents = read_contents(source)
    _refuse_file_names(source, model_filename, params_filename)
    return LoadedProgram(source, contents)


def summarize(path: Path, model_filename: str | None, params_filename: str | None) -> Summary:
    """Read and verify the whole model or weights at `path`."""
    if (foreign := _foreign_format(path)) is not None:
        return foreign.summarize(path, model_filename, params_filename)
    _refuse_file_names(path, model_filename, params_filename)
    arrays, about = read_arrays(path, PROGRAM)
    if about.get("format") == PROGRAM.name:
        return of_program(read_contents(path))
    if about.get("format") == CHECKPOINT.name:
        kind = f"lodflow checkpoint, version {CHECKPOINT.version}"
        return Summary(kind, CHECKPOINT.read(path)[0])
    return Summary("safetensors weights", arrays)
