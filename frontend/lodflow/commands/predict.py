"""`lodflow predict`: run a pretrained model over the rows of a file."""

from __future__ import annotations

import argparse
import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

import numpy as np

from lodflow.commands.common import printable, progress_bar, report_unread_keys
from lodflow.commands.pretrained import Table, add_common_arguments, as_rank, on_all_ranks
from lodflow_core.base import listed
from lodflow_core.errors import ArgumentError, plural

SUMMARY = "Embed, classify, tag or generate over the rows of a file, with a pretrained model"

ROWS_AT_ONCE = 256  # on each rank

_ENTITY_TYPES = {
    "start": "int64",
    "end": "int64",
    "label": "str",
    "score": "float32",
    "text": "str",
}
_OPTIONS: dict[str, dict[str, Any]] = {
    "embed": {"prompt": str, "prompt_name": str},
    "generate": {
        **dict.fromkeys(("max_new_tokens", "num_beams", "top_k", "seed"), int),
        **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), float),
        "chat": bool,
    },
}
Columns = dict[str, np.ndarray]  # for each new column, a value of its type and rank
# A function from items to the values of each one's new columns, and those columns.
_Predictor = tuple[Callable[[list[Any]], list[Any]], Columns]
_TEXT, _SCORE = np.array(""), np.array(0, "float32")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("source", metavar="FILE", help="CSV, TSV, JSON Lines, Parquet, CoNLL or another data file")
    add("--out", required=True, help="gets each row and its result; the suffix decides the format")
    add("--to", metavar="FORMAT", help="if the suffix should not decide")
    add("--overwrite", action="store_true", help="replace OUT if it exists")
    add("--task", choices=("embed", "classify", "tag", "generate"), help="by default the model's")
    add("--precision", choices=("float32", "int8"), default="float32")
    add_common_arguments(parser)
    for task, options in _OPTIONS.items():
        group = parser.add_argument_group(f"to {task}")
        for name, kind in options.items():
            how = {"action": "store_const", "const": True} if kind is bool else {"type": kind}
            group.add_argument(_flag(name), **how)


def _options(task: str, arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name) for names in _OPTIONS.values() for name in names}
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() - _OPTIONS.get(task, {}).keys():
        raise ArgumentError(
            f"{_flag(name)} has no meaning for the task {task!r}.",
            fix="leave it out, or choose another task with --task.",
        )
    return given


def _predictor(runner: Any, options: dict[str, Any], has_words: bool) -> _Predictor:
    if runner.TASK == "embed":
        return lambda items: [[x] for x in runner(items, **options)], {"embedding": _SCORE[None]}
    if runner.TASK == "generate":
        return lambda items: [[x] for x in runner(items, **options)], {"generated": _TEXT}
    if runner.TASK == "classify":
        return runner, {"label": _TEXT, "score": _SCORE}
    if has_words:
        return lambda items: [[x] for x in runner.tag_words(items)], {"tags": _TEXT[None]}

    def entities(items: list[str]) -> list[Any]:
        return [[[getattr(x, key) for x in own] for key in _ENTITY_TYPES] for own in runner(items)]

    return entities, {f"entities.{key}": np.zeros(1, kind) for key, kind in _ENTITY_TYPES.items()}


def _free_names(wanted: list[str], taken: list[str]) -> list[str]:
    while set(wanted) & set(taken):
        wanted = [f"predicted_{name}" if name in taken else name for name in wanted]
    return wanted


def _runner(arguments: argparse.Namespace, is_pair: bool) -> tuple[Any, dict[str, Any]]:
    from lodflow import models
    from lodflow.models.loading import Source, build

    source = Source(arguments.model, arguments.revision)
    task = arguments.task or ("embed" if source.is_embedder else source.task)
    task = "embed" if task == "encode" else task
    if is_pair and task != "classify":
        raise ArgumentError(
            f"--text names two columns, but the task {task!r} takes single texts.", fix="name one."
        )
    options = _options(task, arguments)
    kinds = models.Embedder, models.Classifier, models.Tagger, models.Generator
    kind = next(kind for kind in kinds if task == kind.TASK)
    model = build(source, task, None, arguments.precision)
    return kind(model, max_length=arguments.max_length), options


