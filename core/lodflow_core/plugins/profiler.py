"""The timers behind `lodflow.profile`, which plans and eager ops report to."""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from lodflow_core.errors import Site

if TYPE_CHECKING:
    from lodflow_core.plugins.kernels import Device

MAX_EVENTS = 1_000_000  # in a timeline


@dataclass
class Totals:
    """An op's self time, in seconds. That of a loop excludes the ops in its body."""

    calls: int = 0
    total: float = 0.0
    min: float = math.inf
    max: float = 0.0

    @property
    def ave(self) -> float:
        """The mean time of a call."""
        return self.total / self.calls

    def add(self, other: Totals) -> None:
        """Add the calls of `other` to these totals."""
        self.calls, self.total = self.calls + other.calls, self.total + other.total
        self.min, self.max = min(self.min, other.min), max(self.max, other.max)


class Event(NamedTuple):
    """One call of an op, for the timeline. Times are in seconds."""

    op: str
    site: Site | None
    start: float
    seconds: float
    thread: int


class Recording:
    """The totals of each op at each line, from all threads, and maybe every single call."""

    def __init__(self, keeps_timeline: bool, tells_shapes: bool = False) -> None:
        self.keeps_timeline, self.tells_shapes = keeps_timeline, tells_shapes
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        """Forget all that was recorded."""
        self.totals: dict[tuple[str, Site | None], Totals] = defaultdict(Totals)
        self.timeline: list[Event] = []

    def add(self, event: Event, own: float) -> None:
        """Record one call, of which `own` seconds were spent outside nested ops."""
        with self._lock:
            self.totals[event.op, event.site].add(Totals(1, own, own, own))
            if self.keeps_timeline and len(self.timeline) < MAX_EVENTS:
                self.timeline.append(event)


class _Clock:
    recordings: tuple[Recording, ...] = ()

    def start(self, recording: Recording) -> None:
        self.recordings += (recording,)

    def stop(self, recording: Recording) -> None:
        self.recordings = tuple(each for each in self.recordings if each is not recording)


class _Nested(threading.local):
    seconds = 0.0  # of the ops that have run inside the present one


clock, _nested = _Clock(), _Nested()


def timed(
    function: Callable[..., Any], name: str, site: Site | None, device: Device
) -> Callable[..., Any]:
    """Wrap `function` so that each call is added to all active recordings."""

    def run(*inputs: Any) -> Any:
        outer, _nested.seconds, start = _nested.seconds, 0.0, time.perf_counter()
        try:
            result = function(*inputs)
            device.synchronize()
            return result
        finally:
            seconds = time.perf_counter() - start
            for recording in clock.recordings:
                arrays = inputs if recording.tells_shapes else ()
                shapes = [str(list(x.shape)) for x in arrays if hasattr(x, "shape")]
                label, thread = " ".join([name, *shapes]), threading.get_native_id()
                recording.add(Event(label, site, start, seconds, thread), seconds - _nested.seconds)
            _nested.seconds = outer + time.perf_counter() - start

    return run
