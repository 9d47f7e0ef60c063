"""`lodflow inspect`: what a data file or a model holds, and whether it is whole."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lodflow.commands import models
from lodflow.commands.common import add_reader_arguments, open_data, plain_warnings, printable

SUMMARY = "Show and verify a data file's columns and rows, or a model's inputs, weights and ops"

_MAX_BARS = 10
_BAR_WIDTH = 40
_UNCHECKED = {
    "parquet": "verified for the pages that have one",
    "mindrecord": "none; MindSpore writes none",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        help="a record, MindRecord, Parquet, Arrow, CSV, TSV, JSONL or CoNLL file; a saved "
        "program, a checkpoint, or Fluid's model or weights",
    )
    group = parser.add_argument_group("models")
    group.add_argument("--graph", metavar="OUT", help="draw it: .dot, or with Graphviz .svg, .png")
    group.add_argument("--overwrite", action="store_const", const=True, help="replace OUT")
    models.add_file_name_arguments(group)
    add_reader_arguments(parser)


def _histogram(lengths: Counter[int], block: str) -> Iterator[str]:
    least, most = min(lengths), max(lengths)
    step = -(-(most - least + 1) // _MAX_BARS)
    bars = dict.fromkeys(range(least, most + 1, step), 0)
    for length, rows in lengths.items():
        bars[length - (length - least) % step] += rows
    labels = [f"{n}" if step == 1 else f"{n}-{min(n + step - 1, most)}" for n in bars]
    tallest, width = max(bars.values()), max(map(len, labels))
    for label, rows in zip(labels, bars.values(), strict=True):
        bar = block * -(-rows * _BAR_WIDTH // tallest)
        yield f"  {label:>{width}}  {rows:>{len(f'{tallest:,}')},}  {bar}".rstrip()


def run(arguments: argparse.Namespace) -> int:
    if models.is_model(arguments.file, arguments):
        return models.inspect_model(arguments)
    return _inspect_data(arguments)


def _inspect_data(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    from lodflow_datasets.summary import summarize

    with plain_warnings():
        dataset, file_type = open_data(arguments.file, arguments)
        options = {"graph": "--graph", "overwrite": "--overwrite", **models.FILE_NAME_OPTIONS}
        models.refuse_options(arguments, options, "a data file")
        summary = summarize(dataset, Path(arguments.file))
    console = Console(markup=False, emoji=False, highlight=False)
    checked = f"{summary.checksums} verified" if summary.checksums else _UNCHECKED.get(file_type)
    print(f"File       {printable(', '.join(map(str, summary.files)))}")
    print(f"Format     {file_type}")
    print(f"Rows       {summary.rows}")
    print(f"Checksums  {checked or 'none in this format'}\n")
    table = Table(box=None, pad_edge=False)
    for heading in ("Column", "Type", "Shortest", "Mean", "Longest"):
        justify: Any = "left" if heading in ("Column", "Type") else "right"
        table.add_column(heading, justify=justify, overflow="fold")
    for name, column in summary.columns.items():
        lengths, figures = column.lengths, []
        if lengths:
            mean = sum(length * rows for length, rows in lengths.items()) / lengths.total()
            figures = [str(min(lengths)), f"{mean:.1f}", str(max(lengths))]
        table.add_row(printable(name), str(column.type), *figures)
    console.print(table)
    for name, column in summary.columns.items():
        if len(column.lengths) > 1:
            axis = f" on axis {column.axis}" if len(column.type.shape) > 1 else ""
            print(f"\nRows by the length of {printable(name)}{axis}")
            print(*_histogram(column.lengths, "#" if console.options.ascii_only else "█"), sep="\n")
    return 0
