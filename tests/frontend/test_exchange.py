import gc
import sys

import numpy as np
import pyarrow as pa
import pytest

import lodflow as lf
from lodflow import errors, nn, ops

NESTED = [[[1, 2], []], [], [[3], [4, 5, 6]], [[7]]]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def ak():
    return pytest.importorskip("awkward")


def shares(first, second):
    return np.shares_memory(np.asarray(first), np.asarray(second))


def random_tensors(count, most_depth=3):
    rng = np.random.default_rng(0)
    for _ in range(count):
        levels, rows = [], int(rng.integers(5))
        for _ in range(rng.integers(most_depth + 1)):
            levels.append(rng.integers(4, size=rows))
            rows = int(levels[-1].sum())
        shape = (rows, *rng.integers(4, size=rng.integers(3)))
        dtype = rng.choice(["bool", "int8", "uint8", "int64", "float16", "float32", "float64"])
        yield lf.tensor(rng.integers(3, size=shape).astype(dtype), lengths=levels or None)


def assert_same(found, wanted):
    assert (found.dtype, found.shape, found.lod) == (wanted.dtype, wanted.shape, wanted.lod)
    assert found.tolist() == wanted.tolist()


def test_dlpack_shares_memory_both_ways():
    rows = np.arange(10.0).reshape(5, 2)
    x = lf.from_dlpack(rows, lengths=[2, 0, 3])
    back = np.from_dlpack(x)
    assert shares(back, rows) and not back.flags.writeable and rows.flags.writeable
    assert ops.sequence_pool(x, "sum").tolist() == [[2, 4], [0, 0], [18, 21]]
    assert not shares(np.from_dlpack(x, copy=True), rows)


def test_a_variable_is_exported_as_a_copy_since_updates_write_into_it():
    weight = nn.Parameter(np.ones(3, np.float32))
    exported = np.from_dlpack(weight), lf.to_arrow(weight)
    lf.optim.SGD([weight], lr=1.0).minimize(weight.sum())
    assert weight.tolist() == [0, 0, 0]
    assert exported[0].tolist() == exported[1].to_pylist() == [1, 1, 1]
    with pytest.raises(BufferError):
        np.from_dlpack(weight, copy=False)


def test_results_and_scalars_are_exported_and_outlive_their_tensor():
    exported = np.from_dlpack(ops.ones((600, 600)) * 2)
    gc.collect()
    ops.zeros((600, 600)) + 1
    assert (exported == 2).all()
    assert np.from_dlpack(lf.tensor([1.0, 2.0]).sum()) == 3


def test_jax_takes_and_gives_values():
    jnp = pytest.importorskip("jax.numpy")
    x = lf.from_arrow(pa.array([1.5, 2.5], pa.float32()))
    assert lf.from_dlpack(jnp.from_dlpack(x)).tolist() == [1.5, 2.5]


def test_arrow_round_trips_without_a_copy():
    for x in random_tensors(150):
        array = lf.to_arrow(x)
        array.validate(full=True)
        assert array.to_pylist() == x.tolist()
        back = lf.from_arrow(array)
        assert_same(back, x)
        assert shares(back, x) or x.dtype == bool or 0 in x.shape


def test_every_slice_of_an_arrow_array():
    for x in random_tensors(40):
        array = lf.to_arrow(x)
        for start in range(len(array) + 1):
            for stop in range(start, len(array) + 1):
                part = lf.from_arrow(array[start:stop])
                assert part.tolist() == x.tolist()[start:stop]
                assert shares(part, x) or x.dtype == bool or 0 in part.shape


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, pa.list_view, pa.large_list_view])
def test_each_kind_of_arrow_list(kind):
    array = pa.array(NESTED, kind(kind(pa.int32())))
    assert_same(lf.from_arrow(array[1:]), lf.tensor(NESTED[1:], "int32"))


def test_other_arrow_layouts():
    chunks = pa.chunked_array([pa.array(NESTED)[1:], pa.array(NESTED)[:1]])
    assert lf.from_arrow(chunks).tolist() == NESTED[1:] + NESTED[:1]
    assert lf.from_arrow(pa.chunked_array([], pa.list_(pa.int64()))).lod == lf.LoD([0])
    assert_same(lf.from_arrow(pa.array([[], []])), lf.tensor([[], []]))
    assert lf.from_arrow(pa.array([[1], None, [None], [2]])[3:]).tolist() == [[2]]
    pairs = [[[1], []], [[2, 3], [4]]]
    assert_same(lf.from_arrow(pa.array(pairs, pa.list_(pa.list_(pa.int64()), 2))), lf.tensor(pairs))
    images = np.arange(48).reshape(2, 2, 3, 4).transpose(0, 1, 3, 2)
    array = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    assert lf.from_arrow(array).tolist() == images.tolist()

    class Exporter:
        __arrow_c_array__ = staticmethod(pa.array(NESTED).__arrow_c_array__)

    assert lf.from_arrow(Exporter()).tolist() == NESTED


