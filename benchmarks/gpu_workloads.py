"""Time workloads on a GPU, or compare their first results with the CPU's.

python benchmarks/gpu_workloads.py time --side cupy --cases lstm_train bert_infer

It prints a line of JSON for each case, and stops at the first that raises or hangs.
`gpu_check.py` runs it, and starts it again for the other cases.
"""

from __future__ import annotations

import argparse
import faulthandler
import json
import math
import os
from dataclasses import replace
from typing import Any

import gpu_encoder
import workloads
from workloads import WORKLOADS, Batch, Step, Workload

_BERT = Workload("bert", "encoder", 9, 32, vocab=30522, embed=768, hidden=3072, layers=12)
CASES = {
    **WORKLOADS,
    "bert_infer": _BERT,
    "bert_infer_long": _BERT,
    "bert_train": replace(_BERT, model="transformer"),
    **{f"{name}_large": sizes.scaled(8, 4) for name, sizes in WORKLOADS.items()},
}
ENCODERS = [name for name, sizes in CASES.items() if sizes.model == "encoder"]
PRECISIONS = ("float32", "tf32", "float16", "bfloat16")  # the last two for `ENCODERS` only
_MAX_STEPS, _ROUNDS = 100, 3
_LONGER, _LONGEST = 6, 512  # for "bert_infer_long"
_SECONDS_A_CASE = 150
_TOLERANCES = {"float32": 1e-3, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}
_OTHER_TAGS = 0.01  # the share that may differ, since two paths can be all but tied


def _sizes(case: str, small: bool) -> Workload:
    sizes = replace(CASES[case], steps=min(CASES[case].steps, _MAX_STEPS))
    if not small:
        return sizes
    embed = 2 * workloads.HEAD_WIDTH if sizes.model in ("encoder", "transformer") else 6
    return replace(
        sizes, steps=1, batch=min(sizes.batch, 2), vocab=50, embed=embed, hidden=5, layers=1
    )


def _batches(case: str, sizes: Workload) -> list[Batch]:
    batches = workloads.make_batches(sizes)
    if not case.endswith("_long"):
        return batches
    import numpy as np

    lengths = [(_LONGER * batch.lengths).clip(max=_LONGEST) for batch in batches]
    pairs = zip(batches, lengths, strict=True)
    return [Batch(np.resize(x.ids, each.sum()), each, x.labels) for x, each in pairs]


def _dtype(precision: str) -> str:
    return "float32" if precision == "tf32" else precision


def _lodflow_step(sizes: Workload, backend: str, precision: str) -> Step:
    if sizes.model == "encoder":
        return gpu_encoder.lodflow_step(sizes, backend, _dtype(precision))
    import lodflow_models

    return lodflow_models.make_step(sizes, backend)


def _torch_steps(sizes: Workload, precision: str, device: str) -> dict[str, Step]:
    import torch
    import torch_models

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    if sizes.model == "encoder":
        forms = gpu_encoder.TORCH_FORMS
        return {x: gpu_encoder.torch_step(sizes, x, device, _dtype(precision)) for x in forms}
    forms = torch_models.MODELS[sizes.model].FORMS
    return {form: torch_models.make_step(sizes, form, device) for form in forms}


def time_case(case: str, side: str, precision: str, small: bool) -> dict[str, Any]:
    """For each form, the best median of some passes, in ms a step.

    An untimed pass comes first, so that nothing compiles or tunes for a shape while it is timed.
    """
    sizes = _sizes(case, small)
    if side == "torch":
        steps = _torch_steps(sizes, precision, "cpu" if small else "cuda")
    else:
        backend = "jax:gpu" if side == "jax" and not small else side
        steps = {side: _lodflow_step(sizes, backend, precision)}
    batches, best = _batches(case, sizes), dict.fromkeys(steps, math.inf)
    for is_timed in [False] + [True] * (1 if small else _ROUNDS):
        for form, step in steps.items():
            median = workloads.measure(step, batches).ms_per_step
            best[form] = min(best[form], median) if is_timed else best[form]
    return {"ms": best}


def compare_case(case: str, side: str, precision: str, small: bool) -> dict[str, Any]:
    """How far the first results are from the CPU's, relative to the largest of those."""
    import numpy as np

    sizes = _sizes(case, small)
    first, second, *_ = _batches(case, sizes)
    # On a batch that comes again, the loss shows what the gradient did.
    batches = [first] if sizes.model in ("encoder", "tagger") else [first, first, second]
    wanted, found = (
        np.array([*map(_lodflow_step(sizes, *how), batches)], "float64")
        for how in (("numpy", "float32"), (side, precision))
    )
    if sizes.model == "tagger":
        error, limit = np.mean(found != wanted), _OTHER_TAGS
    else:
        error, limit = np.abs(found - wanted).max() / np.abs(wanted).max(), _TOLERANCES[precision]
    losses = {"numpy": wanted.tolist(), side: found.tolist()} if wanted.ndim == 1 else {}
    return {"error": float(error), "agrees": bool(error <= limit), **losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", choices=["time", "compare"])
    parser.add_argument("--side", choices=["cupy", "jax", "torch"], default="cupy")
    parser.add_argument("--precision", choices=PRECISIONS, default=PRECISIONS[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, metavar="CASE", help="default: all")
    parser.add_argument("--small", action="store_true", help="tiny sizes, with peers on the CPU")
    options = parser.parse_args()
    task, side, precision = options.task, options.side, options.precision
    possible = list(CASES) if _dtype(precision) == "float32" else ENCODERS
    if not set(options.cases or ()) <= set(possible):
        parser.error(f"{precision} is only for {' and '.join(ENCODERS)}")
    if (task, side) == ("compare", "torch"):
        parser.error("PyTorch starts from other weights, so it can only be timed")
    os.environ["LODFLOW_CUDA_PRECISION"] = "tf32" if precision == "tf32" else "float32"
    os.environ["LODFLOW_JAX_PRECISION"] = "high" if precision == "tf32" else "highest"
    os.environ["LODFLOW_DISABLE_KERNELS"] = "numba"  # compiling would take longer than it saves
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    run = time_case if task == "time" else compare_case
    for case in options.cases or possible:
        faulthandler.dump_traceback_later(_SECONDS_A_CASE, exit=True)
        facts = {"case": case, "side": side, "precision": precision}
        print(json.dumps({**facts, **run(case, side, precision, options.small)}), flush=True)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
