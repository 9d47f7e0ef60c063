"""Llama: rotary positions, grouped keys and values, RMS norms and gated SiLU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from lodflow import nn
from lodflow.models.architectures import blocks
from lodflow.models.architectures.body import Decoder
from lodflow.models.architectures.positions import rotary_frequencies
from lodflow.models.settings import Settings
from lodflow.models.weights import Weights
from lodflow_core.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(Settings):
    FIXED: ClassVar = {"partial_rotary_factor": 1.0, "rope_interleaved": False, "is_causal": True}

    vocab_size: int = 32000
    hidden_size: int = 4096
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    intermediate_size: int = 11008
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict | None = None
    rope_parameters: dict | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    token_classification_bias: bool = True
    tie_word_embeddings: bool = False
    attention_dropout: float = 0.0
    pad_token_id: int | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


def _layer(config: LlamaConfig, weights: Weights, frequencies: Tensor) -> blocks.PreNormLayer:
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    queries, keys = heads * config.head_width, config.kv_heads * config.head_width
    attention, mlp, bias = weights / "self_attn", weights / "mlp", config.attention_bias
    return blocks.PreNormLayer(
        blocks.SelfAttention(
            attention.joined({"q_proj": queries, "k_proj": keys, "v_proj": keys}, width, bias=bias),
            attention.linear("o_proj", queries, width, bias=bias),
            heads,
            config.head_width,
            config.attention_dropout,
            kv_heads=config.kv_heads,
            frequencies=frequencies,
            causal=True,
        ),
        weights.rms_norm("input_layernorm", width, config.rms_norm_eps),
        blocks.FeedForward(
            mlp.joined({"gate_proj": inner, "up_proj": inner}, width, bias=config.mlp_bias),
            config.choose("hidden_act", blocks.ACTIVATIONS),
            mlp.linear("down_proj", inner, width, bias=config.mlp_bias),
            is_gated=True,
        ),
        weights.rms_norm("post_attention_layernorm", width, config.rms_norm_eps),
        (0.0, 0.0),
    )


class Llama(Decoder):
    Config = LlamaConfig
    NAME, PREFIXES, GENERATOR, TOKENS = "Llama", ("model",), "ForCausalLM", "embed_tokens"

    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        self.config, self.vocabulary, self.width = config, config.vocab_size, config.hidden_size
        self.max_length = config.max_position_embeddings
        self.decoder_layers = config.num_hidden_layers
        self.cache_width = config.kv_heads * config.head_width
        rope = config.rope_theta, config.rope_parameters, config.rope_scaling
        frequencies = rotary_frequencies(config.source, config.head_width, *rope)
        if config.tie_word_embeddings:
            weights.alias(self.TOKENS, "lm_head")
        self.tokens = weights.embedding(self.TOKENS, self.vocabulary, self.width)
        self.layers = [
            _layer(config, weights / "layers" / at, frequencies)
            for at in range(config.num_hidden_layers)
        ]
        self.final_norm = weights.rms_norm("norm", self.width, config.rms_norm_eps)

    def forward(self, ids: Tensor, token_types: Tensor | None = None, past: Any = None) -> Tensor:
        x, positions = self.tokens(ids), self.positions(ids, past)
        for at, layer in enumerate(self.layers):
            x = layer(x, positions, past=blocks.layer_past(past, at))
        return self.final_norm(x)

    def summary(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        return self.last_token(self(ids), ids)

    def classifier_head(self, weights: Weights, labels: int) -> nn.Module:
        return weights.linear("score", self.width, labels, bias=False)

    def tagger_head(self, weights: Weights, labels: int) -> nn.Module:
        score = weights.linear(
            "score", self.width, labels, bias=self.config.token_classification_bias
        )
        return nn.Sequential(nn.Dropout(0.1), score)
