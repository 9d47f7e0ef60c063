"""MPNet: RoBERTa without token types, and with one relative bias for all layers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from lodflow.models.architectures.bert import AttentionNames
from lodflow.models.architectures.body import Body
from lodflow.models.architectures.positions import RelativeBias
from lodflow.models.architectures.roberta import Roberta, RobertaConfig
from lodflow.models.weights import Weights
from lodflow_core.tensor import Tensor

_BUCKETS, _MAX_DISTANCE = 32, 128


@dataclass(frozen=True, kw_only=True)
class MPNetConfig(RobertaConfig):
    FIXED: ClassVar = {"relative_attention_num_buckets": _BUCKETS, "pad_token_id": 1}

    vocab_size: int = 30527


class MPNet(Roberta):
    Config = MPNetConfig
    NAME, PREFIXES = "MPNet", ("mpnet",)
    ATTENTION = AttentionNames("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")
    HAS_TOKEN_TYPES = False

    def __init__(self, config: MPNetConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        name, heads = "encoder.relative_attention_bias", config.num_attention_heads
        table = weights.embedding(name, _BUCKETS, heads, is_small=True)
        self.bias = RelativeBias(config.source, table, _BUCKETS, _MAX_DISTANCE, is_causal=False)

    def forward(self, ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        x, bias = self.dropout(self.norm(self.embedded(ids, None))), self.bias()
        for layer in self.layers:
            x = layer(x, bias=bias)
        return x

    summary = Body.summary  # the bias needs every query in its place
