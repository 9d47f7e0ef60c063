"""Our safetensors files: named arrays, one text, a format version and a checksum of them all."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lodflow_core import dtypes
from lodflow_core.errors import CheckpointError

_READABLE_TYPES = frozenset(
    {"BOOL", "BF16", "F16", "F32", "F64", "C64"}
    | {f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)}
)


def _checksum(arrays: Mapping[str, np.ndarray], text: str) -> str:
    total = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}:{array.dtype.name}{list(array.shape)}".encode(), total)
        total = zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes(), total)
    return f"{total:08x}"


def write_arrays(
    target: Path,
    arrays: Mapping[str, np.ndarray],
    about: dict[str, str] | None,
    overwrite: bool = True,
) -> None:
    """Write a safetensors file, which takes its name only once it is whole."""
    import safetensors.numpy

    from lodflow_core import files

    # safetensors writes an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    with files.Outputs([target], overwrite) as outputs, files.system_errors(target, "written"):
        outputs.draft(target).write_bytes(safetensors.numpy.save(dense, about))


@dataclass(frozen=True)
class TensorFormat:
    """One kind of file. `text_key` names its text in the metadata."""

    noun: str
    version: int
    text_key: str
    fix_if_damaged: str
    fix_if_foreign: str

    @property
    def name(self) -> str:
        """The format's name in a file's metadata."""
        return f"lodflow.{self.noun}"

    def write(self, target: Path, arrays: Mapping[str, np.ndarray], text: str) -> None:
        """Write the arrays and the text, with the version and a checksum, atomically."""
        about = {"format": self.name, "version": str(self.version), self.text_key: text}
        write_arrays(target, arrays, {**about, "crc32": _checksum(arrays, text)})

    def damaged(self, path: Path, reason: object) -> CheckpointError:
        """The error for a file that cannot be read as this format."""
        return CheckpointError(
            f"{path} is truncated, damaged or not a {self.noun}: {str(reason)[:120].rstrip('.')}.",
            fix=self.fix_if_damaged,
        )

    def read(self, path: Path) -> tuple[dict[str, np.ndarray], str]:
        """The arrays and the text of a file, after checking its format, version and checksum."""
        arrays, about = read_arrays(path, self, must_be_own=True)
        text = about.get(self.text_key)
        if text is None or about.get("crc32") != _checksum(arrays, text):
            raise self.damaged(path, "its checksum does not match")
        return arrays, text

    def require_own(self, path: Path, about: Mapping[str, str]) -> None:
        """Require the metadata `about` to name this format and version."""
        if about.get("format") != self.name:
            raise CheckpointError(
                f"{path} is a safetensors file, but not a lodflow {self.noun}.",
                fix="open it with lodflow.io.load_program."
                if about.get("format") == PROGRAM.name
                else self.fix_if_foreign,
            )
        if about.get("version") != str(self.version):
            raise CheckpointError(
                f"{path} has the format version {about.get('version', '')[:20]!r}, but this "
                f"lodflow reads version {self.version}.",
                fix="upgrade lodflow.",
            )


def _require_known_types(path: Path, types: Mapping[str, str]) -> None:
    for name, dtype in types.items():
        if dtype not in _READABLE_TYPES:
            raise CheckpointError(
                f"In {path}, {name[:80]!r} has the type {dtype}, which lodflow cannot read.",
                fix="cast the weights to float32, float16 or bfloat16 in the program that wrote "
                "them, and save them again.",
            )


def read_arrays(
    path: Path, kind: TensorFormat, must_be_own: bool = False
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of a safetensors file. `kind` words the errors."""
    from safetensors import SafetensorError, safe_open

    from lodflow_core import files

    try:
        with files.system_errors(path, "read"), safe_open(path, framework="np") as file:
            about = file.metadata() or {}
            if must_be_own:
                kind.require_own(path, about)
            types = {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
            _require_known_types(path, types)
            if "BF16" in types.values():
                dtypes.bfloat16()  # safetensors asks NumPy for it by name
            return {name: file.get_tensor(name) for name in types}, about
    except CheckpointError:
        raise
    except (SafetensorError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise kind.damaged(path, error) from None


CHECKPOINT = TensorFormat(
    "checkpoint",
    1,
    "extra",
    "copy it again, or resume from an earlier checkpoint.",
    "load bare weights with model.load_state_dict(safetensors.numpy.load_file(path)); if they are "
    "bfloat16, import ml_dtypes first.",
)
PROGRAM = TensorFormat(
    "program",
    1,
    "program",
    "copy it again, or save it again with save_program.",
    "it holds weights only: build the model, then use load_checkpoint or load_state_dict.",
)
