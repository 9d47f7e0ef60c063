"""Whole static programs, tiny, built with the idioms of published Fluid models."""

import contextlib
import functools
import os

import numpy as np

WORDS, WIDTH, HEADS, BEAM, END = 9, 4, 2, 3, 1


@contextlib.contextmanager
def new_program(t, startup=None):
    program = t.fluid.Program()
    with t.fluid.program_guard(program, startup or t.fluid.Program()), t.fluid.unique_name.guard():
        yield program


@contextlib.contextmanager
def outside_the_loop(t):
    program = t.fluid.default_main_program()
    inside = program.current_block()
    program.current_block_idx = inside.parent_idx
    yield
    program.current_block_idx = inside.idx


def stored(t, name):
    return np.array(t.fluid.global_scope().find_var(name).get_tensor())


def steps(t, fetches, program=None, count=3):
    return [np.concatenate(t.exe.run(program, t.feed, fetches)) for _ in range(count)]


def parameter_names(t):
    return sorted(p.name for p in t.fluid.default_main_program().all_parameters())


def reloaded(t, feeds, targets, program=None):
    """The targets, from an inference model saved and then loaded into an empty scope."""
    io, names = t.fluid.io, dict(model_filename="model", params_filename="weights")
    io.save_inference_model(t.tmp, feeds, targets, t.exe, program, **names)
    with t.fluid.scope_guard(t.fluid.Scope()):
        loaded, feeds, fetches = io.load_inference_model(t.tmp, t.exe, **names)
        return t.exe.run(
            loaded, {name: t.feed[name] for name in feeds}, fetches, return_numpy=False
        )


def embed(t, ids, name="words", **options):
    return t.fluid.embedding(ids, [WORDS, WIDTH], param_attr=t.fluid.ParamAttr(name), **options)


