import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import pytest

import lodflow as lf
from lodflow import datasets, errors, fluid
from lodflow.fluid import io, layers
from lodflow.fluid.contrib.reader import distributed_batch_reader

PLACE = fluid.CPUPlace()
SAMPLES = [([1, 2, 3], 0), ([4], 1), ([], 1), ([5, 6], 0), ([7], 1)]


@pytest.fixture
def inputs():
    return [fluid.data("words", [None, 1], "int64", 1), fluid.data("label", [None, 1], "int64")]


def run(fetch, program=None, feed=None):
    return fluid.Executor(PLACE).run(program, feed, [fetch])[0].item()


def epoch(reader, fetch, program=None):
    reader.start()
    found = []
    with pytest.raises(fluid.core.EOFException):
        while True:
            found.append(run(fetch, program))
    reader.reset()
    return found


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def no_workers():
    gc.collect()
    threads = [each for each in threading.enumerate() if each.name == "lodflow-worker"]
    return not threads and not multiprocessing.active_children()


@pytest.mark.parametrize("is_made_first", [True, False])
def test_a_loader_may_be_made_before_or_after_its_layers(inputs, is_made_first):
    total = None if is_made_first else layers.reduce_sum(inputs[0])
    loader = io.DataLoader.from_generator(inputs, 2, iterable=False)
    total = layers.reduce_sum(inputs[0]) if is_made_first else total
    loader.set_sample_generator(SAMPLES, 2, drop_last=False)
    test_program = fluid.default_main_program().clone(for_test=True)
    assert epoch(loader, total) == epoch(loader, total, test_program) == [10, 11, 7]
    assert run(total, feed={"words": [[1], [2, 3]], "label": [0, 1]}) == 6


def test_an_epoch_that_is_cut_short_starts_again_from_the_top():
    reader = layers.py_reader(3, [[-1, 1]], ["int64"])
    total = layers.reduce_sum(layers.read_file(reader))
    reader.decorate_tensor_provider(lambda: ([[[n]]] for n in itertools.count()))
    for _ in range(20):
        reader.start()
        assert [run(total), run(total)] == [0, 1]
        reader.reset()
    reader.start()
    assert eventually(lambda: reader.queue.size() == reader.queue.capacity() == 3)
    reader.reset()
    assert reader.queue.size() == 0 and eventually(no_workers)


def test_leaving_a_loop_stops_its_workers(inputs):
    endless = io.xmap_readers(lambda n: ([n], n), itertools.count, 2, 4)
    loader = io.DataLoader.from_generator(inputs, 2)
    loader.set_sample_generator(io.buffered(io.multiprocess_reader([endless]), 3), 2, places=PLACE)
    for (feed,) in loader():
        assert np.array(feed["label"]).tolist() == [[0], [1]]
        break
    assert eventually(no_workers)


def test_next_goes_through_an_epoch(inputs):
    loader = io.PyReader(inputs, 2, return_list=True)
    loader.decorate_sample_generator(SAMPLES, 2, places=PLACE)
    for _ in range(2):
        assert [loader.next()[0][0].lod(), next(loader)[0][0].lod()] == [[[0, 3, 4]], [[0, 0, 2]]]
        assert next(loader, None) is None


@pytest.mark.parametrize(
    "words",
    [
        [[1, 2], [], [3]],
        [np.array([[1], [2]]), np.zeros((0, 1), int), np.array([[3]])],
        fluid.create_lod_tensor(np.array([[1], [2], [3]], "int32"), [[2, 0, 1]], PLACE),
        lf.tensor([[1], [2], [3]], lengths=[2, 0, 1]),
        next(
            iter(
                datasets.GeneratorDataset([[1, 2], [], [3]], "x", shuffle=False)
                .batch(3)
                .create_tuple_iterator(output_numpy=True)
            )
        )[0],
        lf.to_arrow(lf.tensor([[1, 2], [], [3]])),
    ],
    ids=["lists", "arrays", "LoDTensor", "tensor", "LoDArray", "Arrow"],
)
def test_feed_accepts_what_a_reader_accepts(words):
    x = layers.data("x", [1], dtype="int64", lod_level=1)
    pooled, exe = layers.sequence_pool(layers.cast(x, "float32"), "sum"), fluid.Executor(PLACE)
    loader = io.DataLoader.from_generator([x], 2).set_batch_generator(
        [[words], {"x": words}], PLACE
    )
    for feed in (*loader, {"x": words}):
        assert exe.run(feed=feed, fetch_list=[pooled])[0].ravel().tolist() == [3, 0, 3]


def test_a_reader_may_fill_one_array_again():
    x, buffer = fluid.data("x", [None, 1]), np.zeros((1, 1), np.float32)

    def batches():
        for number in range(4):
            buffer[:] = number
            yield [buffer]

    for reader in (batches, io.multiprocess_reader([batches])):
        loader = io.DataLoader.from_generator([x], 8).set_batch_generator(reader, PLACE)
        assert [np.array(feed["x"]).item() for (feed,) in list(loader)] == [0, 1, 2, 3]


