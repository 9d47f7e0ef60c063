"""T5 and Flan-T5: an encoder, and a decoder that attends to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lodflow import nn, ops
from lodflow.models.architectures import blocks
from lodflow.models.architectures.body import Decoder
from lodflow.models.architectures.positions import RelativeBias
from lodflow.models.settings import Settings
from lodflow.models.weights import Weights
from lodflow_core.tensor import Tensor

_FEED_FORWARDS = {
    **{name: (function, False) for name, function in blocks.ACTIVATIONS.items()},
    **{f"gated-{name}": (function, True) for name, function in blocks.ACTIVATIONS.items()},
    "gated-gelu": (blocks.ACTIVATIONS["gelu_new"], True),
}


@dataclass(frozen=True, kw_only=True)
class T5Config(Settings):
    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    feed_forward_proj: str = "relu"
    dense_act_fn: str | None = None
    layer_norm_epsilon: float = 1e-6
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    dropout_rate: float = 0.1


def _norm(config: T5Config, weights: Weights, name: str = "layer_norm") -> nn.Module:
    return weights.rms_norm(name, config.d_model, config.layer_norm_epsilon)


def _layer(config: T5Config, weights: Weights, is_decoder: bool) -> blocks.PreNormLayer:
    width, inner, rate = config.d_model, config.num_heads * config.d_kv, config.dropout_rate
    activation, is_gated = config.choose("feed_forward_proj", _FEED_FORWARDS)
    attention, last = weights / 0 / "SelfAttention", weights / (2 if is_decoder else 1)
    dense, expanders = last / "DenseReluDense", ("wi_0", "wi_1") if is_gated else ("wi",)
    return blocks.PreNormLayer(
        blocks.SelfAttention(
            attention.joined(dict.fromkeys("qkv", inner), width, bias=False),
            attention.linear("o", inner, width, bias=False),
            config.num_heads,
            config.d_kv,
            rate,
            causal=is_decoder,
            scale=1.0,
        ),
        _norm(config, weights / 0),
        blocks.FeedForward(
            dense.joined(dict.fromkeys(expanders, config.d_ff), width, bias=False),
            config.choose("dense_act_fn", blocks.ACTIVATIONS)
            if config.dense_act_fn
            else activation,
            dense.linear("wo", config.d_ff, width, bias=False),
            is_gated=is_gated,
            dropout=rate,
        ),
        _norm(config, last),
        (rate, rate),
    )


def _bias(config: T5Config, stack: Weights, is_decoder: bool) -> RelativeBias:
    buckets, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
    name = "block.0.layer.0.SelfAttention.relative_attention_bias"
    table = stack.embedding(name, buckets, config.num_heads, is_small=True)
    return RelativeBias(config.source, table, buckets, reach, is_causal=is_decoder)


class CrossAttention(nn.Module):
    """Attention from the decoder's rows to the encoder's, with its norm and its residual."""

    def __init__(self, config: T5Config, weights: Weights) -> None:
        width, inner = config.d_model, config.num_heads * config.d_kv
        attention, self.heads = weights / "EncDecAttention", config.num_heads
        self.norm, self.dropout = _norm(config, weights), nn.Dropout(config.dropout_rate)
        self.query = attention.linear("q", width, inner, bias=False)
        self.key_value = attention.joined(dict.fromkeys("kv", inner), width, bias=False)
        self.output = attention.linear("o", inner, width, bias=False)

    def keys_and_values(self, memory: Tensor) -> list[Tensor]:
        return ops.split(self.key_value(memory), 2)

    def forward(self, x: Tensor, memory: Tensor | None, past: Any) -> Tensor:
        key, value = (None, None) if memory is None else self.keys_and_values(memory)
        query, rate = self.query(self.norm(x)), self.dropout.rate if self.training else 0.0
        mixed = ops.attention(
            query, key, value, heads=self.heads, scale=1.0, dropout=rate, past=past
        )
        return x + self.dropout(self.output(mixed))


class T5(Decoder):
    """A call runs the encoder. The decoder is read only together with the head that generates."""

    Config = T5Config
    NAME, PREFIXES, GENERATOR, TOKENS = "T5", (), "ForConditionalGeneration", "shared"

    def __init__(self, config: T5Config, weights: Weights) -> None:
        self.config, self.vocabulary, self.width = config, config.vocab_size, config.d_model
        self.max_length, self.cache_width = None, config.num_heads * config.d_kv
        self.decoder_layers = config.num_decoder_layers or config.num_layers
        weights.alias(self.TOKENS, "encoder.embed_tokens", "decoder.embed_tokens")
        if config.tie_word_embeddings:
            weights.alias(self.TOKENS, "lm_head")
        self.tokens = weights.embedding(self.TOKENS, self.vocabulary, self.width)
        self.dropout, encoder = nn.Dropout(config.dropout_rate), weights / "encoder"
        self.bias = _bias(config, encoder, is_decoder=False)
        self.layers = [
            _layer(config, encoder / "block" / at / "layer", is_decoder=False)
            for at in range(config.num_layers)
        ]
        self.final_norm = _norm(config, encoder, "final_layer_norm")

    def generator_head(self, weights: Weights) -> nn.Module | None:
        config, decoder = self.config, weights / "decoder"
        self.decoder_bias = _bias(config, decoder, is_decoder=True)
        self.decoders, self.crosses = [], []
        for at in range(self.decoder_layers):
            self.decoders.append(_layer(config, decoder / "block" / at / "layer", is_decoder=True))
            self.crosses.append(CrossAttention(config, decoder / "block" / at / "layer" / 1))
        self.decoder_norm = _norm(config, decoder, "final_layer_norm")
        return super().generator_head(weights)

    def forward(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        x, bias = self.dropout(self.tokens(ids)), self.bias()
        for layer in self.layers:
            x = layer(x, bias=bias)
        return self.dropout(self.final_norm(x))

    def remember(self, ids: Tensor, memory_past: Any) -> None:
        """Encode `ids`, and store what each of the decoder's layers attends to."""
        memory = self(ids)
        for at, cross in enumerate(self.crosses):
            memory_past[at].store(*cross.keys_and_values(memory))

    def decode(
        self, ids: Tensor, memory: Tensor | None = None, past: Any = None, memory_past: Any = None
    ) -> Tensor:
        """The decoder's states [rows, width], given the encoder's `memory` or a cache of it."""
        x, bias = self.dropout(self.tokens(ids)), self.decoder_bias()
        for at, layer in enumerate(self.decoders):
            x = layer.attended(x, bias=bias, past=blocks.layer_past(past, at))
            x = layer.fed_forward(self.crosses[at](x, memory, blocks.layer_past(memory_past, at)))
        x, is_scaled = self.dropout(self.decoder_norm(x)), self.config.scale_decoder_outputs
        is_scaled = self.config.tie_word_embeddings if is_scaled is None else is_scaled
        return x * self.width**-0.5 if is_scaled else x
