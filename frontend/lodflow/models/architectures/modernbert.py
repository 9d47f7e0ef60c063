"""ModernBERT: rotary positions, gated GELU, and a sliding window in most layers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from lodflow import nn, ops
from lodflow.models.architectures import blocks
from lodflow.models.architectures.body import Body
from lodflow.models.architectures.positions import rotary_frequencies
from lodflow.models.settings import Settings, unsupported
from lodflow.models.weights import Weights
from lodflow_core.tensor import Tensor

_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(Settings):
    FIXED: ClassVar = {"is_causal": False}

    vocab_size: int = 50368
    hidden_size: int = 768
    num_hidden_layers: int = 22
    num_attention_heads: int = 12
    intermediate_size: int = 1152
    hidden_activation: str = "gelu"
    max_position_embeddings: int = 8192
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: int = 128
    global_attn_every_n_layers: int = 3
    layer_types: list | None = None
    global_rope_theta: float = 160000.0
    local_rope_theta: float = 10000.0
    rope_scaling: dict | None = None
    rope_parameters: dict = field(default_factory=dict)
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    mlp_dropout: float = 0.0
    classifier_pooling: str = "cls"
    classifier_activation: str = "gelu"
    classifier_bias: bool = False
    classifier_dropout: float = 0.0


def _norm(config: ModernBertConfig, weights: Weights, name: str) -> nn.Module:
    return weights.layer_norm(name, config.hidden_size, config.norm_eps, bias=config.norm_bias)


def _layer_type(config: ModernBertConfig, at: int) -> str:
    if config.layer_types is None:
        return _SLIDING if at % config.global_attn_every_n_layers else _FULL
    if config.layer_types[at : at + 1] not in ([_FULL], [_SLIDING]):
        raise unsupported(config.source, "layer_types", config.layer_types, (_FULL, _SLIDING))
    return config.layer_types[at]


def _layer(config: ModernBertConfig, weights: Weights, at: int) -> blocks.PreNormLayer:
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    kind, head_width = _layer_type(config, at), blocks.head_width(config, width, heads)
    theta = config.global_rope_theta if kind == _FULL else config.local_rope_theta
    rope = config.rope_parameters.get(kind), config.rope_scaling
    reach = config.local_attention // 2
    return blocks.PreNormLayer(
        blocks.SelfAttention(
            weights.linear("attn.Wqkv", width, 3 * width, bias=config.attention_bias),
            weights.linear("attn.Wo", width, width, bias=config.attention_bias),
            heads,
            head_width,
            config.attention_dropout,
            frequencies=rotary_frequencies(config.source, head_width, theta, *rope),
            window=None if kind == _FULL else (reach, reach),
        ),
        _norm(config, weights, "attn_norm") if at else None,  # the embeddings have just had one
        blocks.FeedForward(
            weights.linear("mlp.Wi", width, 2 * inner, bias=config.mlp_bias),
            config.choose("hidden_activation", blocks.ACTIVATIONS),
            weights.linear("mlp.Wo", inner, width, bias=config.mlp_bias),
            is_gated=True,
            dropout=config.mlp_dropout,
        ),
        _norm(config, weights, "mlp_norm"),
        (config.attention_dropout, 0.0),
    )


class ModernBert(Body):
    Config = ModernBertConfig
    NAME, PREFIXES = "ModernBert", ("model",)

    def __init__(self, config: ModernBertConfig, weights: Weights) -> None:
        self.config, self.vocabulary, self.width = config, config.vocab_size, config.hidden_size
        self.max_length = config.max_position_embeddings
        self.tokens = weights.embedding("embeddings.tok_embeddings", self.vocabulary, self.width)
        self.norm = _norm(config, weights, "embeddings.norm")
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.layers = [
            _layer(config, weights / "layers" / at, at) for at in range(config.num_hidden_layers)
        ]
        self.final_norm = _norm(config, weights, "final_norm")

    def forward(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        x, positions = self.dropout(self.norm(self.tokens(ids))), self.positions(ids)
        for layer in self.layers:
            x = layer(x, positions)
        return self.final_norm(x)

    def summary(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        mode = self.config.choose("classifier_pooling", {"cls": "first", "mean": "mean"})
        return ops.sequence_pool(self(ids), mode)

    def classifier_head(self, weights: Weights, labels: int) -> nn.Module:
        config, trained = self.config, weights.or_new("head.dense")
        return nn.Sequential(
            trained.linear("head.dense", self.width, self.width, bias=config.classifier_bias),
            config.choose("classifier_activation", blocks.ACTIVATIONS),
            _norm(config, trained, "head.norm"),
            nn.Dropout(config.classifier_dropout),
            weights.linear("classifier", self.width, labels),
        )

    tagger_head = classifier_head
