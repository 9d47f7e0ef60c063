"""The part of `lodflow inspect` and `lodflow convert` that deals with models."""

from __future__ import annotations

import argparse
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lodflow.commands.common import READER_OPTIONS, plain_warnings, printable
from lodflow_core.errors import ArgumentError, plural

FILE_NAME_OPTIONS = {"model_filename": "--model-filename", "params_filename": "--params-filename"}


def add_file_name_arguments(group: Any) -> None:
    group.add_argument(
        "--model-filename", metavar="NAME", help="in a Fluid folder, if not __model__"
    )
    group.add_argument("--params-filename", metavar="NAME", help="its combined parameter file")


def refuse_options(arguments: argparse.Namespace, options: Mapping[str, str], kind: str) -> None:
    for name, flag in options.items():
        if getattr(arguments, name) is not None:
            raise ArgumentError(f"{flag} does not apply to {kind}.", fix="leave it out.")


def is_model(name: str, arguments: argparse.Namespace) -> bool:
    """Whether the file or folder is a model or weights, rather than data."""
    from lodflow._programs import load, model_formats
    from lodflow_core import files
    from lodflow_datasets.formats import detect

    path = files.settled(Path(name))
    if arguments.source_type is not None or not name:
        return False
    if path.is_dir() and any(getattr(arguments, each) for each in FILE_NAME_OPTIONS):
        return True
    if path.is_file() and load.is_safetensors(path):
        return True
    is_data = path.is_file() and (detect.type_from_name(path) or detect.type_from_content(path))
    return not is_data and model_formats.recognized(path) is not None


def _print_section(title: str, rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}")
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def inspect_model(arguments: argparse.Namespace) -> int:
    from lodflow._programs import graphviz, load, summary

    refuse_options(arguments, READER_OPTIONS, "a model")
    with plain_warnings():
        found = load.summarize(
            Path(arguments.file), arguments.model_filename, arguments.params_filename
        )
    if arguments.graph is not None:
        graphviz.write_graph(found, Path(arguments.graph), bool(arguments.overwrite))
    print(f"File    {printable(arguments.file)}")
    print(f"Format  {found.format}")
    if found.steps is not None:
        _print_section("Inputs", list(found.inputs.items()))
        _print_section("Outputs", list(found.outputs.items()))
    weights = found.weights
    size = sum(math.prod(x.shape) for x in weights.values())
    memory = "not read" if found.problem else f"{sum(x.nbytes for x in weights.values()):,} bytes"
    _print_section(
        f"Parameters: {plural(len(weights), 'tensor')}, {size:,} values, {memory}",
        [(name, f"{x.dtype}{list(x.shape)}") for name, x in weights.items()],
    )
    if found.steps is not None:
        counts = Counter(step.op for step in summary.all_steps(found.steps) if step.op)
        rows = [
            (name, count, "not provided by lodflow" if name in found.unknown_ops else "")
            for name, count in counts.most_common()
        ]
        _print_section(f"Ops: {counts.total()}", rows)
    if arguments.graph is not None:
        print(f"\nWrote the graph to {printable(arguments.graph)}")
    if found.problem is not None:
        raise found.problem
    return 0


def convert_weights(arguments: argparse.Namespace) -> int:
    from lodflow._programs import load
    from lodflow._tensor_files import write_arrays
    from lodflow_core import files

    refuse_options(arguments, {**READER_OPTIONS, "num_files": "--num-files"}, "weights")
    target = files.as_path("OUT", arguments.target)
    if (arguments.to or target.suffix.removeprefix(".")).lower() != "safetensors":
        raise ArgumentError(
            f"{arguments.source} holds weights, which convert only to safetensors.",
            fix="end OUT in .safetensors, or add --to safetensors.",
        )
    with plain_warnings():
        found = load.summarize(
            Path(arguments.source), arguments.model_filename, arguments.params_filename
        )
    if found.problem is not None:
        raise found.problem
    weights = found.weights
    if "__metadata__" in weights:
        raise ArgumentError(
            "A parameter is named '__metadata__', which safetensors keeps for itself.",
            fix="rename the parameter.",
        )
    write_arrays(target, weights, None, arguments.overwrite)
    print(f"Wrote {plural(len(weights), 'tensor')} to {printable(arguments.target)}")
    return 0
