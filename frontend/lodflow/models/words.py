"""The words of a tokenized text, and the windows in which a long one is read."""

from __future__ import annotations

import bisect
import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lodflow.models.tokenizer import Tokenizer

OVERLAP = 0.25  # of a window


class Window(NamedTuple):
    """Some tokens of a text, between its special ones."""

    ids: list[int]
    words: np.ndarray  # those that this window decides
    rows: np.ndarray  # where in `ids` their first tokens are


@dataclass(frozen=True)
class Words:
    """A tokenized text. A word's tag is that of its first token."""

    encoding: Any
    spans: list[tuple[int, int]]  # each word's characters
    firsts: np.ndarray  # each word's first token; -1 if it has none

    def windows(self, max_length: int | None) -> Iterator[Window]:
        """Windows that overlap. Each word is decided where it has the most context."""
        ids, mask = self.encoding.ids, self.encoding.special_tokens_mask
        words = np.flatnonzero(self.firsts >= 0)
        if not len(words):
            return
        begin, end = mask.index(0), len(mask) - mask[::-1].index(0)
        room = (max_length or len(ids)) - (len(ids) - (end - begin))
        starts = [*range(begin, end - room, room - int(room * OVERLAP)), max(end - room, begin)]
        borders = [(left + room + right) // 2 for left, right in pairwise(starts)]
        places = np.searchsorted(self.firsts[words], borders)
        for start, own in zip(starts, np.split(words, places), strict=True):
            if len(own):
                inner = ids[start : min(start + room, end)]
                yield Window(ids[:begin] + inner + ids[end:], own, self.firsts[own] - start + begin)


@functools.cache
def _stands_alone(character: str) -> bool:
    """Punctuation and ideographs are words, whether or not spaces surround them."""
    category, is_hangul = unicodedata.category(character), "\uac00" <= character <= "\ud7a3"
    is_ideograph = category == "Lo" and unicodedata.east_asian_width(character) == "W"
    return category[0] in "PS" or (is_ideograph and not is_hangul)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for run in re.finditer(r"\S+", text):
        alone = (at for at, x in enumerate(run[0], run.start()) if _stands_alone(x))
        yield from pairwise(sorted({*run.span(), *(x for at in alone for x in (at, at + 1))}))


def _by_characters(text: str, encoding: Any) -> Words:
    """For vocabularies whose own words hold punctuation, or end between a letter and a digit."""
    offsets, owners = encoding.offsets, encoding.word_ids
    tokens = [at for at, owner in enumerate(owners) if owner is not None]
    ends = [offsets[at][1] for at in tokens]
    spans: list[tuple[int, int]] = []
    firsts: list[int] = []
    for start, end in _spans(text):
        place, before = bisect.bisect_right(ends, start), spans[-1][1] if spans else 0
        if place == len(tokens) or offsets[first := tokens[place]][0] >= end:
            continue  # the tokenizer has dropped it
        if offsets[first][0] < before:  # one token, such as "'s", cannot have two tags
            spans[-1] = spans[-1][0], end
            continue
        has_marker = (
            place and owners[first - 1] == owners[first] and offsets[first - 1][0] >= before
        )
        spans.append((start, end))
        firsts.append(first - bool(has_marker))  # a word's space may be a token of its own
    return Words(encoding, spans, np.array(firsts, np.int64))


def _by_tokenizer(encoding: Any) -> Words:
    spans: dict[int, tuple[int, int]] = {}
    firsts = []
    for at, (word, span) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
        if word is not None:
            firsts += [] if word in spans else [at]
            spans[word] = spans.get(word, span)[0], span[1]
    return Words(encoding, list(spans.values()), np.array(firsts, np.int64))


def found_in(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[Words]:
    """The words of raw texts."""
    encodings = tokenizer.analyse(texts)
    if tokenizer.splits_words:
        return map(_by_tokenizer, encodings)
    return map(_by_characters, texts, encodings)


def given_as(tokenizer: Tokenizer, sentences: Sequence[Sequence[str]]) -> Iterator[Words]:
    """The words of sentences that are split already. They are tokenized as running text."""
    encodings = tokenizer.analyse([" ".join(words) for words in sentences])
    for words, encoding in zip(sentences, encodings, strict=True):
        lengths = np.array([len(word) for word in words], np.int64)
        ends = np.cumsum(lengths + 1) - 1
        tokens = np.flatnonzero(np.array(encoding.special_tokens_mask) == 0)
        token_ends = np.array(encoding.offsets, np.int64).reshape(-1, 2)[tokens, 1]
        owners, places = np.unique(np.searchsorted(ends, token_ends), return_index=True)
        firsts = np.full(len(words), -1)
        firsts[owners] = tokens[places]
        yield Words(
            encoding, list(zip((ends - lengths).tolist(), ends.tolist(), strict=True)), firsts
        )
