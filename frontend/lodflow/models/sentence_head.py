"""What sentence-transformers puts on top of a body: pooling, dense layers and normalising."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from lodflow import nn, ops
from lodflow.models.folder import Folder
from lodflow.models.settings import Settings, unsupported
from lodflow.models.weights import WEIGHTS, Weights, stored_arrays
from lodflow_core.errors import CheckpointError
from lodflow_core.tensor import Tensor

MODULES, MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
BODY_CONFIGS = [
    f"sentence_{x}_config.json" for x in ("bert", "roberta", "distilbert", "xlm-roberta")
]
FILES = (MODULES, MODEL_CONFIG, *BODY_CONFIGS)

_PACKAGE = "sentence_transformers"
# sentence-transformers' name of each mode, the flag of its older files, and ours.
_POOLINGS = {
    "cls": ("pooling_mode_cls_token", "first"),
    "max": ("pooling_mode_max_tokens", "max"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "sqrt"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "weighted"),
    "lasttoken": ("pooling_mode_lasttoken", "last"),
}
_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.modules.activation.Tanh": ops.tanh,
    "torch.nn.modules.activation.ReLU": ops.relu,
    "torch.nn.modules.activation.GELU": ops.gelu,
    "torch.nn.modules.activation.SiLU": ops.silu,
    "torch.nn.modules.activation.Sigmoid": ops.sigmoid,
}
_ON_SENTENCES = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


@dataclass(frozen=True, kw_only=True)
class BodySettings(Settings):
    FIXED: ClassVar = {
        "transformer_task": "feature-extraction",
        "module_output_name": "token_embeddings",
        "modality_config": {
            "text": {"method": "forward", "method_output_name": "last_hidden_state"}
        },
        **dict.fromkeys(("processing_kwargs", "query_length", "document_length"), None),
        **dict.fromkeys(("query_expansion", "model_args", "tokenizer_args", "config_args"), None),
    }

    max_seq_length: int | None = None
    do_lower_case: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    FIXED: ClassVar = {"model_type": "SentenceTransformer"}

    prompts: dict = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


@dataclass(frozen=True, kw_only=True)
class _Pooling(Settings):
    pooling_mode: str | list | None = None
    include_prompt: bool = True


@dataclass(frozen=True, kw_only=True)
class _Dense(Settings):
    FIXED: ClassVar = {**_ON_SENTENCES, "use_residual": False}

    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"


@dataclass(frozen=True, kw_only=True)
class _Plain(Settings):
    FIXED: ClassVar = _ON_SENTENCES


def listed_modules(folder: Folder) -> list[tuple[str, Folder]]:
    """The class and the folder of each module in modules.json, with the body first."""
    found = []
    for entry in folder.json(MODULES, list):
        kind = entry.get("type") if isinstance(entry, dict) else entry
        if not (isinstance(entry, dict) and str(kind).startswith(f"{_PACKAGE}.")):
            raise unsupported(folder.describe(MODULES), "a module's type", kind)
        found.append((str(kind).rpartition(".")[2], folder.subfolder(entry.get("path"))))
    if found and found[0][0] != "Transformer":
        raise unsupported(folder.describe(MODULES), "the first module", found[0][0])
    return found


def _modes(values: dict[str, Any], pooling: _Pooling) -> list[str]:
    modes = pooling.pooling_mode or [x for x, (flag, _) in _POOLINGS.items() if values.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    for mode in modes:
        if str(mode) not in _POOLINGS:
            raise unsupported(pooling.source, "pooling_mode", mode, _POOLINGS)
    return modes


class SentenceHead(nn.Module):
    """States [rows, width] to one vector a sequence, [sequences, self.width]."""

    def __init__(self, folder: Folder, body_folder: Folder, width: int, default_mode: str) -> None:
        name = next(filter(body_folder.find, BODY_CONFIGS), BODY_CONFIGS[0])
        self.body_settings = BodySettings.parse(body_folder.json(name), body_folder.describe(name))
        values = folder.json(MODEL_CONFIG)
        self.settings = ModelSettings.parse(values, folder.describe(MODEL_CONFIG))
        self.modes, self.include_prompt = [default_mode], True
        self.layers: list[Any] = []
        # For saving, as JSON, so that nothing looks for layers in it.
        self._written = json.dumps(values)
        self._parts: list[tuple[str, str, int | None]] = []
        self._body_width = self.width = width
        modules = listed_modules(folder)[1:]
        if folder.find(MODULES) and [kind for kind, _ in modules[:1]] != ["Pooling"]:
            raise unsupported(folder.describe(MODULES), "the modules", [x for x, _ in modules])
        # Normalize seldom has a file, and asking the hub for it would delay every start.
        if not all(own.find("config.json") for kind, own in modules if kind != "Normalize"):
            folder.fetch(*(f"{own.within}/config.json" for _, own in modules))
        for at, (kind, own) in enumerate(modules):
            values = own.json("config.json", is_required=kind in ("Pooling", "Dense"))
            if at == 0:
                pooling = _Pooling.parse(values, own.describe("config.json"))
                self.modes, self.include_prompt = _modes(values, pooling), pooling.include_prompt
                self.width *= len(self.modes)
            else:
                self._add(kind, own, values, folder.describe(MODULES))
        self.width = min(self.width, self.settings.truncate_dim or self.width)

    def _add(self, kind: str, folder: Folder, values: dict[str, Any], listed_in: str) -> None:
        source, place = folder.describe("config.json"), len(self.layers)
        _Plain.parse(values, source)
        if kind == "Dense":
            dense = _Dense.parse(values, source)
            activation = dense.choose("activation_function", _ACTIVATIONS)
            linear = Weights(folder).linear(
                "linear", self.width, dense.out_features, bias=dense.bias
            )
            self.layers += [linear, activation] if activation else [linear]
            self.width = dense.out_features
        elif kind == "LayerNorm":
            self.layers.append(Weights(folder).layer_norm("norm", self.width, 1e-5))
        elif kind == "Dropout":
            self.layers.append(nn.Dropout(values.get("dropout", 0.2)))
        elif kind == "Normalize":
            self.layers.append(ops.normalize)
        else:
            known = ("Pooling", "Dense", "LayerNorm", "Dropout", "Normalize")
            raise unsupported(listed_in, "a module's type", kind, known)
        has_weights = kind in ("Dense", "LayerNorm")
        self._parts.append((kind, json.dumps(values), place if has_weights else None))

    def prompt(self, name: str | None) -> str:
        """The model's prompt of that name; for None its default prompt, or nothing."""
        prompts, name = self.settings.prompts, name or self.settings.default_prompt_name
        if name is not None and not isinstance(prompts.get(name), str):
            raise CheckpointError(
                f"The model has no prompt named {name!r}; it has {sorted(prompts) or 'none'}.",
                fix="give the text that goes before each item as prompt=.",
            )
        return "" if name is None else prompts[name]

    def forward(self, states: Tensor, prompt_tokens: Any = None) -> Tensor:
        """`prompt_tokens` is the number of first rows that the pooling leaves out."""
        ranks = ops.sequence_positions(states).astype(states.dtype)[:, None] + 1
        if prompt_tokens is not None:
            starts = ops.full(states.lod.count(), 0, "int64") + prompt_tokens
            states, ranks = (ops.sequence_slice(x, starts, clip=True) for x in (states, ranks))
        pooled = [
            ops.sequence_pool(states * ranks, "sum")
            / ops.maximum(ops.sequence_pool(ranks, "sum"), 1)
            if mode == "weightedmean"
            else ops.sequence_pool(states, _POOLINGS[mode][1])
            for mode in self.modes
        ]
        x = pooled[0] if len(pooled) == 1 else ops.concat(pooled, 1)
        for layer in self.layers:
            x = layer(x)
        return x if self.settings.truncate_dim is None else x[:, : self.width]

    def files(self, max_length: int | None) -> dict[str, str | dict[str, np.ndarray]]:
        """The text or the arrays of each file that sentence-transformers needs, by name."""
        # Every version reads the flags, but they cannot give another order of the modes.
        pooling: dict[str, Any] = {flag: x in self.modes for x, (flag, _) in _POOLINGS.items()}
        if self.modes != [mode for mode in _POOLINGS if mode in self.modes]:
            pooling = {"pooling_mode": self.modes}
        pooling |= {
            "word_embedding_dimension": self._body_width,
            "include_prompt": self.include_prompt,
        }
        body = {"max_seq_length": max_length, "do_lower_case": self.body_settings.do_lower_case}
        found: dict[str, Any] = {BODY_CONFIGS[0]: json.dumps(body), MODEL_CONFIG: self._written}
        entries = [("Transformer", "")]
        for kind, config, place in [("Pooling", json.dumps(pooling), None), *self._parts]:
            entries.append((kind, path := f"{len(entries)}_{kind}"))
            found[f"{path}/config.json"] = config
            if place is not None:
                found[f"{path}/{WEIGHTS}"] = stored_arrays(self.layers[place])
        modules = [
            {"idx": at, "name": str(at), "path": path, "type": f"{_PACKAGE}.models.{kind}"}
            for at, (kind, path) in enumerate(entries)
        ]
        return {**found, MODULES: json.dumps(modules, indent=2)}
