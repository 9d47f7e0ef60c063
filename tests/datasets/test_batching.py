import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lodflow.datasets as ds
from lodflow_core import errors


def sequences(lengths):
    return ds.GeneratorDataset(lambda: ((np.arange(n), n) for n in lengths), ["x", "n"])


def unpacked(batch):
    items = np.asarray(batch).tolist()
    for offsets in reversed(batch.lod.tolist() if batch.lod is not None else []):
        items = [items[offsets[n] : offsets[n + 1]] for n in range(len(offsets) - 1)]
    return items


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([None, 2]), max_size=3), st.integers(1, 5), st.integers(0, 999))
def test_batches_hold_their_rows_in_one_layout(tmp_path_factory, shape, size, seed):
    generator = np.random.default_rng(seed)
    shapes = [[n or int(generator.integers(4)) for n in shape] for _ in range(11)]
    rows = [generator.integers(9, size=sizes) for sizes in shapes]
    varying = [axis for axis in range(len(shape)) if len({s[axis] for s in shapes}) > 1]
    dataset = ds.GeneratorDataset(lambda: iter(rows), "x")
    path = tmp_path_factory.mktemp("rows") / "f"
    dataset.save(path)
    for source in (dataset, ds.RecordDataset(path), ds.GeneratorDataset(rows, "x", shuffle=False)):
        batches = [x for (x,) in source.batch(size)]
        assert [row for x in batches for row in unpacked(x)] == [row.tolist() for row in rows]
        depths = {0 if x.lod is None else x.lod.depth for x in batches}
        assert depths == {max(varying, default=-1) + 1}


def test_equal_lengths_do_not_lose_the_lod_even_after_resuming():
    def iterator():
        return sequences([2, 2, 1, 3, 4]).batch(2).create_tuple_iterator()

    first = iterator()
    assert next(first)[0].lod.tolist() == [[0, 2, 4]]
    next(first)
    second = iterator()
    second.load_state_dict(first.state_dict())
    assert next(second)[0].lod.tolist() == [[0, 4]]


@pytest.mark.parametrize("late", [[1, 2, 2, 2], [3, 3, 3, 3]], ids=["within", "between"])
def test_a_column_that_varies_late_is_refused_and_ragged_mends_it(late):
    dataset = sequences([2] * 300 + late)
    with pytest.raises(errors.DataError, match=r"(?s)batch 150.*int64\[2\].*ragged=\['x'\]"):
        list(dataset.batch(2))
    assert all(x.lod is not None and n.lod is None for x, n in dataset.batch(2, ragged="x"))
    assert [x.shape for x, _ in sequences([1, 2]).batch(1, ragged=[])] == [(1, 1), (1, 2)]
    with pytest.raises(errors.DataError, match=r"batch 0, column 'x'.*differ in shape"):
        list(sequences([1, 2]).batch(2, ragged=[]))


def test_a_second_axis_that_varies_late_can_be_declared():
    shapes = [(1 + n % 2, 2) for n in range(300)] + [(1, 3)] * 2
    dataset = ds.GeneratorDataset(lambda: map(np.ones, shapes), "x")
    with pytest.raises(errors.DataError, match=r"ragged=\{'x': 2\}"):
        list(dataset.batch(2))
    assert {x.lod.depth for (x,) in dataset.batch(2, ragged={"x": 2})} == {2}
    with pytest.raises(errors.DataError, match="depth 3, but its rows have rank 2"):
        list(dataset.batch(2, ragged={"x": 3}))


def test_rows_may_be_resized_between_epochs():
    width = [2]
    batches = sequences([1] * 4).map(lambda x: np.ones(width[0])).batch(2)
    for width[0] in (2, 5):
        assert [x.shape for x, _ in batches] == [(2, width[0])] * 2


def test_nested_lists_and_batches_of_batches(tmp_path):
    documents = [[[1, 2], [3]], [], [[4], [5]], [[], [6]]]
    dataset = ds.GeneratorDataset(lambda: ((d,) for d in documents), "x")
    dataset.save(tmp_path / "f")
    for source in (dataset, ds.RecordDataset(tmp_path / "f")):
        assert [unpacked(x) for (x,) in source.batch(2)] == [documents[:2], documents[2:]]
    assert [unpacked(x) for (x,) in dataset.batch(3).batch(2)] == [[documents[:3], documents[3:]]]
    ((padded,),) = dataset.take(3).padded_batch(3)
    assert padded.tolist() == [[[1, 2], [3, 0]], [[0, 0], [0, 0]], [[4, 0], [5, 0]]]


