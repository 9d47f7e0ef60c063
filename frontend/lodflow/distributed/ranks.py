"""The ranks, and the rendezvous with which every collective call begins.

The rendezvous detects ranks that are in another call or have ended, and raises instead of hanging.
"""

from __future__ import annotations

import contextlib
import functools
import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from lodflow.io import _require_eager
from lodflow_core import plugins
from lodflow_core.collectives import Job
from lodflow_core.errors import DistributedError, LodflowError, api

_SAME_CALLS = "make the same calls in the same order on every rank, and loop with Batches."


@functools.cache
def job() -> Job:
    return plugins.installed().manager.hook.lodflow_job() or Job()


# At import, since the others would wait for a rank that failed before it had joined.
with contextlib.suppress(LodflowError):  # the first call raises it again, at the user's line
    job()


@api
def rank() -> int:
    """This process's number, from 0."""
    return job().rank


@api
def size() -> int:
    """The number of ranks."""
    return job().size


@api
def local_rank() -> int:
    """This process's number among the ranks on its machine, by which to choose a GPU."""
    return job().local_rank


def first_to_differ(values: Sequence[Any]) -> int | None:
    """The lowest rank whose value is not that of rank 0."""
    return next((at for at, value in enumerate(values) if value != values[0]), None)


def rendezvous(call: str, payload: Any = None, *, waits: bool = False) -> list[Any]:
    """Every rank's `payload`, which JSON can hold, once all ranks are in `call`.

    With `waits`, a rank retries while those in another call raise, so they can catch that and join.
    """
    message = json.dumps([call, waits, payload], separators=(",", ":")).encode()
    while True:
        messages = job().exchange(message)
        if None in messages:
            raise DistributedError(
                f"Rank {messages.index(None)} has ended, but rank {job().rank} needs it in {call}.",
                fix=_SAME_CALLS,
            )
        calls, waiting, found = zip(*(json.loads(each or "") for each in messages), strict=True)
        other = first_to_differ(calls)
        if other is None:
            return list(found)
        if not waits or all(waiting):
            raise DistributedError(
                f"Rank {other} is in {calls[other]}, but rank 0 is in {calls[0]}.",
                f"Rank {waiting.index(True)} skipped this call, as after an error that it caught."
                if any(waiting)
                else "",
                fix=_SAME_CALLS,
            )


def matched_rendezvous(call: str, signature: Sequence[str], payload: Any = None) -> list[Any]:
    """`rendezvous`, which also checks that every rank has the same `signature`."""
    digest = zlib.crc32("\n".join(signature).encode())
    digests, found = zip(*rendezvous(call, [digest, payload]), strict=True)
    other = first_to_differ(digests)
    if other is None:
        return list(found)
    listed = [[*each, "nothing more"] for each in rendezvous(call, signature)]
    first, second = next((a, b) for a, b in zip(listed[0], listed[other], strict=False) if a != b)
    raise DistributedError(
        f"{call}: rank {other} has {second} where rank 0 has {first}.",
        fix="build the same model, and pass values of the same type and shape, on every rank.",
    )


def run_on_all_ranks(call: str, work: Callable[[], Any]) -> list[Any]:
    """Every rank's result of `work`. If it fails on one, all raise."""
    try:
        result = work()
    except Exception as error:
        rendezvous(call, [f"{type(error).__name__}: {getattr(error, 'cause', error)}", None])
        raise
    failures, results = zip(*rendezvous(call, [None, result]), strict=True)
    for at, failure in enumerate(failures):
        if failure is not None:
            raise DistributedError(f"{call} failed on rank {at}.", failure)
    return list(results)


@api
def barrier() -> None:
    """Wait until every rank is here."""
    _require_eager("barrier")
    rendezvous("barrier")
