"""Time a training step of a BiGRU classifier in lodflow and in PyTorch, in alternating runs.

python benchmarks/bigru_train.py --threads 1
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
from collections.abc import Callable

import workloads
from workloads import BIGRU_TRAIN, Step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    parser.add_argument("--backend", default="numpy", help="lodflow's backend (default numpy)")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default 3)")
    parser.add_argument("--no-torch", action="store_true", help="time lodflow alone")
    options = parser.parse_args()
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds are 1 or more")
    workloads.limit_threads(options.threads)
    import lodflow_models  # only now, since NumPy sizes its threads when it loads

    builders: dict[str, Callable[[], Step]] = {
        "lodflow": functools.partial(lodflow_models.make_step, BIGRU_TRAIN, options.backend)
    }
    if not options.no_torch:
        if importlib.util.find_spec("torch") is None:
            parser.error("PyTorch is not installed: pip install torch, or pass --no-torch")
        import torch_models

        builders["PyTorch"] = functools.partial(torch_models.make_step, BIGRU_TRAIN, "packed")
    batches = workloads.make_batches()
    timings = workloads.compare(builders, batches, options.rounds)
    gflops = workloads.best_sgemm_gflops()
    floor, ours = workloads.floor_ms(BIGRU_TRAIN, batches, gflops), timings["lodflow"].ms_per_step

    print(f"{BIGRU_TRAIN.name}, threads: {options.threads}, backend: {options.backend}")
    for name, (step_ms, first_ms) in timings.items():
        print(f"{name:12}{step_ms:7.1f} ms a step   (first step {first_ms / 1e3:.2f} s)")
    print(f"{'sgemm floor':12}{floor:7.1f} ms a step   ({gflops:.0f} GFLOP/s)")
    print(f"lodflow takes {ours / floor:.2f}x the floor")
    if "PyTorch" in timings:
        print(f"lodflow is {timings['PyTorch'].ms_per_step / ours:.2f}x as fast as PyTorch")


if __name__ == "__main__":
    main()
