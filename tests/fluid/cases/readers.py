"""DataFeeder, readers, reader decorators and data loaders."""

import random

import numpy as np


def drain(t, reader, epochs, **outputs):
    """Run until the reader is exhausted. Results are named by output and batch number."""
    results, count = {}, 0
    for _ in range(epochs):
        reader.start()
        try:
            while True:
                results.update({"%s%d" % (k, count): v for k, v in t.fetch(**outputs).items()})
                count += 1
        except t.fluid.core.EOFException:
            reader.reset()
    return dict(results, count=count)


def iterate(t, loader, **outputs):
    results = {}
    for count, t.feed in enumerate(loader()):
        results.update({"%s%d" % (k, count): v for k, v in t.fetch(**outputs).items()})
    return results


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


def case_py_reader_dense_two_epochs(t):
    samples = [(t.rand(3), t.ints(4, 1)) for _ in range(5)]
    reader = t.layers.py_reader(4, [[-1, 3], [-1, 1]], ["float32", "int64"])
    reader.decorate_paddle_reader(t.fluid.io.batch(lambda: iter(samples), 2))
    x, label = t.layers.read_file(reader)
    out = t.layers.fc(x, 2)
    t.start()
    return drain(t, reader, 2, out=out, label=label)


def case_py_reader_lod_levels(t):
    samples = [([1, 2, 3], [[4], [5, 6]], 0), ([7], [[8, 9, 1]], 1), ([2, 2], [[3], [4], [5]], 1)]
    reader = t.layers.py_reader(2, [[-1, 1]] * 3, ["int64"] * 3, lod_levels=[1, 2, 0])
    reader.decorate_paddle_reader(t.fluid.io.batch(lambda: iter(samples), 2))
    words, sentences, label = t.layers.read_file(reader)
    t.start()
    return drain(t, reader, 1, words=words, sentences=sentences, label=label)


def case_py_reader_variable_width(t):
    batches = [[t.rand(2, 3, 2)], [t.rand(1, 5, 2)], [t.rand(3, 1, 2)]]
    reader = t.layers.py_reader(2, [[-1, -1, 2]], ["float32"], use_double_buffer=False)
    reader.decorate_tensor_provider(lambda: iter(batches))
    total = t.layers.reduce_sum(t.layers.read_file(reader), dim=1)
    t.start()
    return drain(t, reader, 1, total=total)


def case_io_py_reader_iterable(t):
    words, label = (
        t.fluid.data("words", [-1, 1], "int64", 1),
        t.fluid.data("label", [-1, 1], "int64"),
    )
    samples = [(t.ints(9, n, 1), t.ints(2, 1)) for n in (3, 1, 2, 4, 2)]
    reader = t.fluid.io.PyReader([words, label], capacity=2)
    reader.decorate_sample_list_generator(t.fluid.io.batch(lambda: iter(samples), 3), t.place)
    return iterate(t, reader, words=words * 2, label=label + 1)


def case_loaders_of_samples_and_sample_lists(t):
    io, x, samples = t.fluid.io, t.fluid.data("x", [-1, 2, 2]), [(t.rand(4),) for _ in range(5)]
    singles, lists = [io.DataLoader.from_generator([x], capacity=2) for _ in range(2)]
    singles.set_sample_generator(lambda: iter(samples), 2, places=t.place)
    lists.set_sample_list_generator(io.batch(lambda: iter(samples), 2), places=t.place)
    out = t.layers.tanh(x)
    return dict(iterate(t, singles, drops_last=out), **iterate(t, lists, keeps_last=out))


def case_loader_not_iterable_trains(t):
    x, y = t.fluid.data("x", [-1, 3]), t.fluid.data("y", [-1, 1])
    batches = [(t.rand(n, 3), t.rand(n, 1)) for n in (4, 2, 3)]
    loader = t.fluid.io.DataLoader.from_generator([x, y], capacity=2, iterable=False)
    loader.set_batch_generator(lambda: iter(batches))
    loss = t.layers.mse_loss(t.layers.fc(x, 1), y)
    t.fluid.optimizer.SGD(0.2).minimize(loss)
    t.start()
    return drain(t, loader, 2, loss=loss)


def case_reader_decorators(t):
    io = t.fluid.io

    def numbers():
        return iter(range(7))

    squares = io.map_readers(lambda n: n * n, numbers)
    return dict(
        sizes=[len(b) for b in io.batch(numbers, 3)()],
        whole=list(io.batch(numbers, 3, drop_last=True)()),
        composed=list(io.compose(numbers, squares)()),
        chained=list(io.chain(io.firstn(squares, 3), io.buffered(numbers, 2))()),
        shuffled=sorted(io.shuffle(numbers, 4)()),
        mapped=list(io.xmap_readers(lambda n: n + 1, io.cache(numbers), 2, 2, order=True)()),
    )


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
