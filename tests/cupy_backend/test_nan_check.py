"""LODFLOW_CHECK_NAN on a device that works asynchronously and updates in place."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import nn, ops
from lodflow.errors import IndexRangeError, NonFiniteError
from lodflow_core.debug import nan_check


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_first_fault_is_named_and_no_state_is_written(cuda, compiled, monkeypatch):
    nan_check.switch(True)
    table = nn.Parameter(np.array([[4], [-1], [0]], "float32"))
    optimizer = lf.optim.SGD([table], lr=4.0)

    def step(ids):
        optimizer.minimize((ops.sqrt(ops.embedding(ids, table)) * table[0]).sum())

    run = lf.compile(step) if compiled else step
    with lf.use_backend(cuda):
        for ids, error, message in (
            ([0, 1], NonFiniteError, "^sqrt made a NaN"),
            ([0, 2], NonFiniteError, "^The gradient of sqrt made an infinity"),
            ([1, 3], IndexRangeError, "id 3 is outside"),
        ):
            with pytest.raises(error, match=message):
                run(lf.tensor(ids))
            assert table.tolist() == [[4], [-1], [0]]
        run(lf.tensor([0]))
        assert table.tolist() == [[-8], [-1], [0]]
