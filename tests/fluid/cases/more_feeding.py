"""DataFeeder, loaders, reader decorators, metrics and evaluators."""

import random

import numpy as np


def reader_of(items):
    return lambda: iter(items)


def numbered(steps):
    """The feeds of every step and place, by name."""
    return {
        "%d_%d_%s" % (step, place, name): value
        for step, feeds in enumerate(steps)
        for place, feed in enumerate(feeds)
        for name, value in (feed.items() if isinstance(feed, dict) else enumerate(feed))
    }


def drained(t, reader, **outputs):
    results = []
    reader.start()
    try:
        while True:
            results.append([t.fetch(**outputs)])
    except t.fluid.core.EOFException:
        reader.reset()
    return numbered(results)


def case_feeder_gives_the_declared_rank(t):
    inputs = [
        t.layers.data("image", [2, 3]),
        t.layers.data("flat", [6]),
        t.layers.data("wider", [4]),
        t.fluid.data("label", [None], "int64"),
        t.fluid.data("free", [None, None, 1], "int64"),
    ]
    samples = [(t.rand(6), t.rand(2, 3), t.rand(6), [n], t.ints(9, 4)) for n in range(3)]
    return t.fluid.DataFeeder(inputs, t.place).feed(samples)


def case_feeder_converts_types(t):
    names = ["ids", "score", "digits", "flag"]
    for name, dtype in zip(names, ["int64", "float32", "int32", "bool"]):
        t.layers.data(name, [1], dtype=dtype)
    return t.fluid.DataFeeder(names, t.place).feed([(1.0, 2, "31", 1), (4.0, 5, "6", 0)])


def case_feeder_empty_and_nested_sequences(t):
    inputs = [
        t.fluid.data("words", [None], "int64", 1),
        t.fluid.data("none", [None, 1], "int64", 1),
        t.layers.data("frames", [2], lod_level=1),
        t.layers.data("deep", [1], dtype="int64", lod_level=3),
        t.layers.data("grid", [1], dtype="int64", lod_level=2),
    ]
    samples = [
        ([1, 2], [], t.rand(3, 2), [[[1], []], [[2, 3]]], t.ints(9, 2, 3)),
        ([], [], t.rand(0, 2), [], t.ints(9, 1, 3)),
        (np.array([7]), [], [[0.5, 1.5]], [[], [[4]]], t.ints(9, 2, 1)),
    ]
    return t.fluid.DataFeeder(inputs, t.place).feed(samples)


def case_feeder_with_a_fixed_batch_size(t):
    x = t.layers.data("x", [4, 3], append_batch_size=False)
    return t.fluid.DataFeeder([x], t.place).feed([(t.rand(2, 3),), (t.rand(2, 3),)])


def case_feeder_for_several_places(t):
    feeder = t.fluid.DataFeeder([t.layers.data("x", [1], dtype="int64")], t.place)
    batches = t.fluid.io.batch(reader_of([(n,) for n in range(9)]), 2)
    return numbered(
        [
            feeder.feed_parallel([[(1,)], [(2,), (3,)]], 2),
            feeder.decorate_reader(batches, False)(),
            *feeder.decorate_reader(batches, True, 2)(),
        ]
    )


def case_loader_groups_batches_by_place(t):
    x, steps = t.fluid.data("x", [None, 2]), []
    batches = [[t.rand(n, 2)] for n in (1, 2, 3, 1, 2)]
    for options in ({}, {"drop_last": False}, {"return_list": True}):
        loader = t.fluid.io.DataLoader.from_generator([x], 3, **options)
        steps += loader.set_batch_generator(reader_of(batches), t.fluid.cpu_places(2))
    return numbered(steps)


def case_loader_takes_lod_tensors_and_lists(t):
    words, keys = (
        t.fluid.data("words", [None, 1], "int64", 1),
        t.fluid.data("keys", [None, 2], "int64"),
    )
    batch = t.fluid.create_lod_tensor(t.ints(9, 5, 1), [[2, 3]], t.place), [[1, 2], [3, 4]]
    reader = t.fluid.io.PyReader([words, keys], 2)
    reader.decorate_batch_generator(reader_of([batch, batch]), t.place)
    return numbered(list(reader()) + list(reader))


def case_py_reader_class_batches_samples(t):
    words = t.fluid.data("words", [None, 1], "int64", 1)
    reader = t.fluid.io.PyReader([words], 2, iterable=False)
    samples = [(t.ints(9, n),) for n in (2, 1, 3, 4, 1)]
    reader.decorate_sample_generator(reader_of(samples), 2, drop_last=False)
    pooled = t.layers.sequence_pool(t.layers.cast(words, "float32"), "sum")
    t.start()
    return drained(t, reader, words=words * 1, pooled=pooled)


