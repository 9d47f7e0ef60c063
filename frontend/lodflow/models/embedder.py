"""Texts to vectors."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from lodflow.models import texts as text_checks
from lodflow.models.model import Model
from lodflow.models.task import Served, Task
from lodflow.models.tokenizer import Encoded
from lodflow_core.errors import ArgumentError, api
from lodflow_core.tensor import Tensor


def _without_prompt(model: Model, ids: Tensor, prompt_tokens: Tensor) -> Tensor:
    return model.head(model.body(ids), prompt_tokens)


class Embedder(Task):
    """Texts to vectors, as the model's sentence-transformers settings say.

    Without such settings, an encoder's states are averaged.
    """

    TASK = "embed"

    @property
    def width(self) -> int:
        """The length of a vector."""
        return self.model.head.width

    @functools.cached_property
    def _run_without_prompt(self) -> Served:
        return Served(_without_prompt, self.model)

    @api
    def __call__(
        self,
        texts: Iterable[str] | str,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> np.ndarray:
        """float32 [texts, width], or [width] for one bare text.

        `prompt` goes before each text. `prompt_name` picks one of the model's, such as "query";
        with neither, its default prompt is used, if it has one.
        """
        items, is_bare = text_checks.checked("Embedder", texts)
        head = self.model.head
        if prompt is not None and prompt_name is not None:
            raise ArgumentError("Embedder: both prompt and prompt_name are given.", fix="give one.")
        prompt = head.prompt(prompt_name) if prompt is None else prompt
        prompt = text_checks.require_text("Embedder", "the prompt", prompt)
        items = [prompt + item for item in items] if prompt else items
        if head.body_settings.do_lower_case:
            items, prompt = [item.lower() for item in items], prompt.lower()
        left_out = None if head.include_prompt or not prompt else self._prompt_tokens(prompt)

        def run(batch: list[Encoded]) -> Tensor:
            ids = text_checks.packed([x.ids for x in batch])
            return self._run(ids) if left_out is None else self._run_without_prompt(ids, left_out)

        vectors = self._in_batches(items, head.width, run)
        return vectors[0] if is_bare else vectors

    def _prompt_tokens(self, prompt: str) -> np.ndarray:
        """How many of a text's first tokens are the prompt's, with the special ones before it."""
        mask = self.tokenizer.analyse([prompt])[0].special_tokens_mask
        return np.array(len(mask) - sum(mask[-1:]))
