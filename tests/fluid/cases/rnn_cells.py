"""Recurrent cells over padded batches, and `dynamic_decode`."""

import warnings

import numpy as np

LENGTHS = [2, 4, 1]
WITH_EMPTY = [3, 0, 5, 1]
END = 1


def padded(t, width):
    x = t.input("x", t.rand(len(LENGTHS), max(LENGTHS), width), grad=True)
    return x, t.input("length", np.array(LENGTHS, "int64"))


def state(t, name, width, count=3):
    return t.input(name, t.rand(count, width), grad=True)


def with_names(t, results):
    block = t.fluid.default_main_program().global_block()
    return dict(results, names=sorted(each.name for each in block.all_parameters()))


def padded_with_empty(t, width):
    x = t.input("x", t.rand(4, 5, width), grad=True)
    return x, t.input("length", np.array(WITH_EMPTY, "int64"))


def embed(t):
    return lambda ids: t.fluid.embedding(ids, [6, 3], param_attr="table") * 4


def case_gru_cell(t):
    x, length = padded(t, 3)
    out, last = t.layers.rnn(t.layers.GRUCell(2), x, sequence_length=length)
    return t.backward(out, last=last)


def case_lstm_cell_reverse(t):
    x, length = padded(t, 3)
    out, (hidden, cell) = t.layers.rnn(
        t.layers.LSTMCell(2), x, sequence_length=length, is_reverse=True
    )
    return t.backward(hidden + cell, steps=out)


def case_cell_time_major(t):
    x = t.input("x", t.rand(4, 3, 2), grad=True, shape=[4, -1, 2])
    out, last = t.layers.rnn(t.layers.GRUCell(3), x, state(t, "h", 3), time_major=True)
    return t.backward(out, last=last)


def case_basic_gru(t):
    x, length = padded(t, 3)
    out, last = t.fluid.contrib.layers.basic_gru(
        x, None, 2, sequence_length=length, bidirectional=True
    )
    return t.backward(out, last=last)


def case_basic_lstm(t):
    x, length = padded(t, 3)
    out, hidden, cell = t.fluid.contrib.layers.basic_lstm(
        x, None, None, 2, num_layers=2, sequence_length=length
    )
    return t.backward(out, hidden=hidden, cell=cell)


def case_cells_with_named_parameters(t):
    attr, x = t.fluid.ParamAttr, state(t, "x", 3)
    gru = t.layers.GRUCell(2, attr(name="w"), attr(name="b"), t.layers.tanh, t.layers.relu)
    with warnings.catch_warnings(record=True):
        lstm = t.layers.LSTMCell(2, forget_bias=0.25, activation=t.layers.relu, name="second")
    hidden, _ = gru(x, gru.get_initial_states(x, init_value=0.5))
    hidden, (_, cell) = lstm(hidden, lstm.get_initial_states(x, init_value=-0.5))
    return with_names(t, t.backward(hidden + cell))


def case_initial_states_of_any_nesting(t):
    x = t.input("x", t.rand(2, 3, 4), shape=[2, -1, 4])

    class Cell(t.layers.RNNCell):
        state_shape = ([2], {"b": [-1, 1, 2], "c": (3,)})

    states = Cell().get_initial_states(x, None, "float64", 1.5, batch_dim_idx=1)
    return t.forward(a=states[0], **states[1])


def case_cell_with_nested_inputs_and_outputs(t):
    layers = t.layers

    class Stack(layers.RNNCell):
        def __init__(self):
            self.cells = [layers.LSTMCell(2), layers.LSTMCell(2)]

        def call(self, inputs, states, gain):
            x, following = inputs[0] * inputs[1] * gain, []
            for cell, own in zip(self.cells, states):
                x, own = cell(x, own)
                following.append(own)
            return {"top": x, "low": following[0][0]}, following

        @property
        def state_shape(self):
            return [cell.state_shape for cell in self.cells]

    x, length = padded_with_empty(t, 3)
    y = t.input("y", t.rand(4, 5, 3), grad=True)
    cell = Stack()
    out, last = layers.rnn(cell, (x, y), cell.get_initial_states(x), length, gain=2.0)
    return with_names(t, t.backward(out["top"] + out["low"], hidden=last[0][0], cell=last[1][1]))


