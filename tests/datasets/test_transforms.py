import collections
import itertools
import json
import os
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lodflow as lf
import lodflow.datasets as ds
from lodflow_core import errors
from lodflow_datasets.pipeline.randomness import Permutation


def numbers(count, kind="list", **options):
    source = list(range(count)) if kind == "list" else lambda: iter(range(count))
    return ds.GeneratorDataset(source, "x", **{"shuffle": False, **options})


both_kinds = pytest.mark.parametrize("kind", ["list", "generator"])
# Each step, and the same step on a plain list.
STEPS = [
    (lambda d: d.map(lambda x: x + 1), lambda v: [x + 1 for x in v]),
    (lambda d: d.map(lambda x: x * 2, num_parallel_workers=2), lambda v: [x * 2 for x in v]),
    (lambda d: d.filter(lambda x: x % 3 > 0), lambda v: [x for x in v if x % 3]),
    (lambda d: d.take(7), lambda v: v[:7]),
    (lambda d: d.skip(2), lambda v: v[2:]),
    (lambda d: d.repeat(2), lambda v: v * 2),
    (lambda d: d.shard(3, 1), lambda v: v[1::3]),
    (lambda d: d.shard(3, 2, equal=True), lambda v: (v * 3)[2 : -(-len(v) // 3) * 3 : 3]),
    (lambda d: d + numbers(2), lambda v: [*v, 0, 1]),
    (lambda d: d.zip(numbers(9).rename("x", "y")).project("x"), lambda v: v[:9]),
    (lambda d: d.prefetch(2), lambda v: v),
    (lambda d: d.batch(2).map(np.sum), lambda v: [sum(v[n : n + 2]) for n in range(0, len(v), 2)]),
]
RANDOM_STEPS = [
    lambda d: d.shuffle(4),
    lambda d: d.shuffle(1000),
    lambda d: d.map(lambda x: x + ds.row_rng().integers(99)),
    lambda d: d.map(lambda x: np.arange(x % 5)).batch_by_tokens("x", 6, buffer_size=5).map(len),
    lambda d: (
        d.map(lambda x: [x] * int(x % 4)).bucket_batch_by_length("x", [2], [2, 3]).map(np.size)
    ),
]
kinds = st.sampled_from(["list", "generator"])


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(kinds, st.integers(0, 20), st.lists(st.sampled_from(STEPS), max_size=4))
def test_steps_agree_with_lists(kind, count, steps):
    dataset, expected = numbers(count, kind), list(range(count))
    for step, on_list in steps:
        dataset, expected = step(dataset), on_list(expected)
    assert [x.item() for (x,) in dataset] == expected
    assert dataset.get_dataset_size() == len(expected)


@settings(
    max_examples=80 if os.environ.get("LODFLOW_FULL_TESTS") else 20,
    deadline=None,
    derandomize=True,
    database=None,
)
@given(
    kinds,
    st.lists(st.sampled_from([*(step for step, _ in STEPS), *RANDOM_STEPS * 2]), max_size=4),
    st.lists(st.integers(0, 12), min_size=2, max_size=3),
)
def test_any_pipeline_resumes_exactly_several_times(kind, steps, stops):
    def iterator():
        dataset = numbers(17, kind)
        for step in steps:
            dataset = step(dataset)
        return dataset.create_tuple_iterator(output_numpy=True)

    def read(it, count):  # None marks the end of an epoch
        return [next(it, [np.array(None)])[0].tolist() for _ in range(count)]

    ds.config.set_seed(5)
    expected, got, it = read(iterator(), sum(stops) + 20), [], iterator()
    for stop in stops:
        got += read(it, stop)
        state = json.loads(json.dumps(it.state_dict()))
        ds.config.set_seed(6)  # the state has its own
        it = iterator()
        it.load_state_dict(state)
    assert got + read(it, 20) == expected


def saved_pipeline():
    return numbers(5000).shuffle(5000).shuffle(10).map(lambda x: [x] * int(x % 3)).batch(3)


def test_a_state_of_version_1_stays_valid(fixtures):
    saved = json.loads((fixtures / "iterator_state_1.json").read_text())
    it = saved_pipeline().create_tuple_iterator()
    it.load_state_dict(saved["state"])
    assert [next(it)[0].numpy().tolist() for _ in saved["next"]] == saved["next"]


def test_a_wrong_state_is_refused():
    it = numbers(9).batch(2).create_dict_iterator()
    state = it.state_dict()
    for wrong, words in [
        (numbers(9).batch(3).create_dict_iterator().state_dict(), "another pipeline"),
        (numbers(8).batch(2).create_dict_iterator().state_dict(), "another pipeline"),
        ({**state, "version": 2}, "version 2"),
        ({**state, "position": -1}, "damaged"),
        ({**state, "layouts": [None]}, "damaged"),
        ("text", "not an iterator's state"),
    ]:
        with pytest.raises(errors.CheckpointError, match=words):
            it.load_state_dict(wrong)


@pytest.mark.parametrize("size", [0, 1, 2, 4096, 4097, 70001])
def test_a_permutation_holds_each_position_once(size):
    assert np.array_equal(np.sort(Permutation(size, 7)(np.arange(size))), np.arange(size))


def test_permutations_are_uniform():
    orders = collections.Counter(tuple(Permutation(3, key)(np.arange(3))) for key in range(1200))
    assert len(orders) == 6 and min(orders.values()) > 150
    order = Permutation(100_000, 1)(np.arange(100_000))
    for first, second in [(np.arange(100_000), order), (order[1:], order[:-1])]:
        cells = np.histogram2d(first, second, bins=10)[0]
        assert ((cells - 1000) ** 2 / 1000).sum() < 140  # chi-squared, 81 degrees of freedom


@both_kinds
def test_order_follows_seed_and_epoch(kind, column_of):
    dataset = numbers(30, kind, shuffle=True)
    first, second = column_of(dataset), column_of(dataset)
    assert first != second and sorted(first) == sorted(second) == list(range(30))
    assert column_of(numbers(30, kind, shuffle=True)) == first
    assert column_of(dataset, epoch=1) == second
    twice = column_of(dataset.repeat(2))
    assert twice[:30] != twice[30:]
    own = column_of(numbers(30, kind).shuffle(30, seed=1))
    lf.seed(4)
    assert column_of(dataset) not in (first, second)
    assert column_of(numbers(30, kind).shuffle(30, seed=1)) == own
    ds.config.set_seed(0)
    assert column_of(dataset) == column_of(dataset) == first


@both_kinds
def test_a_shuffle_buffer_bounds_how_early_a_row_comes(kind, column_of):
    order = column_of(numbers(200, kind).shuffle(5))
    assert sorted(order) == list(range(200)) != order
    assert all(row < place + 5 for place, row in enumerate(order))


@both_kinds
def test_shards(kind, column_of):
    shards = []
    for shard in range(3):
        ds.config.set_seed(shard)
        shards += column_of(numbers(10, kind, shuffle=True, num_shards=3, shard_id=shard))
    assert sorted(shards) == list(range(10))
    equal = [numbers(10, kind, num_shards=3, shard_id=n, equal_shards=True) for n in range(3)]
    assert list(map(column_of, equal)) == [[0, 3, 6, 9], [1, 4, 7, 0], [2, 5, 8, 1]]


@both_kinds
def test_rows_never_move_between_the_parts_of_a_split(kind, column_of):
    train, test = numbers(50, kind, shuffle=True).split([0.8, 0.2])
    first, held_out = column_of(train), column_of(test)
    assert sorted(first + held_out) == list(range(50)) and len(held_out) == 10
    ds.config.set_seed(9)
    later = column_of(train, epoch=3)
    assert later != first and sorted(later) == sorted(first)
    assert column_of(numbers(5, kind).split([2, 3], randomize=False)[1]) == [2, 3, 4]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ds.GeneratorDataset(range(50), "x"),
        lambda: numbers(50, "generator", shuffle=True),
        lambda: numbers(50).shuffle(20).map(abs),
        lambda: numbers(50).shuffle(50, seed=3).filter(lambda x: True).repeat(1),
        lambda: numbers(50, sampler=ds.RandomSampler()),
        lambda: numbers(50, sampler=ds.WeightedRandomSampler([1] * 50, replacement=False)),
        lambda: numbers(25, shuffle=True) + numbers(50).skip(25).shuffle(9),
    ],
)
def test_take_and_skip_of_shuffled_rows_never_share_one(make, column_of):
    source = make()
    before, after = source.take(10), source.skip(20)
    lf.seed(7)
    parts = [before, source.skip(10).take(10), after]
    epochs = [[column_of(part) for _ in range(3)] for part in parts]
    assert sorted(row for part in epochs for row in part[0]) == list(range(50))
    for first, second, third in epochs:
        assert sorted(first) == sorted(second) == sorted(third) and second != third


class Reshuffling(ds.Sampler):
    def __iter__(self):
        return iter(np.random.permutation(self.dataset_size))


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbers(50, shuffle=True).batch(2).map(np.min),
        lambda: numbers(50, sampler=Reshuffling()),
        lambda: numbers(50, sampler=ds.RandomSampler(replacement=True)),
    ],
)
def test_batches_and_draws_can_be_limited_but_not_divided(make, column_of):
    np.random.seed(0)
    source = make()
    test = source.take(5)
    assert set(column_of(test)) != set(column_of(test))
    with pytest.raises(errors.DataError, match=r"take\(5\) and skip\(5\) would share rows"):
        column_of(source.skip(5))


