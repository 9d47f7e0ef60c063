"""Beam search steps, backtracing and whole decoders."""

import numpy as np

END = 1


def column(values, dtype="int64"):
    return np.array(values, dtype).reshape(-1, 1)


def random_beam_step(t, beams, previous, beam_size, accumulated=True):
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


def beam_step(t, lengths, previous, scores, beam_size, ids=None, **options):
    rows = len(previous)
    ids, scores, parents = t.layers.beam_search(
        t.input("pre_ids", column(previous), lengths),
        t.input("pre_scores", t.rand(rows, 1, high=0), lengths),
        None if ids is None else t.input("ids", ids, lengths),
        t.input("scores", scores, lengths),
        beam_size,
        END,
        return_parent_idx=True,
        **options,
    )
    return t.forward(ids=ids, scores=scores, parents=parents)


def case_beam_first_step(t):
    return random_beam_step(t, [1, 1], [0, 0], 2)


def case_beam_from_probabilities(t):
    return random_beam_step(t, [2, 3], [4, 2, 5, 3, 6], 3, accumulated=False)


def case_beam_with_finished_prefix(t):
    return random_beam_step(t, [2, 2], [END, 4, 3, 5], 2)


def case_beam_with_finished_source(t):
    return random_beam_step(t, [2, 2, 2], [3, 4, END, END, 5, END], 2)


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


def case_dynamic_decode_reaches_step_limit(t):
    decoder, boot = gru_beam_decoder(t, -9), t.input("boot", t.rand(3, 4))
    ids, _, length = t.layers.dynamic_decode(decoder, boot, max_step_num=4, return_length=True)
    return t.forward(ids=ids, length=length)


def case_dynamic_decode_finishes_early(t):
    ids, state = t.layers.dynamic_decode(
        gru_beam_decoder(t, 2.5), t.input("boot", t.rand(3, 4) * 2), max_step_num=9
    )
    return t.forward(ids=ids, lengths=state.lengths, log_probs=state.log_probs)


def case_beam_over_columns(t):
    return beam_step(t, [[2, 1], [1, 1, 1]], [3, END, 2], t.rand(3, 5, high=0), 3)


def case_beam_after_earlier_step(t):
    lengths = [[2, 0, 3], [2, 0, 0, 1, 1]]
    return beam_step(t, lengths, [3, 4, 2, 2], t.rand(4, 2, high=0), 2, t.ints(9, 4, 2, low=2))


def case_beam_wider_than_candidates(t):
    scores = t.rand(2, 2, low=0.1)
    return beam_step(t, [[1, 1], [1, 1]], [0, END], scores, 5, is_accumulated=False)


def case_beam_by_inner_level(t):
    return beam_step(t, [[1, 1], [2, 1]], [0, 2, 3], t.rand(3, 3, high=0), 2, level=1)


def case_beam_with_scores_of_one_level(t):
    ids, scores = t.layers.beam_search(
        t.input("pre_ids", column([0, 2, 3])),
        t.input("pre_scores", t.rand(3, 1)),
        None,
        t.input("scores", t.rand(3, 4), [[2, 1]]),
        2,
        END,
    )
    return t.forward(ids=ids, scores=scores)


def case_backtrace_by_hand(t):
    steps = [
        ([0, 0], [[1, 1], [1, 1]]),
        ([2, END, 3, 4], [[1, 1], [2, 2]]),
        ([5, END, END, END], [[2, 2], [1, 1, 0, 2]]),
        ([END, 6], [[2, 2], [2, 0, 0, 0]]),
    ]
    all_ids, all_scores = t.layers.create_array("int64"), t.layers.create_array("float32")
    for number, (ids, lengths) in enumerate(steps):
        at = t.layers.fill_constant([1], "int64", number)
        scores = t.rand(len(ids), 1) - number
        t.layers.array_write(t.input(f"ids{number}", column(ids), lengths), at, all_ids)
        t.layers.array_write(t.input(f"scores{number}", scores, lengths), at, all_scores)
    ids, scores = t.layers.beam_search_decode(all_ids, all_scores, 2, END)
    return t.forward(ids=ids, scores=scores)


def case_gather_tree_int32(t):
    ids, parents = t.ints(9, 6, 1, 4, dtype="int32"), t.ints(4, 6, 1, 4, dtype="int32")
    return t.forward(out=t.layers.gather_tree(t.input("ids", ids), t.input("parents", parents)))


def case_gather_tree_one_step(t):
    ids, parents = t.input("ids", t.ints(9, 1, 2, 2)), t.input("parents", t.ints(2, 1, 2, 2))
    return t.forward(out=t.layers.gather_tree(ids, parents))
