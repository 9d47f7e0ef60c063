"""Sharing a reader's batches among the processes of one training job."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from lodflow.fluid._readers.epochs import Reader, as_reader, opened, with_user_frames
from lodflow.fluid._trainers import trainers
from lodflow_core.errors import api

__all__ = ["distributed_batch_reader"]


@api
def distributed_batch_reader(batch_reader: Any) -> Reader:
    """Of as many batches as there are trainers, the one at this trainer's id.

    The last batches are dropped if they are too few for all trainers.
    """
    source = as_reader("distributed_batch_reader", batch_reader)
    count, own = trainers()

    def shared() -> Iterator[Any]:
        batches = opened(source)
        while len(group := list(islice(batches, count))) == count:
            yield group[own]

    return lambda: with_user_frames(shared())
