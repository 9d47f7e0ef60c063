from collections import deque

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lodflow as lf
from lodflow import errors


def random_nest(random, depth):
    if depth == 0:
        return int(random.integers(-9, 9))
    return [random_nest(random, depth - 1) for _ in range(random.integers(0, 4))]


@pytest.mark.parametrize("depth", [1, 2, 3, 5])
def test_every_form_gives_the_tensor_back(depth):
    random = np.random.default_rng(depth)
    for _ in range(25):
        nest = random_nest(random, depth + 1)
        x = lf.tensor(nest, lod_depth=depth)
        assert x.tolist() == nest and len(x) == len(nest) and x.lod.depth == depth
        lengths = [x.lod.lengths(level) for level in range(depth)]
        for again in (
            lf.tensor(x.numpy(), lengths=lengths),
            lf.tensor(x.numpy(), offsets=x.lod.tolist()),
            lf.tensor(x.numpy(), lod=x.lod),
            lf.tensor(x.to_arrays(), lod_depth=depth),
            lf.from_padded(*x.to_padded(-99)),
        ):
            assert (again.tolist(), again.lod, again.dtype) == (nest, x.lod, x.dtype)


@pytest.mark.parametrize(
    ("data", "options", "shape", "offsets", "dtype"),
    [
        (3, {}, (), None, "int64"),
        (2.5, {}, (), None, "float32"),
        (np.float64(2), {}, (), None, "float64"),
        ([], {}, (0,), None, "int64"),
        ([], {"lod_depth": 2}, (0,), [[0], [0]], "int64"),
        ([[], []], {}, (0,), [[0, 0, 0]], "int64"),
        ([[], []], {"dtype": float}, (0,), [[0, 0, 0]], "float32"),
        ([[1, 2], [3, 4]], {}, (4,), [[0, 2, 4]], "int64"),
        ([[1, 2], [3, 4]], {"lod_depth": 0}, (2, 2), None, "int64"),
        ([[1.0, 2], [3, 4]], {}, (2, 2), None, "float32"),
        ([[1.0, 2], [3, 4]], {"lod_depth": np.int64(1)}, (4,), [[0, 2, 4]], "float32"),
        ([[[1.0, 2]], []], {}, (1, 2), [[0, 1, 1]], "float32"),
        ([[True], [False, True]], {}, (3,), [[0, 1, 3]], "bool"),
        ([range(2), (3,)], {}, (3,), [[0, 2, 3]], "int64"),
        ([np.float64(1), 2], {}, (2,), None, "float64"),
        ([np.float32(1), 2], {}, (2,), None, "float32"),
        ([np.float64(1), 2.0], {}, (2,), None, "float32"),
        ([2**63, 1], {"dtype": "uint64"}, (2,), None, "uint64"),
        ([np.ones((2, 3)), np.ones((2, 3))], {}, (4, 3), [[0, 2, 4]], "float64"),
        ([np.ones((2, 3), "f4"), []], {}, (2, 3), [[0, 2, 2]], "float32"),
        ([np.ones(1, "i4"), np.array([])], {}, (1,), [[0, 1, 1]], "int32"),
        ([[], [np.ones((2, 3))]], {}, (2, 3), [[0, 0, 1], [0, 2]], "float64"),
        (np.array([[1], [2, 3]], object), {}, (3,), [[0, 1, 3]], "int64"),
        ([np.array([1, 2], object), []], {}, (2,), [[0, 2, 2]], "int64"),
        (np.ones((2, 3, 4)), {"lod_depth": 1}, (6, 4), [[0, 3, 6]], "float64"),
        (np.ones((0, 4)), {"lengths": []}, (0, 4), [[0]], "float64"),
        (np.ones(2, ">i2"), {}, (2,), None, "int16"),
        ([[1, 2], [3, 4]], {"lengths": [0, 2]}, (2, 2), [[0, 0, 2]], "int64"),
    ],
)
def test_shape_lod_and_type(data, options, shape, offsets, dtype):
    x = lf.tensor(data, **options)
    assert (x.shape, x.lod and x.lod.tolist(), x.dtype) == (shape, offsets, dtype)


def test_data_is_copied_both_ways():
    array = np.arange(3)
    tensors = [lf.tensor(array), lf.tensor([array]), lf.from_padded(array[None], [3])]
    array[:] = 9
    for x in tensors:
        x.numpy()[:] = 7
        assert_array_equal(x.numpy(), [0, 1, 2])
        assert not np.asarray(x).flags.writeable


def test_a_tensor_of_a_variable_keeps_its_value():
    variable = lf.Variable([1.0])
    x = lf.tensor(variable)
    variable.assign([2.0])
    assert x.tolist() == [1.0]


def test_padding():
    padded, lengths = lf.tensor([[1, 2], [], [3]]).to_padded(-1)
    assert (padded.tolist(), lengths.tolist()) == ([[1, 2], [-1, -1], [3, -1]], [2, 0, 1])
    for form in (padded, padded.tolist(), lf.tensor(padded), lf.tensor(padded.tolist())):
        assert lf.from_padded(form, lf.tensor(lengths)).tolist() == [[1, 2], [], [3]]
    assert lf.from_padded([], []).lod.count() == 0