def case_cell_time_major_reverse_with_lengths(t):
    x = t.input("x", t.rand(5, 4, 2), grad=True, shape=[5, -1, 2])
    length = t.input("length", np.array(WITH_EMPTY, "int32"))
    out, last = t.layers.rnn(t.layers.GRUCell(3), x, state(t, "h", 3, 4), length, True, True)
    return t.backward(last, steps=out)


def case_cell_over_any_number_of_steps(t):
    x = t.input("x", t.rand(2, 3, 2), grad=True, shape=[-1, -1, 2])
    out, last = t.layers.rnn(t.layers.GRUCell(3), x)
    return t.backward(out, last=last)


def case_basic_gru_stack_with_state(t):
    x, length = padded_with_empty(t, 3)
    h = t.input("h", t.rand(4, 4, 2), grad=True, shape=[4, -1, 2])
    attrs = {"param_attr": t.fluid.ParamAttr(name="w"), "bias_attr": t.fluid.ParamAttr(name="b")}
    out, last = t.fluid.contrib.layers.basic_gru(x, h, 2, 2, length, bidirectional=True, **attrs)
    return with_names(t, t.backward(out, last=last))


def case_basic_gru_time_major(t):
    x = t.input("x", t.rand(3, 2, 2), grad=True, shape=[3, -1, 2])
    out, last = t.fluid.contrib.layers.basic_gru(
        x, None, 3, 2, batch_first=False, activation=t.layers.relu
    )
    return t.backward(last, steps=out)


def case_basic_lstm_both_ways_with_state(t):
    x, length = padded_with_empty(t, 3)
    h, c = (t.input(name, t.rand(4, 4, 2), grad=True, shape=[4, -1, 2]) for name in "hc")
    out, hidden, cell = t.fluid.contrib.layers.basic_lstm(
        x, h, c, 2, 2, length, bidirectional=True, forget_bias=0.0
    )
    return with_names(t, t.backward(out, hidden=hidden, cell=cell))


def case_basic_layers_drop_nothing_in_tests(t):
    x, length = padded_with_empty(t, 3)
    gru, _ = t.fluid.contrib.layers.basic_gru(x, None, 2, 2, length, dropout_prob=0.25)
    lstm, _, _ = t.fluid.contrib.layers.basic_lstm(x, None, None, 2, 2, dropout_prob=0.25)
    t.start()
    return t.fetch(t.fluid.default_main_program().clone(for_test=True), gru=gru, lstm=lstm)


def case_basic_units_in_dygraph(t):
    with t.fluid.dygraph.guard(t.place):
        x, h, c = (t.fluid.dygraph.to_variable(t.rand(3, 2)) for _ in range(3))
        start = t.fluid.ParamAttr(initializer=t.fluid.initializer.Constant(0.3))
        gru = t.fluid.contrib.layers.BasicGRUUnit("gru", 2, start, start)
        lstm = t.fluid.contrib.layers.BasicLSTMUnit("lstm", 2, start, start)
        hidden, cell = lstm(gru(x, h), h, c)
        t.layers.reduce_sum(hidden * cell).backward()
        results = {p.name: p.gradient() for p in gru.parameters() + lstm.parameters()}
        return dict(results, hidden=hidden.numpy(), cell=cell.numpy())


def case_decode_by_teacher(t):
    x, length = t.input("x", t.rand(3, 4, 3), grad=True), t.input("n", np.array([2, 4, 1], "int64"))
    helper = t.layers.TrainingHelper(x, length)
    decoder = t.layers.BasicDecoder(t.layers.GRUCell(4), helper, lambda h: t.layers.fc(h, 6))
    out, last, lengths = t.layers.dynamic_decode(decoder, state(t, "h", 4), return_length=True)
    return t.backward(out.cell_outputs, ids=out.sample_ids, last=last, lengths=lengths)