def case_py_reader_by_data_with_a_double_buffer(t):
    like = [t.layers.data("x", [3]), t.layers.data("ids", [1], dtype="int64", lod_level=1)]
    reader = t.layers.create_py_reader_by_data(4, like, name="own", use_double_buffer=False)
    reader.decorate_paddle_reader(reader_of([[(t.rand(3), [1, 2])], [(t.rand(3), [3])] * 2]))
    x, ids = t.layers.read_file(t.layers.double_buffer(reader))
    t.start()
    return dict(
        drained(t, reader, x=x * 2, ids=ids * 1),
        names=[reader.name, x.name, ids.name],
        declared=[list(x.shape), list(ids.shape), [x.lod_level, ids.lod_level]],
    )


def case_loader_of_a_dataset(t):
    class Squares(t.fluid.dataloader.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return np.full(2, index, "float32"), np.array([index * index])

    inputs = [t.fluid.data("x", [None, 2]), t.fluid.data("y", [None, 1], "int64")]
    plain = t.fluid.io.DataLoader(Squares(), inputs, t.place, batch_size=2)
    sampler = t.fluid.dataloader.BatchSampler(indices=[4, 0, 3], batch_size=2, drop_last=True)
    picked = t.fluid.io.DataLoader(Squares(), inputs, t.place, True, sampler)
    return dict(numbered(list(plain) + list(picked)), lengths=[len(plain), len(picked)])


def case_loaders_in_dygraph(t):
    samples, steps = [(t.rand(3), n, [0.5]) for n in range(5)], []
    with t.fluid.dygraph.guard(t.place):
        loaders = [t.fluid.io.DataLoader.from_generator(capacity=2) for _ in range(3)]
        loaders[0].set_sample_generator(reader_of(samples), 2)
        loaders[1].set_sample_list_generator(reader_of([samples[:3]]), t.place)
        loaders[2].set_batch_generator(reader_of([(t.rand(2, 2), [[1, 2], [3, 4]])]))
        for loader in loaders:
            steps += [[[(value * 2).numpy() for value in batch]] for batch in loader()]
    return numbered(steps)


def case_decorators_in_detail(t):
    io, numbers = t.fluid.io, reader_of(range(10))
    random.seed(5)
    shuffled = io.shuffle(numbers, 4)
    return dict(
        shuffled=[list(shuffled()), list(shuffled())],
        spliced=list(io.compose(numbers, reader_of([(7, 8)] * 3), check_alignment=False)()),
        pairs=list(io.map_readers(pow, numbers, reader_of([3, 2, 1]))()),
        rounded=[len(each) for each in io.batch(numbers, 4.5)()],
        beyond=list(io.firstn(io.buffered(numbers, 0), 99)()),
        processes=sorted(io.multiprocess_reader([reader_of([[1], [2]]), reader_of([[3]])])()),
    )


def case_metrics_reset_and_combine(t):
    metrics = t.fluid.metrics
    both, auc = metrics.CompositeMetric(), metrics.Auc("auc", num_thresholds=7)
    precision, accuracy = metrics.Precision("p"), metrics.Accuracy()
    both.add_metric(precision)
    both.add_metric(metrics.Recall())
    scores, labels = t.rand(40, 1, low=0.0, high=1.7), t.ints(2, 40, 1)
    both.update(scores, labels)
    auc.update(np.hstack([1 - scores / 1.7, scores / 1.7]), labels)
    accuracy.update(0.9, 5)
    accuracy.reset()
    accuracy.update(np.array([0.5]), 2)
    accuracy.update(np.array([0.25]), np.array([6]))
    mean = t.fluid.average.WeightedAverage()
    mean.add(np.array([1.0, 2.0]), 2)
    mean.add(3, 1)
    states = precision.get_config()["states"]
    return dict(
        values=[*both.eval(), auc.eval()],
        accuracy=np.asarray(accuracy.eval()),
        mean=mean.eval(),
        counts=[states["tp"], states["fp"]],
        empty=[float(x) for x in metrics.ChunkEvaluator().eval()],
    )


def evaluated(t, make):
    tags, labels = (t.layers.data(name, [1], dtype="int64", lod_level=1) for name in "xy")
    evaluator, results = make(tags, labels), []
    feeder = t.fluid.DataFeeder([tags, labels], t.place)
    t.start()
    for batches in (3, 1):
        evaluator.reset(t.exe)
        for _ in range(batches):
            same = t.ints(4, 3, low=1)
            feed = feeder.feed([(t.ints(5, 6), t.ints(4, 6, low=1)), (same, same)])
            results.append([t.exe.run(feed=feed, fetch_list=evaluator.metrics)])
        results.append([evaluator.eval(t.exe)])
    return dict(numbered(results), names=[state.name for state in evaluator.states])


def case_edit_distance_evaluator(t):
    return evaluated(t, lambda x, y: t.fluid.evaluator.EditDistance(x, y, ignored_tokens=[0]))


def case_chunk_evaluator(t):
    return evaluated(t, lambda x, y: t.fluid.evaluator.ChunkEvaluator(x, y, "IOB", 2))
