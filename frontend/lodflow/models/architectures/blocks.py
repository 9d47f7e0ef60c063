"""The layers that several architectures share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from lodflow import nn, ops
from lodflow.models.settings import Settings
from lodflow_core.errors import CheckpointError
from lodflow_core.tensor import Tensor

Activation = Callable[[Tensor], Tensor]

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "gelu_python"), ops.gelu),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), partial(ops.gelu, approximate="tanh")
    ),
    **dict.fromkeys(("silu", "swish"), ops.silu),
    "relu": ops.relu,
    "tanh": ops.tanh,
}


def head_width(config: Settings, width: int, heads: int) -> int:
    """The width of one of `heads` equal parts."""
    if width % heads:
        raise CheckpointError(
            f"In {config.source}, {width} cannot be cut into {heads} heads.",
            fix="mend it, or download the model again.",
        )
    return width // heads


class SelfAttention(nn.Module):
    """[rows, width] to [rows, width], with one product for the queries, keys and values.

    `frequencies` are those of rotary positions. `options` go to `ops.attention`.
    """

    def __init__(
        self,
        qkv: nn.Linear,
        output: nn.Linear,
        heads: int,
        head_width: int,
        dropout: float,
        *,
        kv_heads: int | None = None,
        frequencies: Tensor | None = None,
        **options: Any,
    ) -> None:
        self.qkv, self.output, self.dropout, self.frequencies = qkv, output, dropout, frequencies
        self.query_width, self.key_width = heads * head_width, (kv_heads or heads) * head_width
        self.attend: Any = partial(ops.attention, heads=heads, kv_heads=kv_heads, **options)

    def forward(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        *,
        only_first: bool = False,
        **context: Any,
    ) -> Tensor:
        """With `only_first`, the result has only the first row of each sequence."""
        if self.frequencies is None:
            widths = [self.query_width, self.key_width, self.key_width]
            query, key, value = ops.split(self.qkv(x), widths)
        else:
            both, value = ops.split(
                self.qkv(x), [self.query_width + self.key_width, self.key_width]
            )
            both = ops.rotary(both, positions, self.frequencies)
            query, key = ops.split(both, [self.query_width, self.key_width])
        if only_first:
            query = ops.sequence_slice(query, 0, 1, clip=True)
        dropout = self.dropout if self.training else 0.0
        return self.output(self.attend(query, key, value, dropout=dropout, **context))


class FeedForward(nn.Module):
    """[rows, width] to [rows, width]. If it is gated, the first half of `expand` is the gate."""

    def __init__(
        self,
        expand: nn.Linear,
        activation: Activation,
        contract: nn.Linear,
        *,
        is_gated: bool = False,
        dropout: float = 0.0,
    ) -> None:
        self.expand, self.activation, self.contract = expand, activation, contract
        self.is_gated, self.dropout = is_gated, nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_gated:
            return self.contract(self.dropout(self.activation(self.expand(x))))
        gate, value = ops.split(self.expand(x), 2)
        return self.contract(self.dropout(self.activation(gate) * value))


class Layer(nn.Module):
    """Attention, then a feed-forward network, each with a residual, a norm and dropout."""

    def __init__(
        self,
        attention: SelfAttention,
        attention_norm: nn.Module | None,
        feed_forward: FeedForward,
        feed_forward_norm: nn.Module,
        dropouts: tuple[float, float],
    ) -> None:
        self.attention, self.attention_norm = attention, attention_norm
        self.feed_forward, self.feed_forward_norm = feed_forward, feed_forward_norm
        self.attention_dropout, self.feed_forward_dropout = map(nn.Dropout, dropouts)


class PostNormLayer(Layer):
    """BERT's layer, which normalises each sum."""

    attention_norm: nn.Module

    def forward(self, x: Tensor, *, only_first: bool = False, **context: Any) -> Tensor:
        mixed = self.attention(x, only_first=only_first, **context)
        if only_first:
            x = ops.sequence_slice(x, 0, 1, clip=True)
        x = self.attention_norm(x + self.attention_dropout(mixed))
        return self.feed_forward_norm(x + self.feed_forward_dropout(self.feed_forward(x)))


class PreNormLayer(Layer):
    """GPT-2's layer, which normalises each part's input."""

    def attended(self, x: Tensor, positions: Tensor | None = None, **context: Any) -> Tensor:
        normed = x if self.attention_norm is None else self.attention_norm(x)
        return x + self.attention_dropout(self.attention(normed, positions, **context))

    def fed_forward(self, x: Tensor) -> Tensor:
        return x + self.feed_forward_dropout(self.feed_forward(self.feed_forward_norm(x)))

    def forward(self, x: Tensor, positions: Tensor | None = None, **context: Any) -> Tensor:
        return self.fed_forward(self.attended(x, positions, **context))


def first_states(layers: list[PostNormLayer], x: Tensor) -> Tensor:
    """Each sequence's first state, [sequences, width]. The last layer skips the other rows."""
    for layer in layers[:-1]:
        x = layer(x)
    return ops.sequence_pool(layers[-1](x, only_first=True), "first")


def layer_past(past: Any, at: int) -> Any:
    """One layer's part of a cache, if there is one."""
    return None if past is None else past[at]
