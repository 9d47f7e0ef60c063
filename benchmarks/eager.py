"""Time small training steps that run op by op, where the cost is Python's.

python benchmarks/eager.py --fluid-python PYTHON

lodflow's native API is compared with PyTorch, and its dygraph with Fluid's. Fluid runs this file
too, so it keeps to Python 3.7.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

PAIRS = {"native": "torch", "dygraph": "fluid"}
WORKLOADS = ("cell", "mlp", "ragged")
WIDTH, CLASSES, WORDS, ROWS, STEPS = 32, 5, 500, 8, 16


def _batch(seed: int) -> dict[str, Any]:
    """The lengths of `ragged` are new in every batch."""
    random = np.random.RandomState(seed)
    lengths = random.randint(1, 30, ROWS)
    return {
        "items": random.rand(STEPS, ROWS, WIDTH).astype("float32"),
        "lengths": lengths.tolist(),
        "ids": random.randint(0, WORDS, lengths.sum()).astype("int64"),
        "labels": random.randint(0, CLASSES, ROWS).astype("int64"),
    }


def _loss(workload: str, f: Any, batch: dict[str, Any]) -> Any:
    """The three models, in the functions and layers `f` of one framework."""
    if workload == "cell":  # a gated recurrence, written by hand
        items = f.tensor(batch["items"])
        x = items[0]
        for step in range(1, STEPS):
            gate, new = f.halves(f.wide(f.join([items[step], x])))
            gate = f.sigmoid(gate)
            x = gate * x + (1 - gate) * f.tanh(new)
    elif workload == "mlp":
        x = f.tensor(batch["items"][0])
        for layer, norm in zip(f.layers, f.norms):  # noqa: B905
            x = norm(x + f.dropout(f.relu(layer(x))))
    else:
        x = f.embed(batch)
        for layer in f.layers:
            x = x + f.tanh(layer(x)) * 0.5
        x = f.pool(x, batch["lengths"])
    return f.cross_entropy(f.out(x), batch["labels"])


class _Native:
    def __init__(self) -> None:
        import lodflow as lf
        from lodflow import nn, ops

        self.wide, self.out = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
        self.norms, table = [nn.LayerNorm(WIDTH) for _ in range(4)], nn.Embedding(WORDS, WIDTH)
        self.tensor, self.dropout = lf.tensor, nn.Dropout(0.1)
        self.sigmoid, self.tanh, self.relu = ops.sigmoid, ops.tanh, ops.relu
        self.join, self.halves = lambda xs: ops.concat(xs, 1), lambda x: ops.split(x, 2, 1)
        self.embed = lambda batch: table(lf.tensor(batch["ids"], lengths=batch["lengths"]))
        self.pool = lambda x, lengths: ops.sequence_pool(x, "mean")
        self.cross_entropy = lambda x, labels: ops.cross_entropy(x, lf.tensor(labels))
        modules = [self.wide, self.out, table, *self.layers, *self.norms]
        self.optimizer = lf.optim.Adam([x for each in modules for x in each.parameters()])

    def train(self, loss: Any) -> float:
        self.optimizer.minimize(loss)
        return loss.item()


class _Torch:
    def __init__(self) -> None:
        import torch
        from torch import nn

        self.wide, self.out = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
        self.norms, table = [nn.LayerNorm(WIDTH) for _ in range(4)], nn.Embedding(WORDS, WIDTH)
        self.tensor, self.dropout = torch.from_numpy, nn.Dropout(0.1)
        self.sigmoid, self.tanh, self.relu = torch.sigmoid, torch.tanh, torch.relu
        self.join, self.halves = lambda xs: torch.cat(xs, 1), lambda x: x.chunk(2, 1)
        self.embed = lambda batch: table(torch.from_numpy(batch["ids"]))
        self.pool = lambda x, sizes: torch.segment_reduce(x, "mean", lengths=torch.tensor(sizes))
        self.cross_entropy = lambda x, y: nn.functional.cross_entropy(x, torch.from_numpy(y))
        modules = nn.ModuleList([self.wide, self.out, table, *self.layers, *self.norms])
        self.optimizer = torch.optim.Adam(modules.parameters(), fused=True)

    def train(self, loss: Any) -> float:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


class _Dygraph:
    """Dygraph has no sequence ops, so `ragged` pools with a matrix."""

    def __init__(self, fluid: Any) -> None:
        fluid.enable_dygraph(fluid.CPUPlace())
        nn, layers, tensor = fluid.dygraph, fluid.layers, fluid.dygraph.to_variable
        self.wide, self.out = nn.Linear(2 * WIDTH, 2 * WIDTH), nn.Linear(WIDTH, CLASSES)
        self.layers = [nn.Linear(WIDTH, WIDTH) for _ in range(4)]
        self.norms, table = [nn.LayerNorm(WIDTH) for _ in range(4)], nn.Embedding([WORDS, WIDTH])
        self.tensor, self.dropout = tensor, lambda x: layers.dropout(x, 0.1)
        self.sigmoid, self.tanh, self.relu = layers.sigmoid, layers.tanh, layers.relu
        self.join, self.halves = lambda xs: layers.concat(xs, 1), lambda x: layers.split(x, 2, 1)
        self.embed = lambda batch: table(tensor(batch["ids"]))
        self.pool = lambda x, lengths: layers.matmul(
            tensor(np.repeat(np.diag(1 / np.array(lengths, "float32")), lengths, 1)), x
        )
        self.cross_entropy = lambda x, labels: layers.mean(
            layers.softmax_with_cross_entropy(x, tensor(labels[:, None]))
        )
        modules = [self.wide, self.out, table, *self.layers, *self.norms]
        parameters = [x for each in modules for x in each.parameters()]
        self.optimizer = fluid.optimizer.Adam(parameter_list=parameters)

    def train(self, loss: Any) -> float:
        loss.backward()
        self.optimizer.minimize(loss)
        self.optimizer.clear_gradients()
        return float(loss.numpy()[0])


def make_step(side: str, workload: str) -> Callable[[dict[str, Any]], float]:
    if side in ("native", "torch"):
        f: Any = _Native() if side == "native" else _Torch()
    else:
        f = _Dygraph(importlib.import_module(f"{'paddle' if side == 'fluid' else 'lodflow'}.fluid"))
    return lambda batch: f.train(_loss(workload, f, batch))


def _ms_a_step(side: str, workload: str, steps: int) -> float:
    step, times = make_step(side, workload), []
    for batch in map(_batch, range(steps + 2)):
        start = time.perf_counter()
        if not np.isfinite(step(batch)):
            sys.exit(f"{side}: the loss of {workload} is not finite.")
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[2:])


def _compare(pythons: dict[str, str], steps: int, rounds: int) -> None:
    """Print each side's best median. Every turn is a new process."""
    environment = dict(os.environ, OMP_NUM_THREADS="1", LODFLOW_NUM_THREADS="1")
    environment.setdefault("MKL_DEBUG_CPU_TYPE", "5")  # or Fluid's MKL is slow on AMD
    best: dict[str, dict[str, float]] = {}
    for side in list(pythons) * rounds:
        command = [pythons[side], __file__, f"--side={side}", f"--steps={steps}"]
        found = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
        best[side] = {name: min(ms, best.get(side, found)[name]) for name, ms in found.items()}
    print("| ms a step | lodflow | Peer | Speed-up |\n|---|---|---|---|")
    for side, peer in PAIRS.items():
        for name, ms in best[side].items():
            theirs = best.get(peer, {}).get(name)
            cells = f"{theirs:.2f} | {theirs / ms:.2f}x" if theirs else " | "
            print(f"| {name}, {side} against {peer} | {ms:.2f} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fluid-python", help="a Python with paddlepaddle 1.8.5")
    parser.add_argument("--side", choices=[*PAIRS, *PAIRS.values()], help="time only this, here")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.steps, options.rounds) < 1:
        parser.error("--steps and --rounds are 1 or more")
    if options.side:
        print(json.dumps({x: _ms_a_step(options.side, x, options.steps) for x in WORKLOADS}))
        return
    pythons = dict.fromkeys(PAIRS, sys.executable)
    if importlib.util.find_spec("torch"):
        pythons["torch"] = sys.executable
    if options.fluid_python:
        pythons["fluid"] = options.fluid_python
    _compare(pythons, options.steps, options.rounds)


if __name__ == "__main__":
    main()
