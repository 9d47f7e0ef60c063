"""`lodflow predict`: run a pretrained model over the rows of a file."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from lodflow.commands.common import printable, progress_bar, report_unread_keys
from lodflow.commands.pretrained import Table, add_common_arguments, as_rank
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
# A function from items to the values of each one's new columns, and those columns' types.
_Predictor = tuple[Callable[[list[Any]], list[Any]], dict[str, str]]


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
        return lambda items: [[x] for x in runner(items, **options)], {"embedding": "float32"}
    if runner.TASK == "generate":
        return lambda items: [[x] for x in runner(items, **options)], {"generated": "str"}
    if runner.TASK == "classify":
        return runner, {"label": "str", "score": "float32"}
    if has_words:
        return lambda items: [[x] for x in runner.tag_words(items)], {"tags": "str"}

    def entities(items: list[str]) -> list[Any]:
        return [[[getattr(x, key) for x in own] for key in _ENTITY_TYPES] for own in runner(items)]

    return entities, {f"entities.{key}": kind for key, kind in _ENTITY_TYPES.items()}


def _free_names(wanted: list[str], taken: list[str]) -> list[str]:
    while set(wanted) & set(taken):
        wanted = [f"predicted_{name}" if name in taken else name for name in wanted]
    return wanted


def _on_all_ranks(predict: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
    """Each rank predicts for its share, and all get every result."""
    from lodflow.distributed.ranks import job, rendezvous

    rank, size = job().rank, job().size
    if size == 1:
        return predict(items)
    own = [[np.asarray(x).tolist() for x in values] for values in predict(items[rank::size])]
    shares = rendezvous("predict", own)
    return [shares[at % size][at // size] for at in range(len(items))]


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


def _predict(arguments: argparse.Namespace) -> None:
    from lodflow import datasets, distributed
    from lodflow.distributed.ranks import rendezvous

    table = Table.open(arguments.source, arguments)
    names = table.text_columns()
    dataset, places = table.dataset(names), [table.columns.index(name) for name in names]
    runner, options = _runner(arguments, is_pair=len(names) == 2)
    total, is_first = dataset.get_dataset_size(), distributed.rank() == 0
    has_words = total > 0 and len(names) == 1 and bool(dataset.output_shapes()[places[0]])
    predict, types = _predictor(runner, options, has_words)
    predict([])  # a wrong option fails before anything is written
    new_names = _free_names(list(types), table.columns)
    bar = progress_bar(is_first)
    progress = bar.add_task("Predicting", total=total)

    def item(at: int, row: list[Any]) -> Any:
        parts = [table.text(at, x, row[y], has_words) for x, y in zip(names, places, strict=True)]
        if has_words and runner.TASK != "tag":
            return " ".join(parts[0])
        return parts[0] if len(parts) == 1 else tuple(parts)

    def rows() -> Iterator[tuple[Any, ...]]:
        numbered = enumerate(dataset.create_tuple_iterator(num_epochs=1, output_numpy=True))
        while chunk := list(islice(numbered, ROWS_AT_ONCE * distributed.size())):
            results = _on_all_ranks(predict, [item(at, row) for at, row in chunk])
            for (_, row), values in zip(chunk, results, strict=True):
                yield *row, *map(np.asarray, values, types.values())
            bar.advance(progress, len(chunk))

    with bar:
        if is_first:
            output = datasets.GeneratorDataset(rows, [*table.columns, *new_names])
            output.save(arguments.out, 1, arguments.to, overwrite=arguments.overwrite)
        else:
            for _ in rows():
                pass
    cut = sum(rendezvous("predict's end", runner.cut_count))
    if is_first:
        if cut:
            print(
                f"Warning: {cut} of {plural(total, 'text')} had to be cut to the model's "
                f"{runner.max_length} tokens.",
                file=sys.stderr,
            )
        report_unread_keys(dataset)
        print(
            printable(f"Wrote {plural(total, 'row')} to {arguments.out}, with {listed(new_names)}")
        )


def run(arguments: argparse.Namespace) -> int:
    with as_rank():
        _predict(arguments)
    return 0
