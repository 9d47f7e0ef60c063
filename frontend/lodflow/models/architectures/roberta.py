"""RoBERTa and XLM-R: BERT with other positions and another head."""

from __future__ import annotations

from dataclasses import dataclass

from lodflow import nn, ops
from lodflow.models.architectures.bert import Bert, BertConfig
from lodflow.models.weights import Weights
from lodflow_core.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class RobertaConfig(BertConfig):
    vocab_size: int = 50265
    pad_token_id: int = 1


class Roberta(Bert):
    Config = RobertaConfig
    NAME, PREFIXES = "Roberta", ("roberta",)

    def __init__(self, config: RobertaConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.max_length = config.max_position_embeddings - config.pad_token_id - 1

    def positions(self, ids: Tensor, past: None = None) -> Tensor:
        """They start after the padding id, and a padding token in the text does not count."""
        pad = self.config.pad_token_id
        is_padding = (ids == pad).astype("int64")
        before = ops.with_lod(ops.cumsum(is_padding.values), ids.lod) - is_padding
        before = before - ops.sequence_expand(ops.sequence_pool(before, "first"), ids)
        return (super().positions(ids) - before + 1) * (1 - is_padding) + pad

    def classifier_head(self, weights: Weights, labels: int) -> nn.Module:
        self.pooler = None
        return nn.Sequential(
            self.head_dropout(),
            weights.or_new("classifier.dense").linear("classifier.dense", self.width, self.width),
            ops.tanh,
            self.head_dropout(),
            weights.linear("classifier.out_proj", self.width, labels),
        )


class XLMRoberta(Roberta):
    NAME = "XLMRoberta"
