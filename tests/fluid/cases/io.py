"""Checkpoints, inference models, readers, data loaders and Python-side metrics."""

import os

import numpy as np


def trained_model(t):
    """A small regression after two Adam steps. Returns its prediction and its loss."""
    x, y = t.input("x", t.rand(5, 4)), t.input("y", t.rand(5, 2))
    out = t.layers.fc(t.layers.fc(x, 3, act="tanh"), 2)
    loss = t.layers.mse_loss(out, y)
    t.fluid.optimizer.Adam(0.05).minimize(loss)
    t.start()
    steps(t, loss)
    return out, loss


def steps(t, loss):
    return [t.exe.run(feed=t.feed, fetch_list=[loss])[0] for _ in range(2)]


def resume(t, save, load):
    """Save, train on, start afresh, load and train again."""
    _, loss = trained_model(t)
    save()
    continued = steps(t, loss)
    t.exe.run(t.fluid.default_startup_program())
    load()
    return dict(continued=continued, resumed=steps(t, loss), files=sorted(os.listdir(t.tmp)))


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


def case_params_one_file_each(t):
    io = t.fluid.io
    return resume(t, lambda: io.save_params(t.exe, t.tmp), lambda: io.load_params(t.exe, t.tmp))


def case_chosen_variables(t):
    io = t.fluid.io
    return resume(
        t,
        lambda: io.save_vars(
            t.exe, t.tmp, vars=t.fluid.default_main_program().all_parameters(), filename="some"
        ),
        lambda: io.load_vars(
            t.exe, t.tmp, vars=t.fluid.default_main_program().all_parameters(), filename="some"
        ),
    )


def case_persistables_one_file_each(t):
    io = t.fluid.io
    return resume(
        t, lambda: io.save_persistables(t.exe, t.tmp), lambda: io.load_persistables(t.exe, t.tmp)
    )


def case_persistables_combined(t):
    io = t.fluid.io
    return resume(
        t,
        lambda: io.save_persistables(t.exe, t.tmp, filename="all"),
        lambda: io.load_persistables(t.exe, t.tmp, filename="all"),
    )


def case_save_and_load(t):
    F, main, path = t.fluid, t.fluid.default_main_program(), os.path.join(t.tmp, "model")
    return resume(t, lambda: F.save(main, path), lambda: F.load(main, path, t.exe))


def case_program_state(t):
    F, main, path = t.fluid, t.fluid.default_main_program(), os.path.join(t.tmp, "model")
    _, loss = trained_model(t)
    F.save(main, path)
    state = F.io.load_program_state(path)
    state["fc_1.w_0"] = t.rand(3, 2)
    F.io.set_program_state(main, state)
    return dict(state, losses=steps(t, loss))


def case_inference_model_drops_training(t):
    out, _ = trained_model(t)
    t.fluid.io.save_inference_model(t.tmp, ["x"], [out], t.exe)
    with t.fluid.scope_guard(t.fluid.Scope()):
        program, feeds, fetches = t.fluid.io.load_inference_model(t.tmp, t.exe)
        x = t.rand(3, 4)
        outs = [t.exe.run(program, {"x": x}, fetches)[0] for _ in range(2)]
    return dict(outs=outs, feeds=feeds, files=sorted(os.listdir(t.tmp)))


def case_inference_model_combined_with_lod(t):
    L, files = t.layers, dict(model_filename="graph", params_filename="weights")
    tokens = L.fc(
        L.dropout(L.embedding(t.input("words", t.ints(8, 5, 1), [[2, 3]]), [8, 4]), 0.4), 3
    )
    pooled = L.sequence_pool(tokens, "sum")
    t.start()
    t.fluid.io.save_inference_model(t.tmp, ["words"], [pooled, tokens], t.exe, **files)
    with t.fluid.scope_guard(t.fluid.Scope()):
        program, _, fetches = t.fluid.io.load_inference_model(t.tmp, t.exe, **files)
        t.feed["words"] = t.fluid.create_lod_tensor(t.ints(8, 7, 1), [[1, 4, 2]], t.place)
        return dict(
            t.fetch(program, pooled=fetches[0], tokens=fetches[1]), files=sorted(os.listdir(t.tmp))
        )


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


def case_metrics(t):
    M = t.fluid.metrics
    accuracy, precision, recall, auc = M.Accuracy(), M.Precision(), M.Recall(), M.Auc("auc")
    for rows in 8, 12:
        scores, labels = t.rand(rows, 1, low=0.0), t.ints(2, rows, 1)
        accuracy.update(float(scores[0, 0]), rows)
        precision.update(scores, labels)
        recall.update(scores, labels)
        auc.update(np.hstack([1 - scores, scores]), labels)
    chunks, distance = M.ChunkEvaluator(), M.EditDistance("distance")
    chunks.update(10, 8, 6)
    distance.update(np.array([[0.0], [3.0], [1.0]], "float32"), 3)
    return dict(
        values=[float(m.eval()) for m in (accuracy, precision, recall, auc)],
        chunks=[float(v) for v in chunks.eval()],
        distance=[float(v) for v in distance.eval()],
    )
