"""GPT-2."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from lodflow import nn
from lodflow.models.architectures import blocks
from lodflow.models.architectures.body import Decoder
from lodflow.models.settings import Settings
from lodflow.models.weights import Weights
from lodflow_core.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class GPT2Config(Settings):
    FIXED: ClassVar = {"add_cross_attention": False, "is_causal": True}

    vocab_size: int = 50257
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    n_positions: int = 1024
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1
    pad_token_id: int | None = None


def _layer(config: GPT2Config, weights: Weights, at: int) -> blocks.PreNormLayer:
    width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
    head_width = blocks.head_width(config, width, config.n_head)
    scale = head_width**-0.5 if config.scale_attn_weights else 1.0
    linear = partial(weights.linear, is_transposed=False)
    return blocks.PreNormLayer(
        blocks.SelfAttention(
            linear("attn.c_attn", width, 3 * width),
            linear("attn.c_proj", width, width),
            config.n_head,
            head_width,
            config.attn_pdrop,
            causal=True,
            scale=scale / (at + 1) if config.scale_attn_by_inverse_layer_idx else scale,
        ),
        weights.layer_norm("ln_1", width, config.layer_norm_epsilon),
        blocks.FeedForward(
            linear("mlp.c_fc", width, inner),
            config.choose("activation_function", blocks.ACTIVATIONS),
            linear("mlp.c_proj", inner, width),
        ),
        weights.layer_norm("ln_2", width, config.layer_norm_epsilon),
        (config.resid_pdrop, config.resid_pdrop),
    )


class GPT2(Decoder):
    Config = GPT2Config
    NAME, PREFIXES, GENERATOR, TOKENS = "GPT2", ("transformer",), "LMHeadModel", "wte"

    def __init__(self, config: GPT2Config, weights: Weights) -> None:
        self.config, self.vocabulary = config, config.vocab_size
        self.width = self.cache_width = config.n_embd
        self.max_length, self.decoder_layers = config.n_positions, config.n_layer
        if config.tie_word_embeddings:
            weights.alias(self.TOKENS, "lm_head")
        self.tokens = weights.embedding(self.TOKENS, self.vocabulary, self.width)
        self.places = weights.embedding("wpe", config.n_positions, self.width, is_small=True)
        self.dropout = nn.Dropout(config.embd_pdrop)
        self.layers = [_layer(config, weights / "h" / at, at) for at in range(config.n_layer)]
        self.final_norm = weights.layer_norm("ln_f", self.width, config.layer_norm_epsilon)

    def forward(self, ids: Tensor, token_types: Tensor | None = None, past: Any = None) -> Tensor:
        x = self.dropout(self.tokens(ids) + self.places(self.positions(ids, past)))
        for at, layer in enumerate(self.layers):
            x = layer(x, past=blocks.layer_past(past, at))
        return self.final_norm(x)

    def summary(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        return self.last_token(self(ids), ids)

    def classifier_head(self, weights: Weights, labels: int) -> nn.Module:
        return weights.linear("score", self.width, labels, bias=False)

    def tagger_head(self, weights: Weights, labels: int) -> nn.Module:
        return nn.Sequential(nn.Dropout(0.1), weights.linear("classifier", self.width, labels))
