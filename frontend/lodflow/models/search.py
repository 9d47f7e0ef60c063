"""Choosing tokens from a decoder's logits: greedily, by sampling, or with beams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from lodflow import ops
from lodflow.models.generation_settings import GenerationSettings
from lodflow_core.errors import NonFiniteError


class Steps(Protocol):
    """A decoder at work on a batch."""

    starts: Sequence[list[int]]  # each sequence's ids before its first new one

    def first(self) -> np.ndarray:
        """The logits of each sequence's first new token, [sequences, vocabulary]."""

    def next(self, parents: Sequence[int], ids: Sequence[int]) -> np.ndarray:
        """Continue the sequences `parents` with `ids`, and drop the others."""


def _constrain(
    scores: np.ndarray, history: list[int], new: int, settings: GenerationSettings
) -> None:
    """Penalise or rule out ids in `scores` [vocabulary]. The last `new` of `history` are new."""
    if (penalty := settings.repetition_penalty) != 1:
        seen = scores[history]
        scores[history] = np.where(seen < 0, seen * penalty, seen / penalty)
    if 0 < (size := settings.no_repeat_ngram_size) <= len(history):
        grams = np.lib.stride_tricks.sliding_window_view(np.array(history), size)
        scores[grams[(grams[:, :-1] == history[len(history) - size + 1 :]).all(1), -1]] = -np.inf
    if new < settings.min_new_tokens or len(history) < settings.min_length:
        scores[settings.end_ids] = -np.inf
    if settings.suppress_tokens:
        scores[settings.suppress_tokens] = -np.inf


def _require_numbers(values: np.ndarray) -> None:
    if np.isnan(values).any():
        raise NonFiniteError(
            "Generator: the model's logits are NaN.",
            fix="check its weights; LODFLOW_CHECK_NAN=1 names the first op that makes one.",
        )


def one_by_one(
    steps: Steps, settings: GenerationSettings, randoms: Sequence[np.random.Generator]
) -> Iterator[tuple[int, int]]:
    """Yield (sequence, id) for each new token. A sequence that has ended costs nothing more."""
    histories, live = [list(x) for x in steps.starts], list(range(len(steps.starts)))
    logits = steps.first()
    for new in range(settings.max_new_tokens):
        for row, at in enumerate(live):
            _constrain(logits[row], histories[at], new, settings)
        if settings.do_sample:
            ids = ops.sample(
                logits,
                temperature=settings.temperature,
                top_k=settings.top_k or None,
                top_p=settings.top_p,
                uniform=np.array([randoms[at].random(dtype=np.float32) for at in live]),
            ).tolist()
        else:
            ids = logits.argmax(1).tolist()
            _require_numbers(logits[range(len(ids)), ids])
        rows = [row for row, token in enumerate(ids) if token not in settings.end_ids]
        live, ids = [live[row] for row in rows], [ids[row] for row in rows]
        for at, token in zip(live, ids, strict=True):
            histories[at].append(token)
            yield at, token
        if not live or new + 1 == settings.max_new_tokens:
            return
        logits = steps.next(rows, ids)


@dataclass
class _Beams:
    """The search for one prompt."""

    start: list[int]
    running: list[tuple[float, list[int]]] = field(default_factory=lambda: [(0.0, [])])
    ended: list[tuple[float, list[int]]] = field(default_factory=list)

    def advance(self, log_probs: np.ndarray, settings: GenerationSettings) -> list[int]:
        """Take a step with `log_probs` [running, vocabulary]; return each new beam's parent."""
        width, length = settings.num_beams, len(self.running[0][1]) + 1
        for row, (score, ids) in zip(log_probs, self.running, strict=True):
            _constrain(row, self.start + ids, len(ids), settings)
            row += score
        totals = log_probs.ravel()
        # Enough candidates that `width` go on, even if every beam's best ones are end ids.
        count = min((1 + max(len(settings.end_ids), 1)) * width, len(totals))
        best = np.sort(np.argpartition(totals, -count)[-count:])
        running: list[tuple[float, list[int]]] = []
        parents = []
        for rank, place in enumerate(best[np.argsort(-totals[best], kind="stable")].tolist()):
            (parent, token), total = divmod(place, log_probs.shape[1]), float(totals[place])
            ids, is_end = self.running[parent][1], token in settings.end_ids
            if is_end or length == settings.max_new_tokens:
                if rank < width:
                    score = total / length**settings.length_penalty
                    self.ended.append((score, ids if is_end else [*ids, token]))
            elif len(running) < width:
                running.append((total, [*ids, token]))
                parents.append(parent)
        self.ended = sorted(self.ended, key=lambda x: -x[0])[:width]
        self.running = (
            running if running and self._can_improve(running[0][0], length, settings) else []
        )
        return parents[: len(self.running)]

    def _can_improve(self, best: float, length: int, settings: GenerationSettings) -> bool:
        if len(self.ended) < settings.num_beams:
            return True
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = settings.max_new_tokens
        is_ahead = best / length**settings.length_penalty > self.ended[-1][0]
        return is_ahead and settings.early_stopping is not True


def with_beams(steps: Steps, settings: GenerationSettings) -> list[list[int]]:
    """Each sequence's best new ids, by the rules of transformers' beam search."""
    searches, logits = [_Beams(start) for start in steps.starts], steps.first()
    while True:
        log_probs, parents, row = ops.log_softmax(logits).numpy(), [], 0
        _require_numbers(log_probs[:, 0])
        for beams in searches:
            if count := len(beams.running):
                parents += [row + x for x in beams.advance(log_probs[row : row + count], settings)]
                row += count
        if not parents:
            return [beams.ended[0][1] for beams in searches]
        logits = steps.next(parents, [ids[-1] for beams in searches for _, ids in beams.running])
