"""What the Fluid scenarios share."""

from typing import Any

import numpy as np

from lodflow import fluid


def started() -> Any:
    """An executor that has run the default startup program."""
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    return executor


def ones(*shape: int) -> np.ndarray:
    return np.ones(shape, "float32")


def column(*values: int, dtype: str = "int64") -> np.ndarray:
    return np.array(values, dtype).reshape(-1, 1)


def sequences(rows: np.ndarray, *lengths: list[int]) -> Any:
    return fluid.create_lod_tensor(rows, list(lengths), fluid.CPUPlace())


def all_ones(name: str | None = None) -> Any:
    """The attributes of a parameter that starts as ones, so that results can be told by eye."""
    return fluid.ParamAttr(name, initializer=fluid.initializer.Constant(1.0))


def rounded(result: Any) -> Any:
    """A fetched result as nested lists, to three decimals."""
    return np.array(result, "float64").round(3).tolist()