def case_decode_by_teacher_keeping_final_states(t):
    x = t.input("x", t.rand(4, 3, 3), shape=[4, -1, 3])
    helper = t.layers.TrainingHelper(x, t.input("n", np.array([2, 3, 0], "int64")), time_major=True)
    starts = [state(t, "h", 2) * 1.0, state(t, "c", 2) * 1.0]
    out, (hidden, cell) = t.layers.dynamic_decode(
        t.layers.BasicDecoder(t.layers.LSTMCell(2), helper), starts, None, True, True, True
    )
    return t.forward(out=out.cell_outputs, hidden=hidden, cell=cell)


def case_decode_greedily(t):
    helper = t.layers.GreedyEmbeddingHelper(embed(t), t.input("start", t.ints(6, 3)), END)
    bonus = t.input("bonus", np.eye(6, dtype="float32")[END] * 0.5, shape=[6])
    decoder = t.layers.BasicDecoder(
        t.layers.GRUCell(4), helper, lambda h: t.layers.fc(h, 6) * 4 + bonus
    )
    out, last, lengths = t.layers.dynamic_decode(
        decoder, state(t, "h", 4) * 2, 6, impute_finished=True, return_length=True
    )
    return t.forward(ids=out.sample_ids, logits=out.cell_outputs, last=last, lengths=lengths)


def case_decode_by_cold_sampling(t):
    helper = t.layers.SampleEmbeddingHelper(embed(t), t.input("start", t.ints(6, 3)), END, 1e-4, 7)
    decoder = t.layers.BasicDecoder(t.layers.GRUCell(4), helper, lambda h: t.layers.fc(h, 6) * 4)
    out, _ = t.layers.dynamic_decode(decoder, state(t, "h", 4) * 2, 3, is_test=True)
    return t.forward(ids=out.sample_ids)


def case_beams_with_attention(t):
    layers = t.layers

    class Attending(layers.RNNCell):
        def __init__(self):
            self.lstm = layers.LSTMCell(4)

        def call(self, inputs, states, memory):
            hidden, following = self.lstm(layers.concat([inputs, states[1]], 1), states[0])
            shares = layers.softmax(
                layers.matmul(layers.unsqueeze(hidden, [1]), memory, transpose_y=True)
            )
            seen = layers.squeeze(layers.matmul(shares, memory), [1]) + hidden
            return seen, [following, seen]

    bonus = t.input("bonus", np.eye(6, dtype="float32")[END] * -20, shape=[6])
    decoder = layers.BeamSearchDecoder(
        Attending(), 0, END, 3, embed(t), lambda h: layers.fc(h, 6, num_flatten_dims=2) * 4 + bonus
    )
    memory = decoder.tile_beam_merge_with_batch(t.input("memory", t.rand(2, 5, 4)), 3)
    starts = [[state(t, "h", 4, 2), state(t, "c", 4, 2)], state(t, "seen", 4, 2)]
    ids, last = layers.dynamic_decode(decoder, starts, 3, True, is_test=True, memory=memory)
    return t.forward(ids=ids, memory=memory, log_probs=last.log_probs, cell=last.cell_states[0][1])


def case_one_beam(t):
    bonus = t.input("bonus", np.eye(6, dtype="float32")[END], shape=[6])
    decoder = t.layers.BeamSearchDecoder(
        t.layers.GRUCell(4), 0, END, 1, embed(t), lambda h: t.layers.fc(h, 6, 2) * 4 + bonus
    )
    ids, last, lengths = t.layers.dynamic_decode(
        decoder, state(t, "h", 4, 5) * 3, 7, return_length=True
    )
    return t.forward(ids=ids, finished=last.finished, lengths=lengths, log_probs=last.log_probs)
