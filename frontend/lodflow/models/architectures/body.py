"""What every architecture supplies."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from lodflow import nn, ops
from lodflow.models.settings import Settings
from lodflow.models.weights import Weights
from lodflow_core.errors import LoDError, UnsupportedError
from lodflow_core.host import require
from lodflow_core.tensor import Tensor


class Body(nn.Module):
    """A transformer without its head: token ids [rows] with a LoD to states [rows, width].

    The methods that end in `_head` make the layers that go on top of it.
    """

    Config: ClassVar[type[Settings]]
    NAME: ClassVar[str]  # what the names of transformers' classes start with
    PREFIXES: ClassVar[tuple[str, ...]]  # of the body's weights beside a head; the first is written
    GENERATOR: ClassVar[str] = ""  # what the name of the class that generates ends with

    config: Any
    layers: list[Any]
    width: int
    vocabulary: int
    max_length: int | None

    def __init__(self, config: Any, weights: Weights) -> None:
        raise NotImplementedError

    def summary(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        """What a classifier's head starts from: [sequences, width]."""
        return ops.sequence_pool(self(ids, token_types), "first")

    def classifier_head(self, weights: Weights, labels: int) -> nn.Module:
        """[sequences, width] to [sequences, labels]."""
        raise self._lacks("classifying")

    def tagger_head(self, weights: Weights, labels: int) -> nn.Module:
        """[rows, width] to [rows, labels]."""
        raise self._lacks("tagging")

    def _lacks(self, task: str) -> UnsupportedError:
        return UnsupportedError(
            f"lodflow has no head for {task} on {self.NAME}.", fix="use an encoder such as BERT."
        )

    def positions(self, ids: Tensor, past: Any = None) -> Tensor:
        """Each token's place in its sequence, [rows], which must be within the model's length."""
        if past is not None:
            return ops.with_lod(past.positions, ids.lod)
        positions, limit = ops.sequence_positions(ids), self.max_length
        if limit is not None and ids.lod is not None:
            longest = ids.lod.longest()
            require(
                longest <= limit,
                lambda: LoDError(
                    f"{self.NAME}: a sequence has {longest} tokens, but the model takes {limit}.",
                    fix="cut it, as model.tokenizer(texts) does.",
                ),
            )
        return positions


class Decoder(Body):
    """A body that generates. With `past`, `decode` takes only the tokens that are new."""

    cache_width: int
    decoder_layers: int
    tokens: nn.Embedding
    TOKENS: ClassVar[str]  # the name of `tokens` in a checkpoint

    def generator_head(self, weights: Weights) -> nn.Module | None:
        """[rows, width] to [rows, vocabulary]; None if the table of tokens serves as that."""
        shape = self.vocabulary, self.width
        # Some files say that the two are tied, and yet hold both.
        if self.config.tie_word_embeddings and (
            not weights.has("lm_head")
            or np.array_equal(
                weights.array("lm_head.weight", *shape),
                weights.array(f"{self.TOKENS}.weight", *shape),
            )
        ):
            return None
        return weights.for_head().linear("lm_head", self.width, self.vocabulary, bias=False)

    def last_token(self, states: Tensor, ids: Tensor) -> Tensor:
        """The state of each sequence's last token that is not padding: [sequences, width]."""
        if self.config.pad_token_id is None:
            return ops.sequence_pool(states, "last")
        places = ops.where(ids != self.config.pad_token_id, ops.sequence_positions(ids), 0)
        is_last = ops.sequence_positions(ids) == ops.sequence_expand(
            ops.sequence_pool(places, "max"), ids
        )
        return ops.sequence_pool(ops.where(is_last[:, None], states, 0), "sum")
