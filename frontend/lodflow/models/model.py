"""A body with its head, its tokenizer and its settings."""

from __future__ import annotations

import json
import os
from typing import Any

from lodflow import nn
from lodflow._compile.guards.watcher import FOLLOWED_MODULES
from lodflow.models import saving
from lodflow.models.architectures.t5 import T5
from lodflow.models.sentence_head import SentenceHead
from lodflow.models.tokenizer import Tokenizer
from lodflow.models.weights import WEIGHTS, stored_arrays
from lodflow_core import files
from lodflow_core.base import flag
from lodflow_core.errors import ArgumentError, ArgumentTypeError, api
from lodflow_core.primitives import require_integer, require_rank, sequence_input
from lodflow_core.tensor import Tensor, TensorLike

FOLLOWED_MODULES.update([__name__, SentenceHead.__module__])

CLASS_ENDINGS = {"classify": "ForSequenceClassification", "tag": "ForTokenClassification"}
_STALE_SETTINGS = ("torch_dtype", "dtype", "_name_or_path", "_num_labels", "num_labels")


class Model(nn.Module):
    """A pretrained model on packed token ids. Get it from `load`.

    It has a `body`, the `head` of its `task`, a `tokenizer`, `labels` and a `config`.
    """

    def __init__(
        self,
        body: Any,
        head: Any,
        task: str,
        tokenizer: Tokenizer | Exception,
        config: dict[str, Any],
        generation_config: dict[str, Any],
        labels: list[str],
    ) -> None:
        self.body, self.head, self.task, self.labels = body, head, task, labels
        self.config, self.generation_config, self._tokenizer = config, generation_config, tokenizer

    @property
    @api
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. A folder without one can still be run on ids."""
        if isinstance(self._tokenizer, Exception):
            raise self._tokenizer
        return self._tokenizer

    def _checked(self, role: str, ids: Any) -> Tensor:
        name = self.body.NAME
        first = ids[0] if isinstance(ids, list | tuple) and ids else ids
        if isinstance(first, str):
            raise ArgumentTypeError(
                f"{name}: a model takes token ids, not texts.",
                fix="call model(*model.tokenizer(texts)).",
            )
        ids, _ = sequence_input(name, require_integer(name, ids, role), -1, role)
        require_rank(name, role, ids, "tokens")
        return ids

    @api
    def forward(
        self,
        ids: TensorLike,
        token_types: TensorLike | None = None,
        *,
        decoder_ids: TensorLike | None = None,
    ) -> Tensor:
        """Run on `ids` [tokens] with a LoD, and `token_types` like them for a pair's two parts.

        By the task, the result is "encode": [tokens, width]; "embed": [sequences, width];
        "classify": [sequences, labels]; "tag": [tokens, labels]; "generate": [tokens, vocabulary].
        T5 generates from `decoder_ids`, and has a row for each of those.
        """
        body, ids = self.body, self._checked("the ids", ids)
        types = None if token_types is None else self._checked("the token types", token_types)
        if (decoder_ids is not None) != (self.task == "generate" and isinstance(body, T5)):
            raise ArgumentError(
                f"{body.NAME}: decoder_ids are for T5 with the task 'generate', which needs them.",
                fix="leave them out."
                if decoder_ids is not None
                else "give the start id and the target's ids but the last, or load the encoder "
                "alone with task='encode'.",
            )
        if self.task == "classify":
            return self.head(body.summary(ids, types))
        states = body(ids, types)
        if decoder_ids is not None:
            states = body.decode(self._checked("decoder_ids", decoder_ids), states)
        return states if self.task == "encode" else self.apply_head(states)

    def apply_head(self, states: Tensor) -> Tensor:
        """The head's result for the body's `states` [rows, width]."""
        return self.body.tokens.attend(states) if self.head is None else self.head(states)

    def _saved_config(self) -> dict[str, Any]:
        body, config = self.body, {k: v for k, v in self.config.items() if k not in _STALE_SETTINGS}
        plain = "EncoderModel" if isinstance(body, T5) else "Model"
        ending = {**CLASS_ENDINGS, "generate": body.GENERATOR}.get(self.task, plain)
        config |= {"architectures": [body.NAME + ending], "dtype": "float32"}
        if self.labels:
            config["id2label"] = dict(enumerate(self.labels))
            config["label2id"] = {label: at for at, label in enumerate(self.labels)}
        return config

    @api
    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = True) -> None:
        """Write a folder that lodflow, transformers and sentence-transformers load.

        The files of an earlier model there are replaced all at once, and others are left alone.
        """
        has_head = self.task not in ("encode", "embed") and self.body.PREFIXES
        prefix = f"{self.body.PREFIXES[0]}." if has_head else ""
        contents: dict[str, Any] = {
            WEIGHTS: stored_arrays(
                self, prefix, leave_out=self.head if self.task == "embed" else None
            )
        }
        if isinstance(self._tokenizer, Tokenizer):
            contents |= self._tokenizer.files(self.task == "generate")
        if self.task == "embed":
            contents |= self.head.files(getattr(self._tokenizer, "max_length", None))
        if self.generation_config:
            contents["generation_config.json"] = json.dumps(self.generation_config, indent=2)
        contents["config.json"] = json.dumps(self._saved_config(), indent=2)
        target = files.as_path("The model's folder", folder)
        saving.write(target, contents, flag("save", "overwrite", overwrite))

    def _settings(self) -> str:
        return f"{self.body.NAME}, task={self.task!r}"
