"""The words of a tokenized text, and the windows in which a long one is read."""

from __future__ import annotations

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


def _stands_alone(character: str) -> bool:
    """Punctuation and ideographs are words, whether or not spaces surround them."""
    category = unicodedata.category(character)
    return category[0] in "PS" or (
        category == "Lo"
        and unicodedata.east_asian_width(character) == "W"
        and not "\uac00" <= character <= "\ud7a3"
    )


def found_in(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[Words]:
    """The words of raw texts."""
    splits_words = tokenizer.splits_words
    for text, encoding in zip(texts, tokenizer.analyse(texts), strict=True):
        found: list[list[int]] = []  # the first token, the start and the end of each word
        last_word = None
        for at, (word, (start, end)) in enumerate(
            zip(encoding.word_ids, encoding.offsets, strict=True)
        ):
            if word is None:
                continue
            is_new = word != last_word
            if not (is_new or splits_words) and found[-1][2] <= start < end:
                before = text[max(found[-1][1], found[-1][2] - 1) : found[-1][2]].strip()
                is_new = bool(before) and (_stands_alone(before) or _stands_alone(text[start]))
            if is_new:
                found.append([at, start, end])
            found[-1][2], last_word = max(found[-1][2], end), word
        spans, firsts = [], []
        for at, start, end in found:
            if bare := (whole := text[start:end]).strip():
                start += len(whole) - len(whole.lstrip())
                spans.append((start, start + len(bare)))
                firsts.append(at)
        yield Words(encoding, spans, np.array(firsts, np.int64))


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
