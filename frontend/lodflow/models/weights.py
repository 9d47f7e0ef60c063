"""Layers made straight from a checkpoint's weights, and the way back to its names."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from lodflow import nn
from lodflow.models.folder import Folder
from lodflow.nn.quantization import QuantizedWeight, quantize
from lodflow_core import dtypes, files
from lodflow_core.base import nearest
from lodflow_core.errors import ArgumentError, CheckpointError, MissingFileError, UnsupportedError
from lodflow_core.primitives import random_state

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NEW_WEIGHT_STD = 0.02

_FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pdparams")
_READ_AT_ONCE = 1 << 20  # elements
_Layer = TypeVar("_Layer", bound=nn.Module)


@dataclass(frozen=True)
class Stored:
    """Where a layer's weights lie in a checkpoint. Several parts are joined along the outputs."""

    parts: Mapping[str, int]  # the name and the outputs of each
    is_transposed: bool = False
    is_in_body: bool = True


def _file_names(folder: Folder) -> list[str]:
    if folder.find(WEIGHTS) is None and folder.find(INDEX):
        places = folder.json(INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(x, str) for x in places.values()):
            raise folder.damaged(INDEX, "it has no weight_map")
        return sorted(set(places.values()))
    folder.fetch(WEIGHTS)
    if folder.find(WEIGHTS):
        return [WEIGHTS]
    here = folder.root / folder.within
    pickles = [x for x in sorted(os.listdir(here)) if x.endswith(_PICKLE_SUFFIXES)]
    if pickles or folder.is_on_hub:
        raise UnsupportedError(
            f"{folder.describe(WEIGHTS)} does not exist. lodflow does not open pickled weights "
            f"such as {pickles[0] if pickles else 'pytorch_model.bin'}, since they can run code.",
            fix="load the model once with transformers, and write it with save_pretrained(FOLDER).",
        )
    raise MissingFileError(
        f"{folder.describe(WEIGHTS)} does not exist.", fix="download the model's weights too."
    )


def _open(path: Path) -> Any:
    from safetensors import safe_open

    with files.system_errors(path, "read"):
        return safe_open(path, framework="np")


def _read(path: Path, key: str, out: np.ndarray) -> np.ndarray:
    """The file is opened for each piece, or all of its mapped pages would count as memory."""
    rows = _READ_AT_ONCE * len(out) // max(out.size, 1) + 1
    for top in range(0, len(out), rows):
        with _open(path) as opened:
            out[top : top + rows] = opened.get_slice(key)[top : min(top + rows, len(out))]
    return out


