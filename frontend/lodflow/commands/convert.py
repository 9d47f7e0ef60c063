"""`lodflow convert`: write a data file's rows in another format."""

from __future__ import annotations

import argparse

from lodflow.commands.inspect import add_reader_arguments, open_data, plain_warnings, printable
from lodflow_core.errors import plural

SUMMARY = "Convert between record, MindRecord, Parquet, Arrow, CSV, TSV and JSON Lines files"

_STAGES = {"read": "Reading", "write": "Writing"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN")
    parser.add_argument("target", metavar="OUT", help="its suffix decides the format")
    parser.add_argument("--to", metavar="FORMAT", help="if the suffix should not decide")
    parser.add_argument(
        "--num-files", type=int, default=1, metavar="N", help="write OUT0, OUT1, ..."
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    add_reader_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with plain_warnings():
        dataset, _ = open_data(arguments.source, arguments)
        with bar:
            task = bar.add_task("Counting", total=None)
            rows = dataset.get_dataset_size()

            def show(stage: str, done: int) -> None:
                bar.update(task, description=_STAGES[stage], completed=done, total=rows)

            dataset.save(
                arguments.target,
                arguments.num_files,
                arguments.to,
                overwrite=arguments.overwrite,
                progress=show,
            )
    target, last = printable(arguments.target), arguments.num_files - 1
    print(f"Wrote {plural(rows, 'row')} to {f'{target}0 ... {target}{last}' if last else target}")
    return 0