def test_an_older_state_of_a_shuffled_slice_finishes_its_epoch(fixtures):
    saved = json.loads((fixtures / "iterator_state_1_skip.json").read_text())
    state, rows = saved["state"], []
    for _ in saved["next"]:
        it = numbers(30, shuffle=True).skip(10).create_tuple_iterator()
        it.load_state_dict(state)
        rows.append(next(it)[0].item())
        state = it.state_dict()
    assert rows == saved["next"]


class Wrapped(collections.UserList):
    pass


def in_file(suffix):
    def make(rows, path):
        ds.GeneratorDataset(rows, "x", shuffle=False).save(f"{path}{suffix}", overwrite=True)
        return ds.open_dataset(f"{path}{suffix}")

    return make


@pytest.mark.parametrize(
    "make",
    [
        lambda rows, _: ds.GeneratorDataset(rows, "x"),
        lambda rows, _: ds.GeneratorDataset(np.array(rows), "x"),
        lambda rows, _: ds.GeneratorDataset(Wrapped(rows), "x", num_parallel_workers=2),
        lambda rows, _: ds.GeneratorDataset(lambda: iter(rows), "x"),
        lambda rows, _: numbers(30, sampler=rows),
        *map(in_file, [".csv", ".jsonl", ".parquet", ".record"]),
    ],
)
def test_a_resume_refuses_other_rows_of_the_same_size(make, tmp_path):
    def iterator(rows):
        return make(list(rows), tmp_path / "rows").batch(3).create_tuple_iterator()

    first = iterator(range(10, 20))
    next(first)
    state, rest = json.loads(json.dumps(first.state_dict())), [x.tolist() for (x,) in first]
    del first
    for other in (range(20, 30), range(19, 9, -1)):
        it = iterator(other)
        with pytest.raises(errors.CheckpointError, match="other data"):
            it.load_state_dict(state)
        assert len(list(it)) == 4
        del it
    same = iterator(range(10, 20))
    same.load_state_dict(state)
    assert [x.tolist() for (x,) in same] == rest


