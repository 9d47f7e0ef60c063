"""Beam search, CTC, CRF and the metrics that go with them."""

import numpy as np

END = 1


def column(values, dtype="int64"):
    return np.array(values, dtype).reshape(-1, 1)


def tokens(t, name, rows):
    return t.input(name, column(sum(rows, [])), [[len(row) for row in rows]])


def beam_step(t, beams, previous, beam_size, accumulated=True):
    """One step of sources with `beams` live prefixes each, which end in the ids `previous`."""
    rows = len(previous)
    lengths = [beams, [1] * rows]
    candidates = np.array([t.rng.permutation(7)[:3] + 2 for _ in previous], "int64")
    scores = t.rand(rows, 3, low=-3, high=-1) if accumulated else t.rand(rows, 3, low=0.1)
    ids, scores, parents = t.layers.beam_search(
        t.input("pre_ids", column(previous), lengths),
        t.input("pre_scores", t.rand(rows, 1, high=0), lengths),
        t.input("ids", candidates, lengths),
        t.input("scores", scores, lengths),
        beam_size,
        END,
        is_accumulated=accumulated,
        return_parent_idx=True,
    )
    return t.forward(ids=ids, scores=scores, parents=parents)


def case_beam_first_step(t):
    return beam_step(t, [1, 1], [0, 0], 2)


def case_beam_from_probabilities(t):
    return beam_step(t, [2, 3], [4, 2, 5, 3, 6], 3, accumulated=False)


def case_beam_with_finished_prefix(t):
    return beam_step(t, [2, 2], [END, 4, 3, 5], 2)


def case_beam_with_finished_source(t):
    return beam_step(t, [2, 2, 2], [3, 4, END, END, 5, END], 2)


def beam_loop(t, sources, beam_size, max_steps, boot, advance):
    """Decode with a While loop. `advance(ids, *states)` returns probabilities and new states."""
    layers, lengths = t.layers, [[1] * sources] * 2
    i, limit = layers.zeros([1], "int64"), layers.fill_constant([1], "int64", max_steps)
    all_ids = layers.array_write(t.input("first_ids", column([0] * sources), lengths), i)
    all_scores = layers.array_write(
        t.input("first_scores", column([0] * sources, "float32"), lengths), i
    )
    all_states = [layers.array_write(value, i) for value in boot]
    going = layers.less_than(i, limit)
    loop = layers.While(going)
    with loop.block():
        pre_ids, pre_scores = layers.array_read(all_ids, i), layers.array_read(all_scores, i)
        states = [layers.sequence_expand(layers.array_read(a, i), pre_scores) for a in all_states]
        probs, states = advance(pre_ids, *states)
        best, candidates = layers.topk(probs, beam_size)
        totals = layers.elementwise_add(layers.log(best), layers.reshape(pre_scores, [-1]), axis=0)
        ids, scores = layers.beam_search(
            pre_ids, pre_scores, candidates, layers.lod_reset(totals, pre_scores), beam_size, END
        )
        layers.increment(i)
        for value, array in zip([ids, scores] + states, [all_ids, all_scores] + all_states):
            layers.array_write(value, i, array)
        layers.logical_and(
            layers.less_than(i, limit), layers.logical_not(layers.is_empty(ids)), out=going
        )
    ids, scores = layers.beam_search_decode(all_ids, all_scores, beam_size, END)
    return t.forward(ids=ids, scores=scores, steps=i)


def recurrent_decoder(t, end_bonus, max_steps):
    bonus = t.input("bonus", np.eye(5, dtype="float32")[END] * end_bonus, shape=[5])

    def advance(ids, state):
        state = t.layers.fc([state, t.layers.embedding(ids, [5, 4]) * 4], 4, act="tanh")
        return t.layers.softmax(t.layers.fc(state, 5) * 3 + bonus), [state]

    return beam_loop(t, 3, 2, max_steps, [t.input("boot", t.rand(3, 4) * 3)], advance)


def case_loop_reaches_step_limit(t):
    return recurrent_decoder(t, -9, 4)


def case_loop_finishes_early(t):
    return recurrent_decoder(t, 1.5, 8)


def case_loop_with_attention(t):
    layers = t.layers
    source = layers.embedding(t.input("source", t.ints(6, 9, 1), [[3, 2, 4]]), [6, 3]) * 4
    encoded = layers.dynamic_gru(layers.fc(source, 9), 3)

    def advance(ids, state, memory):
        energy = layers.fc(layers.tanh(memory + layers.sequence_expand_as(state, memory)), 1)
        weight = layers.reshape(layers.sequence_softmax(energy), [-1])
        context = layers.sequence_pool(layers.elementwise_mul(memory, weight, axis=0), "sum")
        gates = layers.fc([context, layers.embedding(ids, [5, 3]) * 4], 9)
        state = layers.gru_unit(gates, state, 9)[0]
        return layers.softmax(layers.fc(state, 5) * 4), [state, memory]

    return beam_loop(t, 3, 3, 5, [layers.sequence_last_step(encoded), encoded], advance)


def case_gather_tree(t):
    ids, parents = t.input("ids", t.ints(9, 4, 2, 3)), t.input("parents", t.ints(3, 4, 2, 3))
    return t.forward(out=t.layers.gather_tree(ids, parents))


