"""What `predict` and `finetune` share: finding the columns of texts, and running as a rank."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lodflow.commands.common import add_reader_arguments, open_data, plain_warnings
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


@dataclass(frozen=True)
class Table:
    """A data file, before its columns are chosen."""

    path: str
    arguments: argparse.Namespace
    columns: list[str]
    has_cells: bool  # in CSV and TSV, a column's type is a guess

    @classmethod
    def open(cls, path: str, arguments: argparse.Namespace) -> Table:
        from lodflow_datasets.file_sources import file_and_type

        has_cells = file_and_type(path, arguments.source_type)[1] in ("csv", "tsv")
        dataset, _ = open_data(path, arguments, infer_types=False if has_cells else None)
        return cls(path, arguments, dataset.get_col_names(), has_cells)

    def dataset(self, as_text: Sequence[str], **options: Any) -> Any:
        """The rows. The cells of the columns `as_text` stay text, however they look."""
        kept = [*(self.arguments.text or ()), *(as_text if self.has_cells else ())]
        types = dict.fromkeys(kept, "str") or None
        return open_data(self.path, self.arguments, column_types=types, **options)[0]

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
            types = dict(zip(self.columns, self.dataset([]).output_types(), strict=True))
            free = [name for name in free if types[name].kind in "UTO"]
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

        value = value.tolist() if hasattr(value, "tolist") else value
        if is_text(value) or (
            may_be_words and isinstance(value, list) and all(map(is_text, value))
        ):
            return value
        raise DataError(
            f"{self.path}, row {row + 1}, column {shorten(column)}: {shorten(value)} is not text.",
            fix="name the column of texts with --text.",
        )
