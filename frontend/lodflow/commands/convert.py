"""`lodflow convert`: write a data file's rows in another format, or weights as safetensors."""

from __future__ import annotations

import argparse

from lodflow.commands import models
from lodflow.commands.common import (
    add_reader_arguments,
    open_data,
    plain_warnings,
    printable,
    progress_bar,
    report_unread_keys,
)
from lodflow_core.errors import plural

SUMMARY = (
    "Convert between record, MindRecord, Parquet, Arrow, CSV, TSV and JSON Lines files, or Fluid's "
    "weights to safetensors"
)

_STAGES = {"read": "Reading", "write": "Writing"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN")
    parser.add_argument("target", metavar="OUT", help="its suffix decides the format")
    parser.add_argument("--to", metavar="FORMAT", help="if the suffix should not decide")
    parser.add_argument("--num-files", type=int, metavar="N", help="write OUT0, OUT1, ...")
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    models.add_file_name_arguments(parser.add_argument_group("models"))
    add_reader_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if models.is_model(arguments.source, arguments):
        return models.convert_weights(arguments)
    return _convert_data(arguments, 1 if arguments.num_files is None else arguments.num_files)


def _convert_data(arguments: argparse.Namespace, num_files: int) -> int:
    bar = progress_bar()
    with plain_warnings():
        dataset, _ = open_data(arguments.source, arguments)
        models.refuse_options(arguments, models.FILE_NAME_OPTIONS, "a data file")
        with bar:
            task = bar.add_task("Counting", total=None)
            rows = dataset.get_dataset_size()

            def show(stage: str, done: int) -> None:
                bar.update(task, description=_STAGES[stage], completed=done, total=rows)

            dataset.save(
                arguments.target,
                num_files,
                arguments.to,
                overwrite=arguments.overwrite,
                progress=show,
            )
    target, last = printable(arguments.target), num_files - 1
    print(f"Wrote {plural(rows, 'row')} to {f'{target}0 ... {target}{last}' if last else target}")
    report_unread_keys(dataset)
    return 0
