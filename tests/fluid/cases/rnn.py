"""Recurrent layers over LoD tensors and over padded batches."""

import numpy as np

LENGTHS = [2, 4, 1]


def steps(t, width):
    return t.input("x", t.rand(sum(LENGTHS), width), [LENGTHS], grad=True)


def state(t, name, width):
    return t.input(name, t.rand(len(LENGTHS), width), grad=True)


def padded(t, width):
    x = t.input("x", t.rand(len(LENGTHS), max(LENGTHS), width), grad=True)
    return x, t.input("length", np.array(LENGTHS, "int64"))


def case_gru(t):
    return t.backward(t.layers.dynamic_gru(steps(t, 9), 3))


def case_gru_reverse(t):
    return t.backward(t.layers.dynamic_gru(steps(t, 6), 2, is_reverse=True))


def case_gru_origin_mode_with_state(t):
    return t.backward(t.layers.dynamic_gru(steps(t, 9), 3, h_0=state(t, "h", 3), origin_mode=True))


def case_gru_activations(t):
    return t.backward(
        t.layers.dynamic_gru(steps(t, 6), 2, gate_activation="tanh", candidate_activation="relu")
    )


def case_lstm(t):
    hidden, cell = t.layers.dynamic_lstm(steps(t, 12), 12)
    return t.backward(hidden, cell=cell)


def case_lstm_reverse_without_peepholes(t):
    hidden, cell = t.layers.dynamic_lstm(steps(t, 8), 8, use_peepholes=False, is_reverse=True)
    return t.backward(hidden, cell=cell)


def case_lstm_with_state(t):
    hidden, cell = t.layers.dynamic_lstm(steps(t, 8), 8, h_0=state(t, "h", 2), c_0=state(t, "c", 2))
    return t.backward(hidden, cell=cell)


def case_lstm_activations(t):
    hidden, cell = t.layers.dynamic_lstm(
        steps(t, 8), 8, candidate_activation="relu", cell_activation="sigmoid"
    )
    return t.backward(hidden, cell=cell)


def case_lstmp(t):
    projection, cell = t.layers.dynamic_lstmp(steps(t, 12), 12, 2)
    return t.backward(projection, cell=cell)


def case_lstmp_reverse_with_state(t):
    projection, cell = t.layers.dynamic_lstmp(
        steps(t, 12),
        12,
        2,
        use_peepholes=False,
        is_reverse=True,
        h_0=state(t, "h", 2),
        c_0=state(t, "c", 3),
    )
    return t.backward(projection, cell=cell)


def case_gru_unit(t):
    hidden, reset_hidden, gates = t.layers.gru_unit(state(t, "x", 9), state(t, "h", 3), 9)
    return t.backward(hidden, reset_hidden=reset_hidden, gates=gates)


def case_lstm_unit(t):
    hidden, cell = t.layers.lstm_unit(
        state(t, "x", 4), state(t, "h", 2), state(t, "c", 2), forget_bias=1.0
    )
    return t.backward(hidden + cell, hidden=hidden, cell=cell)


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


def case_bidirectional_encoder(t):
    words = t.layers.embedding(t.input("ids", t.ints(5, sum(LENGTHS), 1), [LENGTHS]), [5, 3])
    ahead = t.layers.dynamic_gru(t.layers.fc(words, 6), 2)
    behind = t.layers.dynamic_gru(t.layers.fc(words, 6), 2, is_reverse=True)
    return t.backward(t.layers.sequence_pool(t.layers.concat([ahead, behind], axis=1), "max"))
