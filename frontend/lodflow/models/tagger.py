"""Entities in texts, and tags for words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lodflow import metrics
from lodflow.models import texts as text_checks
from lodflow.models import words
from lodflow.models.classifier import softmax
from lodflow.models.task import Task
from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentTypeError, api

OUTSIDE = "O"


class Entity(NamedTuple):
    """Whole words, `text[start:end]`. `score` is the mean probability of their tags."""

    start: int
    end: int
    label: str
    score: float
    text: str


class Tagger(Task):
    """Finds entities. A text longer than `max_length` is read in overlapping windows."""

    TASK = "tag"

    @property
    def labels(self) -> list[str]:
        """The model's tags."""
        return self.model.labels

    def _tag(self, sentences: Sequence[words.Words]) -> list[tuple[list[str], np.ndarray]]:
        """Each word's tag and probability. A word without tokens gets "O", or the first tag."""
        default = self.labels.index(OUTSIDE) if OUTSIDE in self.labels else 0
        best = [np.full(len(x.spans), default) for x in sentences]
        scores = [np.zeros(len(x.spans)) for x in sentences]
        windows = (
            (at, x) for at, own in enumerate(sentences) for x in own.windows(self.max_length)
        )
        for batch in text_checks.batches(
            windows, lambda x: len(x[1].ids), text_checks.BATCH_TOKENS
        ):
            logits = self._run(text_checks.packed([x.ids for _, x in batch])).to_arrays()
            for (at, window), rows in zip(batch, logits, strict=True):
                chances = softmax(rows[window.rows])
                best[at][window.words], scores[at][window.words] = chances.argmax(1), chances.max(1)
        return [([self.labels[x] for x in own], y) for own, y in zip(best, scores, strict=True)]

    @api
    def __call__(self, texts: Iterable[str] | str) -> Any:
        """A list of `Entity` for each text, or one list for a bare text."""
        items, is_bare = text_checks.checked("Tagger", texts)
        found = []
        for chunk in text_checks.chunks(items):
            sentences = list(words.found_in(self.tokenizer, chunk))
            for text, own, (tags, scores) in zip(
                chunk, sentences, self._tag(sentences), strict=True
            ):
                entities = []
                for first, stop, label in metrics.spans(tags):
                    start, end = own.spans[first][0], own.spans[stop - 1][1]
                    score = float(scores[first:stop].mean())
                    entities.append(Entity(start, end, label, score, text[start:end]))
                found.append(entities)
        return found[0] if is_bare else found

    @api
    def tag_words(self, sentences: Iterable[Sequence[str]]) -> list[list[str]]:
        """A tag for each word of sentences that are lists of words."""
        items = text_checks.as_list("Tagger", sentences)
        for at, item in enumerate(items):
            if isinstance(item, str):
                raise ArgumentTypeError(
                    f"Tagger: sentence {at} is {shorten(item)}, not a list of words.",
                    fix="pass a list of lists of words, or call the tagger itself on texts.",
                )
            role = f"a word of sentence {at}"
            items[at] = [
                text_checks.require_text("Tagger", role, x)
                for x in text_checks.as_list("Tagger", item)
            ]
        chunks = (list(words.given_as(self.tokenizer, x)) for x in text_checks.chunks(items))
        return [tags for chunk in chunks for tags, _ in self._tag(chunk)]