def test_a_resume_accepts_rows_with_randomness_of_their_own():
    generator = np.random.default_rng(0)
    for source in (lambda: iter(generator.random(5)), lambda: iter(np.random.rand(5))):
        first, second = (ds.GeneratorDataset(source, "x").create_dict_iterator() for _ in "ab")
        next(first)
        second.load_state_dict(first.state_dict())
        assert len(list(second)) == 4


def test_split_rounds_as_mindspore_does():
    assert [len(part) for part in numbers(10).split([0.33, 0.33, 0.34])] == [4, 3, 3]
    assert [len(part) for part in numbers(10).split([0.25, 0.25, 0.5])] == [3, 2, 5]


def test_map_places_columns_as_mindspore_does(lists_of):
    data = ds.GeneratorDataset([(1, 2, 3)], ["a", "b", "c"])
    assert lists_of(data.map([lambda a: (a, a), lambda p, q: p + q])) == [[2, 2, 3]]
    assert data.map(lambda b: (b, b), "b", ["p", "q"]).get_col_names() == ["p", "q", "a", "c"]
    assert data.map(lambda c, a: c, ["c", "a"], "p").get_col_names() == ["p", "b"]
    swapped = data.map(lambda c, a: (c * 10, a * 10), ["c", "a"], ["p", "q"])
    assert (swapped.get_col_names(), lists_of(swapped)) == (["q", "b", "p"], [[10, 2, 30]])


