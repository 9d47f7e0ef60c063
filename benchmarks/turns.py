"""Let contenders take turns, each turn in a new process with a fixed number of threads."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "lodflow-benchmarks")
_POOLS = ("LODFLOW", "OMP", "OPENBLAS", "MKL", "RAYON")


def parser_for(description, sides):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sides", nargs="+", choices=list(sides), default=list(sides))
    parser.add_argument("--turn", choices=list(sides), help=argparse.SUPPRESS)
    return parser


def peak_mb():
    """The most memory that this process has held. Only Linux tells."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(x.split()[1]) / 1024 for x in lines if x.startswith("VmHWM")), float("nan"))


def run(arguments, measure):
    """Each side's results of `measure(side)`, one a round. A side that fails is left out."""
    if arguments.turn:
        print("\n" + json.dumps({**measure(arguments.turn), "peak_mb": peak_mb()}))
        sys.exit()
    threads = {f"{pool}_NUM_THREADS": str(arguments.threads) for pool in _POOLS}
    results = {side: [] for side in arguments.sides}
    for _ in range(arguments.rounds):
        for side in list(results):
            command = [sys.executable, *sys.argv, "--turn", side]
            done = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)
            if done.returncode:
                print(f"{side} is left out:", *done.stderr.splitlines()[-1:], file=sys.stderr)
                del results[side]
            else:
                results[side].append(json.loads(done.stdout.splitlines()[-1]))
    return results


def print_table(title, columns, rows):
    print(f"| {title} | " + " | ".join(columns) + " |\n|" + "---|" * (len(columns) + 1))
    for name, cells in rows.items():
        print(f"| {name} | " + " | ".join(cells) + " |")
