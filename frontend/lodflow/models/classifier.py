"""Labels and scores for texts, or for pairs of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lodflow.models import texts as text_checks
from lodflow.models.loading import ACTIVATION_KEYS
from lodflow.models.settings import unsupported
from lodflow.models.task import Task
from lodflow.models.texts import Text
from lodflow.models.tokenizer import packed_with_types
from lodflow_core.errors import ArgumentError, api


class Prediction(NamedTuple):
    """A text's best label, and that label's score."""

    label: str
    score: float


def softmax(logits: np.ndarray) -> np.ndarray:
    """Probabilities along the last axis."""
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


_ACTIVATIONS: dict[str, Any] = {
    "Softmax": softmax,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Identity": lambda logits: logits,
}


class Classifier(Task):
    """Classifies texts or pairs of texts. With a cross-encoder, it ranks passages too."""

    TASK = "classify"

    @property
    def labels(self) -> list[str]:
        """The name of each column of `logits` and `scores`."""
        return self.model.labels

    def _activation(self) -> Any:
        config, is_single = self.model.config, len(self.labels) == 1
        for key in ACTIVATION_KEYS if is_single else ():
            named = config.get(key)
            if named := named.get("activation_fn") if isinstance(named, dict) else named:
                if (kind := str(named).rpartition(".")[2]) not in _ACTIVATIONS:
                    raise unsupported("config.json", key, named, _ACTIVATIONS)
                return _ACTIVATIONS[kind]
        if config.get("problem_type") == "regression":
            return _ACTIVATIONS["Identity"]
        is_independent = is_single or config.get("problem_type") == "multi_label_classification"
        return _ACTIVATIONS["Sigmoid" if is_independent else "Softmax"]

    @api
    def logits(self, texts: Iterable[Text] | str) -> np.ndarray:
        """float32 [texts, labels], or [labels] for one bare text. An item is a text or a pair."""
        items, is_bare = text_checks.checked("Classifier", texts, with_pairs=True)
        found = self._in_batches(
            items, len(self.labels), lambda x: self._run(*packed_with_types(x))
        )
        return found[0] if is_bare else found

    @api
    def scores(self, texts: Iterable[Text] | str) -> np.ndarray:
        """The softmax of `logits`; or their sigmoid or themselves, if the model says so."""
        return self._activation()(self.logits(texts))

    @api
    def __call__(self, texts: Iterable[Text] | str) -> Any:
        """A `Prediction` for each text or pair, or one for a bare text."""
        logits = self.logits(texts)
        rows = np.atleast_2d(logits)
        found = [
            Prediction(self.labels[best], float(scores[best]))
            for best, scores in zip(rows.argmax(1), self._activation()(rows), strict=True)
        ]
        return found[0] if logits.ndim == 1 else found

    @api
    def rank(self, query: str, passages: Iterable[str]) -> list[tuple[int, float]]:
        """(index, score) for each passage, the best for `query` first."""
        if len(self.labels) != 1:
            raise ArgumentError(
                f"Classifier: ranking needs one score for a pair, but the model has "
                f"{len(self.labels)} labels.",
                fix="use a cross-encoder, or sort by one column of scores(pairs).",
            )
        query = text_checks.require_text("Classifier", "the query", query)
        pairs = [(query, passage) for passage in text_checks.checked("Classifier", passages)[0]]
        logits = self.logits(pairs)
        scores = self._activation()(logits)[:, 0]
        return [(int(at), float(scores[at])) for at in np.argsort(-logits[:, 0], kind="stable")]
