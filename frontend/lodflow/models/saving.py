"""Writing a model's folder."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lodflow.models import sentence_head
from lodflow.models.weights import INDEX, WEIGHTS
from lodflow_core import files

# What a reader would mix into the new model, if an earlier one had left it.
_MODEL_FILES = {
    *sentence_head.FILES,
    *(WEIGHTS, INDEX, "config.json", "generation_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
}
_SHARD = re.compile(r"model-[0-9]+-of-[0-9]+\.safetensors")


def model_files(folder: Path) -> list[Path]:
    """The files of the model that is in `folder`, if any."""
    with files.system_errors(folder, "read"):
        found = sorted(folder.iterdir()) if folder.exists() else []
    return [path for path in found if path.name in _MODEL_FILES or _SHARD.fullmatch(path.name)]


def write(
    folder: Path, contents: Mapping[str, str | Mapping[str, np.ndarray]], overwrite: bool
) -> None:
    """Write each text, or set of arrays, to the file of its name. All appear, or none."""
    import safetensors.numpy

    targets = [folder / name for name in contents]
    with files.system_errors(folder, "written"):
        for target in targets:
            target.parent.mkdir(parents=True, exist_ok=True)
        with files.Outputs(targets, overwrite, model_files(folder), folder) as outputs:
            for target, content in zip(targets, contents.values(), strict=True):
                outputs.draft(target).write_bytes(
                    content.encode()
                    if isinstance(content, str)
                    else safetensors.numpy.save(dict(content), {"format": "pt"})
                )
