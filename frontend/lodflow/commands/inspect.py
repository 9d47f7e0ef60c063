"""`lodflow inspect`: what a data file holds, and whether it is whole."""

from __future__ import annotations

import argparse
import contextlib
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SUMMARY = "Show a data file's columns, rows and lengths, and verify its checksums"

_MOST_BARS = 10
_BAR_WIDTH = 40
_UNCHECKED = {
    "parquet": "verified for the pages that have one",
    "mindrecord": "none; MindSpore writes none",
}


def add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    """The options for reading a data file, which `convert` shares."""
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("--from", dest="source_type", metavar="FORMAT", help="if the file and its name don't tell")
    add("--columns", metavar="A,B", help="read only these columns")
    add("--encoding", help="of a text file that is not UTF-8, such as gbk")
    add("--delimiter", metavar="CHAR", help="between the fields of CSV or TSV")
    add("--names", metavar="A,B", help="the columns of a CSV or TSV file with no header line")
    add("--header", action="store_const", const=True, help="the first line is a header for sure")
    add("--skip-lines", type=int, metavar="N", help="title lines above the header")
    add("--text", action="append", metavar="NAME", help="keep a column as text; may be repeated")


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print warnings without the file and line of the launcher."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: print(f"Warning: {text}", file=sys.stderr)
        yield


def open_data(name: str, arguments: argparse.Namespace) -> tuple[Any, str]:
    """Return the dataset of a file, and the file's format."""
    from lodflow_datasets.file_sources import file_and_type, open_dataset

    options = {
        "columns_list": arguments.columns and arguments.columns.split(","),
        "encoding": arguments.encoding,
        "field_delim": "\t" if arguments.delimiter == r"\t" else arguments.delimiter,
        "column_names": arguments.names and arguments.names.split(","),
        "header": arguments.header,
        "skip_lines": arguments.skip_lines,
        "column_types": arguments.text and dict.fromkeys(arguments.text, "str"),
    }
    path, file_type = file_and_type(name, arguments.source_type)
    given = {option: value for option, value in options.items() if value is not None}
    return open_dataset(path, file_type, **given), file_type


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a record, MindRecord, Parquet, Arrow, CSV, TSV or JSONL file")
    add_reader_arguments(parser)


def printable(text: object) -> str:
    """Spell out what would control the terminal, or what it cannot show."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def _histogram(lengths: Counter[int], block: str) -> Iterator[str]:
    least, most = min(lengths), max(lengths)
    step = -(-(most - least + 1) // _MOST_BARS)
    bars = dict.fromkeys(range(least, most + 1, step), 0)
    for length, rows in lengths.items():
        bars[length - (length - least) % step] += rows
    labels = [f"{n}" if step == 1 else f"{n}-{min(n + step - 1, most)}" for n in bars]
    tallest, width = max(bars.values()), max(map(len, labels))
    for label, rows in zip(labels, bars.values(), strict=True):
        bar = block * -(-rows * _BAR_WIDTH // tallest)
        yield f"  {label:>{width}}  {rows:>{len(f'{tallest:,}')},}  {bar}".rstrip()


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.table import Table

    from lodflow_datasets.summary import summarize

    with plain_warnings():
        dataset, file_type = open_data(arguments.file, arguments)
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
