"""What `predict` and `finetune` share: finding the columns of texts, and running as a rank."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lodflow.commands.common import READER_OPTIONS, add_reader_arguments, open_data, plain_warnings
from lodflow_core.base import listed, nearest, shorten
from lodflow_core.errors import ArgumentError, DataError, LodflowError

TEXT_NAMES = ("text", "sentence", "words", "tokens", "prompt")
LABEL_NAMES = ("label", "tags", "ner_tags", "labels", "category", "class")


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    """The model, the columns of texts, and the options for reading files."""
    add = parser.add_argument
    add(
        "--text",
        dest="text_columns",
        action="extend",
        nargs="+",
        metavar="COLUMN",
        help="the column of texts, or two for pairs; by default 'text', or the only one",
    )
    add("--max-length", type=int, metavar="N", help="in tokens; by default the model's")
    add("--revision", help="of a model on the hub")
    add_reader_arguments(parser, text_flag="--keep-text")


@contextlib.contextmanager
def as_rank() -> Iterator[None]:
    """Show warnings and errors once for a whole job. The commands count cut texts themselves."""
    from lodflow import distributed

    is_alone = distributed.size() == 1
    with plain_warnings():
        warnings.filterwarnings(
            "ignore", ".* cut to [0-9]+ tokens" if not distributed.rank() else ""
        )
        try:
            yield
        except LodflowError as error:
            if is_alone or os.environ.get("LODFLOW_TRACEBACK") == "full":
                raise
            error.site = None
            sys.excepthook(type(error), error.with_traceback(None), None)  # this ends the job
            raise


def on_all_ranks(call: str, work: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
    """Each rank does `work` on its share of `items`, and all get each item's values, in order."""
    from lodflow.distributed.ranks import job, rendezvous

    rank, size = job().rank, job().size
    if size == 1:
        return work(items)
    shares = rendezvous(call, [list(map(_plain, values)) for values in work(items[rank::size])])
    return [shares[at % size][at // size] for at in range(len(items))]


def column_named(path: str, wanted: str, columns: Sequence[str], flag: str) -> str:
    """The column `wanted`, in whatever letter case the file has it."""
    alike = [name for name in columns if name.strip().casefold() == wanted.strip().casefold()]
    if wanted not in columns and len(alike) != 1:
        raise ArgumentError(
            f"{path} has no column {shorten(wanted)}; it has {listed(columns)}.",
            nearest(wanted, columns),
            fix=f"give one of them as {flag}.",
        )
    return wanted if wanted in columns else alike[0]


def usual_column(columns: Sequence[str], names: Sequence[str]) -> str | None:
    """The first column that has one of the usual `names`."""
    by_name = {name.strip().casefold(): name for name in columns}
    return next((by_name[name] for name in names if name in by_name), None)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _lines(path: Path, encoding: str | None) -> Any:
    """The lines of a plain text file that are not blank, as the column "text"."""
    from lodflow_datasets.formats.lines import check_encoding, file_lines
    from lodflow_datasets.sources import GeneratorDataset

    def rows() -> Iterator[tuple[str]]:
        lines = file_lines(path, check_encoding(encoding))
        return ((line.rstrip("\r\n"),) for _, line in lines if line.strip())

    return GeneratorDataset(rows, ["text"])


class Table:
    """A data file, before its columns are chosen. One named `.txt` has the format `plain_type`."""

    def __init__(self, path: str, arguments: argparse.Namespace, plain_type: str) -> None:
        from lodflow_datasets.file_sources import file_and_type

        self.path, self.arguments = path, argparse.Namespace(**vars(arguments))
        is_plain = path.lower().removesuffix(".gz").endswith(".txt") and not arguments.source_type
        self._file, file_type = file_and_type(path, "conll" if is_plain else arguments.source_type)
        self.arguments.source_type = plain_type if is_plain else file_type
        self._has_cells = self.arguments.source_type in ("csv", "tsv")  # whose types are guesses
        self.columns: list[str] = self.dataset([]).get_col_names()

    def dataset(self, as_text: Sequence[str], only: Sequence[str] | None = None) -> Any:
        """The rows, or `only` some columns. The cells of `as_text` stay text, however they look."""
        arguments = self.arguments
        if arguments.source_type == "lines":
            for name in READER_OPTIONS.keys() - {"encoding"}:
                if getattr(arguments, name) is not None:
                    raise ArgumentError(
                        f"{self.path} is read as one text a line, which has no columns to set.",
                        fix="name its format with --from.",
                    )
            return _lines(self._file, arguments.encoding)
        kept = [*(arguments.text or ()), *(as_text if self._has_cells else ())]
        options: dict[str, Any] = {"column_types": dict.fromkeys(kept, "str") or None}
        options |= {} if only is None else {"columns_list": list(dict.fromkeys(only))}
        return open_data(self.path, arguments, **options)[0]

    def values(self, columns: Sequence[str]) -> Iterator[list[Any]]:
        """These columns of each row, as Python's text, numbers and lists. None may be null."""
        from lodflow_datasets.formats.extended import first_null

        dataset = self.dataset(columns, only=columns)
        if null := first_null(dataset._node):
            raise DataError(
                f"{self.path}, row {null[0] + 1}, column {shorten(null[1])}: the value is null.",
                fix="fill it in, or drop the row.",
            )
        rows = dataset.create_dict_iterator(num_epochs=1, output_numpy=True)
        return ([_plain(row[name]) for name in columns] for row in rows)

    def _holds_text(self, column: str) -> bool:
        with contextlib.suppress(DataError):  # such as a column of times
            return any(kind.kind in "UTO" for kind in self.dataset([], [column]).output_types())
        return False

    def text_columns(self, taken: Sequence[str] = ()) -> list[str]:
        """The column of texts, or the two of pairs. It is not one of `taken`."""
        given = self.arguments.text_columns or []
        if len(given) == 1 and given[0] not in self.columns:
            given = given[0].split(",")
        if len(given) > 2:
            raise ArgumentError(
                f"--text names {len(given)} columns.", fix="give one, or two for pairs."
            )
        if given:
            return [column_named(self.path, name, self.columns, "--text") for name in given]
        free = [name for name in self.columns if name not in taken]
        if usual := usual_column(free, TEXT_NAMES):
            return [usual]
        if len(free) > 1:
            free = list(filter(self._holds_text, free))
        if len(free) != 1:
            raise ArgumentError(
                f"It is not clear which column of {self.path} holds the texts.",
                f"It has {listed(self.columns)}.",
                fix="name it with --text COLUMN, or two of them for pairs.",
            )
        return free

    def text(self, row: int, column: str, value: Any, may_be_words: bool = False) -> Any:
        """The text in a cell, or its list of words."""
        from lodflow.models.texts import is_text

        if is_text(value) or (
            may_be_words and isinstance(value, list) and all(map(is_text, value))
        ):
            return value
        raise DataError(
            f"{self.path}, row {row + 1}, column {shorten(column)}: {shorten(value)} is not text.",
            fix="name the column of texts with --text.",
        )
