"""GRU and LSTM layers over LoD tensors, and their single steps."""

import warnings

LENGTHS = [2, 4, 1]
WITH_EMPTY = [3, 0, 5, 1]


def steps(t, width):
    return t.input("x", t.rand(sum(LENGTHS), width), [LENGTHS], grad=True)


def state(t, name, width, count=3):
    return t.input(name, t.rand(count, width), grad=True)


def steps_with_empty(t, width, dtype="float32"):
    return t.input("x", t.rand(sum(WITH_EMPTY), width, dtype=dtype), [WITH_EMPTY], grad=True)


def full_steps(t, width):
    return t.input("x", t.rand(9, width), [[2, 4, 3]], grad=True)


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


def case_bidirectional_encoder(t):
    words = t.layers.embedding(t.input("ids", t.ints(5, sum(LENGTHS), 1), [LENGTHS]), [5, 3])
    ahead = t.layers.dynamic_gru(t.layers.fc(words, 6), 2)
    behind = t.layers.dynamic_gru(t.layers.fc(words, 6), 2, is_reverse=True)
    return t.backward(t.layers.sequence_pool(t.layers.concat([ahead, behind], axis=1), "max"))


def case_gru_with_empty_sequence(t):
    return t.backward(
        t.layers.dynamic_gru(steps_with_empty(t, 57), 19, is_reverse=True, origin_mode=True)
    )


def case_gru_float64_without_bias(t):
    return t.backward(t.layers.dynamic_gru(steps_with_empty(t, 6, "float64"), 2, bias_attr=False))


def case_gru_reverse_with_state(t):
    return t.backward(
        t.layers.dynamic_gru(full_steps(t, 9), 3, is_reverse=True, h_0=state(t, "h", 3))
    )


def case_gru_identity_origin_mode(t):
    x, h = full_steps(t, 6), state(t, "h", 2)
    return t.backward(
        t.layers.dynamic_gru(x, 2, candidate_activation="identity", h_0=h, origin_mode=True)
    )


def case_gru_of_shared_projection(t):
    gates = t.layers.fc(steps_with_empty(t, 3), 6)
    out = t.layers.dynamic_gru(gates, 2) * t.layers.dynamic_gru(gates, 2, is_reverse=True)
    return t.backward(out, gates=gates)


def case_lstm_with_empty_sequence(t):
    hidden, cell = t.layers.dynamic_lstm(steps_with_empty(t, 76), 76, is_reverse=True)
    return t.backward(hidden, cell=cell)


def case_lstm_float64(t):
    hidden, cell = t.layers.dynamic_lstm(
        steps_with_empty(t, 8, "float64"), 8, dtype="float64", name="wide"
    )
    return t.backward(hidden, cell=cell)


def case_lstm_other_gates_with_state(t):
    x, h, c = full_steps(t, 8), state(t, "h", 2), state(t, "c", 2)
    hidden, cell = t.layers.dynamic_lstm(
        x, 8, h, c, is_reverse=True, gate_activation="tanh", cell_activation="identity"
    )
    return t.backward(hidden, cell=cell)


def case_lstm_stack(t):
    x = steps_with_empty(t, 3)
    for reverse in (False, True):
        x, _ = t.layers.dynamic_lstm(
            t.layers.fc(x, 8), 8, use_peepholes=reverse, is_reverse=reverse
        )
    return t.backward(t.layers.sequence_last_step(x))


def case_lstmp_clipped(t):
    projection, cell = t.layers.dynamic_lstmp(
        steps_with_empty(t, 12) * 3,
        12,
        2,
        proj_activation="identity",
        cell_clip=0.4,
        proj_clip=0.05,
    )
    return t.forward(projection=projection, cell=cell)


def case_lstmp_named_weights(t):
    x = steps_with_empty(t, 8)
    projection, cell = t.layers.dynamic_lstmp(x, 8, 3, candidate_activation="relu", name="p")
    return t.backward(projection, cell=cell)


def case_gru_unit_origin_mode(t):
    x, h = (
        t.input("x", t.rand(3, 6), [[1, 2]], grad=True),
        t.input("h", t.rand(3, 2), [[2, 1]], True),
    )
    hidden, reset_hidden, gates = t.layers.gru_unit(x, h, 6, bias_attr=False, origin_mode=True)
    return t.backward(hidden, reset_hidden=reset_hidden, gates=gates)


def case_gru_unit_keeps_its_activations(t):
    x, h = state(t, "x", 6), state(t, "h", 2)
    with warnings.catch_warnings(record=True):
        hidden, _, gates = t.layers.gru_unit(x, h, 6, activation="identity", gate_activation="tanh")
    return t.backward(hidden, gates=gates)


def case_gru_unit_op_with_other_activations(t):
    block = t.fluid.default_main_program().global_block()
    inputs = {"Input": state(t, "x", 6), "HiddenPrev": state(t, "h", 2)}
    inputs["Weight"] = t.layers.create_parameter([2, 6], "float32")
    outputs = {k: block.create_var(name=k) for k in ("Gate", "ResetHiddenPrev", "Hidden")}
    attrs = {"activation": 3, "gate_activation": 2}
    block.append_op(type="gru_unit", inputs=inputs, outputs=outputs, attrs=attrs)
    return t.forward(**outputs)


def case_lstm_unit_of_sequences(t):
    x = t.input("x", t.rand(3, 2), [[1, 2]], grad=True)
    hidden, cell = t.layers.lstm_unit(x, state(t, "h", 3), state(t, "c", 3), -0.5, bias_attr=False)
    return t.backward(hidden * cell, hidden=hidden, cell=cell)
