"""The report of `gpu_check.py`, from whatever logs are in its folder."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gpu_workloads import CASES, PRECISIONS

FAILED = "FAILED JOB"  # starts the last line of such a job's log


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def records(log: str) -> Iterator[dict[str, Any]]:
    """What `gpu_workloads.py` has printed."""
    for line in re.findall(r'^{"case".*', log, re.MULTILINE):
        with contextlib.suppress(ValueError):  # it was stopped within the line
            yield json.loads(line)


def _table(title: str, heads: Iterable[str], rows: Iterable[Iterable[str]]) -> list[str]:
    heads, lines = list(heads), [f"| {' | '.join(row)} |" for row in rows]
    top = [f"\n## {title}\n", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    return [*top, *lines] if lines else []


def _counts(logs: list[str]) -> list[str]:
    """The totals in the summaries of the conformance runner and of pytest."""
    text = "\n".join(x for log in logs for x in re.findall(r"^\d+ \w+\b.*", log, re.MULTILINE)[-1:])
    kinds = ("passed", "(?:failed|error)", "skipped")
    return [str(sum(map(int, re.findall(rf"(\d+) {kind}", text)))) for kind in kinds]


def _timing_rows(found: list[dict[str, Any]], precision: str) -> Iterator[list[str]]:
    times = {(x["case"], x["side"]): x["ms"] for x in found if x["precision"] == precision}
    for case in CASES:
        forms = [times.get((case, side), {}) for side in ("cupy", "torch", "jax")]
        ours, peer, xla = (min(each.values(), default=None) for each in forms)
        if ours or peer or xla:
            cells = [f"{x:.2f}" if x else "" for x in (ours, peer, forms[1].get("padded"), xla)]
            yield [f"`{case}`", *cells, f"{peer / ours:.1f}x" if peer and ours else ""]


def report(folder: Path) -> str:
    """Markdown. A part's logs are in a folder of its name."""
    logs = {path: read(path) for path in sorted(folder.glob("*/*.log"))}

    def of(pattern: str) -> list[str]:
        return [log for path, log in logs.items() if path.match(pattern)]

    lines = ["# lodflow's GPU check\n", "```", *of("machine/*"), "```"]
    failures = [
        [str(path.relative_to(folder)), why]
        for path, log in logs.items()
        for why in re.findall(rf"^{FAILED}: (.*)", log, re.MULTILINE)
    ]
    lines += _table("Failed jobs", ["Log", "What happened"], failures)
    suites = {
        "Conformance on `cupy`": of("cupy/*"),
        "Kernel tests": of("kernels/*"),
        "Conformance on `jax`": of("jax/*"),
    }
    rows = [[name, *_counts(each)] for name, each in suites.items() if each]
    lines += _table("Tests", ["Suite", "Passed", "Failed", "Skipped"], rows)
    found = [record for log in logs.values() for record in records(log)]
    rows = [
        [f"`{x['case']}`", x["precision"], f"{x['error']:.1e}", "yes" if x["agrees"] else "**no**"]
        for x in found
        if "error" in x
    ]
    lines += _table("First results against `numpy`", ["Case", "Type", "Error", "Agrees"], rows)
    heads = ["Case", "`cupy`", "PyTorch's best", "PyTorch, padded", "`jax`", "Gain of `cupy`"]
    for precision in PRECISIONS:
        timed = _timing_rows([x for x in found if "ms" in x], precision)
        lines += _table(f"Milliseconds a step, {precision}", heads, timed)
    return "\n".join([*lines, ""])
