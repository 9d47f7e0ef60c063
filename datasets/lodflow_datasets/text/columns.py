"""The columns of a tab-separated file: how each field becomes a value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from lodflow_core.base import listed, nearest, shorten, whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_datasets import arguments
from lodflow_datasets.sources import FileName
from lodflow_datasets.text.vocabulary import MIN_ID, Vocabulary
from lodflow_datasets.values import Array, Bytes, UnfitValueError

Entries = Mapping[Any, int]


def basic_tokenizer(text: bytes) -> list[bytes]:
    """Split at runs of ASCII white space."""
    return text.split()


class Column:
    """Base of the columns. A subclass defines `raw_to_instance`."""

    depth: int | None = None  # 1 for sequences, 0 for scalars, None if only the data tells
    _vocabulary: Vocabulary | None = None

    @api
    def __init__(self, name: str) -> None:
        (self.name,) = arguments.column_list("name", [name])

    @cached_property  # not a property, so that a subclass can assign to it
    def vocab(self) -> dict[bytes, int] | None:
        """The ids by entry, in UTF-8, if the column has a vocabulary."""
        return None if self._vocabulary is None else self._vocabulary.ids

    def raw_to_instance(self, raw: bytes) -> Any:
        """Return the value of one field, which is given in UTF-8."""
        raise NotImplementedError(f"{type(self).__name__} must define raw_to_instance")


class TextColumn(Column):
    """Tokens as int64 [tokens]; `unk_id` stands for those that the vocabulary lacks.

    `tokenizer` gets the field as UTF-8 bytes, and returns bytes, strings or ids. `encoding` is
    that of `vocab_file`, or of the bytes in `vocab_dict`.
    """

    depth = 1

    @api
    def __init__(
        self,
        name: str,
        unk_id: int,
        vocab_file: FileName | None = None,
        vocab_dict: Entries | None = None,
        tokenizer: Callable[[bytes], Iterable[Any]] = basic_tokenizer,
        *,
        encoding: str | None = None,
    ) -> None:
        super().__init__(name)
        if vocab_file is None and vocab_dict is None:
            raise ArgumentError(
                f"TextColumn {name!r} has no vocabulary.",
                fix="give vocab_file or vocab_dict, or use TextIDColumn for a file of ids.",
            )
        self.unk_id = whole_number("TextColumn", "unk_id", unk_id, MIN_ID)
        self.tokenizer = arguments.function("tokenizer", tokenizer)
        self._vocabulary = Vocabulary(vocab_file, vocab_dict, encoding, is_of_labels=False)

    def raw_to_instance(self, raw: bytes) -> Array:
        vocab, ids = self.vocab or {}, []
        for token in self.tokenizer(raw):
            if isinstance(token, bytes | str):
                token = vocab.get(
                    token if isinstance(token, bytes) else token.encode(), self.unk_id
                )
            elif not isinstance(token, int | np.integer):
                raise UnfitValueError(f"the tokenizer gave {shorten(token)}, not text or an id")
            ids.append(token)
        return np.array(ids, np.int64)


def _integer(text: str) -> int | None:
    try:
        number = int(text)
    except ValueError:
        return None
    return number if MIN_ID <= number < -MIN_ID and "_" not in text else None


class LabelColumn(Column):
    """An int64 scalar: the label's id in the vocabulary, or without one the label as a number."""

    depth = 0

    @api
    def __init__(
        self,
        name: str,
        vocab_dict: Entries | None = None,
        vocab_file: FileName | None = None,
        *,
        encoding: str | None = None,
    ) -> None:
        super().__init__(name)
        if vocab_dict is not None or vocab_file is not None:
            self._vocabulary = Vocabulary(vocab_file, vocab_dict, encoding, is_of_labels=True)

    def raw_to_instance(self, raw: bytes) -> Array:
        label, vocab = raw.decode().strip(), self.vocab
        number = _integer(label) if vocab is None else vocab.get(raw, vocab.get(label.encode()))
        if number is not None:
            return np.array(number, np.int64)
        if vocab is None:
            raise UnfitValueError(
                f"the label {shorten(label)} is not a whole number",
                "give the column a vocab_dict or a vocab_file.",
            )
        labels = [key.decode(errors="replace") for key in vocab]
        raise UnfitValueError(
            f"the label {shorten(label)} is unknown",
            "mend the line, or add the label to the vocabulary.",
            nearest(label, labels),
            f"The labels are {listed(labels)}.",
        )


class TextIDColumn(Column):
    """Ids separated by spaces, as int64 [ids]."""

    depth = 1

    def raw_to_instance(self, raw: bytes) -> Array:
        words = raw.decode().split()
        ids = [_integer(word) for word in words]
        if None in ids:
            raise UnfitValueError(
                f"{shorten(words[ids.index(None)])} is not an id",
                "write whole numbers with spaces between them, or use TextColumn for words.",
            )
        return np.array(ids, np.int64)


class RawBytesColumn(Column):
    """The field itself, as UTF-8 bytes."""

    depth = 0

    def raw_to_instance(self, raw: bytes) -> Bytes:
        return Bytes(raw)
