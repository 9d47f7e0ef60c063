"""Compiling one kernel with NVRTC, and keeping the result on disk.

CuPy's own compiler is not used, since it makes kernels flush denormal numbers to zero.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cupy

from lodflow_core.backend import BackendError, cache_folder

nvrtc = cupy.cuda.nvrtc
_OPTIONS = ("--std=c++17", "--diag-suppress=177,186")  # unused functions; `unsigned < 0`
_DIGEST_BYTES = 32


def compile_kernels(
    source: str, names: Sequence[str], architecture: int, *options: str
) -> tuple[bytes, list[str], str]:
    """Compile the instantiations `names`. Returns the binary, their symbols and the log."""
    # For a GPU that is newer than this NVRTC, emit PTX and let the driver compile it.
    known = [each for each in nvrtc.getSupportedArchs() if each <= architecture]
    if not known:
        raise BackendError(
            f"This release of NVRTC cannot compile for the GPU, which is sm_{architecture}.",
            fix="install lodflow's extra cuda12 in place of cuda13.",
        )
    is_exact = architecture in known
    target = f"-arch={'sm' if is_exact else 'compute'}_{max(known)}"
    program = nvrtc.createProgram(source, "lodflow.cu", [], [])
    try:
        for name in names:
            nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, [target, *_OPTIONS, *options])
        except nvrtc.NVRTCError:
            raise BackendError(
                f"NVRTC cannot compile {names[0]} for sm_{architecture}.",
                *nvrtc.getProgramLog(program).strip().splitlines()[:6],
                fix="reinstall lodflow with its extra cuda13 or cuda12, or report this.",
            ) from None
        image = nvrtc.getCUBIN(program) if is_exact else nvrtc.getPTX(program)
        symbols = [nvrtc.getLoweredName(program, name) for name in names]
        return image, symbols, nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)


def _read(path: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    return None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        os.replace(draft, path)


def cached_kernel(source: str, name: str, architecture: int) -> tuple[bytes, str, bool]:
    """The image and the symbol of one instantiation, and whether the cache had them."""
    key = repr((source, name, architecture, _OPTIONS, nvrtc.getVersion()))
    folder = cache_folder("cuda")
    path = folder and folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.v1"
    stored = _read(path) if path else None
    if stored is not None:
        symbol, _, image = stored.partition(b"\n")
        return image, symbol.decode(), True
    image, (lowered,), _ = compile_kernels(source, [name], architecture)
    if path:
        _write(path, lowered.encode() + b"\n" + image)
    return image, lowered, False
