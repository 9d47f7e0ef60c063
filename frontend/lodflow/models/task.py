"""What `Embedder`, `Classifier`, `Tagger` and `Generator` share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

import lodflow as lf
from lodflow.models import texts
from lodflow.models.loading import Name, load
from lodflow.models.model import Model
from lodflow.models.tokenizer import Encoded
from lodflow.nn.serving import serving
from lodflow_core.backend import cold_start
from lodflow_core.base import whole_number
from lodflow_core.errors import ArgumentError, api
from lodflow_core.tensor import Tensor


class Served:
    """A function of a model that runs compiled, without dropout or gradients."""

    def __init__(self, function: Callable[..., Any], model: Model) -> None:
        self._compiled, self._model = lf.compile(function), model
        cold_start.is_wanted = True  # a whole model's kernels take many seconds

    def __call__(self, *arguments: Any) -> Any:
        with serving(), lf.no_grad():
            return self._compiled(self._model, *arguments)


def _forward(model: Model, *inputs: Tensor) -> Tensor:
    return model(*inputs)


class Task:
    """`model` is the module, and `cut_count` counts the texts that were ever cut."""

    TASK: ClassVar[str]

    @api
    def __init__(
        self,
        name: Name | Model,
        *,
        precision: str = "float32",
        max_length: int | None = None,
        revision: str | None = None,
    ) -> None:
        """`name` is a folder, a name on the hub, or a model from `load`.

        `precision` is "float32" or "int8". `max_length` is in tokens, and by default the model's.
        """
        self._caller = type(self).__name__
        if not isinstance(name, Model):
            name = load(name, self.TASK, precision=precision, revision=revision)
        elif (name.task, precision, revision) != (self.TASK, "float32", None):
            raise ArgumentError(
                f"{self._caller}: a loaded model must have the task {self.TASK!r}, and keeps its "
                "own precision and revision.",
                fix=f"give them to models.load(name, {self.TASK!r}, ...).",
            )
        self.model, self.tokenizer, self.cut_count = name, name.tokenizer, 0
        self.max_length = self._default_length() if max_length is None else max_length
        self._run = Served(_forward, name)

    def _default_length(self) -> int | None:
        return self.tokenizer.max_length

    @property
    def max_length(self) -> int | None:
        """The most tokens that the model sees at once, special ones included."""
        return self._max_length

    @max_length.setter
    @api
    def max_length(self, length: int | None) -> None:
        limit = self.model.body.max_length
        if length is not None or limit is not None:
            least = self.tokenizer.special_count(self.TASK == "classify") + 1
            length = whole_number(self._caller, "max_length", length, least)
            if limit is not None and length > limit:
                raise ArgumentError(
                    f"{self._caller}: max_length is {length}, but the model takes {limit} tokens.",
                    fix=f"give {limit} or less.",
                )
        self._max_length = length

    def _in_batches(
        self, items: Sequence[texts.Text], width: int, run: Callable[[list[Encoded]], Tensor]
    ) -> np.ndarray:
        """One row of `run`'s results for each text: [texts, width]."""
        rows, done, cut = np.empty((len(items), width), np.float32), 0, 0
        for batch in texts.batches(self.encoded(items), lambda x: len(x.ids), texts.BATCH_TOKENS):
            rows[done : done + len(batch)] = run(batch).numpy()
            done, cut = done + len(batch), cut + sum(x.was_cut for x in batch)
        self._report_cut(cut, len(items), self.max_length)
        return rows

    def encoded(self, items: Sequence[texts.Text]) -> Iterator[Encoded]:
        """The tokens of checked texts, cut to `max_length`."""
        for chunk in texts.chunks(items):
            yield from self.tokenizer.encode(chunk, self.max_length)

    def _report_cut(self, count: int, total: int, limit: int | None) -> None:
        self.cut_count += count
        texts.report_cut(count, total, limit)

    @api
    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = True) -> None:
        """Write a folder that lodflow, transformers and sentence-transformers load."""
        own, self.tokenizer.max_length = self.tokenizer.max_length, self.max_length
        try:
            self.model.save(folder, overwrite=overwrite)
        finally:
            self.tokenizer.max_length = own

    def __repr__(self) -> str:
        return f"{self._caller}({self.model.body.NAME}, max_length={self.max_length})"
