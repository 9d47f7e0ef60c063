"""What the reader and the writer of MindRecord files share: limits, and packed integers."""

from __future__ import annotations

import numpy as np

from lodflow_core.lod import Index, offsets_of
from lodflow_datasets.columns import spans
from lodflow_datasets.values import Array

VERSION = "3.0"
MIN_HEADER_BYTES, MAX_HEADER_BYTES = 2**14, 2**27
MIN_PAGE_BYTES, MAX_PAGE_BYTES = 2**15, 2**28
NUMBER_TYPES = ("int32", "int64", "float32", "float64")
# Our additions to the header. MindSpore passes over them.
EXTRAS_KEY, SEAL_KEY = "lodflow", "lodflow_crc32"

_CODE_SHIFTS = np.array([6, 4, 2, 0], np.uint8)
_WIDTH_LIMITS = np.array([2**7, 2**15, 2**31])


def stored_type(element: str) -> str:
    """The narrowest MindRecord type that holds an element type."""
    if element in ("str", "bytes"):
        return "string" if element == "str" else "bytes"
    if element.startswith("float"):
        return "float64" if element == "float64" else "float32"
    return "int64" if element in ("int64", "uint32", "uint64") else "int32"


def pack_integers(array: Array) -> bytes:
    """A count, a 2-bit code for each value's width, then each value in that width."""
    values = array.astype("<i8").ravel()
    codes = np.zeros(-(-len(values) // 4) * 4, np.uint8)
    codes[: len(values)] = np.searchsorted(_WIDTH_LIMITS, values ^ (values >> 63), side="right")
    code_bytes = (codes.reshape(-1, 4) << _CODE_SHIFTS).sum(axis=1, dtype=np.uint8)
    is_kept = np.arange(8) < (1 << codes[: len(values), None])
    kept = values.view(np.uint8).reshape(-1, 8)[is_kept]
    return len(values).to_bytes(4, "big") + code_bytes.tobytes() + kept.tobytes()


def unpack_integers(file: Array, starts: Index, sizes: Index, counts: Index) -> Index | None:
    """Decode many payloads of a file's bytes at once. None if a size does not add up.

    Each count must already be known to leave room for its codes.
    """
    code_sizes, offsets = (counts + 3) // 4, offsets_of(counts)
    slots = spans((starts + 4) * 4, counts, offsets)
    widths = 1 << (file[slots >> 2] >> _CODE_SHIFTS[slots & 3] & 3).astype(np.int64)
    ends = offsets_of(widths)
    value_sizes = np.diff(ends[offsets])
    if (4 + code_sizes + value_sizes != sizes).any():
        return None
    places = np.repeat(starts + 4 + code_sizes - ends[offsets[:-1]], counts) + ends[1:]
    # Read the 8 bytes that end with each value; shifting the others out extends its sign.
    words = np.ndarray((len(file) - 7,), "<i8", file, strides=(1,))
    return words[places - 8] >> (64 - 8 * widths)