class Weights:
    """Makes layers from a folder's safetensors files, checking each name and shape.

    `weights / "encoder"` is a view in which names start with `encoder.`. Any of `prefixes`, under
    which a checkpoint with a head keeps its body, is dropped from the files' names.
    """

    def __init__(self, folder: Folder, prefixes: tuple[str, ...] = (), precision: str = "float32"):
        from safetensors import SafetensorError

        self._folder, self._precision = folder, precision
        self._scope, self._is_in_body, self._is_new = "", True, False
        self._places: dict[str, tuple[str, str]] = {}  # by name: the file, and the name in it
        names = _file_names(folder)
        folder.fetch(*names)
        for file in names:
            try:
                keys = _open(folder.require(file)).keys()
            except SafetensorError as error:
                raise folder.damaged(file, error) from None
            for key in keys:
                first, _, rest = key.partition(".")
                name = re.sub(r"\.gamma$", ".weight", rest if first in prefixes else key)
                self._places[re.sub(r"\.beta$", ".bias", name)] = file, key

    def __truediv__(self, name: str | int) -> Weights:
        inner = copy.copy(self)
        inner._scope = f"{self._scope}{name}."
        return inner

    def for_head(self, *, is_new: bool = False) -> Weights:
        """A view for layers outside the body. New ones are drawn at random, and not read."""
        head = copy.copy(self)
        head._is_in_body, head._is_new = False, is_new
        return head

    def or_new(self, name: str) -> Weights:
        """A view in which a new head reads the layer `name` after all, if the files have it."""
        view = copy.copy(self)
        view._is_new = self._is_new and not self.has(name)
        return view

    def in_body(self) -> Weights:
        """A view for a layer that only a head uses, but that checkpoints keep in the body."""
        view = copy.copy(self)
        view._is_in_body = True
        return view

    def has(self, name: str) -> bool:
        """Whether the files have the weight of the layer `name`."""
        return f"{self._scope}{name}.weight" in self._places

    def alias(self, name: str, *others: str) -> None:
        """Let a shared weight be found under any of its names, since files keep only one."""
        for other in others:
            if self.has(other):
                place = self._places[f"{self._scope}{other}.weight"]
                self._places.setdefault(f"{self._scope}{name}.weight", place)

    def _place(self, name: str, *shape: int) -> tuple[Path, str]:
        """The file and the key of the floats of that name, which must have that shape."""
        name, folder = self._scope + name, self._folder
        if name not in self._places:
            raise CheckpointError(
                f"The weights of {folder.name} lack {name!r}, which its config.json calls for.",
                nearest(name, list(self._places)[:2000]) if name.count(".") < 3 else "",
                fix="put the config.json and the weights of one model in the folder.",
            )
        file, key = self._places[name]
        with _open(folder.require(file)) as opened:
            part = opened.get_slice(key)
            if part.get_dtype() not in _FLOAT_TYPES:
                raise UnsupportedError(
                    f"In {folder.describe(file)}, {key!r} has the type {part.get_dtype()}.",
                    fix="use the model's float32, float16 or bfloat16 weights, with "
                    "precision='int8' if they should be narrow.",
                )
            if tuple(part.get_shape()) != shape:
                raise CheckpointError(
                    f"In {folder.describe(file)}, {key!r} has the shape {part.get_shape()}, but "
                    f"config.json calls for {list(shape)}.",
                    fix="put the config.json and the weights of one model in the folder.",
                )
            if part.get_dtype() == "BF16":
                dtypes.bfloat16()  # it teaches NumPy the name, and is slow to load
        return folder.require(file), key

    def array(self, name: str, *shape: int) -> np.ndarray:
        """The float32 array of that name, which must have that shape."""
        return _read(*self._place(name, *shape), np.empty(shape, np.float32))

    def _marked(self, layer: _Layer, parts: Mapping[str, int], is_transposed: bool) -> _Layer:
        parts = {self._scope + name: size for name, size in parts.items()}
        layer.stored = Stored(parts, is_transposed, self._is_in_body)
        return layer

    def linear(
        self, name: str, inputs: int, outputs: int, *, bias: bool = True, is_transposed: bool = True
    ) -> nn.Linear:
        """The layer `name`, whose weight is stored as [outputs, inputs] if `is_transposed`."""
        return self.joined({name: outputs}, inputs, bias=bias, is_transposed=is_transposed)

    def joined(
        self, parts: Mapping[str, int], inputs: int, *, bias: bool, is_transposed: bool = True
    ) -> nn.Linear:
        """One linear layer that gives the outputs of several, side by side."""
        if self._is_new:
            shape = inputs, sum(parts.values())
            weight = random_state.host_generator().normal(0, NEW_WEIGHT_STD, shape)
            weights, biases = [weight.astype(np.float32)], [np.zeros(shape[1], np.float32)]
        else:
            weights = [
                self.array(f"{name}.weight", size, inputs).T
                if is_transposed
                else self.array(f"{name}.weight", inputs, size)
                for name, size in parts.items()
            ]
            biases = [self.array(f"{name}.bias", size) for name, size in parts.items() if bias]
        matrix: Any = np.concatenate(weights, 1) if len(weights) > 1 else weights[0]
        layer = nn.Linear.from_weights(
            QuantizedWeight(matrix, is_table=False) if self._precision == "int8" else matrix,
            np.concatenate(biases) if bias else None,
        )
        return self._marked(layer, parts, is_transposed)

    def embedding(self, name: str, rows: int, width: int, *, is_small: bool = False) -> Any:
        """The table `name`. A small one stays in float32 at any precision."""
        place = self._place(f"{name}.weight", rows, width)
        # A table may be most of a model, so it is read straight into its parameter.
        layer = nn.Embedding.from_weights(np.broadcast_to(np.float32(0), (rows, width)))
        _read(*place, layer.weight.storage)
        if self._precision == "int8" and not is_small:
            quantize(layer)
        return self._marked(layer, {name: width}, False)

    def layer_norm(self, name: str, width: int, epsilon: float, *, bias: bool = True) -> Any:
        """The layer norm `name`."""
        return self._filled(nn.LayerNorm(width, epsilon=epsilon, bias=bias), name, width)

    def rms_norm(self, name: str, width: int, epsilon: float) -> Any:
        """The RMS norm `name`."""
        return self._filled(nn.RMSNorm(width, epsilon=epsilon), name, width)

    def _filled(self, layer: _Layer, name: str, width: int) -> _Layer:
        for key, parameter in () if self._is_new else layer.named_parameters():
            parameter.assign(self.array(f"{name}.{key}", width))
        return self._marked(layer, {name: width}, False)


def stored_arrays(
    module: nn.Module, prefix: str = "", leave_out: nn.Module | None = None
) -> dict[str, np.ndarray]:
    """The weights of `module` as a checkpoint holds them. `prefix` goes before the body's names."""
    arrays, unsaved = {}, {x: name for name, x in module.named_variables().items()}
    for other in () if leave_out is None else leave_out.named_variables().values():
        del unsaved[other]
    for layer in module.modules():
        stored: Any = getattr(layer, "stored", None)
        for key in ("weight", "bias") if stored else ():
            variable: Any = getattr(layer, key, None)
            if unsaved.pop(variable, None) is None:
                continue
            ends = np.cumsum(list(stored.parts.values()))[:-1]
            pieces = np.split(variable.numpy(), ends, -1)
            for name, piece in zip(stored.parts, pieces, strict=True):
                name = f"{prefix if stored.is_in_body else ''}{name}.{key}"
                arrays[name] = np.ascontiguousarray(piece.T if stored.is_transposed else piece)
    for name in unsaved.values():
        raise ArgumentError(
            f"save: {name} is no part of the model as it was loaded, so transformers has no "
            "place for it.",
            fix="save a quantised or changed model with lodflow.io.save_checkpoint.",
        )
    return arrays
