"""The model formats of other frameworks that `load_program`, `inspect` and `convert` open.

To add one, write a module with the functions of `ModelFormat`, and list it in `FORMATS`.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, cast

from lodflow._programs.summary import Summary

# A module is imported only when a path is not one of lodflow's own files.
FORMATS = {"fluid": "lodflow.fluid._model_format"}
FOLDER_FORMAT = "fluid"  # it says what is missing from a folder that no format recognizes


class ModelFormat(Protocol):
    """The two file names are the user's choice of files inside a folder."""

    def recognizes(self, path: Path) -> bool:
        """Whether `path` looks like this format, judged by its name or its first bytes."""

    def load(self, path: Path, model_filename: str | None, params_filename: str | None) -> Any:
        """The model as a function with `input_names`, `output_names` and `weights`."""

    def summarize(
        self, path: Path, model_filename: str | None, params_filename: str | None
    ) -> Summary:
        """The weights and, if the file has them, the inputs, outputs and ops."""


def get(name: str) -> ModelFormat:
    return cast(ModelFormat, importlib.import_module(FORMATS[name]))


def all_formats() -> Iterator[ModelFormat]:
    return map(get, FORMATS)


def recognized(path: Path) -> ModelFormat | None:
    return next((each for each in all_formats() if each.recognizes(path)), None)
