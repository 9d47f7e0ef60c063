"""A model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import importlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from lodflow_core import files
from lodflow_core.base import shorten
from lodflow_core.errors import (
    ArgumentError,
    CheckpointError,
    FileAccessError,
    MissingFileError,
    MissingModuleError,
)

MAX_SETTINGS_BYTES = 16 << 20

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def optional_package(name: str) -> Any:
    """Import a package of the extra `models`."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise MissingModuleError(
            f"Pretrained models need the package {name.partition('.')[0]}, which is missing.",
            fix='install lodflow with its models extra: pip install ".[models]" in its checkout.',
        ) from None


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    hub = optional_package("huggingface_hub")
    # Left to itself, the client would set up a connection before it finds that it is offline.
    is_offline = optional_package("huggingface_hub.constants").HF_HUB_OFFLINE
    options = {"allow_patterns": list(patterns), "local_files_only": is_offline}
    try:
        return Path(hub.snapshot_download(name, revision=revision, **options))
    except Exception as error:  # the hub's client raises the errors of several HTTP libraries
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            at = f" at the revision {revision!r}" if revision else ""
            raise MissingFileError(
                f"{name} is no folder here, and the hub has no such model{at} that you may read "
                f"(status {status}).",
                fix="check the name; for a gated or private model, run `hf auth login` first.",
            ) from None
        reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0][:200]}"
        raise FileAccessError(
            f"{name} is no folder here, is not wholly in the cache, and cannot be downloaded.",
            "HF_HUB_OFFLINE is set." if is_offline else reason,
            fix="connect to the network and unset HF_HUB_OFFLINE, or give the path of a copy.",
        ) from None


@dataclass(frozen=True)
class Folder:
    """The files of a model. Those on the hub are downloaded as they are asked for."""

    name: str  # as the user gave it
    root: Path
    is_on_hub: bool
    within: str = ""

    @classmethod
    def open(cls, name: str | os.PathLike[str], revision: str | None = None) -> Folder:
        """The folder `name` if there is one, or else the hub's model of that name."""
        path = files.as_path("The model's name", name)
        if os.path.isdir(local := os.path.expanduser(path)):
            if revision is not None:
                raise ArgumentError(
                    f"{name} is a folder, so it has no revisions.", fix="leave revision out."
                )
            return cls(str(name), files.settled(Path(local)), is_on_hub=False)
        if os.path.exists(local):
            raise FileAccessError(
                f"{name} is a file, not a model's folder.",
                fix="give the folder that holds config.json and the weights.",
            )
        if not (isinstance(name, str) and _HUB_NAME.fullmatch(name)):
            raise MissingFileError(
                f"The folder {name} does not exist.",
                fix="check the path, or give a hub name such as 'google-bert/bert-base-uncased'.",
            )
        return cls(name, _download(name, revision, _SMALL_FILES), is_on_hub=True)

    def _relative(self, name: object) -> str:
        # Windows' rules catch both kinds of separator, and drives.
        path = PureWindowsPath(name) if isinstance(name, str) and "\0" not in name else None
        if path is None or path.anchor or ".." in path.parts:
            raise CheckpointError(
                f"{self.name} refers to {shorten(name)}, which is not a file inside its folder.",
                fix="download the model again.",
            )
        return PureWindowsPath(self.within, path).as_posix()

    def subfolder(self, name: object) -> Folder:
        """The folder `name` inside this one."""
        return replace(self, within=self._relative(name)) if name else self

    def describe(self, name: str) -> str:
        """A file's name for messages."""
        return f"{self.name.rstrip('/')}/{self._relative(name)}"

    def fetch(self, *names: str) -> None:
        """Download those of these files that exist. The small ones at the top are here already."""
        wanted = [self._relative(name) for name in names if self.find(name) is None]
        if self.is_on_hub and wanted:
            # The pattern that always matches keeps the client from logging that none did.
            _download(self.name, self.root.name, [*wanted, "config.json"])

    def fetch_small_files(self) -> None:
        """Download the settings and the tokenizer of a subfolder."""
        if self.within:
            self.fetch(*_SMALL_FILES)

    def find(self, name: str) -> Path | None:
        """The file's path, if it is here."""
        path = self.root / self._relative(name)
        return path if os.path.isfile(path) else None

    def require(self, name: str) -> Path:
        """The path of a file that must be here."""
        if (path := self.find(name)) is None:
            raise MissingFileError(
                f"{self.describe(name)} does not exist.",
                fix="give the whole folder that transformers' save_pretrained writes, or download "
                "the model again.",
            )
        return path

    def damaged(self, name: str, reason: object) -> CheckpointError:
        """The error for a file that cannot be used."""
        return CheckpointError(
            f"{self.describe(name)} is damaged: {str(reason)[:160].rstrip('.')}.",
            fix="download the model again; in a clone, run `git lfs pull`.",
        )

    def text(self, name: str) -> str:
        """The text of a small file."""
        path = self.require(name)
        with files.system_errors(path, "read"):
            if path.stat().st_size > MAX_SETTINGS_BYTES:
                raise self.damaged(name, f"it is over the limit of {MAX_SETTINGS_BYTES >> 20} MiB")
            try:
                return path.read_text("utf-8-sig")
            except UnicodeDecodeError as error:
                raise self.damaged(name, error) from None

    def json(self, name: str, kind: type = dict, *, is_required: bool = False) -> Any:
        """The object or list in a JSON file; an empty one if an optional file is missing."""
        if not is_required and self.find(name) is None:
            return kind()
        text = self.text(name)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(name, error) from None
        if not isinstance(content, kind):
            raise self.damaged(name, f"it holds no JSON {'list' if kind is list else 'object'}")
        return content
