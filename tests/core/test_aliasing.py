"""Tensors are immutable: nothing that a call returned changes later, and no write gets through."""

import contextlib
import inspect
import itertools

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, nn, ops
from lodflow_core.base import trees

SHAPES = [(), (1,), (3,), (1, 1), (3, 2)]
METHODS = ["astype", "reshape", "transpose", "sum", "mean", "max", "__getitem__", "__pow__"]
METHODS += ["__pos__", "detach", "__mul__", "__add__"]
CALLS = {
    **{name: getattr(ops, name) for name in ops.__all__ if inspect.isfunction(getattr(ops, name))},
    **{f"x.{name}": getattr(lf.Tensor, name) for name in METHODS},
    **{f"x.{name}": getattr(lf.Tensor, name).fget for name in ("T", "values", "data")},
    "tensor": lf.tensor,
    "from_dlpack": lf.from_dlpack,
    "compile": lf.compile(lambda x: x),
    "Dropout": nn.Dropout(0.5).eval(),
    "TensorArray": lambda x: ops.TensorArray().append(x).read(0),
    "cond": lambda x: ops.cond(True, lambda: x, lambda: x),
    "while_loop": lambda x: ops.while_loop(lambda x: False, lambda x: x, x),
    "dropout": lambda x, *rest: ops.dropout(x, *rest or (0.5,), training=bool(rest)),
    "clip_by_value": lambda x: lf.optim.clip_by_value([x], 9.0),
}


def arguments_that_change_nothing(x):
    seconds = [None, 0, 1, 0.0, (), ..., slice(None), x.shape, x.dtype, tuple(range(x.ndim)), x]
    return [(x,), ([x],), (True, x, x), (x, None, None), *((x, each) for each in seconds)]


@pytest.mark.filterwarnings("ignore:.*traced 32 times")
@pytest.mark.parametrize("name", CALLS)
def test_no_result_changes_with_a_parameter(name):
    for shape, has_gradient in itertools.product(SHAPES, (True, False)):
        p = nn.Parameter(np.full(shape, 2, "float32"))
        optimizer, results = lf.optim.SGD([p], 1.0), []
        optimizer.minimize(p.sum())  # from here on it is updated in place
        for arguments in arguments_that_change_nothing(p):
            if name.startswith("x.") and arguments[0] is not p:
                continue
            mode = contextlib.nullcontext() if has_gradient else lf.no_grad()
            with contextlib.suppress(TypeError, lf.LodflowError), mode:
                results += trees.flatten(CALLS[name](*arguments))[0]
        before = [np.array(each) for each in results]
        optimizer.minimize(p.sum())
        for now, then in zip(results, before, strict=True):
            np.testing.assert_array_equal(np.array(now), then)


@pytest.mark.parametrize("wrap", [lf.compile, lambda function: function])
def test_a_result_keeps_the_value_from_before_an_update_in_the_same_step(wrap):
    p = nn.Parameter([2.0])

    def step():
        kept = [p.values, p.astype("float32"), ops.reshape(p, [1]), ops.concat([p])]
        with lf.no_grad():
            p.assign(p + 1)
        return kept

    assert [each.item() for each in wrap(step)()] == [2] * 4


@pytest.mark.parametrize("name", ["lod", "shape", "dtype", "data"])
def test_a_tensors_parts_cannot_be_set(name):
    x = lf.tensor([[1.0], [2.0, 3.0]])
    with pytest.raises(errors.ArgumentTypeError, match="cannot be set"):
        setattr(x, name, getattr(x, name))


def test_data_changes_a_parameter_only_through_assignment():
    gru, x = nn.GRU(128, 128), lf.tensor(np.ones((8, 128), "float32"), lengths=[8])
    compiled = lf.compile(gru)
    with lf.no_grad():
        compiled(x)
        for parameter in gru.parameters():
            with pytest.raises(errors.ArgumentTypeError, match="assign"):
                parameter.data[...] = 0.01
            parameter.data *= 0.5
        np.testing.assert_allclose(compiled(x), gru(x), atol=1e-5)
