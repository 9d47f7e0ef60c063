"""Layers. Each takes packed rows and keeps their LoD."""

from typing import TYPE_CHECKING, Any

from lodflow._compile.guards.watcher import FOLLOWED_MODULES
from lodflow.nn.attention import MultiHeadAttention, TransformerEncoderLayer
from lodflow.nn.cache import KeyValueCache
from lodflow.nn.crf import CRF
from lodflow.nn.images import BatchNorm, Conv2d, ConvTranspose2d
from lodflow.nn.layers import Conv1d, Dropout, Embedding, LayerNorm, Linear, RMSNorm, Sequential
from lodflow.nn.module import Module, Parameter
from lodflow.nn.recurrent import GRU, LSTM
from lodflow_core.errors import UnknownAttributeError, api

FOLLOWED_MODULES.update(
    layer.__module__ for layer in (BatchNorm, CRF, GRU, Linear, MultiHeadAttention)
)

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "KeyValueCache",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiHeadAttention",
    "Parameter",
    "RMSNorm",
    "Sequential",
    "TransformerEncoderLayer",
]

_INSTEAD = {
    "MultiheadAttention": "write MultiHeadAttention.",
    "functional": "use lodflow.ops.",
    "TransformerEncoder": "put TransformerEncoderLayers in a Sequential.",
    "CTCLoss": "use ops.ctc_loss.",
    **dict.fromkeys(("BatchNorm1d", "BatchNorm2d", "BatchNorm3d"), "use BatchNorm, for any rank."),
    **dict.fromkeys(
        ("MaxPool2d", "AvgPool2d", "AdaptiveMaxPool2d", "AdaptiveAvgPool2d"),
        "use ops.pool2d or ops.adaptive_pool2d; a Sequential takes functions too.",
    ),
    **dict.fromkeys(("GRUCell", "LSTMCell"), "use the .step method of a GRU or an LSTM."),
    **dict.fromkeys(
        ("ModuleList", "ModuleDict", "ParameterList", "ParameterDict"), "use a plain list or dict."
    ),
    **dict.fromkeys(
        ("ReLU", "GELU", "SiLU", "Tanh", "Sigmoid", "Softmax", "CrossEntropyLoss", "MSELoss"),
        "use the function in lodflow.ops; a Sequential takes functions too.",
    ),
}

if not TYPE_CHECKING:  # or a type checker would accept every misspelt name

    @api
    def __getattr__(name: str) -> Any:
        fix = _INSTEAD.get(name, f"choose among {', '.join(__all__)}.")
        raise UnknownAttributeError(f"lodflow.nn has no {name!r}.", fix=fix)
