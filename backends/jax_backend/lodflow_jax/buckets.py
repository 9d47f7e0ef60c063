"""Choosing the padded sizes for which a region is compiled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lodflow_core.errors import SizeError

PaddedSizes = tuple[int, ...]

SMALLEST = 8
MAX_SIZE = 3 << 29  # the largest bucket whose places fit the int32 tables
_MAX_WASTE = 2  # code is reused until a size would be padded to more than this multiple
ALWAYS_ACCEPTED = 24  # below this, padding costs less than compiling


def bucket(size: int) -> int:
    """The least of 8, 12, 16, 24, 32, 48, ... that holds `size`."""
    if size > MAX_SIZE:
        raise SizeError(
            f"An axis has {size} entries, but the backend 'jax' takes at most {MAX_SIZE}.",
            fix="use smaller batches, or the backend 'numpy'.",
        )
    power = 1 << (max(size, SMALLEST) - 1).bit_length()
    return power * 3 // 4 if SMALLEST < power * 3 // 4 >= size else power


def is_wasteful(padded_size: int, size: int) -> bool:
    return padded_size > max(_MAX_WASTE * size, ALWAYS_ACCEPTED)


def best_fit(compiled: Iterable[PaddedSizes], sizes: Sequence[int]) -> PaddedSizes | None:
    """The smallest compiled variant that holds `sizes` without too much padding."""
    fitting = (
        padded_sizes
        for padded_sizes in compiled
        if all(
            size <= padded_size and not is_wasteful(padded_size, size)
            for padded_size, size in zip(padded_sizes, sizes, strict=True)
        )
    )
    return min(fitting, key=sum, default=None)


def next_padded_sizes(compiled: Iterable[PaddedSizes], sizes: Sequence[int]) -> PaddedSizes:
    """Padded sizes for `sizes`, grown to cover the variants compiled for similar batches.

    Otherwise each combination of several sizes' buckets would be compiled by itself.
    """
    wanted = tuple(map(bucket, sizes))
    for padded_sizes in compiled:
        if not any(map(is_wasteful, padded_sizes, sizes)):
            wanted = tuple(map(max, wanted, padded_sizes))
    return wanted
