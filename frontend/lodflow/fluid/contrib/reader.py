"""Sharing a reader's batches among the processes of one training job."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lodflow.fluid.loading.passes import Reader, as_reader, opened, with_user_frames
from lodflow_core.errors import ArgumentError, api

__all__ = ["distributed_batch_reader"]


@api
def distributed_batch_reader(batch_reader: Any) -> Reader:
    """Of every PADDLE_TRAINERS_NUM batches, the one at PADDLE_TRAINER_ID.

    The last batches are dropped if they are too few for all trainers.
    """
    source = as_reader("distributed_batch_reader", batch_reader)
    texts = os.environ.get("PADDLE_TRAINERS_NUM", "1"), os.environ.get("PADDLE_TRAINER_ID", "0")
    count, own = (int(text) if text.strip().isdecimal() else -1 for text in texts)
    if not 0 <= own < count:
        raise ArgumentError(
            f"PADDLE_TRAINERS_NUM is {texts[0]!r} and PADDLE_TRAINER_ID is {texts[1]!r}.",
            fix="set them to whole numbers, with the id from 0 to one below the number.",
        )

    def shared() -> Iterator[Any]:
        batches = opened(source)
        while len(group := list(islice(batches, count))) == count:
            yield group[own]

    return lambda: with_user_frames(shared())
