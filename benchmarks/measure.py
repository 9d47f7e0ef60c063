"""Time one framework in this process, and print a line of JSON for each workload.

python benchmarks/measure.py lodflow --only bigru_train --threads 1
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import resource
import sys
from pathlib import Path
from typing import Any

import lac
import workloads
from workloads import WORKLOADS, Batch, Step, Workload

SIDES = ("lodflow", "native", "fluid", "torch")  # the first is `lodflow.fluid`


def _tune_paddle(replicas: int) -> None:
    os.environ["CPU_NUM"] = str(replicas)
    os.environ.setdefault("FLAGS_eager_delete_tensor_gb", "-1")  # keep buffers between steps
    info = Path("/proc/cpuinfo")
    if info.exists() and {"AuthenticAMD", "avx2"} <= set(info.read_text().split()):
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")  # or its MKL takes much slower kernels


def _make_step(side: str, form: str | None, sizes: Workload, threads: int) -> Step:
    if side == "native":
        import lodflow_models

        return lodflow_models.make_step(sizes)
    if side == "torch":
        import torch_models

        return torch_models.make_step(sizes, form or torch_models.MODELS[sizes.model].FORMS[0])
    import fluid_models

    if side == "fluid":
        from paddle import fluid
    else:
        from lodflow import fluid
    return fluid_models.make_step(fluid, sizes, form or "executor", threads)


def _with_one_long(batch: Batch, length: int) -> Batch:
    import numpy as np

    ids = np.concatenate([np.resize(batch.ids, length), batch.ids[batch.lengths[0] :]])
    return Batch(ids, np.r_[length, batch.lengths[1:]], batch.labels)


def _peak_mb() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak >> (20 if sys.platform == "darwin" else 10)


def _record(name: str, options: Any) -> dict[str, Any]:
    sizes = WORKLOADS[name].scaled(options.batch_times, 1)
    sizes = dataclasses.replace(sizes, steps=min(options.steps or sizes.steps, 1000))
    batches = workloads.make_batches(sizes)
    if options.one_long:
        batches = [_with_one_long(batch, options.one_long) for batch in batches]
    step = _make_step(options.side, options.form, sizes, options.threads)
    timing, peaks = workloads.measure(step, batches), [_peak_mb()]
    for seed in range(1, (options.steps or 0) // 1000):
        batches.clear()
        batches += workloads.make_batches(sizes, seed)
        workloads.measure(step, batches)
        peaks.append(_peak_mb())
    tokens = sum(len(batch.ids) for batch in batches) // len(batches)
    return {**timing._asdict(), "tokens": tokens, "peak_mb": peaks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("--form", help="see fluid_models.py and torch_models.py")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", choices=[*WORKLOADS, *lac.WORKLOADS], action="append")
    parser.add_argument("--steps", type=int, help="peak memory is noted after each thousand")
    parser.add_argument("--batch-times", type=int, default=1, help="multiply the batch size")
    parser.add_argument("--one-long", type=int, help="the length of each batch's first sequence")
    options = parser.parse_args()
    replicas = options.threads if options.form == "parallel" else 1
    workloads.limit_threads(options.threads // replicas)
    if options.side == "fluid":
        _tune_paddle(replicas)
    for name in options.only or WORKLOADS:
        if name in lac.WORKLOADS:
            record = {"ms_per_step": lac.ms_a_sentence(name, options.side)}
        else:
            record = _record(name, options)
        print(json.dumps({"workload": name, **record}), flush=True)


if __name__ == "__main__":
    main()
