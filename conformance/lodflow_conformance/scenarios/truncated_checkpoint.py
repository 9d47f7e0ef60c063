"""The mistake: training resumes from a checkpoint that was copied only in part.

Before: Fluid 1.8.5 loaded a parameter file that lacked its last bytes without a word, and left the
last values as they were.

Now: the error names the file, and neither the model nor the optimizer is partly loaded.
"""

from pathlib import Path

import lodflow as lf
from lodflow import nn, ops
from lodflow.errors import CheckpointError
from lodflow_conformance.expectations import expect_equal, refused


def _trained(steps: int) -> tuple[nn.Module, lf.optim.Optimizer]:
    model = nn.Linear(3, 2)
    optimizer = lf.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.minimize(model(ops.ones((1, 3))).sum())
    return model, optimizer


def _state(model: nn.Module, optimizer: lf.optim.Optimizer) -> list[object]:
    return [x.tolist() for x in (*model.parameters(), *optimizer.state_dict().values())]


def mistake(folder: Path) -> None:
    path = folder / "model.safetensors"
    lf.io.save_checkpoint(path, *_trained(2))
    path.write_bytes(path.read_bytes()[:-8])
    model, optimizer = _trained(1)
    before = _state(model, optimizer)
    with refused(CheckpointError, "model.safetensors is truncated"):
        lf.io.load_checkpoint(path, model, optimizer)
    expect_equal(_state(model, optimizer), before)


def corrected(folder: Path) -> None:
    path, saved, resumed = folder / "model.safetensors", _trained(2), _trained(1)
    lf.io.save_checkpoint(path, *saved)
    lf.io.load_checkpoint(path, *resumed)
    expect_equal(_state(*resumed), _state(*saved))
