"""`compile`, and the cache of a compiled function's traces."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from types import MethodType
from typing import Any

from lodflow._compile.arguments import Arguments
from lodflow._compile.traced import Impure, Traced
from lodflow_core.base import context, require_callable
from lodflow_core.errors import ArgumentError, TraceError, api, warn
from lodflow_core.program import Program

MAX_TRACES = 32
# A function may fill a cache or build a layer at its first call, and be pure from then on.
MAX_IMPURE_TRACES = 2
FIRST_RETRY = 8
_PURE = (
    "draw with ops.random_uniform or ops.random_normal, keep state in a lodflow.Variable made "
    "outside, and pass anything else that changes as a tensor argument."
)


class Compiled:
    """A function that runs as a program. See `compile`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: dict[Hashable, list[Traced]] = {}
        self._impure: dict[Hashable, int] = {}  # how many calls in a row have found no trace
        self._lock = threading.RLock()
        self.trace_count = 0  # how often the function's Python code has been traced

    def __getattr__(self, name: str) -> Any:
        """A compiled module still has `parameters`, `eval` and the rest."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._function,)  # a copy traces for itself

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @api
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.builder is not None:
            return self._function(*args, **kwargs)
        call = Arguments(args, kwargs)
        traced = self._find(call)
        if traced is None:
            with self._lock:
                traced = self._find(call) or self._trace_if_pure(call)
        return call.run_eagerly(self._function) if traced is None else traced.run(call)

    @api
    def trace(self, *args: Any, **kwargs: Any) -> Program:
        """The program that a call with these arguments would run. Nothing is run."""
        return self._require_trace(Arguments(args, kwargs)).program

    def _find(self, call: Arguments) -> Traced | None:
        for traced in self._traces.get(call.key, ()):
            if traced.fits(call.feeds) and traced.is_valid():
                if self._impure:
                    self._impure.pop(call.kinds, None)
                return traced
        return None

    def _trace_if_pure(self, call: Arguments) -> Traced | None:
        """A trace for this call; None if the function has to run eagerly."""
        count = self._impure.get(call.kinds, 0)
        # Retry at each power of two, since the function may have finished filling a cache.
        if count >= MAX_IMPURE_TRACES and (count < FIRST_RETRY or count.bit_count() > 1):
            self._impure[call.kinds] = count + 1
            return None
        try:
            traced: Traced | None = self._trace(call)
            if traced and traced.guards.is_impure_in_body:
                traced = self._require_trace(call, tries=1)
            reason = traced.guards.impurity if traced else ""
        except Impure as error:
            traced, reason, count = None, str(error), max(count, MAX_IMPURE_TRACES - 1)
        self._impure.pop(call.kinds, None)
        if reason:
            self._impure[call.kinds] = count = count + 1
            if count == MAX_IMPURE_TRACES:
                warn(f"{self._name} runs eagerly, which is slower: {reason}.\n  Fix: {_PURE}")
        return traced

    def _require_trace(self, call: Arguments, tries: int = MAX_IMPURE_TRACES) -> Traced:
        with self._lock:
            for _ in range(tries):
                try:
                    traced = self._find(call) or self._trace(call)
                    if not (reason := traced.guards.impurity):
                        return traced
                except Impure as error:
                    reason = str(error)
        raise TraceError(f"{self._name} cannot be traced to a program: {reason}.", fix=_PURE)

    @property
    def _name(self) -> str:
        return getattr(self, "__name__", type(self._function).__name__)

    def _trace(self, call: Arguments) -> Traced:
        self.trace_count += 1
        traces = self._traces.get(call.key, [])
        if self.trace_count == MAX_TRACES:
            changed = (traces and traces[0].guards.first_change()) or "an argument"
            warn(
                f"{self._name} has been traced {MAX_TRACES} times, last because {changed} had "
                "changed. Pass what changes as a tensor argument."
            )
        traced, earlier = None, next((each for each in traces if each.is_valid()), None)
        shapes = [(None, *x.shape[1:])[: x.ndim] for x in call.feeds]
        if earlier is not None:  # a later axis has changed, so let it vary if the code allows
            varying = [
                tuple(new if new == old else None for new, old in zip(*pair, strict=True))
                for pair in zip(shapes, earlier.shapes, strict=True)
            ]
            with contextlib.suppress(TraceError, ArgumentError):
                traced = Traced(self._function, call.leaves, call.tree, varying)
        traced = traced or Traced(self._function, call.leaves, call.tree, shapes)
        if not traced.guards.impurity:
            self._traces.pop(call.key, None)
            self._traces[call.key] = [traced, *traces[: MAX_TRACES - 1]]
            if len(self._traces) > MAX_TRACES:
                del self._traces[next(iter(self._traces))]
        return traced


def widest_traces(compiled: Compiled) -> list[Traced]:
    """For each signature that was called, the valid trace in which the most sizes may vary."""
    with compiled._lock:
        valid = (filter(Traced.is_valid, traces) for traces in compiled._traces.values())
        return [found for each in valid if (found := next(each, None))]


def widest_trace_for(compiled: Compiled, args: Any, kwargs: Any) -> Traced:
    """The trace that takes these arguments, and in which the most sizes may vary."""
    return compiled._require_trace(Arguments(args, kwargs))


@api
def compile(function: Callable[..., Any]) -> Compiled:
    """Trace `function` to a program at its first call, and run that program from then on.

    One program serves every batch size and LoD. Tensors, LoDs, arrays and lists of numbers among
    the arguments are its inputs, and the variables that it uses are its state, written only if the
    call succeeds. It is traced again for other Python arguments, types, ranks or LoD depths, and
    when a global, closure or attribute that it read has changed. A function that draws from
    Python's or NumPy's generators, or keeps changing what it reads, runs eagerly.

    >>> import lodflow as lf
    >>> sums = lf.compile(lambda x: lf.ops.sequence_pool(x, "sum"))
    >>> sums([[1, 2], [3]]).tolist(), sums([[4], [], [5, 6, 7]]).tolist()
    ([3, 3], [4, 0, 18])
    >>> sums.trace_count
    1
    """
    require_callable("compile", function=function)
    return Compiled(function)
