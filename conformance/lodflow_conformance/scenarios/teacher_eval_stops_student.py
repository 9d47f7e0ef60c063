"""The mistake: `eval()` is called on a teacher after `train()` on its student.

Before: Fluid 1.8.5 recorded no gradients for any layer, so the student learnt nothing.

Now: `minimize` is an error that names `eval()` and `train()`.

Source: https://github.com/PaddlePaddle/Paddle/issues/28089
"""

import warnings
from pathlib import Path
from typing import Any

from lodflow import fluid
from lodflow.errors import (
    GradientError,
)
from lodflow.fluid import dygraph, layers
from lodflow_conformance.expectations import expect_equal, refused
from lodflow_conformance.scenarios._fluid import all_ones, ones, rounded


def _models() -> tuple[Any, Any, Any]:
    student, teacher = dygraph.Linear(2, 1, all_ones()), dygraph.Linear(2, 1, all_ones())
    return student, teacher, fluid.optimizer.SGD(0.1, parameter_list=student.parameters())


def _loss(student: Any, teacher: Any) -> Any:
    x = dygraph.to_variable(ones(1, 2))
    loss = layers.mean(student(x) - teacher(x).detach())
    loss.backward()
    return loss


def mistake(folder: Path) -> None:
    with dygraph.guard(), warnings.catch_warnings(action="ignore"):
        student, teacher, sgd = _models()
        student.train()
        teacher.eval()
        with refused(GradientError, "eval() ... train()"):
            sgd.minimize(_loss(student, teacher))


def corrected(folder: Path) -> None:
    with dygraph.guard():
        student, teacher, sgd = _models()
        teacher.eval()
        student.train()
        sgd.minimize(_loss(student, teacher))
        expect_equal(rounded(student.weight), [[0.9], [0.9]])
