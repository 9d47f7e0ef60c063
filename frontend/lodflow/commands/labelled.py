"""The texts and labels of a file, for `finetune`."""

from __future__ import annotations

import argparse
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from lodflow.commands.pretrained import LABEL_NAMES, Table, column_named, usual_column
from lodflow_core.base import listed, nearest, shorten
from lodflow_core.errors import ArgumentError, DataError, plural

_MOST_LABELS_ALL_RARE = 50
_WHOLE = re.compile(r"(-?[0-9]+)\.0")
_FRACTION = re.compile(r"-?[0-9]*\.[0-9]*[1-9][0-9]*")


@dataclass(frozen=True)
class Labelled:
    """Texts or pairs with a label each, or lists of words with a list of tags each."""

    path: str
    items: list[Any]
    labels: list[Any]

    @property
    def is_tagged(self) -> bool:
        return isinstance(self.labels[0], list)

    def _each_label(self) -> list[tuple[int, str]]:
        rows = enumerate(self.labels)
        return [(at, x) for at, own in rows for x in own] if self.is_tagged else list(rows)

    def names(self) -> list[str]:
        """The labels that occur, in order: numbers by their value, and "O" first."""
        counts = Counter(label for _, label in self._each_label())
        if len(counts) < 2:
            raise DataError(
                f"{self.path} has only the label {listed(counts)}, so there is nothing to learn.",
                fix="name the column of labels with --label, or add rows with other labels.",
            )
        if len(counts) > _MOST_LABELS_ALL_RARE and max(counts.values()) == 1:
            raise DataError(
                f"In {self.path}, each of the {len(counts)} rows has a label of its own.",
                fix="name the column of classes with --label.",
            )
        if all(label.removeprefix("-").isdecimal() and len(label) < 20 for label in counts):
            return sorted(counts, key=lambda label: (int(label), label))
        return sorted(counts, key=lambda label: (self.is_tagged and label != "O", label))

    def require_seen(self, train: Labelled) -> None:
        """Refuse labels that the training data lacks. "I-PER" is seen if "B-PER" is."""
        from lodflow import metrics

        if (self.is_tagged, type(self.items[0])) != (train.is_tagged, type(train.items[0])):
            raise DataError(
                f"{self.path} and {train.path} hold different kinds of rows.",
                fix="give both the same columns.",
            )

        def kind(label: str) -> object:
            return [x for _, _, x in metrics.spans([label])] if self.is_tagged else label

        names = train.names()
        seen, own = [kind(label) for label in names], self._each_label()
        unseen = {label for label in {x for _, x in own} - set(names) if kind(label) not in seen}
        for at, label in own:
            if label in unseen:
                raise DataError(
                    f"{self.path}, row {at + 1}: the label {shorten(label)} is not in "
                    f"{train.path}.",
                    nearest(label, names),
                    fix="mend the label, or add rows with it to the training data.",
                )


def _label(where: str, value: Any) -> str:
    label = str(value).strip()
    if whole := _WHOLE.fullmatch(label):  # as pandas writes a column that once had a gap
        value = label = whole[1]
    if not label or label == "nan":
        raise DataError(f"{where}: the label is missing.", fix="give it one, or drop the row.")
    if not isinstance(value, str | int) or _FRACTION.fullmatch(label):
        raise DataError(
            f"{where}: {shorten(value)} is not the name or the number of a class.",
            fix="name the column of classes with --label; scores cannot be trained on.",
        )
    return label


def _label_column(table: Table) -> str:
    if table.arguments.label is not None:
        return column_named(table.path, table.arguments.label, table.columns, "--label")
    if usual := usual_column(table.columns, LABEL_NAMES):
        return usual
    raise ArgumentError(
        f"It is not clear which column of {table.path} holds the labels.",
        f"It has {listed(table.columns)}.",
        fix="name it with --label COLUMN.",
    )


def read(path: str, arguments: argparse.Namespace) -> Labelled:
    """Read and check all of a file's texts and labels."""
    table = Table(path, arguments, plain_type="conll")
    label_name = _label_column(table)
    names = table.text_columns(taken=[label_name])
    if label_name in names:
        raise ArgumentError(
            f"--text and --label both name {shorten(label_name)}.", fix="name two columns."
        )
    items, labels = [], []
    for at, (*cells, value) in enumerate(table.values([*names, label_name])):
        where = f"{path}, row {at + 1}"
        is_tagged = isinstance(value, list)
        parts = [table.text(at, x, y, is_tagged) for x, y in zip(names, cells, strict=True)]
        if is_tagged and not (len(parts) == 1 and isinstance(parts[0], list)):
            raise DataError(
                f"{where}: it has a list of labels, but no list of words.",
                fix="give one label for each text, or one tag for each word.",
            )
        if is_tagged and len(parts[0]) != len(value):
            raise DataError(
                f"{where}: it has {plural(len(parts[0]), 'word')} and {plural(len(value), 'tag')}.",
                fix="give one tag for each word.",
            )
        items.append(parts[0] if len(parts) == 1 else tuple(parts))
        labels.append([_label(where, x) for x in value] if is_tagged else _label(where, value))
    if not any(labels):
        raise DataError(f"{path} has no rows.", fix="check the file.")
    return Labelled(path, items, labels)