def test_iterators_count_epochs_and_go_on_after_a_break():
    it = numbers(3).create_dict_iterator(num_epochs=2)
    for _ in it:
        break
    assert [row["x"].item() for row in it] == [1, 2]
    assert [row["x"].asnumpy().shape for row in it] == [()] * 3
    with pytest.raises(RuntimeError, match="2 epochs"):
        next(it)


def test_nothing_is_read_twice_or_early(column_of):
    read = []

    def endless():
        for number in itertools.count():
            read.append(number)
            yield number

    dataset = ds.GeneratorDataset(endless, "x").map(abs).take(3)
    assert read == []
    assert len(list(dataset)) == 3 and read == [0, 1, 2]
    assert len(dataset) == 3
    assert column_of(numbers(0).repeat()) == column_of(numbers(0, "generator").repeat()) == []


def test_a_generator_object_survives_questions_and_is_read_once(column_of):
    dataset = ds.GeneratorDataset(([n, n] for n in range(3)), "x")
    assert (dataset.output_shapes(), dataset.get_dataset_size()) == ([[2]], 3)
    assert column_of(dataset) == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(errors.DataError, match="without calling it"):
        column_of(dataset)


def test_rows_are_copies(column_of):
    buffer = np.zeros(1)

    def reusing():
        for buffer[0] in range(3):
            yield buffer

    assert column_of(ds.GeneratorDataset(reusing, "x").batch(3)) == [[[0], [1], [2]]]
    column_of(ds.GeneratorDataset([buffer], "x").map(lambda x: x.__iadd__(5)))
    assert buffer[0] == 2


def test_text_and_bytes_answer_mindspores_calls():
    dataset = ds.GeneratorDataset([{"s": "hi", "b": b"a\0"}], ["s", "b"])
    ((text, data),) = dataset
    assert (str(text.asnumpy()), data.asnumpy().tobytes(), data) == ("hi", b"a\0", b"a\0")
    ((texts, blobs),) = dataset.batch(1)
    assert (texts.asnumpy().tolist(), blobs.tolist()) == (["hi"], [b"a\0"])


def test_samplers_and_column_types(column_of, rows_of):
    assert column_of(numbers(5, sampler=[4, 4, 0], num_samples=2)) == [4, 4]
    assert column_of(numbers(5, batch_sampler=[[4, 1], [0]])) == [[4, 1], [0]]
    assert column_of(numbers(5, batch_sampler=[[4, 1], [0]], collate_fn=sum)) == [5, 0]
    assert rows_of(numbers(1, column_types=["float32"]))[0][0].dtype == np.float32


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: numbers(3).project("X"), "Did you mean 'x'"),
        (lambda: numbers(3).batch(0), "batch_size is 0"),
        (lambda: numbers(3).shard(2, 2), "no shard 2"),
        (lambda: numbers(3, num_shards=2), "both num_shards and shard_id"),
        (lambda: numbers(3).zip(numbers(3)), "'x' twice"),
        (lambda: numbers(3) + numbers(3).rename("x", "y"), "rename or project"),
        (lambda: numbers(3).repeat().get_dataset_size(), "for ever"),
        (lambda: numbers(3).repeat().batch(2).save("never"), "for ever"),
        (lambda: numbers(3).split([1, 1]), "sum to 2"),
        (lambda: numbers(3).map(abs, cache=object()), "cache= is not supported"),
        (lambda: list(numbers(3).map(lambda x: None)), "returned None"),
        (lambda: list(numbers(3).map(lambda x: (x, x))), "2 values for 1 column"),
        (lambda: list(numbers(3).filter(lambda x: np.ones(2))), "True or False"),
        (lambda: list(numbers(3, sampler=[3])), "no index of 3 rows"),
        (lambda: list(numbers(300, column_types=["int8"])), "Row 128, column 'x'"),
        (lambda: list(ds.GeneratorDataset([(1, 2)], "x")), "Row 0 has 2 values"),
        (lambda: list(ds.GeneratorDataset([[1, "a"]], "x")), "mixes text"),
        (lambda: ds.GeneratorDataset(5, "x"), "gives no rows"),
        (ds.row_rng, "no row is being loaded"),
    ],
)
def test_mistakes_are_named_at_the_users_line(mistake, words):
    with pytest.raises(errors.LodflowError, match=words) as caught:
        mistake()
    assert {entry.path.name for entry in caught.traceback} == {"test_transforms.py"}


