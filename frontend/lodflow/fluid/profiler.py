"""Fluid's profiler: the time spent in each kernel, or in each region that a backend compiled."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from lodflow.fluid import places
from lodflow.fluid.framework import in_dygraph_mode
from lodflow.fluid.timing import Totals, stopwatch
from lodflow_core import plugins
from lodflow_core.errors import ArgumentError, api
from lodflow_core.ops.inputs import one_of
from lodflow_datasets.formats import files

__all__ = ["cuda_profiler", "profiler", "reset_profiler", "start_profiler", "stop_profiler"]

_COLUMNS = ("calls", "total", "min", "max", "ave")
_running: contextlib.ExitStack | None = None


def _rows(sorted_key: str | None) -> list[tuple[str, Totals]]:
    rows = list(stopwatch.totals.items())
    if sorted_key in _COLUMNS:
        rows.sort(key=lambda row: getattr(row[1], str(sorted_key)), reverse=True)
    return rows


def _report(rows: list[tuple[str, Totals]]) -> str:
    whole = sum(totals.total for _, totals in rows)
    width = max((len(name) for name, _ in rows), default=0) + len("Event")
    headings = "".join(f"{name.title():>12}" for name in (*_COLUMNS, "ratio"))
    lines = [
        f"Profiling Report (times in ms, {whole * 1e3:.3f} in all)",
        f"{'Event':<{width}}{headings}",
    ]
    for name, totals in rows:
        times = "".join(f"{getattr(totals, key) * 1e3:>12.3f}" for key in _COLUMNS[1:])
        lines.append(
            f"{name:<{width}}{totals.calls:>12}{times}{totals.total / (whole or 1):>12.3f}"
        )
    return "\n".join(lines)


def _write(name: str, path: Any, text: str) -> None:
    target = files.as_path(name, path)
    with files.Outputs([target], overwrite=True) as outputs, files.system_errors(target, "written"):
        outputs.draft(target).write_text(text, encoding="utf-8")


def _timeline() -> str:
    events = [
        {"name": name, "ph": "X", "ts": start * 1e6, "dur": seconds * 1e6, "pid": 0, "tid": thread}
        for name, start, seconds, thread in stopwatch.timeline or ()
    ]
    return json.dumps({"traceEvents": events})


def _checked_key(sorted_key: str | None) -> str | None:
    return sorted_key and one_of("The profiler", "sorted_key", sorted_key, ("default", *_COLUMNS))


@api
def start_profiler(state: str, tracer_option: str = "Default") -> None:
    """Time every kernel from now on. "CPU" and "GPU" do the same; "All" also keeps a timeline.

    "OpDetail" and "AllOpDetail" tell a kernel's calls apart by their inputs' shapes.
    """
    global _running
    one_of("The profiler", "state", state, ("CPU", "GPU", "All"))
    one_of("The profiler", "tracer_option", tracer_option, ("Default", "OpDetail", "AllOpDetail"))
    if _running is not None:
        return
    stopwatch.reset(keeps_timeline=state == "All")
    stopwatch.tells_shapes = tracer_option != "Default"
    _running = contextlib.ExitStack()
    _running.callback(setattr, places, "instrument", places.instrument)
    places.instrument = stopwatch.timed
    if in_dygraph_mode():  # its backend was chosen when the guard was entered
        _running.enter_context(plugins.use_backend(stopwatch.timed(plugins.current_backend())))
    stopwatch.is_on = True


def _stop() -> bool:
    global _running
    running, _running, stopwatch.is_on = _running, None, False
    if running is not None:
        running.close()
    return running is not None


@api
def stop_profiler(sorted_key: str | None = None, profile_path: Any = "/tmp/profile") -> None:
    """Print a table sorted by "calls", "total", "max", "min" or "ave", or else by first use.

    For the state "All", `profile_path` gets the timeline as JSON, which Perfetto and Chrome open.
    """
    rows = _rows(_checked_key(sorted_key))
    if _stop():
        print(_report(rows))
        if stopwatch.timeline is not None:
            _write("profile_path", profile_path, _timeline())


def reset_profiler() -> None:
    """Forget what has been timed so far, such as a warm-up."""
    stopwatch.reset(keeps_timeline=stopwatch.timeline is not None)


@api
def profiler(
    state: str,
    sorted_key: str | None = None,
    profile_path: Any = "/tmp/profile",
    tracer_option: str = "Default",
) -> Any:
    """`start_profiler` and `stop_profiler` around a `with` block."""
    _checked_key(sorted_key)
    return _profiling(state, tracer_option, lambda: stop_profiler(sorted_key, profile_path))


@contextlib.contextmanager
def _profiling(state: str, tracer_option: str, finish: Any) -> Iterator[None]:
    start_profiler(state, tracer_option)
    try:
        yield
    finally:
        finish()


@api
def cuda_profiler(
    output_file: Any, output_mode: str | None = None, config: Sequence[str] | None = None
) -> Any:
    """Time the kernels in a `with` block, and write the totals as "csv" or as "kvp" pairs."""
    mode = one_of("cuda_profiler", "output_mode", output_mode or "csv", ("csv", "kvp"))
    files.as_path("output_file", output_file)
    if config:
        raise ArgumentError(
            "cuda_profiler: config names counters of a profiler that CUDA has dropped.",
            fix="leave it out; for hardware counters, run the script under Nsight.",
        )

    def finish() -> None:
        _stop()
        keys = ("event", "calls", *(f"{key}_ms" for key in _COLUMNS[1:]))
        rows = [
            (name, totals.calls, *(f"{getattr(totals, key) * 1e3:.3f}" for key in _COLUMNS[1:]))
            for name, totals in _rows(None)
        ]
        if mode == "csv":
            lines = [",".join(map(str, row)) for row in (keys, *rows)]
        else:
            lines = [" ".join(map("{}={}".format, keys, row)) for row in rows]
        _write("output_file", output_file, "".join(f"{line}\n" for line in lines))

    return _profiling("GPU", "Default", finish)