def gru_beam_decoder(t, end_bonus):
    bonus = t.input("bonus", np.eye(6, dtype="float32")[END] * end_bonus, shape=[6])
    return t.layers.BeamSearchDecoder(
        t.layers.GRUCell(4),
        start_token=0,
        end_token=END,
        beam_size=2,
        embedding_fn=lambda ids: t.fluid.embedding(ids, [6, 3]) * 4,
        output_fn=lambda hidden: t.layers.fc(hidden, 6, num_flatten_dims=2) * 4 + bonus,
    )


def case_dynamic_decode_reaches_step_limit(t):
    decoder, boot = gru_beam_decoder(t, -9), t.input("boot", t.rand(3, 4))
    ids, _, length = t.layers.dynamic_decode(decoder, boot, max_step_num=4, return_length=True)
    return t.forward(ids=ids, length=length)


def case_dynamic_decode_finishes_early(t):
    ids, state = t.layers.dynamic_decode(
        gru_beam_decoder(t, 2.5), t.input("boot", t.rand(3, 4) * 2), max_step_num=9
    )
    return t.forward(ids=ids, lengths=state.lengths, log_probs=state.log_probs)


def case_warpctc(t):
    logits = t.input("logits", t.rand(9, 4), [[5, 4]], grad=True)
    label = t.input("label", column([1, 1, 3, 2], "int32"), [[3, 1]])
    return t.backward(t.layers.warpctc(logits, label))


def case_warpctc_last_blank_normalised(t):
    logits = t.input("logits", t.rand(8, 4), [[3, 5]], grad=True)
    label = t.input("label", column([0, 2, 1, 0], "int32"), [[2, 2]])
    return t.backward(t.layers.warpctc(logits, label, blank=3, norm_by_times=True))


def case_warpctc_padded(t):
    logits = t.input("logits", t.rand(5, 2, 4), grad=True, shape=[5, -1, 4])
    label = t.input("label", np.array([[2, 3, 0], [1, 2, 1]], "int32"))
    frames, size = (
        t.input("frames", np.array([4, 5], "int64")),
        t.input("size", np.array([2, 3], "int64")),
    )
    return t.backward(t.layers.warpctc(logits, label, input_length=frames, label_length=size))


def peaked(t, path):
    return np.eye(4, dtype="float32")[np.array(path)] + t.rand(*np.shape(path), 4, low=0, high=0.3)


def case_ctc_greedy(t):
    probs = t.input("probs", peaked(t, [2, 2, 0, 2, 1, 0, 0, 3, 3, 1]), [[5, 2, 3]])
    return t.forward(out=t.layers.ctc_greedy_decoder(probs, blank=0))


def case_ctc_greedy_padded(t):
    probs = t.input("probs", peaked(t, [[1, 3, 1, 1, 2], [0, 0, 2, 1, 1]]))
    out, length = t.layers.ctc_greedy_decoder(
        probs, 3, t.input("frames", column([5, 3])), padding_value=-1
    )
    return t.forward(out=out, length=length)


def case_edit_distance(t):
    guess = tokens(t, "guess", [[1, 2, 3, 4], [5], [2, 0, 2]])
    truth = tokens(t, "truth", [[1, 3, 4], [6, 5, 7], [2, 2]])
    raw, count = t.layers.edit_distance(guess, truth, normalized=False)
    relative, _ = t.layers.edit_distance(guess, truth, ignored_tokens=[0])
    return t.forward(raw=raw, count=count, relative=relative)


def case_edit_distance_padded(t):
    distance, count = t.layers.edit_distance(
        t.input("guess", t.ints(3, 3, 5)),
        t.input("truth", t.ints(3, 3, 4)),
        input_length=t.input("guess_length", np.array([5, 0, 3], "int64")),
        label_length=t.input("truth_length", np.array([4, 2, 1], "int64")),
    )
    return t.forward(distance=distance, count=count)


def case_crf(t):
    emission = t.input("emission", t.rand(8, 3), [[3, 1, 4]], grad=True)
    label = t.input("label", t.ints(3, 8, 1), [[3, 1, 4]])
    weights = t.fluid.ParamAttr(name="transition")
    cost = t.layers.linear_chain_crf(emission, label, weights)
    path, hits = (
        t.layers.crf_decoding(emission, weights),
        t.layers.crf_decoding(emission, weights, label),
    )
    return t.backward(cost, path=path, hits=hits)


def case_crf_padded(t):
    emission = t.input("emission", t.rand(2, 4, 3), grad=True)
    label, length = t.input("label", t.ints(3, 2, 4, 1)), t.input("length", column([2, 4]))
    weights = t.fluid.ParamAttr(name="transition")
    cost = t.layers.linear_chain_crf(emission, label, weights, length)
    return t.backward(cost, path=t.layers.crf_decoding(emission, weights, length=length))


def chunk_scores(t, guess, truth, *args, **kwargs):
    names = ("precision", "recall", "f1", "guessed", "true", "correct")
    scores = t.layers.chunk_eval(
        tokens(t, "guess", guess), tokens(t, "truth", truth), *args, **kwargs
    )
    return t.forward(**dict(zip(names, scores)))


def case_chunk_iob(t):
    return chunk_scores(
        t, [[0, 1, 4, 2, 3, 2], [3, 4, 0]], [[0, 1, 4, 2, 3, 3], [2, 4, 0]], "IOB", 2
    )


def case_chunk_iobes_with_exclusion(t):
    guess, truth = [[0, 1, 2, 8, 7, 3], [4, 6, 3, 3]], [[0, 1, 2, 8, 7, 8], [4, 6, 0, 2]]
    return chunk_scores(t, guess, truth, "IOBES", 2, excluded_chunk_types=[1])
