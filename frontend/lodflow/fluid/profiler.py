"""Fluid's profiler: the times of `lodflow.profile` by op, in Fluid's forms."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from lodflow._profiles import chrome_trace, totals_by_op, write_text
from lodflow_core import files
from lodflow_core.base import one_of
from lodflow_core.errors import ArgumentError, api
from lodflow_core.plugins import Recording, Totals, clock

__all__ = ["cuda_profiler", "profiler", "reset_profiler", "start_profiler", "stop_profiler"]

_COLUMNS = ("calls", "total", "min", "max", "ave")
_running: Recording | None = None


def _rows(recording: Recording | None, sorted_key: str | None) -> list[tuple[str, Totals]]:
    rows = list(totals_by_op(recording).items()) if recording else []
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


def _checked_key(sorted_key: str | None) -> str | None:
    return sorted_key and one_of("The profiler", "sorted_key", sorted_key, ("default", *_COLUMNS))


@api
def start_profiler(state: str, tracer_option: str = "Default") -> None:
    """Time every op from now on. "CPU" and "GPU" do the same; "All" also keeps a timeline.

    "OpDetail" and "AllOpDetail" tell a kernel's calls apart by their inputs' shapes.
    """
    global _running
    one_of("The profiler", "state", state, ("CPU", "GPU", "All"))
    one_of("The profiler", "tracer_option", tracer_option, ("Default", "OpDetail", "AllOpDetail"))
    if _running is not None:
        return
    _running = Recording(keeps_timeline=state == "All", tells_shapes=tracer_option != "Default")
    clock.start(_running)


def _stop() -> Recording | None:
    global _running
    recording, _running = _running, None
    if recording is not None:
        clock.stop(recording)
    return recording


@api
def stop_profiler(sorted_key: str | None = None, profile_path: Any = "/tmp/profile") -> None:
    """Print a table sorted by "calls", "total", "max", "min" or "ave", or else by first use.

    For the state "All", `profile_path` gets the timeline as JSON, which Perfetto and Chrome open.
    """
    sorted_key = _checked_key(sorted_key)
    if recording := _stop():
        print(_report(_rows(recording, sorted_key)))
        if recording.keeps_timeline:
            write_text("profile_path", profile_path, chrome_trace(recording))


def reset_profiler() -> None:
    """Forget what has been timed so far, such as a warm-up."""
    if _running is not None:
        _running.clear()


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
        keys = ("event", "calls", *(f"{key}_ms" for key in _COLUMNS[1:]))
        rows = [
            (name, totals.calls, *(f"{getattr(totals, key) * 1e3:.3f}" for key in _COLUMNS[1:]))
            for name, totals in _rows(_stop(), None)
        ]
        if mode == "csv":
            lines = [",".join(map(str, row)) for row in (keys, *rows)]
        else:
            lines = [" ".join(map("{}={}".format, keys, row)) for row in rows]
        write_text("output_file", output_file, "".join(f"{line}\n" for line in lines))

    return _profiling("GPU", "Default", finish)
