"""Time lodflow, Paddle Fluid and PyTorch in turn, and print the table of docs/performance.md.

python benchmarks/compare.py --fluid-python PYTHON --threads 1 2 --chart docs/performance.svg
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import math
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import chart
import lac
import workloads
from workloads import WORKLOADS

HERE = Path(__file__).resolve().parent
TAGGERS = [name for name, sizes in WORKLOADS.items() if sizes.model == "tagger"]
Times = dict[tuple[str, str], float]  # ms, by workload and by contender


class Row(NamedTuple):
    """A line of the table: a workload, and which contenders fill its columns."""

    title: str
    workload: str
    ours: str = "lodflow"
    fluid: tuple[str, ...] = ("fluid", "fluid parallel")
    torch: tuple[str, ...] = ("torch",)


_PACKED = "transformer_train", "native", ()
ROWS = [
    *(Row(name, name) for name in WORKLOADS),
    Row("transformer, packed", *_PACKED),
    Row("the same, against unpadded", *_PACKED, ("torch unpadded",)),
    *(Row(f"{x}, predictor", x, "lodflow predictor", ("fluid predictor",), ()) for x in TAGGERS),
    *(Row(name, name, torch=()) for name in lac.WORKLOADS),
]


def _contenders(names: Sequence[str], threads: int) -> Iterator[tuple[str, list[str]]]:
    def among(known: Sequence[str]) -> list[str]:
        return [name for name in names if name in known]

    transformer = among(["transformer_train"])
    yield from (("lodflow", list(names)), ("fluid", list(names)), ("torch", among([*WORKLOADS])))
    if threads > 1:
        yield "fluid parallel", among([x for x in WORKLOADS if WORKLOADS[x].batch >= threads])
    yield from (("native", transformer), ("torch unpadded", transformer))
    yield from (("lodflow predictor", among(TAGGERS)), ("fluid predictor", among(TAGGERS)))


def _measure(pythons: dict[str, str], names: Sequence[str], threads: int, rounds: int) -> Times:
    """Each contender's best median. Every turn is a new process."""
    best: Times = defaultdict(lambda: math.inf)
    for _ in range(rounds):
        for who, own in _contenders(names, threads):
            side, _, form = who.partition(" ")
            if side not in pythons or not own:
                continue
            command = [pythons[side], str(HERE / "measure.py"), side, f"--threads={threads}"]
            command += [*(f"--only={name}" for name in own), *([f"--form={form}"] if form else [])]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{who} failed:\n{done.stderr[-2000:]}")
            for line in done.stdout.splitlines():
                if line.startswith("{"):
                    record = json.loads(line)
                    key = record["workload"], who
                    best[key] = min(best[key], record["ms_per_step"])
    return best


def _sgemm_gflops() -> float:
    """One core's rate, from a process of its own since NumPy sizes its threads only once."""
    code = "import workloads as w; w.limit_threads(1); print(w.best_sgemm_gflops())"
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=HERE))


def _columns(row: Row, times: Times) -> list[float]:
    groups = (row.ours,), row.fluid, row.torch
    return [min((times[row.workload, who] for who in each), default=math.inf) for each in groups]


def _speed_up(row: Row, times: Times) -> float:
    ours, *peers = _columns(row, times)
    return min(peers) / ours


def _table(rows: Sequence[Row], times: Times, gflops: float) -> str:
    def cell(ms: float) -> str:
        return f"{float(f'{ms:.3g}'):g}" if 0.01 <= ms < math.inf else ""

    lines = ["| Workload | lodflow | Fluid | PyTorch | Floor | Speed-up |", "|---" * 6 + "|"]
    for row in rows:
        sizes, gain = WORKLOADS.get(row.workload), _speed_up(row, times)
        floor = workloads.floor_ms(sizes, workloads.make_batches(sizes), gflops) if sizes else 0
        cells = map(cell, (*_columns(row, times), floor))
        verdict = f"{gain:.2f}x" if math.isfinite(gain) else ""
        lines.append(f"| {' | '.join([row.title, *cells, verdict])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fluid-python", help="a Python that has paddlepaddle==1.8.5")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=[*WORKLOADS, *lac.WORKLOADS], action="append")
    parser.add_argument("--chart", type=Path, help="an SVG file for the speed-ups")
    options = parser.parse_args()
    if min(*options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds are 1 or more")
    pythons = dict.fromkeys(["lodflow", "native"], sys.executable)
    if importlib.util.find_spec("torch"):
        pythons["torch"] = sys.executable
    if options.fluid_python:
        pythons["fluid"] = options.fluid_python
    names = options.only or [
        *WORKLOADS,
        *(lac.WORKLOADS if importlib.util.find_spec("LAC") else ()),
    ]
    rows, gflops, gains = [row for row in ROWS if row.workload in names], _sgemm_gflops(), {}
    for threads in options.threads:
        times = _measure(pythons, names, threads, options.rounds)
        title = f"{threads} thread{'s' * (threads > 1)}"
        print(f"{title}, in ms; NumPy's sgemm reaches {gflops:.0f} GFLOP/s a core\n")
        print(_table(rows, times, gflops * threads), end="\n\n", flush=True)
        gains[title] = [_speed_up(row, times) for row in rows]
    if options.chart:
        options.chart.write_text(chart.bars([row.title for row in rows], gains), encoding="utf-8")


if __name__ == "__main__":
    main()
