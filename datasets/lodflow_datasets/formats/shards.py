"""Which text and Parquet files were saved together.

Record and MindRecord files list their shards in their headers. Other formats get a hidden manifest
beside them. Without one, the names decide: `x.csv0`, `x.csv1`, but never `x0.csv` or `x0`.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lodflow_core.errors import ArgumentError, DataError, MissingFileError
from lodflow_core.files import as_path, existing_file, fingerprint, settled, system_errors
from lodflow_datasets.formats.record_reader import MAX_FILES

_VERSION = 1
_NUMBERED = re.compile(r"(?is)(.*\.(?:csv|tsv|tab|jsonl?|ndjson|parquet|pq)(?:\.gz)?)[0-9]+")


def shard_path(name: Path, number: int) -> Path:
    return name.with_name(f"{name.name}{number}")


def manifest_path(name: Path) -> Path:
    return name.with_name(f".{name.name}.shards")


def write_manifest(path: Path, shards: Sequence[Path]) -> None:
    content = {"version": _VERSION, "files": [*map(fingerprint, shards)]}
    path.write_text(json.dumps(content), "utf-8")


def _listed_set(name: Path) -> list[Path]:
    """The files in the manifest of `name`. It is out of date if none of them is as it was saved."""
    try:
        content = json.loads(manifest_path(name).read_bytes())
        version, prints = content["version"], list(content.get("files", ()))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
    if version != _VERSION:
        raise DataError(
            f"{manifest_path(name)} has version {version!r:.20}, and this lodflow reads version "
            f"{_VERSION}.",
            fix="upgrade lodflow, or give a list of the files to read.",
        )
    paths = [name] if len(prints) == 1 else [shard_path(name, n) for n in range(len(prints))]
    return paths if any(fingerprint(x) == y for x, y in zip(paths, prints, strict=True)) else []


def is_numbered(path: Path) -> bool:
    """Whether the name alone could make a shard of this file."""
    return _NUMBERED.fullmatch(path.name) is not None


def _possible_names(path: Path) -> Iterator[Path]:
    """`x12` may be shard 2 of `x1`, or shard 12 of `x`, or `x12` itself."""
    start = max(1, len(path.name.rstrip("0123456789")))
    for end in range(start, len(path.name) + 1) if start < len(path.name) else ():
        yield path.with_name(path.name[:end])


def saved_with(path: Path) -> list[Path]:
    """All the files of the set that `path` belongs to, in order. Some may be missing."""
    for name in _possible_names(path):
        if path in (paths := _listed_set(name)):
            return paths
    found = _NUMBERED.fullmatch(path.name)
    if found is None or len(_listed_set(name := path.with_name(found[1]))) > 1:
        return [path]
    if not os.path.isfile(shard_path(name, 0)):
        return [path]
    paths = [shard_path(name, number) for number in range(MAX_FILES)]
    while not os.path.isfile(paths[-1]):
        paths.pop()
    return paths if path in paths else [path]


def first_of_set(name: str | os.PathLike[str]) -> Path:
    """`save("x", num_files=2)` writes x0 and x1, which "x" then stands for."""
    path = settled(as_path("dataset_files", name))
    first = Path(f"{path}0")
    return first if not os.path.exists(path) and os.path.isfile(first) else path


def missing_shard(path: Path, opened: Path) -> MissingFileError:
    return MissingFileError(
        f"{path} does not exist, and {opened.name} was saved together with it.",
        fix="restore it, or give a list of the files to read.",
    )


def existing_files(name: str, value: Any) -> list[Path]:
    """Read a list of data files, or one name, which stands for all that were saved together."""
    if not isinstance(value, list | tuple):
        path = existing_file(name, first_of_set(as_path(name, value)))
        with system_errors(path, "read"):
            paths = saved_with(path)
        for each in paths:
            if not os.path.exists(each):
                raise missing_shard(each, path)
        return paths
    if not value:
        raise ArgumentError(f"{name} is an empty list.", fix="name at least one file.")
    paths = [as_path(name, item) for item in value]
    places = {folder: settled(folder) for folder in {path.parent for path in paths}}
    return [existing_file(name, places[path.parent] / path.name) for path in paths]
