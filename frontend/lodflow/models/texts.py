"""Checking users' texts, and dividing their tokens into batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from lodflow_core import files
from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentTypeError, DataError, plural
from lodflow_core.lod import LoD
from lodflow_core.tensor import Tensor

Text = str | tuple[str, str]
_Item = TypeVar("_Item")

BATCH_TOKENS = 1024  # enough rows for full-speed products, and few enough to stay in the cache
TOKENIZED_AT_ONCE = 256  # texts


def is_text(value: object) -> bool:
    """Whether a tokenizer can read the value."""
    try:
        return isinstance(value, str) and (value.isascii() or bool(value.encode()))
    except UnicodeEncodeError:
        return False


def require_text(caller: str, role: str, value: Any) -> str:
    """`value`, if it is text."""
    if is_text(value):
        return str(value)
    if isinstance(value, str):
        raise DataError(
            f"{caller}: {role} is not valid Unicode: {shorten(value)}.",
            fix="decode it with its file's real encoding.",
        )
    is_missing = value is None or (isinstance(value, float) and value != value)
    raise ArgumentTypeError(
        f"{caller}: {role} is {shorten(value)}, not text.",
        fix="drop the rows without text, or give '' for them."
        if is_missing
        else "decode it first."
        if isinstance(value, bytes)
        else "give a str for each item.",
    )


def as_list(caller: str, items: Any) -> list[Any]:
    """The items of a list, an array, a column or any other ordered iterable."""
    is_table = isinstance(items, Mapping) or hasattr(items, "columns")
    if is_table or isinstance(items, bytes | set | frozenset) or not isinstance(items, Iterable):
        raise ArgumentTypeError(
            f"{caller}: a {type(items).__name__} is not a list of texts.",
            fix="pass the column that holds them." if is_table else "pass a list of str.",
        )
    items = items.to_pylist() if hasattr(items, "to_pylist") else items
    return list(items.tolist() if hasattr(items, "tolist") else items)


def checked(caller: str, items: Any, *, with_pairs: bool = False) -> tuple[list[Any], bool]:
    """A list of texts, and whether it stands for one bare text."""
    if isinstance(items, str):
        return [require_text(caller, "the text", items)], True
    found = as_list(caller, items)
    for at, item in enumerate(found):
        if with_pairs and isinstance(item, tuple | list) and len(item) == 2:
            found[at] = tuple(require_text(caller, f"a part of pair {at}", x) for x in item)
        else:
            found[at] = require_text(caller, f"item {at}", item)
    return found, False


def report_cut(count: int, total: int, limit: int | None) -> None:
    """Warn of the texts that lost tokens."""
    if count:
        verb = "was" if count == 1 else "were"
        files.warn(f"{count} of {plural(total, 'text')} {verb} cut to {limit} tokens.")


def chunks(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """Parts that are small enough to tokenize at once."""
    return (items[at : at + TOKENIZED_AT_ONCE] for at in range(0, len(items), TOKENIZED_AT_ONCE))


def batches(
    items: Iterable[_Item], size: Callable[[_Item], int], budget: int
) -> Iterator[list[_Item]]:
    """Runs of items whose sizes add up to `budget` at most, or else one item.

    Nothing is padded, so sorting by length would gain nothing.
    """
    batch: list[_Item] = []
    total = 0
    for item in items:
        own = max(size(item), 1)
        if batch and total + own > budget:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += own
    if batch:
        yield batch


def packed(sequences: Sequence[Sequence[int]], lod: LoD | None = None) -> Tensor:
    """int64 [tokens], with a sequence for each list."""
    values = np.fromiter(chain.from_iterable(sequences), np.int64)
    return Tensor.wrap(values, lod or LoD.from_lengths([list(map(len, sequences))]))
