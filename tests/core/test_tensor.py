import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import errors, nn

NEST = [[[1], [2, 3]], [], [[], [4, 5, 6]], [[7]]]


@pytest.mark.parametrize(
    "key", [0, 1, -2, slice(1, None), slice(None, None, -1), slice(3, 1), slice(-9, 9, 2)], ids=repr
)
def test_indexing_by_sequence_is_that_of_lists(key):
    x = lf.tensor(NEST)
    assert x[key].tolist() == lf.compile(lambda x: x[key])(x).tolist() == NEST[key]


def test_picking_and_iterating():
    x = lf.tensor(NEST)
    assert x[[2, 0, 2]].tolist() == [NEST[2], NEST[0], NEST[2]]
    assert x[np.array([True, False, False, True])].tolist() == [NEST[0], NEST[3]]
    assert x[2][1][-1].item() == 6
    assert [each.tolist() for each in x] == NEST
    assert 5 in x and 9 not in x and "five" not in x


def test_later_indices_act_within_rows():
    x = lf.tensor(np.arange(6).reshape(3, 2), lengths=[1, 2])
    assert x[:, 1].tolist() == [[1], [3, 5]]
    assert x[1, ::-1].tolist() == [[3, 2], [5, 4]]


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "eq", "ne", "lt", "le", "gt", "ge"],
)
def test_operators_keep_the_lod_on_either_side(name):
    apply, rows = getattr(operator, name), np.array([1, 2, 3], "float32")
    x = lf.tensor(rows, lengths=[2, 0, 1])
    for other in (2, np.float32(2), np.array([3, 2, 1], "float32")):
        for result, wanted in [
            (apply(x, other), apply(rows, other)),
            (apply(other, x), apply(other, rows)),
        ]:
            assert result.lod == x.lod and result.dtype == wanted.dtype
            assert_allclose(result.numpy(), wanted, rtol=1e-6)


def test_unary_and_logical_operators():
    x, mask = lf.tensor([[-1], [2, 0]]), np.array([True, True, False])
    assert [y.numpy().tolist() for y in (-x, +x, abs(x))] == [[1, -2, 0], [-1, 2, 0], [1, 2, 0]]
    for apply in (operator.and_, operator.or_, operator.xor):
        assert_array_equal(apply(x >= 0, mask).numpy(), apply(x.numpy() >= 0, mask))
    assert (mask & ~(x > 0)).tolist() == [[True], [False, False]]
    assert (x == object()) is False and (x != "text") is True


def test_a_scalar_acts_as_a_number():
    x = lf.tensor(1.256)
    assert (int(x), bool(x), round(x, 2), f"{x:.1f}") == (1, True, 1.26, "1.3")
    assert "abc"[lf.tensor(1)] == "b" and list(range(lf.tensor(2))) == [0, 1]


def test_numpy_functions_read_a_tensor():
    x = lf.tensor([[0.0], [1, 2]])
    assert_allclose(np.exp(x), np.exp([0, 1, 2]), rtol=1e-6)
    assert (float(np.sum(x)), float(np.mean(x)), float(np.max(x))) == (3, 1, 2)
    total = np.ones(3)
    total += x
    assert_array_equal(total, [1, 2, 3])
    assert_array_equal(np.array([5, 6, 7])[lf.tensor([2, 0])], [7, 5])
    assert np.isfinite(lf.tensor(1.0, requires_grad=True))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(clone):
    x = clone(lf.tensor([[1.0], [], [2, 3]], requires_grad=True))
    assert x.tolist() == [[1], [], [2, 3]] and x.requires_grad
    assert not clone(x * 2).requires_grad
    parameter = nn.Parameter([1.0], requires_grad=False)
    twin = clone(parameter)
    twin.assign([2.0])
    assert type(twin) is nn.Parameter and not twin.requires_grad and parameter.item() == 1


@pytest.mark.parametrize("run", [lambda f: f, lf.compile], ids=["eager", "compiled"])
def test_augmented_assignment_writes_to_a_variable(run):
    weight, count = nn.Parameter([4.0]), lf.Variable(0)

    @run
    def step():
        for variable in [weight]:
            gradient = lf.grad((variable * variable).sum(), variable)
            with lf.no_grad():
                variable -= 0.25 * gradient
        operator.iadd(count, 1)

    step()
    step()
    assert (weight.item(), count.item()) == (1, 2)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x: x[4], errors.IndexRangeError, "4 sequences"),
        (lambda x: x[0, 1], errors.IndexRangeError, r"x\[i\]\[j\]"),
        (lambda x: x[x > 1], errors.ShapeError, "sequence_filter"),
        (lambda x: bool(x), errors.ShapeError, "not one number"),
        (lambda x: f"{x:.2f}", errors.ShapeError, "not one number"),
        (lambda x: len(x.sum()), errors.ArgumentTypeError, "no length"),
        (lambda x: int(lf.tensor(np.nan)), errors.ArgumentError, "nan"),
        (lambda x: range(x.mean()), errors.DTypeError, "not an index"),
        (lambda x: operator.setitem(x, 0, 1), errors.ArgumentTypeError, "in place"),
        (lambda x: setattr(x, "requires_grad", True), errors.ArgumentTypeError, "lodflow.tensor"),
        (lambda x: x.backward(), errors.UnknownAttributeError, "minimize"),
        (lambda x: x.size(0), errors.UnknownAttributeError, "x.shape"),
        (lambda x: x.sum(dim=0), errors.ArgumentTypeError, r"(?s)'dim'.*axis=None"),
        (lambda x: lf.Tensor([1]), errors.ArgumentTypeError, "lodflow.tensor"),
        (lambda x: np.exp(nn.Parameter([1.0])), errors.GradientError, "np.exp"),
        (lambda x: operator.isub(nn.Parameter([1.0]), 1), errors.GradientError, "no_grad"),
        (lambda x: nn.Parameter([1]), errors.DTypeError, "int64 cannot have a gradient"),
        (lambda x: lf.Variable(x), errors.LoDError, "differ in length"),
        (lambda x: lf.Variable([1]).assign([1, 2]), errors.ShapeError, "keeps its shape"),
    ],
)
def test_mistakes(mistake, kind, words):
    with pytest.raises(kind, match=words) as caught:
        mistake(lf.tensor(NEST))
    assert {str(entry.path) for entry in caught.traceback} == {__file__}
    assert caught.value.fix and caught.value.site.filename == __file__


def test_setting_data_is_a_checked_assignment():
    weight = nn.Parameter([1.0, 2.0])
    weight.data = lf.tensor([3.0, 4.0])
    with pytest.raises(errors.ShapeError, match="keeps its shape"):
        weight.data = np.ones(1)
    assert (weight * 2).tolist() == [6, 8]


def test_hints_do_not_pass_for_attributes():
    assert not hasattr(lf.tensor(1), "size") and np.size(lf.tensor([1, 2])) == 2
