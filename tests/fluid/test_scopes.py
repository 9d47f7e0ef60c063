"""Scopes, and the tensors that they hold."""

import numpy as np
import pytest

from lodflow import fluid
from lodflow.errors import ArgumentTypeError, IndexRangeError


def test_scope_guard_takes_a_label_until_a_scope_is_needed():
    exe = fluid.Executor(fluid.CPUPlace())
    with fluid.scope_guard("head"):
        result = fluid.layers.fc(fluid.data("x", [-1, 3]), 2)
        with pytest.raises(ArgumentTypeError, match="'head' is not a scope"):
            exe.run(fluid.default_startup_program())
    exe.run(fluid.default_startup_program())
    assert exe.run(feed={"x": np.ones((4, 3), "float32")}, fetch_list=[result])[0].shape == (4, 2)
    with pytest.raises(ArgumentTypeError, match="with the brackets"):
        fluid.scope_guard(fluid.Scope)


@pytest.mark.parametrize(("kind", "dtype"), [("float", "float32"), ("double", "float64")])
def test_single_elements_are_read_and_written(kind, dtype):
    weights = fluid.layers.create_global_var([2, 3], 1.5, dtype, persistable=True)
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    (before,) = exe.run(fetch_list=[weights], return_numpy=False)
    tensor = fluid.global_scope().find_var(weights.name).get_tensor()
    getattr(tensor, f"_set_{kind}_element")(4, -2)
    (after,) = exe.run(fetch_list=[weights * 2], return_numpy=False)
    read = f"_get_{kind}_element"
    assert [getattr(after, read)(offset) for offset in range(6)] == [3, 3, 3, 3, -4, 3]
    assert getattr(before, read)(4) == 1.5
    with pytest.raises(IndexRangeError, match=r"offset 6 .* 6 elements"):
        getattr(after, read)(6)
