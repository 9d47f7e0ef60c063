"""Attention layers."""

from __future__ import annotations

from typing import Any

from lodflow.nn.layers import Dropout, LayerNorm, Linear, positive_sizes
from lodflow.nn.module import Module
from lodflow.nn.outputs import Outputs
from lodflow_core.base import flag, one_of
from lodflow_core.dtypes import DTypeLike
from lodflow_core.errors import ArgumentError, api
from lodflow_core.primitives import require_float
from lodflow_core.tensor import Tensor, TensorLike
from lodflow_ops import functional as ops
from lodflow_ops.attention import checked_kv_heads, checked_window
from lodflow_ops.attention_ops import Window
from lodflow_ops.dropout import dropout_rate
from lodflow_ops.linear import checked_linear
from lodflow_ops.past import LayerPast, require_layer_past


class MultiHeadAttention(Module):
    """Attention within each sequence, or from each sequence to its counterpart in a memory.

    Call it as `attention(query, key=None, value=None, causal=False)`. `query` is [rows, width];
    `key` is [key rows, key_width] and by default the query; `value` is [key rows, value_width] and
    by default the key. The result is [rows, width]. `dropout` acts on the attention weights.
    `kv_heads` and `window` are those of `ops.attention`.
    """

    kv_heads: int | None = None
    window: Window = None

    @api
    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        window: Window = None,
        key_width: int | None = None,
        value_width: int | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        dtype: DTypeLike = "float32",
    ) -> None:
        layer_name = "MultiHeadAttention"
        key_width = width if key_width is None else key_width
        value_width = key_width if value_width is None else value_width
        width, self.heads, *_ = positive_sizes(
            layer_name, width=width, heads=heads, key_width=key_width, value_width=value_width
        )
        if width % heads:
            raise ArgumentError(
                f"{layer_name}: the width {width} cannot be cut into {heads} heads.",
                fix="make the width a multiple of the number of heads.",
            )
        self.dropout = dropout_rate(layer_name, dropout)
        self.kv_heads = checked_kv_heads(layer_name, self.heads, kv_heads)
        self.window = checked_window(layer_name, window)
        shared = width // self.heads * (self.kv_heads or self.heads)
        self.query, self.key, self.value, self.output = (
            Linear(*sizes, bias=bias, dtype=dtype)
            for sizes in (
                (width, width),
                (key_width, shared),
                (value_width, shared),
                (width, width),
            )
        )

    def _projected(self, layer: Any, x: TensorLike, role: str) -> Tensor:
        if type(layer) is not Linear:  # the user has put another layer in its place
            return layer(x)
        return checked_linear(f"MultiHeadAttention ({role})", x, layer.weight, layer.bias)

    @api
    def forward(
        self,
        query: TensorLike,
        key: TensorLike | None = None,
        value: TensorLike | None = None,
        *,
        causal: bool = False,
        bias: TensorLike | None = None,
        past: LayerPast | None = None,
    ) -> Tensor:
        """Attend from `query` [rows, width] to `key` and `value`: [rows, width].

        `bias` [2 * reach + 1, heads] and `past` are those of `ops.attention`.
        """
        queries = self._projected(self.query, query, "query")
        keys, values = self._keys_and_values(query if key is None else key, value)
        return self._attend(queries, keys, values, causal=causal, bias=bias, past=past)

    @api
    def store(self, key: TensorLike, value: TensorLike | None = None, *, past: LayerPast) -> None:
        """Project a memory [new rows, key_width] into a cache, for `read` to attend to."""
        require_layer_past("MultiHeadAttention.store", past).store(
            *self._keys_and_values(key, value)
        )

    @api
    def read(self, query: TensorLike, *, past: LayerPast, bias: TensorLike | None = None) -> Tensor:
        """Attend from `query` [rows, width] to the rows in a cache, and add none: [rows, width]."""
        queries = self._projected(self.query, query, "query")
        return self._attend(queries, None, None, bias=bias, past=past)

    def _keys_and_values(self, key: TensorLike, value: TensorLike | None) -> tuple[Tensor, Tensor]:
        value = key if value is None else value
        return self._projected(self.key, key, "key"), self._projected(self.value, value, "value")

    def _attend(self, *projected: Tensor | None, **options: Any) -> Tensor:
        mixed = ops.attention(
            *projected,
            heads=self.heads,
            kv_heads=self.kv_heads,
            window=self.window,
            dropout=self.dropout if self.training else 0.0,
            **options,
        )
        return Outputs.only(self.output(mixed))

    def _settings(self) -> str:
        return f"{self.output.weight.shape[0]}, {self.heads}"


class TransformerEncoderLayer(Module):
    """Self-attention, then a feed-forward network, each with a residual and a layer norm.

    Call it as `layer(x, causal=False)`: [rows, width] to [rows, width]. `feedforward` is
    4 * width by default. With `norm_first`, each part's input is normalised instead of its sum.
    """

    @api
    def __init__(
        self,
        width: int,
        heads: int,
        feedforward: int | None = None,
        *,
        dropout: float = 0.1,
        activation: str = "relu",
        norm_first: bool = False,
        epsilon: float = 1e-5,
        dtype: DTypeLike = "float32",
    ) -> None:
        layer_name = "TransformerEncoderLayer"
        self.activation = one_of(layer_name, "activation", activation, ("relu", "gelu"))
        self.norm_first = flag(layer_name, "norm_first", norm_first)
        width, heads = positive_sizes(layer_name, width=width, heads=heads)
        feedforward = 4 * width if feedforward is None else feedforward
        positive_sizes(layer_name, feedforward=feedforward)
        self.attention = MultiHeadAttention(width, heads, dropout=dropout, dtype=dtype)
        self.expand = Linear(width, feedforward, dtype=dtype)
        self.contract = Linear(feedforward, width, dtype=dtype)
        self.attention_norm = LayerNorm(width, epsilon=epsilon, dtype=dtype)
        self.feedforward_norm = LayerNorm(width, epsilon=epsilon, dtype=dtype)
        self.dropout = Dropout(dropout)

    def _feed_forward(self, x: Tensor) -> Tensor:
        return self.contract(self.dropout(getattr(ops, self.activation)(self.expand(x))))

    def _residual(self, x: Tensor, norm: LayerNorm, part: Any) -> Tensor:
        if self.norm_first:
            return x + self.dropout(part(norm(x)))
        return norm(x + self.dropout(part(x)))

    @api
    def forward(
        self, x: TensorLike, *, causal: bool = False, past: LayerPast | None = None
    ) -> Tensor:
        """[rows, width] to [rows, width]. `causal` and `past` are those of `ops.attention`."""
        x = require_float("TransformerEncoderLayer", x)
        cached = {} if past is None else {"past": past}  # the user's own attention may take none
        x = self._residual(
            x, self.attention_norm, lambda y: self.attention(y, causal=causal, **cached)
        )
        return self._residual(x, self.feedforward_norm, self._feed_forward)
