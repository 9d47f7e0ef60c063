"""Fluid's contributed layers."""

from __future__ import annotations

from lodflow.fluid.contrib.layers.nn import (
    fused_embedding_seq_pool,
    match_matrix_tensor,
    sequence_topk_avg_pooling,
    var_conv_2d,
)
from lodflow.fluid.contrib.layers.rnn_impl import basic_gru, basic_lstm
from lodflow.fluid.layers.rnn._units import BasicGRUUnit, BasicLSTMUnit

__all__ = [
    "BasicGRUUnit",
    "BasicLSTMUnit",
    "basic_gru",
    "basic_lstm",
    "fused_embedding_seq_pool",
    "match_matrix_tensor",
    "sequence_topk_avg_pooling",
    "var_conv_2d",
]
