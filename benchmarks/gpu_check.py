"""Check lodflow on a GPU: its results first, then its speed beside PyTorch.

python benchmarks/gpu_check.py --out report
python benchmarks/gpu_check.py --out report --parts timing

It needs no network, and uses this source tree if lodflow is not installed. Each part has its own
time limit, and each job its own process. Jobs write their logs as they go, and report.md is written
again after each, from all the logs in the folder.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from pathlib import Path

import gpu_report
from gpu_workloads import CASES, ENCODERS, PRECISIONS

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests" / "cupy_backend"
WORKER = str(Path(__file__).with_name("gpu_workloads.py"))
_SHARING_THE_GPU = 4  # processes; more would only wait for each other
_PIECES = 8  # of a conformance suite
_LOCK = threading.Lock()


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


def write_report(out: Path) -> None:
    with _LOCK:
        draft = out / "report.md.new"
        draft.write_text(gpu_report.report(out), encoding="utf-8")
        draft.replace(out / "report.md")


class Part:
    """The jobs of one part, with their folder of logs and their deadline."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.options, self.folder, self.has_failed = options, options.out / name, False
        self.deadline = time.monotonic() + 60 * options.minutes
        self.folder.mkdir(parents=True, exist_ok=True)
        for earlier in self.folder.glob("*.log"):
            earlier.unlink()

    def log_of(self, job: str) -> Path:
        return self.folder / f"{job}.log"

    def fail(self, job: str, why: str) -> None:
        self.has_failed = True
        with self.log_of(job).open("a", encoding="utf-8") as log:
            print(f"\n{gpu_report.FAILED}: {why}", file=log)

    def python(self, job: str, arguments: Sequence[str]) -> str | None:
        """Run a Python process into the job's log. Returns what went wrong, if anything did."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            return "the time ran out before it began"
        with self.log_of(job).open("ab") as log:
            try:
                command = [sys.executable, "-u", *arguments]
                status = subprocess.run(command, stdout=log, stderr=log, timeout=seconds).returncode
            except subprocess.TimeoutExpired:
                return "the time ran out"
        return f"it ended with the status {status}" if status else None

    def run(self, job: str, arguments: Sequence[str], must_say: str = "") -> None:
        if why := self.python(job, arguments):
            self.fail(job, why)
        elif not re.search(must_say, gpu_report.read(self.log_of(job))):
            self.fail(job, "nothing ran")
        write_report(self.options.out)

    def each_case(self, task: str, side: str, precision: str, cases: Iterable[str]) -> None:
        """A CUDA error spoils its process, so the cases after a failure get a new one."""
        job, left = f"{task}-{side}-{precision}", list(cases)
        job += f"-{left[0]}" if len(left) == 1 else ""
        command = [WORKER, task, "--side", side, "--precision", precision]
        command += ["--small"] * self.options.rehearse
        self.log_of(job).touch()
        while left and time.monotonic() < self.deadline:
            why = self.python(job, [*command, "--cases", *left])
            found = {x["case"]: x for x in gpu_report.records(gpu_report.read(self.log_of(job)))}
            for case in left:
                if not found.get(case, {}).get("agrees", True):
                    self.fail(job, f"{case} differs from numpy")
            if left := [case for case in left if case not in found]:
                self.fail(job, f"{left.pop(0)}: {why}")
            write_report(self.options.out)
        if left:
            self.fail(job, f"no time was left for {', '.join(left)}")

    def together(self, jobs: Iterable[Callable[[], None]], most: int = _SHARING_THE_GPU) -> None:
        with ThreadPoolExecutor(min(self.options.jobs, most)) as pool:
            list(pool.map(lambda job: job(), jobs))

    def cases(self, precision: str) -> list[str]:
        cases = ENCODERS if precision in ("float16", "bfloat16") else list(CASES)
        return [case for case in cases if case in self.options.cases]


def machine(part: Part) -> None:
    versions = [
        f"{each.name} {each.version}"
        for each in metadata.distributions()
        if re.fullmatch(r"cupy.*|jax|torch|nvidia-cudnn.*", each.name or "")
    ]
    facts = f"{', '.join(sorted(versions))}; {os.cpu_count()} CPU cores\n"
    warning = "A REHEARSAL on the CPU. Nothing here is a GPU's result.\n" * part.options.rehearse
    part.log_of("backends").write_text(warning + facts, encoding="utf-8")
    part.run("backends", ["-m", "lodflow", "backends"])


def _conformance(part: Part, backend: str, is_sample: bool, most: int) -> None:
    command = ["-m", "lodflow", "conformance", "--backend", backend, *["--sample"] * is_sample]
    pieces = [f"{at + 1}/{_PIECES}" for at in range(_PIECES)]
    jobs = [
        partial(part.run, f"conformance-{at}", [*command, "--part", piece], "passed")
        for at, piece in enumerate(["1/200"] if part.options.rehearse else pieces, 1)
    ]
    part.together(jobs, most)


def cupy(part: Part) -> None:
    _conformance(part, "cupy", False, _SHARING_THE_GPU)


def kernels(part: Part) -> None:
    """Each test that takes the fixture `cuda`, on the GPU."""
    chosen = "gpu and (products or 48_kb or cache)" if part.options.rehearse else "gpu"
    command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", chosen]
    paths = [
        x for x in sorted(TESTS.glob("test_*.py")) if re.search(r"\(cuda\b", gpu_report.read(x))
    ]
    if part.options.rehearse:
        paths = [x for x in paths if x.stem in ("test_kernels", "test_recurrent", "test_attention")]
    part.together(partial(part.run, x.stem, [*command, str(x)], r"\d+ passed") for x in paths)


def losses(part: Part) -> None:
    """The CPU's side is the slow one, so each case is a job."""
    part.together(
        partial(part.each_case, "compare", "cupy", precision, [case])
        for precision in ("float32", "float16", "bfloat16")
        for case in part.cases(precision)
    )


