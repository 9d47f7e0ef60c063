"""Spans of tagged words, and how well predicted ones match."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api, plural

__all__ = ["SpanScores", "span_f1", "spans"]

# Whether a tag with each prefix always opens a span, and whether it closes one.
_PREFIXES = {
    "B": (True, False),
    **dict.fromkeys("IM", (False, False)),
    **dict.fromkeys("EL", (False, True)),
    **dict.fromkeys("SU", (True, True)),
}


class SpanScores(NamedTuple):
    """Shares from 0 to 1. One that has nothing to count is 0."""

    precision: float
    recall: float
    f1: float


def _as_list(caller: str, items: Any, wanted: str) -> list[Any]:
    items = items.tolist() if hasattr(items, "tolist") else items
    if not isinstance(items, Iterable) or isinstance(items, str | bytes):
        raise ArgumentTypeError(
            f"{caller}: {shorten(items)} is not a list of {wanted}.",
            fix="give a sentence as a list of tags, and sentences as a list of such lists.",
        )
    return list(items)


def _spans(caller: str, tags: list[Any]) -> list[tuple[int, int, str]]:
    found: list[tuple[int, int, str]] = []
    open_label = None
    for at, tag in enumerate(tags):
        if not isinstance(tag, str):
            raise ArgumentTypeError(
                f"{caller}: the tag {shorten(tag)} is not a string.",
                fix="give the tags' names, such as 'B-PER': [names[i] for i in ids].",
            )
        if tag == "O":
            open_label = None
            continue
        has_prefix = tag[:1] in _PREFIXES and tag[1:2] in ("-", "_", "")
        prefix, label = (tag[0], tag[2:]) if has_prefix else ("I", str(tag))
        opens, closes = _PREFIXES[prefix]
        start = at if opens or label != open_label else found.pop()[0]
        found.append((start, at + 1, label))
        open_label = None if closes else label
    return found


@api
def spans(tags: Iterable[str]) -> list[tuple[int, int, str]]:
    """The (start, end, label) of each span in one sentence's tags; it covers `tags[start:end]`.

    Tags are IOB1, IOB2, BIOES or BILOU, read as conlleval reads them: an "I-" that continues
    nothing starts a span. A tag without a prefix, such as "PER", is read as "I-PER", and "B_PER"
    as "B-PER".
    """
    return _spans("spans", _as_list("spans", tags, "tags"))


@api
def span_f1(predicted: Iterable[Iterable[str]], gold: Iterable[Iterable[str]]) -> SpanScores:
    """Precision, recall and F1 over all spans, given a list of tags for each sentence.

    A predicted span is right if a gold one has its start, end and label.
    """
    caller = "span_f1"
    predicted, gold = (_as_list(caller, each, "sentences") for each in (predicted, gold))
    if len(predicted) != len(gold):
        raise ArgumentError(
            f"{caller}: {plural(len(predicted), 'sentence')} of predicted tags, but {len(gold)} of "
            "gold ones.",
            fix="give both the same sentences, in the same order.",
        )
    right = guessed = wanted = 0
    for at, pair in enumerate(zip(predicted, gold, strict=True)):
        ours, theirs = (_as_list(caller, each, "tags") for each in pair)
        if len(ours) != len(theirs):
            raise ArgumentError(
                f"{caller}: sentence {at} has {plural(len(ours), 'predicted tag')}, but "
                f"{len(theirs)} gold.",
                fix="give one tag for each word, not for each piece of a word.",
            )
        found, true = set(_spans(caller, ours)), set(_spans(caller, theirs))
        right, guessed, wanted = right + len(found & true), guessed + len(found), wanted + len(true)
    return SpanScores(
        right / max(guessed, 1), right / max(wanted, 1), 2 * right / max(guessed + wanted, 1)
    )
