"""`paddle.batch`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from lodflow.fluid._readers.epochs import Reader, as_reader, opened, with_user_frames
from lodflow_core.base import whole_number
from lodflow_core.errors import api

__all__ = ["batch"]


def as_count(op_name: str, name: str, value: Any, least: int = 0) -> int:
    """Check a count. A whole float is accepted, since Python 2 code divides sizes with `/`."""
    is_whole = isinstance(value, float) and value.is_integer()
    return whole_number(op_name, name, int(value) if is_whole else value, least)


@api
def batch(reader: Any, batch_size: int, drop_last: bool = False) -> Reader:
    """A reader of lists of `batch_size` samples. The last may be shorter, unless it is dropped."""
    source = as_reader("batch", reader)
    # Fluid rounds a size such as 64 / 3 down.
    is_fraction = isinstance(batch_size, float) and 1 <= batch_size < 2**53
    size = as_count("batch", "batch_size", int(batch_size) if is_fraction else batch_size, 1)

    def batches() -> Iterator[list[Any]]:
        items = opened(source)
        while len(group := list(islice(items, size))) == size:
            yield group
        if group and not drop_last:
            yield group

    return lambda: with_user_frames(batches())