def timing(part: Part) -> None:
    for precision in PRECISIONS:
        for side in ("cupy", "torch"):
            part.each_case("time", side, precision, part.cases(precision))


def jax(part: Part) -> None:
    backend = "jax" if part.options.rehearse else "jax:gpu"
    _conformance(part, backend, not part.options.whole_jax_suite, _PIECES)


def jax_timing(part: Part) -> None:
    part.each_case("time", "jax", "float32", part.cases("float32"))


PARTS = {part.__name__: part for part in (cupy, kernels, losses, timing, jax, jax_timing)}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, default=Path("gpu_report"), help="the folder for logs and report")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    add("--minutes", type=float, default=8, help="the limit for each part (default 8)")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="the most processes at a time")
    add(
        "--cases",
        nargs="+",
        choices=CASES,
        default=CASES,
        metavar="CASE",
        help="only these workloads",
    )
    add("--whole-jax-suite", action="store_true", help="not just its sample; it takes longer")
    add("--rehearse", action="store_true", help="a little of each part, under the tests' emulation")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs is 1 or more")
    return options


def main() -> int:
    options, has_failed = _options(), False
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # processes share the GPU
    if options.rehearse:
        paths = [TESTS / "cuda_emulation" / "site", TESTS, os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(each) for each in paths if each)
    with tempfile.TemporaryDirectory() as scratch:
        if importlib.util.find_spec("lodflow") is None:
            offer_source_tree(Path(scratch))
        for run in (machine, *map(PARTS.__getitem__, options.parts)):
            started, part = time.monotonic(), Part(run.__name__, options)
            run(part)
            has_failed |= part.has_failed
            verdict = "FAILED" if part.has_failed else "done"
            print(f"{run.__name__}: {verdict} in {time.monotonic() - started:.0f} s", flush=True)
    write_report(options.out)
    print(gpu_report.read(options.out / "report.md"))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
