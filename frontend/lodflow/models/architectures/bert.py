"""BERT, and ERNIE, which adds an embedding of the task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from lodflow import nn, ops
from lodflow.models.architectures import blocks
from lodflow.models.architectures.body import Body
from lodflow.models.settings import Settings
from lodflow.models.weights import Weights
from lodflow_core.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class BertConfig(Settings):
    FIXED: ClassVar = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "is_causal": False,
        "add_cross_attention": False,
    }

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    layer_norm_eps: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None


class AttentionNames(NamedTuple):
    query: str = "self.query"
    key: str = "self.key"
    value: str = "self.value"
    output: str = "output.dense"
    norm: str = "output.LayerNorm"


def bert_layer(config: BertConfig, weights: Weights, names: AttentionNames) -> blocks.PostNormLayer:
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    attention = weights / "attention"
    return blocks.PostNormLayer(
        blocks.SelfAttention(
            attention.joined(dict.fromkeys(names[:3], width), width, bias=True),
            attention.linear(names.output, width, width),
            heads,
            blocks.head_width(config, width, heads),
            config.attention_probs_dropout_prob,
        ),
        attention.layer_norm(names.norm, width, config.layer_norm_eps),
        blocks.FeedForward(
            weights.linear("intermediate.dense", width, inner),
            config.choose("hidden_act", blocks.ACTIVATIONS),
            weights.linear("output.dense", inner, width),
        ),
        weights.layer_norm("output.LayerNorm", width, config.layer_norm_eps),
        (config.hidden_dropout_prob, config.hidden_dropout_prob),
    )


class Bert(Body):
    Config: ClassVar[type[Settings]] = BertConfig
    NAME = "Bert"
    PREFIXES: ClassVar[tuple[str, ...]] = ("bert", "ernie")
    ATTENTION: ClassVar = AttentionNames()
    HAS_TOKEN_TYPES: ClassVar = True

    def __init__(self, config: BertConfig, weights: Weights) -> None:
        self.config, self.vocabulary = config, config.vocab_size
        self.width = width = config.hidden_size
        self.max_length = length = config.max_position_embeddings
        tables = weights / "embeddings"
        self.tokens = tables.embedding("word_embeddings", config.vocab_size, width)
        self.places = tables.embedding("position_embeddings", length, width, is_small=True)
        if self.HAS_TOKEN_TYPES:
            self.types = tables.embedding(
                "token_type_embeddings", config.type_vocab_size, width, is_small=True
            )
        self.norm = tables.layer_norm("LayerNorm", width, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.layers = [
            bert_layer(config, weights / "encoder.layer" / at, self.ATTENTION)
            for at in range(config.num_hidden_layers)
        ]
        # Only BERT's classifier uses the pooler. Other models keep it so that it is saved again.
        has_pooler = weights.has("pooler.dense")
        self.pooler = weights.linear("pooler.dense", width, width) if has_pooler else None

    def embedded(self, ids: Tensor, token_types: Tensor | None) -> Tensor:
        """The sum of the embeddings, [rows, width]."""
        x = self.tokens(ids)
        if self.HAS_TOKEN_TYPES:
            # A model with one type was trained on pairs without telling their parts apart.
            is_plain = token_types is None or self.config.type_vocab_size == 1
            x = x + self.types(ops.zeros_like(ids) if is_plain else token_types)
        return x + self.places(self.positions(ids))

    def forward(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        x = self.dropout(self.norm(self.embedded(ids, token_types)))
        for layer in self.layers:
            x = layer(x)
        return x

    def summary(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        x = self.dropout(self.norm(self.embedded(ids, token_types)))
        return blocks.first_states(self.layers, x)

    def head_dropout(self) -> nn.Dropout:
        rate = self.config.classifier_dropout
        return nn.Dropout(self.config.hidden_dropout_prob if rate is None else rate)

    def classifier_head(self, weights: Weights, labels: int) -> nn.Module:
        pooler, self.pooler = self.pooler, None
        if pooler is None:
            pooler = weights.in_body().linear("pooler.dense", self.width, self.width)
        return nn.Sequential(pooler, ops.tanh, *self.tagger_head(weights, labels))

    def tagger_head(self, weights: Weights, labels: int) -> nn.Sequential:
        self.pooler = None  # transformers' tagger has none
        return nn.Sequential(self.head_dropout(), weights.linear("classifier", self.width, labels))


@dataclass(frozen=True, kw_only=True)
class ErnieConfig(BertConfig):
    use_task_id: bool = False
    task_type_vocab_size: int = 3


class Ernie(Bert):
    Config = ErnieConfig
    NAME, PREFIXES = "Ernie", ("ernie", "bert")

    def __init__(self, config: ErnieConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        if config.use_task_id:
            name, tasks = "embeddings.task_type_embeddings", config.task_type_vocab_size
            self.tasks = weights.embedding(name, tasks, self.width, is_small=True)

    def embedded(self, ids: Tensor, token_types: Tensor | None) -> Tensor:
        x = super().embedded(ids, token_types)
        return x + self.tasks(ops.zeros_like(ids)) if self.config.use_task_id else x
