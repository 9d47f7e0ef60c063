"""Paddle's cache of downloaded files."""

from __future__ import annotations

import hashlib
import http.client
import os
import sys
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lodflow_core.errors import DataError, MissingFileError, api
from lodflow_core.files import Outputs, system_errors

__all__ = ["DATA_HOME", "download", "md5file"]

DATA_HOME = os.path.expanduser(os.path.join("~", ".cache", "paddle", "dataset"))
Reader = Callable[[], Iterator[Any]]

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 20


def _md5() -> Any:
    return hashlib.md5(usedforsecurity=False)


@api
def md5file(fname: str) -> str:
    """A file's MD5 checksum, in hexadecimal."""
    with system_errors(fname, "read"), open(fname, "rb") as file:
        return hashlib.file_digest(file, _md5).hexdigest()


def _chunks(url: str, found: str, fix: str) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            print(f"Downloading {url}", file=sys.stderr)
            while chunk := response.read(_CHUNK_BYTES):
                yield chunk
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = f"The download failed: {error}."
        raise MissingFileError(found, reason, fix=fix) from None


@api
def download(url: str, module_name: str, md5sum: str, save_name: str | None = None) -> str:
    """The path of a file in `DATA_HOME/module_name`, downloaded unless it has that checksum."""
    path = os.path.join(DATA_HOME, module_name, save_name or url.rpartition("/")[2])
    cached = md5file(path) if os.path.isfile(path) else None
    if cached is not None and cached == md5sum:
        return path
    name = os.path.basename(path)
    found = f"{path} has the MD5 {cached}, not {md5sum}." if cached else f"{name} is not cached."
    fix = f"get {url} (MD5 {md5sum}) some other way, and save it as {path}."
    checksum = _md5()
    target = Path(path)
    with system_errors(path, "written"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with Outputs([target], overwrite=True) as outputs, outputs.draft(target).open("wb") as file:
            for chunk in _chunks(url, found, fix):
                checksum.update(chunk)
                file.write(chunk)
            if checksum.hexdigest() != md5sum:
                cause = f"What {url} sent has the MD5 {checksum.hexdigest()}, not {md5sum}."
                raise DataError(cause, fix=fix)
    return path
