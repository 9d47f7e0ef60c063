"""What the commands share: options for data files, progress bars, and printing users' text."""

from __future__ import annotations

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from lodflow_core.base import listed

READER_OPTIONS = {
    name: f"--{name.replace('_', '-')}"
    for name in (
        *("columns", "encoding", "delimiter", "names", "header", "skip_lines", "text"),
        *("word_column", "tag_column"),
    )
}


def add_reader_arguments(parser: argparse.ArgumentParser, text_flag: str = "--text") -> None:
    """The options for reading a data file."""
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("--from", dest="source_type", metavar="FORMAT", help="if the file and its name don't tell")
    add("--columns", metavar="A,B", help="read only these columns")
    add("--encoding", help="of a text file that is not UTF-8, such as gbk or utf-16")
    add("--delimiter", metavar="CHAR", help="between the fields of CSV or TSV")
    add("--names", metavar="A,B", help="the columns of a CSV or TSV file with no header line")
    add("--header", action="store_const", const=True, help="the first line is a header for sure")
    add("--skip-lines", type=int, metavar="N", help="title lines above the header")
    keep = "keep a column as text; may be repeated"
    add(text_flag, dest="text", action="append", metavar="NAME", help=keep)
    add("--word-column", type=int, metavar="N", help="of a CoNLL file's words, from 0")
    add("--tag-column", type=int, metavar="N", help="of a CoNLL file's tags, from 0")


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print warnings without the file and line of the launcher."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: print(f"Warning: {text}", file=sys.stderr)
        yield


def open_data(name: str, arguments: argparse.Namespace, **overrides: Any) -> tuple[Any, str]:
    """Return the dataset of a file, and the file's format."""
    from lodflow_datasets.file_sources import file_and_type, open_dataset

    options = {
        "columns_list": arguments.columns and arguments.columns.split(","),
        "encoding": arguments.encoding,
        "field_delim": "\t" if arguments.delimiter == r"\t" else arguments.delimiter,
        "column_names": arguments.names and arguments.names.split(","),
        "header": arguments.header,
        "skip_lines": arguments.skip_lines,
        "word_column": arguments.word_column,
        "tag_column": arguments.tag_column,
        "column_types": arguments.text and dict.fromkeys(arguments.text, "str"),
    }
    path, file_type = file_and_type(name, arguments.source_type)
    given = {option: value for option, value in (options | overrides).items() if value is not None}
    return open_dataset(path, file_type, **given), file_type


def progress_bar(is_wanted: bool = True) -> Any:
    """A rich `Progress` on standard error, which shows only in a terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    is_shown = is_wanted and console.is_terminal
    return Progress(
        *columns, console=console, transient=True, disable=not is_shown, redirect_stdout=False
    )


def report_unread_keys(dataset: Any) -> None:
    """Say which keys of a JSON Lines file did not become columns."""
    if keys := list(getattr(dataset._node, "unread_keys", ())):
        print(printable(f"Left out the keys that most lines lack: {listed(keys)}. See --columns."))


def printable(text: object) -> str:
    """Spell out what would control the terminal, or what it cannot show."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)
