"""Throughput of single-threaded MPI ranks against one process, and the bytes that a step sends.

Each rank trains on batches of the workload's own size. "Unconnected" ranks do the same work with
no messages, which shows what this machine allows. Runs of the three kinds take turns.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import workloads

WARMUP_STEPS = 10
# For the estimate: a link's bytes a second, and the seconds that one message takes.
NETWORKS = {"10 Gbit/s": (1.25e9, 50e-6), "100 Gbit/s": (12.5e9, 5e-6)}
SMALL_COLLECTIVES = 4  # three meetings, and the ids


def count_bytes(backend: Any) -> dict[str, int]:
    """From now on, add up the bytes that this rank gives to each collective."""
    sent = {"all_reduce": 0, "all_gather": 0}

    def counted(name: str, run: Any, device: Any, given: Any, *rest: Any) -> Any:
        sent[name] += sum(x.nbytes for x in (given if isinstance(given, list) else [given]))
        return run(device, given, *rest)

    for name in sent.keys() & backend.table.keys():
        kernel = backend.table[name][0]
        backend.table[name][0] = replace(kernel, run=partial(counted, name, kernel.run))
    return sent


def train(name: str, steps: int, is_connected: bool) -> None:
    """One rank's part. Rank 0 prints the job's figures."""
    from lodflow_models import Model

    import lodflow as lf
    from lodflow import distributed, ops

    sizes = replace(workloads.WORKLOADS[name], steps=steps + WARMUP_STEPS)
    data = workloads.make_batches(sizes, seed=distributed.rank())[: sizes.steps]
    lf.set_backend("numpy")
    model = Model(sizes)
    optimizer = lf.optim.Adam(model.parameters(), workloads.ADAM_RATE)
    parallel, sent = distributed.DataParallel(model, optimizer), count_bytes(lf.get_backend())

    @lf.compile
    def step(words: lf.Tensor, labels: lf.Tensor) -> lf.Tensor:
        loss = ops.cross_entropy(model(words), labels)
        if is_connected:
            return parallel.minimize(loss, count=labels.shape[0])
        optimizer.minimize(loss)
        return loss

    def run(batches: list[workloads.Batch]) -> None:
        for batch in distributed.Batches(batches) if is_connected else batches:
            step(lf.tensor(batch.ids, lengths=batch.lengths), batch.labels).item()
        distributed.barrier()

    run(data[:WARMUP_STEPS])
    sent.update(dict.fromkeys(sent, 0))
    started = time.perf_counter()
    run(data[WARMUP_STEPS:])
    seconds = time.perf_counter() - started
    figures = {kind: count / steps for kind, count in sent.items()}
    tokens = distributed.all_reduce(sum(len(batch.ids) for batch in data[WARMUP_STEPS:])).item()
    if distributed.rank() == 0:
        print(json.dumps({**figures, "step": seconds / steps, "rate": tokens / seconds}))


def launch(ranks: int, arguments: argparse.Namespace, kind: str) -> dict[str, float]:
    places = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    mpiexec = shutil.which("mpiexec", path=places) or sys.exit("This needs mpiexec.")
    command = [mpiexec, "-n", str(ranks)] if ranks > 1 else []
    command += [sys.executable, __file__, "--as-rank", kind, "--workload", arguments.workload]
    command += ["--steps", str(arguments.steps)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def estimate(name: str, alone: float, dense: float, sparse: float) -> None:
    """Speed-ups with a rank a machine: the largest batch's time, and then ring collectives."""
    import numpy as np

    sizes = replace(workloads.WORKLOADS[name], steps=4096)
    tokens = np.array([len(batch.ids) for batch in workloads.make_batches(sizes)][: sizes.steps])
    print(f"\nAn estimate, not a measurement:\n\n| Ranks | MB a step | {' | '.join(NETWORKS)} |")
    print("|---" * (2 + len(NETWORKS)) + "|")
    for ranks in (2, 4, 8, 16, 32, 64):
        work = alone * tokens.reshape(-1, ranks).max(1).mean() / tokens.mean()
        ring, table = 2 * (ranks - 1) / ranks, 4 * sizes.vocab * sizes.embed
        is_whole = ranks * tokens.mean() > sizes.vocab
        sent = ring * dense + (ring * table if is_whole else (ranks - 1) * sparse)
        messages = 3 * (ranks - 1) + SMALL_COLLECTIVES * np.log2(ranks)
        times = (work + sent / speed + messages * delay for speed, delay in NETWORKS.values())
        gains = " | ".join(f"{ranks * alone / each:.1f}x" for each in times)
        print(f"| {ranks} | {sent / 1e6:.1f} | {gains} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["lstm_train", "bigru_train", "transformer_train"]
    parser.add_argument("--workload", choices=choices, default=choices[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.ranks < 2 or min(arguments.steps, arguments.rounds) < 1:
        parser.error("it needs 2 or more ranks, and 1 or more steps and rounds")
    workloads.limit_threads(1)
    if arguments.as_rank:
        train(arguments.workload, arguments.steps, arguments.as_rank == "connected")
        return
    ranks = arguments.ranks
    kinds = {
        "1 process": (1, "unconnected"),
        f"{ranks} ranks": (ranks, "connected"),
        f"{ranks} unconnected": (ranks, "unconnected"),
    }
    rounds = [
        [launch(count, arguments, kind) for count, kind in kinds.values()]
        for _ in range(arguments.rounds)
    ]
    print("| Run | ms a step | Tokens a second | Speed-up | Its range |\n|---|---|---|---|---|")
    for at, label in enumerate(kinds):
        step, rate = (statistics.median(x[at][key] for x in rounds) for key in ("step", "rate"))
        gains = [each[at]["rate"] / each[0]["rate"] for each in rounds]
        spread = f"{statistics.median(gains):.2f}x | {min(gains):.2f} to {max(gains):.2f}"
        print(f"| {label} | {1e3 * step:.1f} | {rate:,.0f} | {spread} |")
    dense, sparse = rounds[0][1]["all_reduce"], rounds[0][1]["all_gather"]
    print(f"\nA rank's step gives {dense / 1e6:.2f} MB of dense and {sparse / 1e6:.2f} MB of rows.")
    if sparse and ranks == 2:  # with more, the table may have travelled as a dense gradient
        estimate(arguments.workload, statistics.median(x[0]["step"] for x in rounds), dense, sparse)


if __name__ == "__main__":
    main()
