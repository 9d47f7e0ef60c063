"""Reports of a run: for the terminal, and as files that are written whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from lodflow_conformance.reports import documents, page
from lodflow_conformance.results import Run
from lodflow_core.errors import ArgumentError
from lodflow_core.files import Outputs, system_errors

_RENDERERS = {"json": documents.as_json, "junit": documents.as_junit, "html": page.as_html}


def writer(files: Mapping[str, Path]) -> Callable[[Run], None]:
    """Returns a function that writes the reports. A bad path is refused now, before the run."""
    if not files:
        return lambda run: None
    if len({os.path.normcase(os.path.realpath(path)) for path in files.values()}) < len(files):
        raise ArgumentError("Two reports are to go to one file.", fix="give each its own.")
    outputs = Outputs(list(files.values()), overwrite=True)
    for path in files.values():
        with system_errors(path, "written"):
            outputs.draft(path).touch()
            outputs.draft(path).unlink()

    def write(run: Run) -> None:
        with outputs:
            for kind, path in files.items():
                with system_errors(path, "written"):
                    text = _RENDERERS[kind](run)
                    outputs.draft(path).write_bytes(text.encode(errors="backslashreplace"))

    return write
