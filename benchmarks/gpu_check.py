"""Check lodflow on a GPU: conformance on cupy and jax, then timings beside PyTorch.

python benchmarks/gpu_check.py --out report
python benchmarks/gpu_check.py --out report --parts timing

It needs no network, and uses this source tree if lodflow is not installed. Each part leaves a log
in the folder, and report.md is written from the logs that are there.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from workloads import WORKLOADS

PARTS = ("cupy", "jax", "timing")
ROOT = Path(__file__).resolve().parent.parent
TIMING = str(Path(__file__).with_name("gpu_times.py"))
SIZES = {"base": "as defined", "large": "8x the batch, 4x the width"}
UNFINISHED = "UNFINISHED"


def offer_source_tree(folder: Path) -> None:
    """Make this tree and its entry points visible to child processes, as installing it would."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    about = folder / "lodflow-0.dist-info"
    about.mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: lodflow\nVersion: 0\n")
    (about / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in project["project"]["entry-points"].items()
        )
    )
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    paths = [folder, *((ROOT / each).parent for each in packages), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(each) for each in paths if each)


def python(arguments: Sequence[str], seconds: float) -> tuple[bool, str]:
    """Whether a Python process succeeded in time, and what it printed."""
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        try:
            output = process.communicate(timeout=max(seconds, 1))[0]
        except subprocess.TimeoutExpired:
            process.kill()
            output = f"{process.communicate()[0]}\nThe time ran out.\n"
    return process.returncode == 0, output


def in_parallel(commands: Sequence[Sequence[str]], jobs: int, deadline: float) -> list[str]:
    def run(arguments: Sequence[str]) -> str:
        succeeded, output = python(arguments, deadline - time.monotonic())
        return output if succeeded else f"{output}{UNFINISHED}: {' '.join(arguments)}\n"

    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(run, commands))


def conformance(backend: str, jobs: int, deadline: float, sample: bool = False) -> str:
    command = ["-m", "lodflow", "conformance", "--backend", backend, *["--sample"] * sample]
    parts = [[*command, "--part", f"{number + 1}/{jobs}"] for number in range(jobs)]
    return "".join(in_parallel(parts, jobs, deadline))


def timing(jobs: int, deadline: float) -> str:
    sides = [name for name in ("cupy", "jax", "torch") if importlib.util.find_spec(name)]
    if "jax" in sides:  # fills XLA's cache on all cores, which would take minutes on one
        command = [TIMING, "--sides", "jax", "--rounds", "0"]
        warm_ups = [
            [*command, "--workloads", name, "--sizes", size] for name in WORKLOADS for size in SIZES
        ]
        in_parallel(warm_ups, jobs, deadline)
    reduced = [TIMING, "--precision", "tf32", "--sides", *(x for x in sides if x != "jax")]
    return "".join(in_parallel([[TIMING, "--sides", *sides], reduced], 1, deadline))


def describe_machine() -> str:
    versions = [
        f"{each.name} {each.version}"
        for each in metadata.distributions()
        if re.fullmatch(r"cupy.*|jax|torch|nvidia-cudnn.*", each.name or "")
    ]
    backends = python(["-m", "lodflow", "backends"], 120)[1]
    return f"{backends}\n{', '.join(sorted(versions))}; {os.cpu_count()} CPU cores\n"


def conformance_row(backend: str, log: str) -> str:
    if reason := re.search(r"not run: .*", log):
        return f"| `{backend}` | {reason[0]} |"
    counts = re.findall(r"^(\d+) passed, (\d+) failed$", log, re.MULTILINE)
    passed, failed = (sum(int(pair[at]) for pair in counts) for at in (0, 1))
    remark = f"; see {backend}.log, as not every process succeeded" * (UNFINISHED in log)
    return f"| `{backend}` | {passed} passed, {failed} failed{remark} |"


def timing_tables(log: str) -> Iterator[str]:
    records = [json.loads(line) for line in log.splitlines() if line.startswith('{"workload"')]
    times = {(x["size"], x["workload"], x["precision"]): x["ms"] for x in records}

    def cells(ms: dict[str, float]) -> list[str]:
        peer = min((value for side, value in ms.items() if side.startswith("torch")), default=None)
        ours = ms.get("cupy")
        ratio = f"{peer / ours:.1f}x" if peer and ours else "not run"
        return [*(f"{x:.2f}" if x else "not run" for x in (ours, peer)), ratio]

    for size, title in SIZES.items():
        yield f"\n## Milliseconds a step, {title}\n"
        yield "| Workload | `cupy` | PyTorch | Gain | `jax` | TF32: `cupy` | PyTorch | Gain |"
        yield "|---|" + "--:|" * 7
        for name in WORKLOADS:
            exact, reduced = (times.get((size, name, each), {}) for each in ("float32", "tf32"))
            xla = f"{exact['jax']:.2f}" if "jax" in exact else "not run"
            yield f"| {' | '.join([f'`{name}`', *cells(exact), xla, *cells(reduced)])} |"


def report(folder: Path) -> str:
    logs = {path.stem: path.read_text(encoding="utf-8") for path in folder.glob("*.log")}
    lines = ["# lodflow on a GPU\n", f"```\n{logs['machine']}```\n", "## Conformance\n"]
    lines += ["| Backend | Result |", "|---|---|"]
    lines += [conformance_row(name, logs.get(name, "not run: left out")) for name in PARTS[:2]]
    return "\n".join([*lines, *timing_tables(logs.get("timing", "")), ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="the folder for logs and report")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes")
    parser.add_argument("--minutes", type=float, default=10, help="stop after this (default 10)")
    parser.add_argument(
        "--whole-jax-suite", action="store_true", help="not just its sample; it takes longer"
    )
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs is 1 or more")
    deadline, jobs = time.monotonic() + 60 * options.minutes, options.jobs
    options.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # processes share the GPU
    runs = {
        "machine": describe_machine,
        "cupy": lambda: conformance("cupy", min(jobs, 4), deadline),
        "jax": lambda: conformance("jax:gpu", jobs, deadline, not options.whole_jax_suite),
        "timing": lambda: timing(jobs, deadline),
    }
    is_complete = True
    with tempfile.TemporaryDirectory() as scratch:
        if importlib.util.find_spec("lodflow") is None:
            offer_source_tree(Path(scratch))
        for part in ("machine", *options.parts):
            started, log = time.monotonic(), runs[part]()
            (options.out / f"{part}.log").write_text(log, encoding="utf-8")
            is_complete &= UNFINISHED not in log
            print(f"{part}: {time.monotonic() - started:.0f} s", flush=True)
    text = report(options.out)
    (options.out / "report.md").write_text(text, encoding="utf-8")
    print(text)
    return int(not is_complete)


if __name__ == "__main__":
    sys.exit(main())