def test_foreign_arrays_go_wherever_data_does(ak, torch):
    wanted, table = lf.tensor([[1, 2], [], [0]]), lf.tensor(np.eye(3, dtype=np.float32))

    def bags(words):
        return ops.sequence_pool(ops.embedding(words, table), "sum")

    with lf.Program() as program:
        fetch = bags(program.input("words", [None], "int64", lod_depth=1))
    for words in (lf.to_arrow(wanted), lf.to_awkward(wanted), lf.to_torch(wanted)):
        assert_same(lf.tensor(words), wanted)
        assert not shares(lf.tensor(words), wanted)
        fed = lf.Executor().run(program, {"words": words}, fetch)
        for found in (bags(words), lf.compile(bags)(words), fed):
            assert found.tolist() == [[0, 1, 1], [0, 0, 0], [1, 0, 0]]


def test_awkward_round_trips_without_a_copy(ak):
    for x in random_tensors(60):
        array = lf.to_awkward(x)
        assert array.tolist() == x.tolist() and "?" not in str(array.type)
        assert lf.from_awkward(array).tolist() == x.tolist()
        assert shares(lf.from_awkward(array), x) or x.dtype == bool or 0 in x.shape


def test_awkward_views(ak):
    array = ak.Array(NESTED)
    for view in (array[1:], array[::-1], array[[2, 2, 0]], array[:, :, 1:], array[array > 2]):
        assert lf.from_awkward(view).tolist() == view.tolist()


def test_torch_round_trips_without_a_copy(torch):
    for x in random_tensors(40, most_depth=1):
        converted = lf.to_torch(x)
        if x.lod is not None and len(x) and x.shape[0]:
            assert [each.tolist() for each in converted.unbind()] == x.tolist()
        assert_same(lf.from_torch(converted), x)
        assert shares(lf.from_torch(converted), x) or 0 in x.shape


def test_torch_layouts(torch):
    parts = [torch.ones(2, 3, requires_grad=True), torch.zeros(0, 3), torch.full((1, 3), 2.0)]
    for layout in (torch.jagged, torch.strided):
        x = lf.from_torch(torch.nested.as_nested_tensor(parts, layout=layout))
        assert x.tolist() == [each.tolist() for each in parts]
    values, jagged = torch.arange(6), torch.nested.nested_tensor_from_jagged
    assert lf.from_torch(jagged(values, torch.tensor([1, 3, 4]))).tolist() == [[1, 2], [3]]
    gaps = jagged(values, torch.tensor([0, 3, 6]), torch.tensor([1, 2]))
    assert lf.from_torch(gaps).tolist() == [[0], [3, 4]]
    assert lf.to_torch(lf.from_dlpack(np.arange(3)[::-1])).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: lf.from_arrow(pa.array([[1], None])), errors.DTypeError, "item 1 at depth 0"),
        (lambda: lf.from_arrow(pa.array([[1, None]])), errors.DTypeError, "item 1 at depth 1"),
        (lambda: lf.from_arrow(pa.array([["a"]])), errors.DTypeError, "holds string"),
        (lambda: lf.from_arrow(pa.table({"a": [[1]]})), errors.DTypeError, "one column"),
        (lambda: lf.from_arrow([[1]]), errors.ArgumentTypeError, "a list is not an Arrow"),
        (lambda: lf.to_arrow(lf.tensor(1)), errors.ShapeError, "scalar"),
        (lambda: lf.from_dlpack([1]), errors.ArgumentTypeError, "DLPack"),
        (lambda: lf.from_dlpack(np.ones(2, complex)), errors.DTypeError, "complex128"),
        (lambda: lf.from_dlpack(np.ones(2), lengths=[3]), errors.LoDError, "covers 3 rows"),
        (lambda: lf.compile(np.from_dlpack)(np.ones(2)), errors.TraceError, "no value yet"),
    ],
    ids=range(10),
)
def test_what_does_not_fit_is_refused(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_arrow_offsets_that_fall_are_refused():
    offsets = pa.py_buffer(np.array([0, 3, 1], np.int32))
    array = pa.Array.from_buffers(pa.list_(pa.int64()), 2, [None, offsets], -1, 0, [pa.array([1])])
    with pytest.raises(errors.LoDError, match="malformed"):
        lf.from_arrow(array)


def test_what_torch_and_awkward_cannot_exchange(ak, torch, monkeypatch):
    with pytest.raises(errors.LoDError, match="2 LoD levels"):
        lf.to_torch(lf.tensor(NESTED))
    with pytest.raises(errors.DTypeError, match="float8"):
        lf.from_torch(torch.ones(2, dtype=torch.float8_e4m3fn))
    with pytest.raises(errors.DTypeError, match="bfloat16"):
        lf.to_arrow(lf.tensor([1.0], "bfloat16"))
    with pytest.raises(errors.ArgumentError, match="cannot be shared"):
        lf.from_torch(torch.eye(2).to_sparse())
    jagged = lf.to_torch(lf.tensor(np.ones((3, 2)), lengths=[1, 2]))
    with pytest.raises(errors.ShapeError, match="ragged axis"):
        lf.from_torch(jagged.transpose(1, 2))
    for odd in ([[1], None], [{"a": 1}], [[1], 2], [1j]):
        with pytest.raises(errors.DTypeError):
            lf.from_awkward(ak.Array(odd))
    monkeypatch.setitem(sys.modules, "awkward", None)
    with pytest.raises(errors.ArgumentError, match="pip install awkward"):
        lf.to_awkward(lf.tensor([1]))