@pytest.mark.parametrize("run", [lambda f: f, lf.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("rebuild", "expected"),
    [
        (lambda x: lf.tensor(x), [[1, 2], [3, 4]]),
        (lambda x: lf.tensor(x, "float64", lengths=[2, 0]), [[[1, 2], [3, 4]], []]),
        (lambda x: lf.tensor(x, lod_depth=1), [[1, 2], [3, 4]]),
        (lambda x: lf.tensor(lf.tensor(x, lod_depth=1), lod_depth=0), [[1, 2], [3, 4]]),
        (lambda x: lf.tensor([x[0], [], x[1]]), [[1, 2], [], [3, 4]]),
        (lambda x: lf.tensor([[x[0]], [], [x[1]]]), [[[1, 2]], [], [[3, 4]]]),
        (lambda x: lf.tensor([x[0, 0], x[0, 1], x[1, 0], x[1, 1]]), [1, 2, 3, 4]),
        (lambda x: lf.from_padded(x, [2, 2]), [[1, 2], [3, 4]]),
    ],
)
def test_gradients_flow_through_a_rebuilt_tensor(run, rebuild, expected):
    def function(x):
        y = rebuild(x)
        return y, lf.grad((y * y).sum(), x)

    y, gradient = run(function)(lf.tensor([[1.0, 2], [3, 4]], requires_grad=True))
    assert y.tolist() == expected
    assert gradient.tolist() == [[2, 4], [6, 8]]


def holding_itself(times, *others):
    nest = [*others]
    nest += [nest] * times
    return nest


def nested(depth, width):
    nest = [1]
    for _ in range(depth):
        nest = [nest] * width
    return nest


@pytest.mark.parametrize("make", [lf.tensor, lf.compile(lambda x: x)], ids=["tensor", "argument"])
@pytest.mark.parametrize(
    "data",
    [
        lambda: holding_itself(1),
        lambda: holding_itself(2, []),
        lambda: holding_itself(50_000),
        lambda: nested(100_000, 1),
        lambda: nested(60, 2),
    ],
)
def test_endless_nesting_is_refused(make, data):
    with pytest.raises(errors.LoDError, match="deeper than the limit of 32"):
        make(data())


def test_endless_nesting_is_refused_among_tensors_too():
    with pytest.raises(errors.LoDError, match="deeper than the limit of 32"):
        lf.tensor(holding_itself(1, lf.tensor([1.0], requires_grad=True)))


def test_the_deepest_nesting_and_repeated_lists_are_accepted():
    assert lf.tensor(nested(32, 1)).lod.depth == 32
    assert lf.tensor(nested(3, 2)).tolist() == nested(3, 2)


@pytest.mark.parametrize(
    ("make", "kind", "cause"),
    [
        (lambda: lf.tensor([[1], 2]), errors.LoDError, "item 1 is not"),
        (lambda: lf.tensor([["a"]]), errors.DTypeError, "holds 'a'"),
        (lambda: lf.tensor([1, None]), errors.DTypeError, "holds None"),
        (lambda: lf.tensor([1j]), errors.DTypeError, "complex"),
        (lambda: lf.tensor([2**63]), errors.DTypeError, "cannot be held as int64"),
        (lambda: lf.tensor(2**63), errors.DTypeError, "cannot be held as int64"),
        (lambda: lf.tensor([2**63, -1], "uint64"), errors.DTypeError, "cannot be held"),
        (lambda: lf.tensor([1.5], "int64"), errors.DTypeError, "1.5 cannot be held"),
        (lambda: lf.tensor([300], "uint8"), errors.DTypeError, "300 cannot be held"),
        (lambda: lf.tensor([1], "text"), errors.DTypeError, "not an element type"),
        (lambda: lf.tensor([1], requires_grad=True), errors.DTypeError, "floating-point"),
        (lambda: lf.tensor(iter([1])), errors.ArgumentTypeError, "not a list"),
        (lambda: lf.tensor(deque([[1], [2, 3]])), errors.LoDError, "ragged"),
        (lambda: lf.tensor([np.ones((1, 2)), np.ones((1, 3))]), errors.ShapeError, "another"),
        (lambda: lf.tensor([1, 2], lod_depth=1), errors.LoDError, "not nested deep enough"),
        (lambda: lf.tensor([[1], []], lod_depth=0), errors.LoDError, "differ in length"),
        (lambda: lf.tensor(lf.tensor([[1], []]), lod_depth=0), errors.LoDError, "differ in length"),
        (lambda: lf.tensor([[1]], lod_depth=True), errors.ArgumentError, "lod_depth"),
        (lambda: lf.tensor([1, 2], lengths=[1]), errors.LoDError, "covers 1 row, but .* 2"),
        (lambda: lf.tensor(1, lengths=[1]), errors.LoDError, "scalar"),
        (lambda: lf.tensor([1], lengths=[1], offsets=[0, 1]), errors.ArgumentError, "both"),
        (lambda: lf.tensor([1], lod=[[0, 1]]), errors.LoDError, "a LoD is needed"),
        (lambda: lf.from_padded([[1, 2]], [3]), errors.ShapeError, "^from_padded"),
        (lambda: lf.from_padded([[1, 2]], [1, 1]), errors.ShapeError, "^from_padded"),
        (lambda: lf.tensor([1]).to_padded(), errors.LoDError, "no LoD"),
        (lambda: lf.tensor([[1]]).to_padded(0.5), errors.DTypeError, "0.5 cannot be held"),
    ],
)
def test_malformed(make, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        make()
    assert caught.value.fix and caught.value.site.filename == __file__