@pytest.mark.parametrize("shuffle", [False, None])
def test_a_batch_of_empty_lists_has_its_columns_type(shuffle):
    batches = ds.GeneratorDataset([[], [], [1, 2], []], "x", shuffle=shuffle).batch(1)
    assert {x.dtype.name for (x,) in batches} == {"int64"}


def test_numpy_batches_keep_their_lod_through_arithmetic_only(rows_of):
    ((x, _),) = rows_of(sequences([1, 2]).batch(2).map(lambda x: (x + 1).astype("int32")))
    assert isinstance(x, np.ndarray) and unpacked(x) == [[1], [1, 2]]
    assert pickle.loads(pickle.dumps(x)).lod == x.lod
    assert x[::-1].lod is None and x.sum() == 4


def test_rows_of_another_dtype_are_named():
    with pytest.raises(errors.DataError, match=r"batch 1, row 1, column 'x'.*float64"):
        list(ds.GeneratorDataset([1, 2, 3, 0.5], "x", shuffle=False).batch(2))


def test_per_batch_map_and_a_batch_size_function(column_of):
    def pad_to_longest(values, info):
        longest = max(map(len, values))
        return ([np.pad(v, (0, longest - len(v))) + info.get_batch_num() for v in values],)

    padded = sequences([1, 2, 3]).batch(2, per_batch_map=pad_to_longest, input_columns=["x"])
    assert column_of(padded) == [[[0, 0], [0, 1]], [[1, 2, 3]]]
    growing = sequences(range(7)).project("n").batch(lambda info: info.get_batch_num() + 1, True)
    assert column_of(growing) == [[0], [1, 2], [3, 4, 5]]


def test_padded_batch(column_of):
    data = sequences([1, 3, 2])
    assert column_of(data.padded_batch(2, pad_info={})) == [[[0, 0, 0], [0, 1, 2]], [[0, 1]]]
    assert column_of(data.padded_batch(2, True, pad_info={"x": (None, -1)})) == [
        [[0, -1, -1], [0, 1, 2]]
    ]
    with pytest.warns(ds.DataWarning, match="were cut"):
        assert column_of(data.padded_batch(3, pad_info={"x": ([2], 7)})) == [
            [[0, 7], [0, 1], [0, 1]]
        ]
    with pytest.raises(errors.DataError, match=r"0.5 does not fit int64"):
        column_of(data.padded_batch(2, pad_info={"x": (None, 0.5)}))
    assert column_of(ds.GeneratorDataset(lambda: [["a"], ["b", "c"]], "x").padded_batch(2)) == [
        [["a", ""], ["b", "c"]]
    ]


def test_buckets_give_what_mindspore_gives(column_of):
    data = sequences([1, 2, 3, 4])
    assert column_of(data.bucket_batch_by_length("x", [3, 7], [3, 3, 3])) == [
        [[0, 0], [0, 1]],
        [[0, 1, 2, 0], [0, 1, 2, 3]],
    ]
    to_boundary = data.bucket_batch_by_length(
        "x", [3, 6], [1, 2, 1], None, {"x": ([None], 7)}, True
    )
    assert column_of(to_boundary) == [[[0, 7]], [[0, 1]], [[0, 1, 2, 7, 7], [0, 1, 2, 3, 7]]]
    packed = data.bucket_batch_by_length("n", [4], [2, 2], int, drop_remainder=True, pad=False)
    assert [unpacked(x) for x, _ in packed] == [[[0], [0, 1]]]


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("buffer_size", [1, 40, 1000])
def test_token_batches_keep_every_row_within_the_budget(pad, buffer_size):
    lengths = np.random.default_rng(0).integers(0, 20, 300).tolist()
    batches = list(sequences(lengths).batch_by_tokens("x", 50, buffer_size=buffer_size, pad=pad))
    seen = [length for _, n in batches for length in n.tolist()]
    assert (seen == lengths) == (buffer_size == 1)
    assert sorted(seen) == sorted(lengths)
    assert max(x.numpy().size for x, _ in batches) <= 50
    assert len(batches) < (2 if buffer_size == 1 else 1.4) * sum(lengths) / 50


def test_a_row_beyond_the_budget_is_kept(lists_of):
    with pytest.warns(ds.DataWarning, match="9 tokens"):
        batches = lists_of(sequences([2, 9, 3]).batch_by_tokens("x", 5))
    assert sorted(n for _, n in batches) == [[2, 3], [9]]


def test_tensors_with_a_lod_are_rows_too():
    batches = ds.GeneratorDataset(sequences([1, 2, 3]).batch(2).project("x"), "x")
    assert [x.tolist() for (x,) in batches] == [[[0], [0, 1]], [[0, 1, 2]]]
