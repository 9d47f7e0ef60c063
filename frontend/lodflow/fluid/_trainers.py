"""Fluid's trainers, which are the ranks of `lodflow.distributed`."""

from __future__ import annotations

import os

from lodflow_core.errors import ArgumentError, UnsupportedError, plural

FIRST_PORT = 6170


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


def endpoints(count: int) -> list[str]:
    """A name for each trainer. Scripts count and compare them, but nothing listens there."""
    given = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    made = [f"127.0.0.1:{FIRST_PORT + at}" for at in range(count)]
    return given if all(given) and len(given) == count else made


def set_variables(names: list[str], device: str) -> None:
    """Set the environment variables that Paddle's launcher gives a trainer."""
    from lodflow import distributed

    os.environ.update(
        PADDLE_TRAINERS_NUM=str(distributed.size()),
        PADDLE_TRAINER_ID=str(distributed.rank()),
        PADDLE_TRAINER_ENDPOINTS=",".join(names),
        PADDLE_CURRENT_ENDPOINT=names[distributed.rank()],
        FLAGS_selected_gpus=device,
    )


def announce_job() -> None:
    """Under `mpiexec`, tell the script its place as Paddle's launcher would."""
    from lodflow import distributed

    if distributed.size() > 1:
        device = os.getenv("FLAGS_selected_gpus") or str(distributed.local_rank())  # noqa: SIM112
        set_variables(endpoints(distributed.size()), device)


def require_job(op_name: str, count: int, own: int | None = None) -> None:
    """Require that the `count` trainers are the MPI job's ranks, and that this one is `own`."""
    from lodflow import distributed

    size, rank = distributed.size(), distributed.rank()
    if count != size:
        raise UnsupportedError(
            f"{op_name}: it was told of {plural(count, 'trainer')}, but the MPI job has "
            f"{plural(size, 'rank')}.",
            fix=f"start it with `mpiexec -n {count} lodflow run SCRIPT`, and no other launcher."
            if size == 1
            else f"give it the number in PADDLE_TRAINERS_NUM, {size}.",
        )
    if own not in (None, rank):
        raise ArgumentError(
            f"{op_name}: it was told that this is trainer {own}, but it is rank {rank}.",
            fix="give it the id in PADDLE_TRAINER_ID.",
        )
