"""`lodflow.profile`: where the time goes, by op and by the user's line."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from typing import Any

from lodflow_core.base import flag, whole_number
from lodflow_core.errors import api
from lodflow_core.plugins import Recording, Totals, clock


def totals_by_op(recording: Recording) -> dict[str, Totals]:
    """The totals of each op over all its lines, in the order of first use."""
    found: dict[str, Totals] = defaultdict(Totals)
    for (op, _), totals in list(recording.totals.items()):
        found[op].add(totals)
    return dict(found)


def chrome_trace(recording: Recording) -> str:
    """The timeline as JSON that Perfetto and Chrome open."""
    timeline = recording.timeline[:]
    lines = {site: {"line": str(site or "")} for site in {event.site for event in timeline}}
    events = [
        {"name": op, "ph": "X", "ts": start * 1e6, "dur": seconds * 1e6, "pid": 0, "tid": thread}
        | {"args": lines[site]}
        for op, site, start, seconds, thread in timeline
    ]
    return json.dumps({"traceEvents": events})


def write_text(argument: str, path: Any, text: str) -> None:
    """Replace the file, all at once."""
    from lodflow_core import files

    target = files.as_path(argument, path)
    with files.Outputs([target], overwrite=True) as outputs, files.system_errors(target, "written"):
        outputs.draft(target).write_text(text, encoding="utf-8")


class profile:
    """Time every op that runs inside a `with` block, in any thread, and print a table at its end.

    The table has the `top` slowest pairs of an op and the line that made it. `trace` is a file
    for a timeline of the first million calls, which Perfetto and Chrome open. With `quiet`
    nothing is printed; `str(p)` is the table, and `p.rows()` its data.
    """

    __module__ = "lodflow"

    @api
    def __init__(
        self, trace: str | os.PathLike[str] | None = None, *, top: int = 20, quiet: bool = False
    ) -> None:
        if trace is not None:
            from lodflow_core import files

            files.as_path("trace", trace)
        self._trace, self._quiet = trace, flag("profile", "quiet", quiet)
        self._top = whole_number("profile", "top", top, 1)
        self._recording, self._seconds = Recording(keeps_timeline=trace is not None), 0.0

    def __enter__(self) -> profile:
        self._start = time.perf_counter()
        clock.start(self._recording)
        return self

    @api
    def __exit__(self, *exception: object) -> None:
        clock.stop(self._recording)
        self._seconds += time.perf_counter() - self._start
        if not self._quiet:
            print(self)
        if self._trace is not None:
            write_text("trace", self._trace, chrome_trace(self._recording))

    def rows(self) -> list[tuple[str, str, int, float]]:
        """(op, line, calls, seconds), slowest first. A loop's time leaves out that of its body."""
        rows = [
            (op, str(site or ""), totals.calls, totals.total)
            for (op, site), totals in list(self._recording.totals.items())
        ]
        return sorted(rows, key=lambda row: -row[3])

    def __str__(self) -> str:
        rows = self.rows()
        shown, rest, whole = rows[: self._top], rows[self._top :], sum(row[3] for row in rows)
        if rest:
            calls, seconds = sum(row[2] for row in rest), sum(row[3] for row in rest)
            shown.append((f"({len(rest)} more)", "", calls, seconds))
        width = max((len(row[0]) for row in shown), default=2)
        lines = [
            f"{whole * 1e3:.3f} ms in ops, of {self._seconds * 1e3:.3f} ms",
            f"{'ms':>10} {'share':>6} {'calls':>7}  {'op':<{width}}  line",
        ]
        lines += [
            f"{seconds * 1e3:10.3f} {seconds / (whole or 1):6.1%} {calls:7}  {op:<{width}}  {line}"
            for op, line, calls, seconds in shown
        ]
        return "\n".join(line.rstrip() for line in lines)
