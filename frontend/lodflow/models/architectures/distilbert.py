"""DistilBERT: BERT without token types, under other names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from lodflow import nn, ops
from lodflow.models.architectures import blocks
from lodflow.models.architectures.body import Body
from lodflow.models.settings import Settings
from lodflow.models.weights import Weights
from lodflow_core.tensor import Tensor

_EPSILON = 1e-12


@dataclass(frozen=True, kw_only=True)
class DistilBertConfig(Settings):
    FIXED: ClassVar = {"is_causal": False}

    vocab_size: int = 30522
    dim: int = 768
    n_layers: int = 6
    n_heads: int = 12
    hidden_dim: int = 3072
    activation: str = "gelu"
    max_position_embeddings: int = 512
    dropout: float = 0.1
    attention_dropout: float = 0.1
    seq_classif_dropout: float = 0.2


def _layer(config: DistilBertConfig, weights: Weights) -> blocks.PostNormLayer:
    width, attention = config.dim, weights / "attention"
    return blocks.PostNormLayer(
        blocks.SelfAttention(
            attention.joined(dict.fromkeys(("q_lin", "k_lin", "v_lin"), width), width, bias=True),
            attention.linear("out_lin", width, width),
            config.n_heads,
            blocks.head_width(config, width, config.n_heads),
            config.attention_dropout,
        ),
        weights.layer_norm("sa_layer_norm", width, _EPSILON),
        blocks.FeedForward(
            weights.linear("ffn.lin1", width, config.hidden_dim),
            config.choose("activation", blocks.ACTIVATIONS),
            weights.linear("ffn.lin2", config.hidden_dim, width),
        ),
        weights.layer_norm("output_layer_norm", width, _EPSILON),
        (0.0, config.dropout),
    )


class DistilBert(Body):
    Config = DistilBertConfig
    NAME, PREFIXES = "DistilBert", ("distilbert",)

    def __init__(self, config: DistilBertConfig, weights: Weights) -> None:
        self.config, self.vocabulary, self.width = config, config.vocab_size, config.dim
        self.max_length = length = config.max_position_embeddings
        tables = weights / "embeddings"
        self.tokens = tables.embedding("word_embeddings", config.vocab_size, config.dim)
        self.places = tables.embedding("position_embeddings", length, config.dim, is_small=True)
        self.norm = tables.layer_norm("LayerNorm", config.dim, _EPSILON)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = [
            _layer(config, weights / "transformer.layer" / at) for at in range(config.n_layers)
        ]

    def _embedded(self, ids: Tensor) -> Tensor:
        return self.dropout(self.norm(self.tokens(ids) + self.places(self.positions(ids))))

    def forward(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        x = self._embedded(ids)
        for layer in self.layers:
            x = layer(x)
        return x

    def summary(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        return blocks.first_states(self.layers, self._embedded(ids))

    def classifier_head(self, weights: Weights, labels: int) -> nn.Module:
        return nn.Sequential(
            weights.or_new("pre_classifier").linear("pre_classifier", self.width, self.width),
            ops.relu,
            nn.Dropout(self.config.seq_classif_dropout),
            weights.linear("classifier", self.width, labels),
        )

    def tagger_head(self, weights: Weights, labels: int) -> nn.Module:
        dropout = nn.Dropout(self.config.dropout)
        return nn.Sequential(dropout, weights.linear("classifier", self.width, labels))
