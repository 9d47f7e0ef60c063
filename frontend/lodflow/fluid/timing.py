"""Backends whose kernels are timed. Each shares its device with the real one."""

from __future__ import annotations

import copy
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lodflow_core.backend import Backend, CompiledRegion, Kernel, Region

_MOST_EVENTS = 1_000_000  # in a timeline


@dataclass
class Totals:
    calls: int = 0
    total: float = 0.0
    min: float = math.inf
    max: float = 0.0

    @property
    def ave(self) -> float:
        return self.total / self.calls

    def add(self, seconds: float) -> None:
        self.calls, self.total = self.calls + 1, self.total + seconds
        self.min, self.max = min(self.min, seconds), max(self.max, seconds)


class Stopwatch:
    def __init__(self) -> None:
        self.is_on = self.tells_shapes = False
        self._twins: dict[Backend, Backend] = {}  # kept, so that their plans are too
        self.reset(keeps_timeline=False)

    def reset(self, keeps_timeline: bool) -> None:
        self.totals: dict[str, Totals] = defaultdict(Totals)
        self.timeline: list[tuple[str, float, float, int]] | None = [] if keeps_timeline else None

    def _wrapped(self, name: str, function: Any, backend: Backend) -> Any:
        wait: Callable[[], Any] = getattr(backend.device, "synchronize", lambda: None)

        def run(*inputs: Any, **attrs: Any) -> Any:
            if not self.is_on:
                return function(*inputs, **attrs)
            shapes = [list(x.shape) for x in inputs if self.tells_shapes and hasattr(x, "shape")]
            label, start = " ".join([name, *map(str, shapes)]), time.perf_counter()
            result = function(*inputs, **attrs)
            wait()
            seconds = time.perf_counter() - start
            self.totals[label].add(seconds)
            if self.timeline is not None and len(self.timeline) < _MOST_EVENTS:
                self.timeline.append((label, start, seconds, threading.get_native_id()))
            return result

        return function and run

    def _kernel(self, name: str, kernel: Kernel, backend: Backend) -> Kernel:
        gradient = self._wrapped(f"{name}_grad", kernel.gradient, backend)
        return replace(kernel, run=self._wrapped(name, kernel.run, backend), gradient=gradient)

    def _region(self, region: Region, backend: Backend) -> CompiledRegion:
        prepare, name = backend.compile_region(region), f"region_of_{len(region.block.ops)}_ops"
        timed = self._wrapped("prepare_region", prepare, backend)
        return lambda *arguments: self._wrapped(name, timed(*arguments), backend)

    def timed(self, backend: Backend) -> Backend:
        """`backend` with a clock around each kernel, or each region if it compiles them."""
        if backend not in self._twins:
            twin = copy.copy(backend)
            if backend.device.compiles:
                twin.compile_region = lambda region: self._region(region, backend)
            else:
                twin.table = {
                    name: [self._kernel(name, kernel, backend) for kernel in kernels]
                    for name, kernels in backend.table.items()
                }
                twin.fusions = [
                    replace(x, kernel=self._kernel(f"{x.first}+{x.second}", x.kernel, backend))
                    for x in backend.fusions
                ]
            self._twins[backend] = self._twins[twin] = twin
        return self._twins[backend]


stopwatch = Stopwatch()