def _target_type(arguments: argparse.Namespace) -> str:
    from lodflow_datasets.formats.detect import check_file_type, type_from_name

    check_file_type(arguments.to)
    file_type = arguments.to or type_from_name(Path(arguments.out))
    if file_type in (None, "conll"):
        raise ArgumentError(
            f"The name {arguments.out} does not tell a format that can be written.",
            fix="end it with .parquet, .jsonl, .csv, .tsv or .record, or give --to.",
        )
    return str(file_type)


def _write(
    table: Table, texts: list[str], examples: Columns, new: Iterator[list[Any]]
) -> list[str]:
    """Write each row with its `new` values, and return the names that these got."""
    from lodflow import datasets
    from lodflow_datasets.formats import extended

    arguments, file_type = table.arguments, _target_type(table.arguments)
    source = table.dataset(table.columns)._node
    if extended.can_extend(source, file_type) and arguments.columns is None:
        names = _free_names(list(examples), extended.own_names(source))
        examples = dict(zip(names, examples.values(), strict=True))
        extended.write(source, Path(arguments.out), file_type, examples, new, arguments.overwrite)
        return names
    dataset, names = table.dataset(texts), _free_names(list(examples), table.columns)

    def rows() -> Iterator[tuple[Any, ...]]:
        own = dataset.create_tuple_iterator(num_epochs=1, output_numpy=True)
        return ((*row, *values) for row, values in zip(own, new, strict=True))

    output = datasets.GeneratorDataset(rows, [*table.columns, *names])
    output.save(arguments.out, 1, file_type, overwrite=arguments.overwrite)
    report_unread_keys(dataset)
    return names


def _predict(arguments: argparse.Namespace) -> None:
    from lodflow import distributed
    from lodflow.distributed.ranks import rendezvous

    _target_type(arguments)
    table = Table(arguments.source, arguments, plain_type="lines")
    names, is_first = table.text_columns(), distributed.rank() == 0
    cells, total = table.values(names), table.dataset(names, only=names).get_dataset_size()
    first = list(islice(cells, 1))
    has_words = len(names) == 1 and any(isinstance(row[0], list) for row in first)
    runner, options = _runner(arguments, is_pair=len(names) == 2)
    predict, examples = _predictor(runner, options, has_words)
    predict([])  # a wrong option fails before anything is written
    bar, seed = progress_bar(is_first), options.get("seed")
    progress = bar.add_task("Predicting", total=total)

    def item(at: int, row: list[Any]) -> Any:
        parts = [table.text(at, x, y, has_words) for x, y in zip(names, row, strict=True)]
        if has_words and runner.TASK != "tag":
            return " ".join(parts[0])
        return parts[0] if len(parts) == 1 else tuple(parts)

    def new_values() -> Iterator[list[Any]]:
        items, done = starmap(item, enumerate(chain(first, cells))), 0
        while chunk := list(islice(items, ROWS_AT_ONCE * distributed.size())):
            if seed is not None:  # or a prompt that comes again would repeat its sample
                options["seed"] = (seed + ((done + distributed.rank()) << 32)) % 2**63
            for values in on_all_ranks("predict", predict, chunk):
                yield [
                    np.asarray(x, y.dtype.type)
                    for x, y in zip(values, examples.values(), strict=True)
                ]
            bar.update(progress, completed=(done := done + len(chunk)))

    with bar:
        new = new_values()
        added = _write(table, names, examples, new) if is_first else []
        deque(new, 0)  # the other ranks only compute
    cut, rows = sum(rendezvous("predict's end", runner.cut_count)), plural(total, "row")
    if is_first and cut:
        limit = f"the model's {runner.max_length} tokens"
        print(
            f"Warning: {cut} of {plural(total, 'text')} had to be cut to {limit}.", file=sys.stderr
        )
    if is_first:
        print(printable(f"Wrote {rows} to {arguments.out}, with {listed(added)}"))


def run(arguments: argparse.Namespace) -> int:
    with as_rank():
        _predict(arguments)
    return 0
