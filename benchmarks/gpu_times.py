"""Time the workloads on a GPU, and print a JSON line for each. `gpu_check.py` runs this."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable

import lodflow_models
import workloads
from workloads import WORKLOADS, Step, Workload

SIZES = {"base": (1, 1), "large": (8, 4)}  # times the batch, and times the width
_MAX_STEPS = 100


def _builders(side: str, sizes: Workload, precision: str) -> dict[str, Callable[[], Step]]:
    if side != "torch":
        backend = "jax:gpu" if side == "jax" else side
        return {side: functools.partial(lodflow_models.make_step, sizes, backend)}
    import torch
    import torch_models

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    return {
        f"torch {form}": functools.partial(torch_models.make_step, sizes, form, "cuda")
        for form in torch_models.MODELS[sizes.model].FORMS
    }


def measure(sizes: Workload, sides: list[str], precision: str, rounds: int) -> dict[str, float]:
    """Each side's best median, in ms a step, over passes that take turns.

    An untimed pass comes first, so that no side compiles or tunes for a shape while it is timed.
    """
    batches = workloads.make_batches(dataclasses.replace(sizes, steps=min(sizes.steps, _MAX_STEPS)))
    steps = {
        name: build() for side in sides for name, build in _builders(side, sizes, precision).items()
    }
    best = dict.fromkeys(steps, math.inf)
    for is_timed in [False] + [True] * rounds:
        for name, step in steps.items():
            median = workloads.measure(step, batches).ms_per_step
            best[name] = min(best[name], median) if is_timed else best[name]
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--sides", nargs="+", default=["cupy", "jax", "torch"])
    parser.add_argument("--precision", choices=["float32", "tf32"], default="float32")
    parser.add_argument("--rounds", type=int, default=3, help="timed passes (default 3)")
    options = parser.parse_args()
    os.environ["LODFLOW_CUDA_PRECISION"] = options.precision
    os.environ["LODFLOW_JAX_PRECISION"] = "highest" if options.precision == "float32" else "high"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for size in options.sizes:
        for name in options.workloads:
            sizes = WORKLOADS[name].scaled(*SIZES[size])
            times = measure(sizes, options.sides, options.precision, options.rounds)
            facts = {"workload": name, "size": size, "precision": options.precision, "ms": times}
            print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