def heads(t, x):
    projected = t.layers.fc(x, WIDTH, 2, bias_attr=False)
    split = t.layers.reshape(projected, [0, 0, HEADS, WIDTH // HEADS], inplace=True)
    return t.layers.transpose(split, [0, 2, 1, 3])


def attend(t, x, keys, values, bias):
    L = t.layers
    scores = L.matmul(heads(t, x), keys, transpose_y=True, alpha=0.7)
    if bias:
        scores += bias
    mixed = L.transpose(L.matmul(L.softmax(scores), values), [0, 2, 1, 3])
    mixed = L.reshape(mixed, [0, 0, mixed.shape[2] * mixed.shape[3]], inplace=True)
    one = t.fluid.initializer.Constant(1.0)
    return L.layer_norm(x + mixed, begin_norm_axis=len(x.shape) - 1, param_attr=one)


def tied_logits(t, x):
    table = t.fluid.default_main_program().global_block().var("words")
    flat = t.layers.reshape(x, [-1, x.shape[-1]], inplace=True)
    return t.layers.scale(t.layers.matmul(flat, table, transpose_y=True), 3.0)


def case_transformer_trains_from_a_started_loader(t):
    F, L = t.fluid, t.layers
    ids = F.data("ids", [None, None], "int64")
    bias = F.data("bias", [None, HEADS, None, None])
    label, weight = F.data("label", [None, 1], "int64"), F.data("weight", [None, 1])
    loader = F.io.DataLoader.from_generator([ids, bias, label, weight], 4, iterable=False)
    x = embed(t, ids, padding_idx=0)
    logits = tied_logits(t, attend(t, x, heads(t, x), heads(t, x), bias))
    soft = L.label_smooth(L.one_hot(label, WORDS), epsilon=0.1)
    costs = L.softmax_with_cross_entropy(logits, soft, soft_label=True)
    total, tokens = L.reduce_sum(L.elementwise_mul(costs, weight, axis=0)), L.reduce_sum(weight)
    tokens.stop_gradient = True
    loss, main = total / tokens, F.default_main_program()
    with main._lr_schedule_guard():
        rate = L.learning_rate_scheduler.noam_decay(WIDTH, 4) * 0.3
    F.optimizer.Adam(rate, beta2=0.99, epsilon=1e-4).minimize(loss)
    batches = [
        [
            t.ints(WORDS, b, n),
            t.rand(b, HEADS, n, n),
            t.ints(WORDS, b * n, 1),
            np.ones((b * n, 1), "f"),
        ]
        for b, n in [(2, 3), (1, 1), (3, 2)]
    ]
    loader.set_batch_generator(lambda: iter(batches))
    t.start()
    compiled, seen = F.CompiledProgram(main).with_data_parallel(loss.name, places=[t.place]), []
    for _ in range(2):
        loader.start()
        try:
            while True:
                seen.append(np.ravel(t.exe.run(compiled, fetch_list=[total.name, rate.name])))
        except F.core.EOFException:
            loader.reset()
        F.save(main, os.path.join(t.tmp, "epoch", "model"))
        F.load(main, os.path.join(t.tmp, "epoch", "model"), t.exe)
    return dict(seen=seen, words=stored(t, "words"))


def transformer_search(t, growing):
    F, L, limit = t.fluid, t.layers, 5
    source = embed(t, t.input("source", t.ints(WORDS, 2, 3), shape=[None, None]))
    bias = t.input("bias", t.rand(2, HEADS, 1, 3), shape=[None, HEADS, None, None])
    first, zero = F.data("first", [None, None], "int64", 2), F.data("zero", [None, 1], lod_level=2)
    t.feed["first"] = F.create_lod_tensor(np.zeros((2, 1), "int64"), [[1, 1]] * 2, t.place)
    t.feed["zero"] = F.create_lod_tensor(np.zeros((2, 1), "float32"), [[1, 1]] * 2, t.place)
    parents = t.input("parents", np.arange(2, dtype="int32"))
    slots = t.input("slots", np.tile(np.eye(limit, dtype="f")[:, None, :, None], (1, HEADS, 1, 1)))
    last, step = [L.fill_constant([1], first.dtype, n, force_cpu=True) for n in (limit, 0)]
    ids, scores = L.array_write(L.reshape(first, (-1, 1)), step), L.array_write(zero, step)
    past = [L.shape(first)[0], HEADS, 0 if growing else limit, WIDTH // HEADS]
    cache = {
        "past": L.fill_constant(past, source.dtype, 0),
        "memory": F.data("memory", [None, HEADS, 0, WIDTH // HEADS], source.dtype),
    }

    def unfinished(step, tokens, *others):
        return L.logical_and(L.less_than(step, last), L.logical_not(L.is_empty(tokens)))

    def extend(step, tokens, so_far, parents, caches, bias):
        caches = L.utils.map_structure(lambda x: L.gather(x, index=parents), caches)
        bias, kept = L.gather(bias, parents), caches[0]
        position = L.elementwise_mul(
            L.fill_constant([L.shape(bias)[0], 1], tokens.dtype, 1), step, 0
        )
        x = embed(t, tokens) + embed(t, position, "positions")
        if growing:
            kept["past"] = L.concat([kept["past"], heads(t, x)], axis=2)
        else:
            kept["past"] += L.matmul(L.gather(slots, position), heads(t, x))
        x = attend(t, x, kept["past"], kept["past"], None)
        with outside_the_loop(t):
            L.assign(heads(t, source), cache["memory"])
        x = attend(t, x, kept["memory"], kept["memory"], bias)
        best, choices = L.topk(L.softmax(tied_logits(t, x)), BEAM)
        totals = L.lod_reset(L.elementwise_add(L.log(best), so_far, axis=0), tokens)
        tokens, so_far, parents = L.beam_search(
            tokens, so_far, choices, totals, BEAM, END, return_parent_idx=True
        )
        step = L.increment(step, 1.0, in_place=False)
        L.array_write(tokens, step, ids)
        L.array_write(so_far, step, scores)
        return step, tokens, so_far, parents, caches, bias

    L.while_loop(unfinished, extend, [step, first, zero, parents, [cache], bias], is_test=True)
    found = L.beam_search_decode(ids, scores, BEAM, END)
    t.start()
    test = F.default_main_program().clone(for_test=True)
    results = t.fetch(F.CompiledProgram(test), ids=found[0].name, scores=found[1].name)
    feeds = ["source", "bias", "first", "zero", "parents"] + ([] if growing else ["slots"])
    return dict(results, loaded=reloaded(t, feeds, list(found), test)[0])


def case_transformer_search_with_growing_caches(t):
    return transformer_search(t, growing=True)


def case_transformer_search_with_padded_caches(t):
    return transformer_search(t, growing=False)


def case_infilling_search_with_a_length_penalty(t):
    """Start ids and caches have other ranks and sizes than declared; results are persistable."""
    F, L = t.fluid, t.layers
    declared = [
        ("source", [-1, 8, 1], "int64", 0),
        ("first", [-1, 8, 1], "int64", 2),
        ("zero", [-1, 1], "float32", 2),
        ("parents", [-1], "int32", 0),
        ("mask", [-1, 1, 8], "float32", 0),
    ]
    inputs = [L.data(n, shape, dtype=dtype, lod_level=depth) for n, shape, dtype, depth in declared]
    source, first, zero, parents, mask = inputs
    loader = F.io.DataLoader.from_generator(feed_list=inputs, capacity=2, iterable=False)
    lookup = functools.partial(L.embedding, size=[WORDS, WIDTH], param_attr="words")
    cache = L.fill_constant_batch_size_like(source, [-1, 0, WIDTH], "float32", 0)
    L.assign(L.concat([L.gather(cache, parents), lookup(source)], axis=1), cache)
    last, step, ahead = [L.fill_constant([1], first.dtype, n, force_cpu=True) for n in (4, 0, 1)]
    going = L.less_than(step, last)
    loop = L.While(going)
    ids, scores = L.array_write(L.reshape(first, (-1, 1)), step), L.array_write(zero, step)
    masks = L.array_write(mask, step)
    with loop.block():
        tokens = L.reshape(L.array_read(ids, step), (-1, 1, 1), inplace=True)
        so_far, seen = L.array_read(scores, step), L.gather(L.array_read(masks, step), parents)
        full = functools.partial(L.fill_constant_batch_size_like, parents, [-1, 1, 1])
        seen = L.concat([seen, full(seen.dtype, 1.0)], axis=2)
        rows = [L.concat([seen, full(seen.dtype, value)], axis=2) for value in (0.0, 1.0)]
        bias = L.stack([L.scale(L.concat(rows, 1), 1e4, -1.0, False)] * HEADS, axis=1)
        bias.stop_gradient = True
        x = lookup(L.concat([tokens, L.elementwise_mul(full("int64", 1), ahead, axis=0)], axis=1))
        past = L.gather(cache, index=parents)
        L.assign(L.concat([past, x[:, :1, :]], axis=1), cache)
        keys = heads(t, L.concat([past, x], axis=1))
        logits = tied_logits(t, attend(t, x, keys, keys, bias)[:, 1:, :])
        logits += L.create_parameter([WORDS], "float32", "offsets", is_bias=True)
        best, choices = L.topk(L.softmax(logits), BEAM)
        old, new = [L.pow((5.0 + L.cast(n, so_far.dtype)) / 6.0, 0.8) for n in (step, ahead)]
        totals = L.elementwise_add(L.log(best), so_far * old, axis=0) / new
        choices, totals = L.lod_reset(choices, tokens), L.lod_reset(totals, tokens)
        chosen = L.beam_search(tokens, so_far, choices, totals, BEAM, END, return_parent_idx=True)
        L.increment(step, 1.0)
        L.increment(ahead, 1.0)
        for value, array in [(chosen[0], ids), (chosen[1], scores), (seen, masks)]:
            L.array_write(value, step, array)
        L.assign(chosen[2], parents)
        L.logical_and(L.less_than(step, last), L.logical_not(L.is_empty(chosen[0])), out=going)
    found = L.beam_search_decode(ids, scores, BEAM, END)
    for each in found:
        each.persistable = True

    def with_lod(array):
        tensor = F.LoDTensor()
        tensor.set(array, t.place)
        tensor.set_lod([range(len(array) + 1)] * 2)
        return tensor

    batches = [
        [
            t.ints(WORDS, b, n, 1),
            with_lod(np.zeros((b, 1, 1), "int64")),
            with_lod(np.zeros((b, 1), "float32")),
            np.array(range(b)).astype("int32"),
            np.ones((b, 1, n), "float32"),
        ]
        for b, n in [(2, 3), (3, 2)]
    ]
    loader.set_batch_generator(lambda: iter(batches))
    t.start()
    test, results = F.default_main_program().clone(for_test=True), {}
    loader.start()
    for n in "ab":
        results.update(t.fetch(test, **{n + "_ids": found[0].name, n + "_scores": found[1].name}))
    loader.reset()
    return results


def case_warm_up_and_weight_decay_written_by_hand(t):
    F, L, main = t.fluid, t.layers, t.fluid.default_main_program()
    x = L.embedding(t.input("ids", t.ints(WORDS, 2, 3, 1)), [WORDS, WIDTH], param_attr="words")
    x = L.dropout(attend(t, x, heads(t, x), heads(t, x), None), 0.0, False, None)
    picked = L.gather(
        L.reshape(x, [-1, WIDTH]), L.cast(t.input("at", np.c_[[5, 0, 2, 3]]), "int32")
    )
    label = t.input("label", t.ints(3, 4, 1))
    costs, chances = L.softmax_with_cross_entropy(L.fc(picked, 3), label, return_softmax=True)
    loss, count = L.mean(costs), L.create_tensor("int64")
    accuracy = L.accuracy(chances, label, total=count)
    loss.persistable = accuracy.persistable = count.persistable = True
    with main._lr_schedule_guard():
        rate = L.tensor.create_global_var([1], 0.0, "float32", True, name="rate")
        step = L.learning_rate_scheduler._decay_step_counter()
        with L.control_flow.Switch() as switch:
            with switch.case(step < 2):
                L.tensor.assign(0.1 * (step / 2), rate)
            with switch.default():
                L.tensor.assign(L.learning_rate_scheduler.polynomial_decay(0.1, 8, 0.0), rate)
    optimizer = F.optimizer.Adam(rate, epsilon=1e-4)
    optimizer._learning_rate_map[main] = rate
    F.clip.set_gradient_clip(F.clip.GradientClipByGlobalNorm(0.5))
    before = {p.name: p * 1.0 for p in main.global_block().all_parameters()}
    for copy in before.values():
        copy.stop_gradient = True
    for param, grad in optimizer.minimize(loss)[1]:
        with param.block.program._optimized_guard([param, grad]), F.framework.name_scope("decay"):
            L.assign(output=param, input=param - before[param.name] * 0.3 * rate)
    t.start()
    strategy = F.ExecutionStrategy()
    strategy.use_experimental_executor, strategy.num_iteration_per_drop_scope = True, 2
    parallel = F.ParallelExecutor(False, loss.name, main, exec_strategy=strategy)
    fetches = [loss.name, accuracy.name, rate.name, count.name]
    parallel.run([], t.feed)
    seen = [np.concatenate(parallel.run(fetches, t.feed)) for _ in range(4)]
    return dict(
        seen=seen, words=stored(t, "words"), types=str(parallel.run(fetches, t.feed)[3].dtype)
    )


def attention_cell(t):
    L = t.layers

    class Attending(L.RNNCell):
        def __init__(self):
            self.cells = [L.LSTMCell(WIDTH, forget_bias=0.0) for _ in range(2)]

        def call(self, x, states, memory, padding=None):
            (layers, fed_back), updated = states, []
            x = L.concat([x, fed_back], 1)
            for cell, state in zip(self.cells, layers):
                x, state = cell(x, state)
                updated.append(state)
            query = L.unsqueeze(x, [1])
            mixed = memory + L.expand(query, [1, L.shape(query)[1], 1])
            scores = L.transpose(L.fc(L.tanh(mixed), 1, 2, "score", False), [2, 0, 1])
            scores = L.transpose(L.elementwise_add(scores, padding * 1000000000, -1), [1, 0, 2])
            context = L.squeeze(L.matmul(L.softmax(scores), memory), [1])
            out = L.fc(L.concat([context, x], 1), WIDTH, param_attr="merge", bias_attr=False)
            return out, [updated, out]

    return Attending()


def translator(t):
    """The decoder's cell, first states, further arguments and output layer."""
    L = t.layers

    class Stacked(L.RNNCell):
        def __init__(self):
            self.cells = [L.LSTMCell(WIDTH, name="encoder_%d" % n) for n in range(2)]

        def call(self, x, states):
            updated = []
            for cell, state in zip(self.cells, states):
                x, state = cell(x, state)
                x = L.dropout(x, 0.0, dropout_implementation="upscale_in_train")
                updated.append(state)
            return x, updated

        @property
        def state_shape(self):
            return [cell.state_shape for cell in self.cells]

    source = t.input("source", t.ints(WORDS, 3, 4), shape=[None, None])
    lengths = t.input("lengths", np.array([4, 1, 3], "int32"))
    memory, states = L.rnn(Stacked(), embed(t, source), sequence_length=lengths)
    padding = L.sequence_mask(lengths, L.shape(source)[1], "float32") - 1.0
    cell = attention_cell(t)
    first = [states, cell.get_initial_states(batch_ref=memory, shape=[WIDTH])]

    def output(x):
        return 8 * L.fc(x, WORDS, len(x.shape) - 1, "output", False)

    return cell, first, dict(memory=memory, padding=padding), output


def case_attention_translator_trains_then_searches(t):
    F, L = t.fluid, t.layers
    cell, first, context, output = translator(t)
    target = t.input("target", t.ints(WORDS, 3, 2), shape=[None, None])
    label = t.input("label", t.ints(WORDS, 3, 2), shape=[None, None])
    logits = output(L.rnn(cell, embed(t, target, "targets"), first, **context)[0])
    mask = L.sequence_mask(t.input("used", np.array([2, 1, 2])), L.shape(logits)[1], "float32")
    loss = L.reduce_sum(L.cross_entropy(L.softmax(logits), label) * mask) / L.reduce_sum(mask)
    main = F.default_main_program()
    test = main.clone(for_test=True)
    rate = L.create_global_var([1], 0.5, "float32", persistable=True, name="learning_rate")
    F.optimizer.SGD(rate, grad_clip=F.clip.GradientClipByGlobalNorm(1.0)).minimize(loss)
    t.start()
    results = dict(losses=steps(t, [loss.name]), tested=steps(t, [loss.name], test, 2))
    F.save(main, os.path.join(t.tmp, "checkpoint"))
    t.feed = {}
    with new_program(t) as search, F.scope_guard(F.Scope()):
        cell, first, context, output = translator(t)
        tile = L.BeamSearchDecoder.tile_beam_merge_with_batch
        decoder = L.BeamSearchDecoder(cell, 0, END, BEAM, lambda x: embed(t, x, "targets"), output)
        context = {name: tile(value, BEAM) for name, value in context.items()}
        found = L.dynamic_decode(decoder, first, max_step_num=3, **context)[0]
        t.exe.run(F.default_startup_program())
        F.load(search, os.path.join(t.tmp, "checkpoint"), t.exe)
        results.update(t.fetch(search, found=found), names=parameter_names(t))
        return dict(results, loaded=reloaded(t, ["source", "lengths"], [found], search)[0])


def case_sampling_from_a_latent_vector(t):
    L = t.layers
    like = t.input("like", t.ints(WORDS, 3, 1), shape=[None, None])
    latent = L.gaussian_random_batch_size_like(like, [-1, 2], mean=0.5, std=1e-7)
    lstm = L.LSTMCell(WIDTH, name="decoder")

    class Conditioned(L.RNNCell):
        def call(self, x, states):
            out, state = lstm(L.concat([x, latent], 1), states[0])
            return out, [state]

    def sampled(x):
        certain = L.softmax(L.squeeze(L.fc(x, WORDS, len(x.shape) - 1, name="out"), [1]) * 1e5)
        drawn = L.unsqueeze(L.sampling_id(certain, dtype="int"), [1])
        return L.unsqueeze(L.one_hot(drawn, WORDS), [1])

    decoder = L.BeamSearchDecoder(Conditioned(), 0, END, 1, lambda x: embed(t, x), sampled)
    first = [L.split(L.fc(latent, 2 * WIDTH), 2)]
    return t.forward(found=L.dynamic_decode(decoder, first, max_step_num=4)[0])


def language_model(t, encode):
    F, L = t.fluid, t.layers
    ids, label = t.input("ids", t.ints(WORDS, 2, 3, 1)), t.input("label", t.ints(WORDS, 6, 1))
    hidden, cell = [t.input(name, t.rand(2, 2, WIDTH)) for name in ("hidden", "cell")]
    hidden.persistable = cell.persistable = True
    states = [L.reshape(L.transpose(s, [1, 0, 2]), [2, -1, WIDTH]) for s in (hidden, cell)]
    x = L.reshape(L.embedding(ids, [WORDS, WIDTH]), [-1, 3, WIDTH], inplace=True)
    out, last_hidden, last_cell = encode(x, *states)
    out = L.reshape(out, [-1, 3, WIDTH], inplace=True)
    logits = L.matmul(out, L.create_parameter([WIDTH, WORDS], "float32", name="softmax_weight"))
    costs = L.softmax_with_cross_entropy(L.reshape(logits, [-1, WORDS], inplace=True), label)
    loss = L.reduce_sum(L.reduce_mean(L.reshape(costs, [-1, 3], inplace=True), dim=[0]))
    loss.persistable = last_hidden.persistable = last_cell.persistable = True
    last = [L.transpose(s, [1, 0, 2]) for s in (last_hidden, last_cell)]
    F.clip.set_gradient_clip(F.clip.GradientClipByGlobalNorm(2.0))
    rate = L.create_global_var([1], 1.0, "float32", persistable=True, name="learning_rate")
    F.optimizer.SGD(rate).minimize(loss)
    t.start()
    strategy, main, seen = F.BuildStrategy(), F.default_main_program(), []
    strategy.fuse_all_optimizer_ops = True
    compiled = F.compiler.CompiledProgram(main).with_data_parallel(loss.name, strategy)
    for n in range(3):
        t.feed["learning_rate"] = np.ones(1, "float32") * 0.5**n
        fetches = [loss.name, "learning_rate", last[0].name, last[1].name]
        got = t.exe.run(compiled, t.feed, fetches, use_program_cache=True)
        t.feed.update(hidden=np.array(got[2]), cell=np.array(got[3]))
        seen.append(np.concatenate(got[:2]))
    F.save(main, os.path.join(t.tmp, "model"))
    return dict(seen=seen, hidden=t.feed["hidden"], names=parameter_names(t))


def lstm_step(L, x, hidden, cell, weight):
    gates = L.matmul(L.concat([x, hidden], 1), weight)
    i, j, f, o = [L.slice(gates, [1], [n * WIDTH], [(n + 1) * WIDTH]) for n in range(4)]
    cell = cell * L.sigmoid(f) + L.sigmoid(i) * L.tanh(j)
    return L.tanh(cell) * L.sigmoid(o), cell


def case_language_model_on_a_static_rnn(t):
    L = t.layers

    def encode(x, hidden, cell):
        weights = [L.create_parameter([2 * WIDTH, 4 * WIDTH], "float32", "w%d" % n) for n in (0, 1)]
        firsts = [
            [
                L.reshape(L.slice(s, [0], [n], [n + 1]), [-1, WIDTH], inplace=True)
                for s in (hidden, cell)
            ]
            for n in (0, 1)
        ]
        x, rnn = L.transpose(x, [1, 0, 2]), L.control_flow.StaticRNN()
        with rnn.step():
            x = rnn.step_input(x)
            for weight, first in zip(weights, firsts):
                old = [rnn.memory(init=each) for each in first]
                new = lstm_step(L, x, old[0], old[1], weight)
                for memory, value in zip(old, new):
                    rnn.update_memory(memory, value)
                    rnn.step_output(value)
                x = new[0]
            rnn.step_output(x)
        outputs = rnn()
        for each in outputs[:-1]:
            each.stop_gradient = True
        lasts = [L.slice(each, [0], [2], [3]) for each in outputs[:-1]]
        return L.transpose(outputs[-1], [1, 0, 2]), L.concat(lasts[::2]), L.concat(lasts[1::2])

    return language_model(t, encode)


def case_language_model_on_basic_lstm(t):
    lstm = t.fluid.contrib.layers.basic_lstm
    return language_model(
        t, functools.partial(lstm, hidden_size=WIDTH, num_layers=2, forget_bias=0.0)
    )


def image_columns(t, is_test=False):
    """Two GRUs over the columns of images whose width is not the declared one."""
    F, L = t.fluid, t.layers
    shared = F.ParamAttr(regularizer=F.regularizer.L2Decay(0.01))
    x = L.conv2d(L.data("pixel", [1, 5, 64]), 2, 3, padding=1, param_attr=shared, bias_attr=False)
    x = L.batch_norm(x, "relu", is_test, param_attr=shared, bias_attr=shared)
    x = L.pool2d(x, 2, "max", 2, ceil_mode=True)
    columns = L.im2sequence(x, [x.shape[2], 1], [1, 1])
    options = dict(bias_attr=F.ParamAttr(learning_rate=2.0), candidate_activation="relu")
    return [
        L.dynamic_gru(L.fc(columns, 3 * WIDTH), WIDTH, shared, is_reverse=backwards, **options)
        for backwards in (False, True)
    ]


def text_lines(t, width, lengths):
    label = t.fluid.LoDTensor()
    label.set(t.ints(WORDS - 1, sum(lengths), 1, dtype="int32"), t.place)
    label.set_lod([np.cumsum([0, *lengths]).tolist()])
    pixel = t.fluid.core.LoDTensor()
    pixel.set(t.rand(len(lengths), 1, 5, width), t.place)
    return {"pixel": pixel, "label": label}


def case_ctc_reader_with_an_evaluator_and_averaged_weights(t):
    F, L, main = t.fluid, t.layers, t.fluid.default_main_program()
    logits, label = L.fc(image_columns(t), WORDS), L.data("label", [1], True, "int32", 1)
    loss = L.reduce_sum(L.warpctc(logits, label, WORDS - 1, norm_by_times=True))
    read = L.ctc_greedy_decoder(logits, WORDS - 1)
    errors = F.evaluator.EditDistance(read, L.cast(label, "int64"))
    test = main.clone(for_test=True)
    F.optimizer.Momentum(L.piecewise_decay([1, 2], [0.03, 0.02, 0.01]), 0.9).minimize(loss)
    average = F.optimizer.ModelAverage(0.5, min_average_window=2, max_average_window=3)
    t.start()
    errors.reset(t.exe)
    feeds = [text_lines(t, 11, [2, 1]), text_lines(t, 14, [3, 1, 2])] * 2
    seen = [[x[0] for x in t.exe.run(feed=f, fetch_list=[loss, *errors.metrics])] for f in feeds]
    with average.apply(t.exe):
        errors.reset(t.exe)
        for feed in feeds[:2]:
            t.exe.run(test, feed)
        totals = errors.eval(t.exe)
        F.save(main, os.path.join(t.tmp, "averaged"))
    restored = stored(t, "fc_2.w_1")
    F.load(main, os.path.join(t.tmp, "averaged"), var_list=F.io.get_program_parameter(main))
    return dict(seen=seen, totals=totals, restored=restored, averaged=stored(t, "fc_2.w_1"))


def sequence_attention(L, memory, state):
    mixed = L.tanh(memory + L.sequence_expand(L.fc(state, 2 * WIDTH, bias_attr=False), memory))
    weights = L.reshape(L.sequence_softmax(L.fc(mixed, 1, bias_attr=False)), [-1])
    return L.sequence_pool(L.elementwise_mul(memory, weights, axis=0), "sum")


def case_attention_reader_trains_then_searches(t):
    F, L = t.fluid, t.layers

    def encode(is_test):
        both = image_columns(t, is_test)
        return L.concat(both, 1), L.fc(L.sequence_pool(both[1], "first"), WIDTH, act="relu")

    def advance(context, word, state):
        return L.gru_unit(L.fc(context, 3 * WIDTH) + L.fc(word, 3 * WIDTH), state, 3 * WIDTH)[0]

    memory, first = encode(False)
    label = L.cast(L.data("label", [1], dtype="int32", lod_level=1), "int64")
    words, rnn = L.embedding(label, [WORDS, WIDTH]), L.DynamicRNN()
    with rnn.block():
        word, memory = rnn.step_input(words), rnn.static_input(memory)
        state = rnn.memory(init=first, need_reorder=True)
        new = advance(sequence_attention(L, memory, state), word, state)
        rnn.update_memory(state, new)
        rnn.output(L.fc(new, WORDS, bias_attr=True, act="softmax"))
    chances = rnn()
    errors = F.evaluator.EditDistance(L.topk(chances, 1)[1], label, ignored_tokens=[0, END])
    loss = L.reduce_sum(L.cross_entropy(chances, label))
    F.optimizer.SGD(0.1, grad_clip=F.clip.GradientClipByValue(0.5)).minimize(loss)
    t.start()
    errors.reset(t.exe)
    parallel = F.ParallelExecutor(use_cuda=False, loss_name=loss.name)
    names = [each.name for each in [loss, *errors.metrics]]
    feeds = [text_lines(t, 7, [2, 4, 3]), text_lines(t, 4, [3])]
    seen = [[np.array(x).sum() for x in parallel.run(names, feed)] for feed in feeds]
    with new_program(t) as search:
        memory, first = encode(True)
        last, step = L.fill_constant([1], "int64", 4), L.zeros([1], "int64", force_cpu=True)
        ids, scores = L.data("ids", [1], True, "int64", 2), L.data("scores", [1], lod_level=2)
        arrays = [L.create_array(dtype) for dtype in ("float32", "int64", "float32")]
        for value, array in zip([first, ids, scores], arrays):
            L.array_write(value, step, array)
        going = L.less_than(step, last)
        with L.While(going).block():
            state, ids, scores = [L.array_read(array, step) for array in arrays]
            word = L.embedding(ids, [WORDS, WIDTH])
            context = L.sequence_expand(sequence_attention(L, memory, state), scores)
            state = advance(context, word, L.sequence_expand(state, scores))
            best, choices = L.topk(L.fc(L.lod_reset(state, scores), WORDS, act="softmax"), 1)
            totals = L.elementwise_add(L.log(best), L.reshape(scores, [-1]), axis=0)
            ids, scores = L.beam_search(ids, scores, choices, totals, 1, END)
            L.increment(step, 1)
            for value, array in zip([state, ids, scores], arrays):
                L.array_write(value, step, array)
            L.logical_and(L.less_than(step, last), L.logical_not(L.is_empty(ids)), out=going)
        found = L.beam_search_decode(arrays[1], arrays[2], 1, END)
    t.feed = {"pixel": t.rand(1, 1, 5, 9)}
    for name, dtype in [("ids", "int64"), ("scores", "float32")]:
        t.feed[name] = F.create_lod_tensor(np.zeros((1, 1), dtype), [[1], [1]], t.place)
    return dict(t.fetch(search, ids=found[0], scores=found[1]), seen=seen)


def case_recommender_served_single_ids_that_have_a_lod(t):
    F, L, main = t.fluid, t.layers, t.fluid.default_main_program()
    user, film = F.data("user", [None], "int64"), F.data("film", [-1], "int64")
    title = F.data("title", [None], "int64", lod_level=1)
    words = embed(t, title, is_sparse=True)
    parts = [
        L.fc(embed(t, film, "films", is_sparse=True), WIDTH),
        L.sequence_pool(words, "sum"),
        F.nets.sequence_conv_pool(words, WIDTH, 3, act="tanh", pool_type="sum"),
    ]
    taste = L.fc(embed(t, user, "users", is_sparse=True), WIDTH, act="tanh")
    rating = L.scale(L.cos_sim(taste, L.fc(L.concat(parts, 1), WIDTH, act="tanh")), 5.0)
    loss = L.mean(L.square_error_cost(rating, F.data("score", [None, 1])))
    test = main.clone(for_test=True)
    F.optimizer.SGD(0.02).minimize(loss)
    order = ["user", "film", "title", "score"]
    feeder = F.DataFeeder([main.global_block().var(name) for name in order], t.place)
    t.feed = feeder.feed([[1, 2, [3, 4, 3], [5.0]], [1, 0, [7], [-1.0]]])
    t.start()
    results = dict(losses=steps(t, [loss]), tested=steps(t, [loss], test, 1))
    for name, ids in [("user", [1]), ("film", [2]), ("title", [3, 8])]:
        t.feed[name] = F.create_lod_tensor(np.array(ids, "int64"), [[len(ids)]], t.place)
    return dict(results, served=reloaded(t, order[:3], [rating])[0])


def case_role_labeller_with_stacked_lstms_and_a_frozen_table(t):
    F, L = t.fluid, t.layers
    inputs = [F.data(name, [None, 1], "int64", 1) for name in ("word", "context", "target")]
    frozen = F.ParamAttr("table", trainable=False)
    x = L.sums(
        [L.fc(F.embedding(i, [WORDS, 3], param_attr=frozen), 8, act="tanh") for i in inputs[:2]]
    )
    options = dict(
        candidate_activation="relu", gate_activation="sigmoid", cell_activation="sigmoid"
    )
    for depth in range(2):
        hidden = L.dynamic_lstm(x, 8, is_reverse=depth == 1, **options)
        x = L.sums([L.fc(x, 8, act="tanh"), L.fc(hidden[0], 8, act="tanh")])
    transitions = F.ParamAttr("crfw", learning_rate=0.3)
    loss = L.mean(L.linear_chain_crf(x, inputs[2], transitions))
    F.optimizer.SGD(L.exponential_decay(0.1, 2, 0.5, staircase=True)).minimize(loss)
    tags = L.crf_decoding(x, F.ParamAttr("crfw"))
    t.start()
    F.global_scope().find_var("table").get_tensor().set(t.rand(WORDS, 3), t.place)
    samples = [[t.ints(8, n).tolist() for _ in inputs] for n in (3, 1, 4)]
    t.feed = F.DataFeeder(inputs, t.place).feed(samples)
    return dict(
        losses=steps(t, [loss]),
        served=reloaded(t, ["word", "context"], [x])[0],
        **t.fetch(tags=tags),
    )


def case_sentiment_of_padded_sentences_in_programs_that_share_a_startup(t):
    F, L, startup = t.fluid, t.layers, t.fluid.default_startup_program()

    def network():
        ids, label = F.data("ids", [None, 5], "int64"), F.data("label", [None, 1], "int64")
        lengths = F.data("lengths", [None], "int64")
        loader = F.io.DataLoader.from_generator([ids, label, lengths], 4, iterable=False)
        samples = [(t.ints(WORDS, 5).tolist(), n % 2, n) for n in (5, 1, 2, 4, 3)]
        loader.set_sample_list_generator(F.io.batch(lambda: iter(samples), 4 / 2))
        gates = L.fc(L.sequence_unpad(embed(t, ids), lengths), 8)
        forwards, backwards = [L.dynamic_lstm(gates, 8, is_reverse=r)[0] for r in (False, True)]
        both = [L.sequence_last_step(forwards), L.sequence_pool(L.softsign(backwards), "max")]
        chances = L.fc(both, 2, act="softmax")
        count = L.create_tensor(dtype="int64")
        loss = L.mean(L.cross_entropy(chances, label))
        return loader, chances, [loss, L.accuracy(chances, label, total=count), count]

    def epoch(program, loader, fetches):
        seen = []
        loader.start()
        try:
            while True:
                got = t.exe.run(program, fetch_list=[x.name for x in fetches], return_numpy=False)
                seen.append([np.array(x)[0] for x in got])
                assert loader.queue.size() >= 0
        except F.core.EOFException:
            loader.reset()
        return seen

    loader, _, fetches = network()
    F.optimizer.Adagrad(0.1).minimize(fetches[0])
    with new_program(t, startup) as test:
        test_loader, chances, test_fetches = network()
    test = test.clone(for_test=True)
    t.start()
    trained = epoch(F.default_main_program(), loader, fetches)
    results = dict(trained=trained, tested=epoch(test, test_loader, test_fetches))
    t.feed = dict(ids=t.ints(WORDS, 2, 5), lengths=np.array([2, 5]))
    return dict(results, served=reloaded(t, ["ids", "lengths"], [chances], test)[0])


def case_matching_matrix_with_a_hinge_loss(t):
    F, L = t.fluid, t.layers

    def padded(name, lengths):
        ids = t.input(name, t.ints(WORDS, sum(lengths), 1), [lengths])
        words = L.embedding(ids, [WORDS, WIDTH], True, padding_idx=0, param_attr="words")
        states = L.dynamic_lstm(
            L.fc(words, 8, 1, "gates", False), 8, None, None, F.ParamAttr("w"), F.ParamAttr("b")
        )[0]
        rows, lengths = L.sequence_pad(states, L.assign(np.array([0], "float32")), 4)
        return rows, L.cast(L.sequence_mask(lengths, 4), "float32")

    def score(left, right):
        cross = L.matmul(left[0], right[0], transpose_y=True)
        mask = L.matmul(L.reshape(left[1], [0, -1, 1]), L.reshape(right[1], [0, 1, -1]))
        mask.stop_gradient = True
        x = L.conv2d(
            L.unsqueeze(cross, [1]), 2, [3, 3], 1, (1, 1), param_attr="filter", bias_attr="bias"
        )
        stacked = L.stack([mask] * 2, axis=1)
        x = L.pool2d(stacked * x + (1 - stacked) * (-(2**32) + 1), [2, 2], "max", [2, 2])
        return L.fc(L.relu(x), 1, param_attr="out", bias_attr=False)

    query = padded("query", [3, 2])
    good, bad = score(query, padded("good", [4, 1])), score(query, padded("bad", [2, 3]))
    constant = functools.partial(L.fill_constant_batch_size_like, bad, bad.shape, "float32")
    margin = L.elementwise_add(L.elementwise_sub(bad, good), constant(1.0))
    loss = L.reduce_mean(L.elementwise_max(constant(0.0), margin))
    F.optimizer.SGD(0.5).minimize(loss)
    t.start()
    return dict(losses=steps(t, [loss.name, loss.name]), words=stored(t, "words"))


def case_loss_scaling_written_by_hand(t):
    """Master weights made with the framework's private calls."""
    F, L, main = t.fluid, t.layers, t.fluid.default_main_program()
    loss = L.mean(L.square(L.fc(t.input("x", t.rand(3, 2)), 2)))
    scaling = L.create_global_var([1], 8.0, "float32", True, name=F.unique_name.generate("scaling"))
    good_steps = L.create_global_var([1], 0, "int32", True)
    loss *= scaling
    optimizer, roles = F.optimizer.Adam(0.1), F.core.op_proto_and_checker_maker.OpRole
    block, startup = main.global_block(), F.default_startup_program().global_block()

    def convert(block, source, target):
        types = dict(in_dtype=source.dtype, out_dtype=target.dtype)
        block.append_op(type="cast", inputs={"X": source}, outputs={"Out": target}, attrs=types)

    pairs, masters, role = optimizer.backward(loss), [], main._current_role
    main._current_role = roles.Backward
    for param, grad in pairs:
        copied = (
            "type",
            "lod_level",
            "stop_gradient",
            "trainable",
            "optimize_attr",
            "regularizer",
            "error_clip",
        )
        master = F.framework.Parameter(
            block=block,
            shape=param.shape,
            dtype=F.core.VarDesc.VarType.FP32,
            name=param.name + ".master",
            **{name: getattr(param, name) for name in copied},
        )
        convert(startup, startup.var(param.name), startup._clone_variable(master))
        masters.append([master, L.cast(grad, "float32") / scaling])
    main._current_role = role
    finite = L.isfinite(L.reduce_sum(L.concat([L.reshape(g, [-1]) for _, g in masters])))
    with L.Switch() as switch:
        with switch.case(finite), L.Switch() as inner:
            with inner.case(L.less_than(L.fill_constant([1], "int32", 1), good_steps + 1)):
                L.assign(scaling * 2.0, scaling)
                L.assign(L.fill_constant([1], "int32", 0), good_steps)
            with inner.default():
                L.increment(good_steps)
        with switch.default():
            for _, grad in masters:
                L.assign(L.zeros_like(grad), grad)
    optimizer.apply_gradients(masters)
    for (param, grad), (master, _) in zip(pairs, masters):
        with main._optimized_guard([param, grad]):
            convert(block, master, param)
    t.start()
    for param, _ in pairs:
        master = F.global_scope().find_var(param.name + ".master").get_tensor()
        master.set(stored(t, param.name), t.place)
    return dict(seen=steps(t, [loss, scaling], count=5))


def case_last_batches_that_are_too_few_for_the_places(t):
    F, results = t.fluid, {}
    batches = [[t.rand(2, 1)] for _ in range(3)]
    for drop_last, trains in [(True, False), (False, False), (False, True)]:
        with new_program(t, F.default_startup_program()) as program:
            x = F.data("x", [None, 1])
            loader = F.io.DataLoader.from_generator([x], 4, iterable=False, drop_last=drop_last)
            loss = t.layers.mean(t.layers.fc(x, 1))
            if trains:
                F.optimizer.SGD(0.1).minimize(loss)
            t.start()
        loader.set_batch_generator(lambda: iter(batches))
        compiled, seen = F.CompiledProgram(program), []
        compiled.with_data_parallel(loss.name if trains else None, places=[t.place] * 2)
        loader.start()
        with contextlib.suppress(F.core.EOFException):
            while True:
                seen.extend(t.exe.run(compiled, fetch_list=[loss.name])[0])
        loader.reset()
        results["drop_last=%s trains=%s" % (drop_last, trains)] = seen
    return results