def test_set_seed_reaches_a_generators_own_draws(column_of):
    dataset = ds.GeneratorDataset(lambda: (np.random.rand() + random.random() for _ in "ab"), "x")
    results = []
    for seed in (2**40, 2**40, 1):
        ds.config.set_seed(seed)
        results.append(column_of(dataset))
    assert results[0] == results[1] != results[2]


class Backwards(ds.Sampler):
    def __iter__(self):
        return reversed(range(self.dataset_size))


@pytest.mark.parametrize(
    ("sampler", "count", "rows"),
    [
        (ds.SequentialSampler(7, 5), 3, [7, 8, 9]),
        (ds.SubsetSampler([3, 1, 2], 2), 2, [3, 1]),
        (ds.DistributedSampler(3, 2, False), 3, [2, 5, 8]),
        (ds.DistributedSampler(3, 2, False, equal_shards=True), 4, [2, 5, 8, 1]),
        (Backwards(3), 3, [9, 8, 7]),
        (ds.DistributedSampler(3, 2), 3, {2, 5, 8}),
        (ds.RandomSampler(), 10, set(range(10))),
        (ds.RandomSampler(True, 5), 5, set(range(10))),
        (ds.SubsetRandomSampler([3, 1, 2]), 3, {1, 2, 3}),
        (ds.WeightedRandomSampler([1, 0, 3]), 10, {0, 2}),
        (ds.WeightedRandomSampler([1, 0, 3, 1], replacement=False), 3, {0, 2, 3}),
    ],
)
def test_samplers_choose_rows_and_resume(tmp_path, column_of, sampler, count, rows):
    numbers(10).save(tmp_path / "f")
    for dataset in numbers(10, sampler=sampler), ds.MindDataset(tmp_path / "f", sampler=sampler):
        epochs = [column_of(dataset, epoch=epoch) for epoch in range(8)]
        assert len(dataset) == len(epochs[0]) == count
        if isinstance(rows, list):
            assert epochs == [rows] * 8
        else:
            assert set().union(*epochs) <= rows and len(set(map(tuple, epochs))) > 1
        first, second = dataset.create_tuple_iterator(epoch=3), dataset.create_tuple_iterator()
        next(first)
        second.load_state_dict(first.state_dict())
        assert [x.item() for (x,) in second] == epochs[3][1:]


def test_bad_samplers_are_refused():
    for weights in ([0, 0], [-1, 2], "abc", [1] * 4):
        with pytest.raises(errors.ArgumentError, match="weights"):
            numbers(3, sampler=ds.WeightedRandomSampler(weights))
    with pytest.raises(errors.IndexRangeError, match="gave 3"):
        numbers(3, sampler=ds.SubsetSampler([3]))


def test_a_list_that_the_script_shuffles_between_epochs_resumes():
    def iterator(rows):
        dataset = ds.GeneratorDataset(rows, ["x"], shuffle=False)
        return dataset.create_tuple_iterator(output_numpy=True)

    rows = list(range(6))
    original = iterator(rows)
    next(original), original.state_dict(), list(original), original.state_dict()
    rows.reverse()
    next(original)
    resumed = iterator(list(rows))
    resumed.load_state_dict(original.state_dict())
    assert [x.item() for (x,) in resumed] == rows[1:]
    with pytest.raises(errors.CheckpointError, match="another order"):
        iterator(sorted(rows)).load_state_dict(original.state_dict())