def test_the_feeder_agrees_with_a_loop():
    rng = np.random.default_rng(0)
    for number in range(60):
        depth, width = int(rng.integers(4)), int(rng.integers(1, 4))
        lengths, rows = [[] for _ in range(depth)], []

        def value(level, depth=depth, width=width, lengths=lengths, rows=rows):
            if level == depth:
                rows.append(rng.integers(9, size=width).tolist())
                return rows[-1]
            lengths[level].append(int(rng.integers(3)))
            items = [value(level + 1) for _ in range(lengths[level][-1])]
            return np.array(items) if level == depth - 1 and rng.random() < 0.5 else items

        x = fluid.data(f"x{number}", [None, width], "int32", depth)
        fed = fluid.DataFeeder([x], PLACE).feed([(value(0),) for _ in range(4)])[x.name]
        assert fed.recursive_sequence_lengths() == lengths
        assert (np.array(fed).tolist(), fed.shape()[1], np.array(fed).dtype) == (
            rows,
            width,
            "int32",
        )


class LabelError(KeyError):
    pass


def failing():
    yield from SAMPLES[:2]
    raise LabelError("entailment\r")


@pytest.mark.parametrize(
    "decorate",
    [
        lambda reader: reader,
        lambda reader: io.buffered(reader, 2),
        lambda reader: io.xmap_readers(tuple, reader, 2, 2),
        lambda reader: io.multiprocess_reader([reader]),
        lambda reader: io.chain(io.firstn(io.shuffle(io.compose(reader), 1), 9)),
    ],
    ids=["plain", "buffered", "xmap", "process", "nested"],
)
@pytest.mark.parametrize("iterable", [True, False])
def test_a_readers_error_arrives_in_its_turn_with_its_own_frames(inputs, decorate, iterable):
    loader = io.DataLoader.from_generator(inputs, 4, iterable=iterable)
    loader.set_sample_generator(decorate(failing), 2, places=PLACE)
    total, exe, found = layers.reduce_sum(inputs[0]), fluid.Executor(PLACE), []
    with pytest.raises(LabelError, match="entailment") as caught:
        for feed in loader if iterable else itertools.repeat(loader.start()):
            found += exe.run(feed=feed, fetch_list=[total])
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert found == [10] and frames[-1].name == "failing"
    assert {frame.filename for frame in frames} == {__file__}
    assert eventually(no_workers)


def test_a_worker_process_that_dies_is_reported():
    with pytest.raises(errors.WorkerError, match="status 3"):
        list(io.multiprocess_reader([lambda: os._exit(3)])())


@pytest.mark.parametrize(
    ("setter", "reader", "words"),
    [
        ("sample_list", iter([SAMPLES]), "generator function itself"),
        ("sample_list", None, "None is not a reader"),
        ("sample_list", lambda path: [], "cannot be called without arguments"),
        ("sample_list", lambda: failing, "add the brackets"),
        ("sample_list", lambda: None, "returned None"),
        ("sample_list", SAMPLES, "Sample 0 of a batch is a list of 3.*paddle.batch"),
        ("sample_list", [3], "A batch is 3"),
        ("sample_list", [[([1], 0), ([1], 0, 0)]], "Sample 1 .* 2 values, for 'words', 'label'"),
        ("sample_list", [SAMPLES, [(5, 0)]], "'words'.* 5 stands where.*batch 1 .*given at test_"),
        ("sample_list", [[([1], [0]), ([1], [0, 1])]], r"'label'.*sample 1 has \(2,\)"),
        ("sample_list", [[([[1, 2, 3]], 0)], [([[[1, 2]]], 0)]], "'words'.*each row has 2 values"),
        ("sample_list", [[([1], 0.5)]], "'label'.*0.5 cannot be held as int64"),
        ("sample_list", [[([1], "cat")]], "'label'.*'cat'"),
        ("sample_list", [[([1], None)]], "'label'.*None"),
        ("batch", [SAMPLES], "a list of 5.*2 arrays.*set_sample_list_generator"),
        ("batch", [([[1]], [[1], [1, 2]])], "'label'.*no LoD"),
    ],
    ids=range(16),
)
def test_a_reader_that_does_not_fit_gives_one_short_error(inputs, setter, reader, words):
    loader = io.DataLoader.from_generator(inputs, 2)
    with pytest.raises(lf.LodflowError, match=f"(?s){words}") as caught:
        list(getattr(loader, f"set_{setter}_generator")(reader, PLACE))
    assert caught.value.site.filename == __file__ and str(caught.value).count("\n") <= 5


def test_single_samples_are_not_taken_for_a_batch():
    feeder = fluid.DataFeeder([layers.data("x", [2]), layers.data("y", [2])], PLACE)
    with pytest.raises(errors.FeedError, match=r"paddle\.batch"):
        feeder.feed((np.ones(2), np.ones(2)))


