"""`lodflow finetune`: train a classifier or a tagger from a pretrained model."""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from lodflow.commands import labelled
from lodflow.commands.common import printable, progress_bar
from lodflow.commands.pretrained import add_common_arguments, as_rank, on_all_ranks
from lodflow_core.base import real_number, whole_number
from lodflow_core.errors import ExistingFileError, plural

SUMMARY = "Train a classifier of texts or pairs, or a tagger, from a pretrained model"

CHECKPOINT = "checkpoint.safetensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")
    add("train", metavar="TRAIN", help="texts with labels, or a CoNLL file")
    add("--test", metavar="TEST", help="a file like TRAIN, on which the result is measured")
    add("--label", metavar="COLUMN", help="the column of labels; by default 'label'")
    add("--out", required=True, metavar="FOLDER", help="the same command resumes a run there")
    add("--overwrite", action="store_true", help="start again, whatever is in FOLDER")
    add("--epochs", type=int, metavar="N", help="by default 3, or more for few rows")
    add("--lr", type=float, metavar="RATE", help="the peak rate; by default by the model's size")
    add("--seed", type=int, default=0, metavar="N")
    add_common_arguments(parser)


def _say(line: str, file: Any = None) -> None:
    from lodflow import distributed

    if distributed.rank() == 0:
        print(printable(line), file=file, flush=True)


def _prepare_folder(folder: Path, overwrite: bool) -> bool:
    """Whether there is a run to resume."""
    from lodflow.models.saving import model_files
    from lodflow_core import files

    with files.system_errors(folder, "written"):
        folder.mkdir(parents=True, exist_ok=True)
        if overwrite:
            return False
        if not (folder / CHECKPOINT).exists() and model_files(files.settled(folder)):
            raise ExistingFileError(
                f"{folder} holds a model already.",
                fix="choose another folder, or replace it with --overwrite.",
            )
        return (folder / CHECKPOINT).exists()


def _runner(arguments: argparse.Namespace, train: labelled.Labelled) -> Any:
    from lodflow import models
    from lodflow.models.loading import Source, build

    source, names = Source(arguments.model, arguments.revision), train.names()
    kind = models.Tagger if train.is_tagged else models.Classifier
    keeps_head = source.task == kind.TASK and set(source.labels()) == set(names)
    model = build(source, kind.TASK, None if keeps_head else names, "float32")
    return kind(model, max_length=arguments.max_length)


def _train(training: Any, checkpoint: Path) -> None:
    from lodflow import distributed

    losses, began = [], time.monotonic()
    with progress_bar(distributed.rank() == 0) as bar:
        task = bar.add_task("Training", total=training.steps, completed=training.done)
        for epoch, loss, ends_epoch in training.run(checkpoint):
            losses.append(loss)
            bar.update(task, advance=1, description=f"Epoch {epoch + 1}, loss {loss:.3f}")
            if ends_epoch:
                mean, seconds = sum(losses) / len(losses), time.monotonic() - began
                bar.stop()  # or the line would be printed into the bar
                _say(f"Epoch {epoch + 1} of {training.epochs}: loss {mean:.4f}, {seconds:.0f} s")
                bar.start()
                losses, began = [], time.monotonic()


def _measure(runner: Any, test: labelled.Labelled) -> str:
    """The last line: F1 if the tags mark spans, and else accuracy."""
    from lodflow import distributed, metrics
    from lodflow.models.texts import chunks

    def predict(items: list[Any]) -> list[list[str]]:
        own: list[list[str]] = []
        with progress_bar(distributed.rank() == 0) as bar:
            for part in bar.track(list(chunks(items)), description="Testing"):
                own += (
                    runner.tag_words(part) if test.is_tagged else [[x.label] for x in runner(part)]
                )
        return own

    found = on_all_ranks("finetune's test", predict, test.items)
    gold = test.labels if test.is_tagged else [[label] for label in test.labels]
    if test.is_tagged and any(x == "O" or x[:2] in ("B-", "I-") for x in runner.labels):
        precision, recall, f1 = metrics.span_f1(found, gold)
        _say(f"Precision {precision:.2%}, recall {recall:.2%}")
        return f"F1: {f1:.2%}"
    hits = [x == y for pair in zip(found, gold, strict=True) for x, y in zip(*pair, strict=True)]
    return f"Accuracy: {sum(hits) / len(hits):.2%}"


def _finetune(arguments: argparse.Namespace) -> None:
    import lodflow as lf
    from lodflow import distributed
    from lodflow.models import finetuning

    seed, epochs, rate = whole_number("finetune", "--seed", arguments.seed), None, None
    if arguments.epochs is not None:
        epochs = whole_number("finetune", "--epochs", arguments.epochs, 1)
    if arguments.lr is not None:
        rate = real_number("finetune", "--lr", arguments.lr, 1e-12, 1)
    train = labelled.read(arguments.train, arguments)
    test = None if arguments.test is None else labelled.read(arguments.test, arguments)
    if test is not None:
        test.require_seen(train)
    lf.seed(seed)
    runner, folder, is_first = (
        _runner(arguments, train),
        Path(arguments.out),
        not distributed.rank(),
    )
    resumes = distributed.broadcast(is_first and _prepare_folder(folder, arguments.overwrite))
    make = finetuning.tagged if train.is_tagged else finetuning.classified
    examples = make(runner, train.items, train.labels)
    _report_cut(runner.cut_count, train, runner.max_length)
    training = finetuning.Training(runner.model, examples, seed, epochs, rate)
    _say(
        f"{plural(len(train.items), 'row')}, {plural(len(runner.labels), 'label')}; "
        f"{plural(training.epochs, 'epoch')}, {plural(training.steps, 'step')}, "
        f"rate {training.rate:.2g}"
    )
    if resumes:
        training.resume(folder / CHECKPOINT)
        _say(f"Resuming after step {training.done}")
    _train(training, folder / CHECKPOINT)
    if is_first:
        runner.save(folder)
    _say(f"Saved the model to {folder}")
    runner.cut_count = 0
    result = None if test is None else _measure(runner, test)
    if test is not None:
        _report_cut(distributed.all_reduce(runner.cut_count), test, runner.max_length)
    if is_first:
        (folder / CHECKPOINT).unlink(missing_ok=True)
    if result is not None:
        _say(result)


def _report_cut(count: Any, data: labelled.Labelled, limit: int) -> None:
    if count := int(count):
        rows = plural(len(data.items), "text")
        _say(
            f"Warning: {count} of {rows} in {data.path} had to be cut to {limit} tokens.",
            sys.stderr,
        )


def run(arguments: argparse.Namespace) -> int:
    with as_rank():
        _finetune(arguments)
    return 0
