"""Layers. Each takes packed rows and keeps their LoD."""

from lodflow.nn.attention import MultiHeadAttention, TransformerEncoderLayer
from lodflow.nn.layers import Conv1d, Dropout, Embedding, LayerNorm, Linear, Sequential
from lodflow.nn.module import Module, Parameter
from lodflow.nn.recurrent import GRU, LSTM

__all__ = [
    "GRU",
    "LSTM",
    "Conv1d",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiHeadAttention",
    "Parameter",
    "Sequential",
    "TransformerEncoderLayer",
]