def test_a_loader_that_is_used_the_wrong_way_says_so(inputs):
    looped, total = io.PyReader(inputs, 2), layers.reduce_sum(inputs[0])
    started = io.PyReader(inputs, 2, iterable=False)
    for call, words in (
        (lambda: list(looped), "no reader yet"),
        (started.start, "decorate_sample_list_generator"),
        (looped.start, "iterable=False"),
        (lambda: list(started), r"call start\(\)"),
        (lambda: run(total), "not started"),
        (lambda: layers.read_file(started), "needs no read_file"),
        (lambda: io.PyReader(inputs), "capacity"),
        (lambda: io.PyReader(["words"], 2), "not a variable"),
        (lambda: io.DataLoader(failing), "from_generator"),
        (lambda: layers.py_reader(2, [[-1, 1]], ["int64"] * 2), "one length"),
        (lambda: list(io.compose(SAMPLES, SAMPLES[:2])()), "reader 1 ends after 2"),
    ):
        with pytest.raises(lf.LodflowError, match=words):
            call()


def test_readers_that_are_left_running_let_python_exit():
    script = """if True:
        import itertools, threading, time
        from lodflow import fluid
        def chatty():
            for n in itertools.count():
                print(end="", flush=True)
                time.sleep(0.001)
                yield [[[n]]]
        def stuck():
            yield [[[1]]]
            threading.Event().wait()
        for source in chatty, stuck, fluid.io.multiprocess_reader([stuck]):
            reader = fluid.layers.py_reader(10**6, [[-1, 1]], ["int64"])
            reader.decorate_tensor_provider(source)
            reader.start()
            x = fluid.layers.read_file(reader)
        print(fluid.Executor(fluid.CPUPlace()).run(fetch_list=[x])[0].item())
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"1", b"")


class Marked(io.Dataset):
    worker = -1

    def __len__(self):
        return 7

    def __getitem__(self, index):
        return index, self.worker


def test_workers_share_the_batches_of_a_dataset_in_order():
    dataset = Marked()
    with fluid.dygraph.guard(PLACE):
        loader = io.DataLoader(
            dataset,
            batch_size=2,
            num_workers=2,
            worker_init_fn=lambda n: setattr(dataset, "worker", n),
        )
        found = [(rows.numpy().tolist(), workers.numpy()[0]) for rows, workers in loader]
        assert found == [([0, 1], 0), ([2, 3], 1), ([4, 5], 0), ([6], 1)]
        asleep = io.DataLoader(
            dataset, num_workers=1, timeout=0.1, collate_fn=lambda _: time.sleep(600)
        )
        with pytest.raises(errors.WorkerError, match="timeout"):
            list(asleep)
        apart = io.DataLoader.from_generator(capacity=2, use_multiprocess=True)
        ((process,),) = apart.set_batch_generator(lambda: [[np.array([os.getpid()])]])
        assert process.numpy().item() != os.getpid()
    assert eventually(no_workers)


def test_trainers_share_a_readers_batches(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "3")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "2")
    assert list(distributed_batch_reader(range(7))()) == [2, 5]
    monkeypatch.setenv("PADDLE_TRAINER_ID", "3")
    with pytest.raises(errors.ArgumentError, match="PADDLE_TRAINER_ID is '3'"):
        distributed_batch_reader(range(7))


def features(path, text):
    path.write_bytes(text)
    vocabulary, labels = {b"a": 1, b"b": 2}, {b"no": 0, b"yes": 1}
    columns = [
        datasets.TextColumn("text", unk_id=0, vocab_dict=vocabulary),
        datasets.LabelColumn("label", vocab_dict=labels),
    ]
    return datasets.FeatureColumns(columns).build_dataset("train", data_file=path, repeat=False)


def test_a_propeller_dataset_starts_in_both_modes(tmp_path):
    rows = features(tmp_path / "train.tsv", b"\xef\xbb\xbfa b\tyes\r\nb\tno\r\nb b b\tyes\r\n")
    packed = rows.batch(2)
    text, label = packed.placeholders()
    assert (text.name, text.lod_level, label.lod_level) == ("train_placeholder_0", 1, 0)
    total = layers.reduce_sum(text) + layers.reduce_sum(label)
    assert [run(total, feed=feed) for feed in packed.start(PLACE)] == [6, 7]
    assert [len(step) for step in rows.padded_batch(1).start(fluid.cpu_places(2))] == [2]
    with fluid.dygraph.guard(PLACE):
        text, label = next(rows.padded_batch(2).start(PLACE))
        assert isinstance(text, fluid.Variable) and text.numpy().tolist() == [[1, 2], [2, 0]]
        with pytest.raises(errors.DataError, match=r"bad\.tsv, line 2.*'maybe'"):
            list(features(tmp_path / "bad.tsv", b"a\tno\r\na\tmaybe\r\n").batch(1).start(PLACE))


@pytest.mark.full
def test_readers_run_in_spawned_processes():
    datasets.config.set_multiprocessing_start_method("spawn")
    try:
        readers = [io.batch(lambda: range(3), 2), [["a"]]]
        assert list(io.multiprocess_reader(readers)()) == [[0, 1], ["a"], [2]]
    finally:
        datasets.config.set_multiprocessing_start_method(None)
