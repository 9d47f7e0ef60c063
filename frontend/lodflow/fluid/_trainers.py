"""Fluid's trainers, which are the ranks of `lodflow.distributed`."""

from __future__ import annotations

import os

from lodflow_core.errors import ArgumentError


def trainers() -> tuple[int, int]:
    """Their number and this one's id: those of the MPI job, or else of Paddle's variables."""
    from lodflow import distributed

    if distributed.size() > 1:
        return distributed.size(), distributed.rank()
    texts = os.environ.get("PADDLE_TRAINERS_NUM", "1"), os.environ.get("PADDLE_TRAINER_ID", "0")
    count, own = (int(text) if text.strip().isdecimal() else -1 for text in texts)
    if not 0 <= own < count:
        raise ArgumentError(
            f"PADDLE_TRAINERS_NUM is {texts[0]!r} and PADDLE_TRAINER_ID is {texts[1]!r}.",
            fix="set them to whole numbers, with the id from 0 to one below the number.",
        )
    return count, own
