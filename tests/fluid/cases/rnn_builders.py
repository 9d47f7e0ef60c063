"""StaticRNN, DynamicRNN and the rank tables behind them."""

import numpy as np


def simple_rnn(t, lengths):
    x = t.input("x", t.rand(sum(lengths), 3), [lengths], grad=True)
    rnn = t.layers.DynamicRNN()
    with rnn.block():
        step = rnn.step_input(x)
        old = rnn.memory(shape=[2], value=0.5)
        new = t.layers.fc([step, old], 2, act="tanh")
        rnn.update_memory(old, new)
        rnn.output(new)
    return t.backward(rnn())


def running_sum(t, need_reorder):
    x = t.input("x", t.rand(6, 2), [[1, 3, 2]], grad=True)
    boot = t.input("boot", t.rand(3, 2), grad=True)
    rnn = t.layers.DynamicRNN()
    with rnn.block():
        step = rnn.step_input(x)
        old = rnn.memory(init=boot, need_reorder=need_reorder)
        new = old + step
        rnn.update_memory(old, new)
        rnn.output(new)
    return t.backward(rnn())


def recur(t, x, level=0, reduce=None):
    rnn = t.layers.DynamicRNN()
    with rnn.block():
        step = rnn.step_input(x, level)
        old = rnn.memory(shape=[2], value=0.2)
        new = t.layers.fc([reduce(step) if reduce else step, old], 2, act="tanh")
        rnn.update_memory(old, new)
        rnn.output(new)
    return rnn()


def integer(t, value, dtype="int64"):
    return t.layers.fill_constant([1], dtype, value)


def listing(t):
    blocks = t.fluid.default_main_program().blocks
    return {"block%d" % block.idx: [op.type for op in block.ops] for block in blocks}


def case_static_rnn(t):
    x = t.input("x", t.rand(4, 2, 3), grad=True, shape=[4, 2, 3])
    boot = t.input("boot", t.rand(2, 2), grad=True, shape=[2, 2])
    rnn = t.layers.StaticRNN()
    with rnn.step():
        old = rnn.memory(init=boot)
        new = t.layers.fc([rnn.step_input(x), old], 2, act="tanh")
        rnn.update_memory(old, new)
        rnn.step_output(new)
    return t.backward(rnn())


def case_static_rnn_two_outputs(t):
    x = t.input("x", t.rand(3, 2, 4), grad=True, shape=[3, -1, 4])
    rnn = t.layers.StaticRNN()
    with rnn.step():
        step = rnn.step_input(x)
        old = rnn.memory(shape=[-1, 4], batch_ref=step, init_value=0.5)
        new = old * step + 0.25
        rnn.update_memory(old, new)
        rnn.output(new, t.layers.reduce_sum(new, dim=1, keep_dim=True))
    states, totals = rnn()
    return t.backward(t.layers.concat([states, totals], axis=2), totals=totals)


def case_dynamic_rnn(t):
    return simple_rnn(t, [2, 4, 1])


def case_dynamic_rnn_empty_sequence(t):
    return simple_rnn(t, [1, 0, 3])


def case_dynamic_rnn_reordered_memory(t):
    return running_sum(t, True)


def case_dynamic_rnn_memory_in_length_order(t):
    return running_sum(t, False)


def case_dynamic_rnn_two_inputs_two_outputs(t):
    x = t.input("x", t.rand(6, 2), [[2, 1, 3]], grad=True)
    y = t.input("y", t.rand(6, 3), [[2, 1, 3]], grad=True)
    rnn = t.layers.DynamicRNN()
    with rnn.block():
        a, b = rnn.step_input(x), rnn.step_input(y)
        hidden, cell = rnn.memory(shape=[2]), rnn.memory(shape=[2])
        new_hidden, new_cell = t.layers.lstm_unit(t.layers.concat([a, b], axis=1), hidden, cell)
        rnn.update_memory(hidden, new_hidden)
        rnn.update_memory(cell, new_cell)
        rnn.output(new_hidden, new_cell)
    hiddens, cells = rnn()
    return t.backward(hiddens + cells, cells=cells)


def case_dynamic_rnn_attention(t):
    target = t.input("target", t.rand(6, 2), [[1, 3, 2]], grad=True)
    source = t.input("source", t.rand(9, 3), [[4, 2, 3]], grad=True)
    rnn = t.layers.DynamicRNN()
    with rnn.block():
        word, encoded = rnn.step_input(target), rnn.static_input(source)
        old = rnn.memory(shape=[3], value=0.3)
        energy = t.layers.fc(
            t.layers.tanh(encoded + t.layers.sequence_expand(old, encoded)), 1, bias_attr=False
        )
        weight = t.layers.reshape(t.layers.sequence_softmax(energy), [-1])
        context = t.layers.sequence_pool(t.layers.elementwise_mul(encoded, weight, axis=0), "sum")
        new = t.layers.fc([word, context, old], 3, act="tanh")
        rnn.update_memory(old, new)
        rnn.output(new)
    return t.backward(rnn())


def case_static_rnn_two_memories_and_an_outer_value(t):
    L, x = t.layers, t.input("x", t.rand(3, 2, 4), grad=True, shape=[3, -1, 4])
    context = L.fc(t.input("context", t.rand(2, 5), grad=True), 4)
    rnn = L.StaticRNN()
    with rnn.step():
        step = rnn.step_input(x)
        a, b = rnn.memory(init=context), rnn.memory(shape=[-1, 4], batch_ref=step, init_value=1.0)
        new = L.tanh(L.fc(step, 4) + a * b + context)
        rnn.update_memory(a, new)
        rnn.update_memory(b, a)
        rnn.step_output(new)
    return dict(t.backward(rnn()), declared=list(rnn().shape))


def case_static_rnn_looks_ids_up(t):
    L, ids = t.layers, t.input("ids", t.ints(7, 4, 3, 1), shape=[4, 3, 1])
    rnn = L.StaticRNN()
    with rnn.step():
        rnn.step_output(L.embedding(rnn.step_input(ids), [7, 2]))
    return t.forward(out=rnn())


def case_dynamic_rnn_over_sentences(t):
    x = t.input("x", t.rand(9, 3), [[1, 3, 1], [2, 1, 3, 1, 2]], grad=True)
    return t.backward(recur(t, x, reduce=lambda step: t.layers.sequence_pool(step, "average")))


def case_dynamic_rnn_on_the_inner_level(t):
    return t.forward(out=recur(t, t.input("x", t.rand(7, 3), [[2, 1], [2, 4, 1]]), level=1))


def case_dynamic_rnn_inside_another(t):
    x = t.input("x", t.rand(9, 3), [[1, 3, 1], [2, 1, 3, 1, 2]])
    return t.forward(out=recur(t, x, reduce=lambda s: t.layers.sequence_last_step(recur(t, s))))


def case_dynamic_rnn_gives_sentences(t):
    x = t.input("x", t.rand(9, 3), [[1, 3, 1], [2, 1, 3, 1, 2]], grad=True)
    rnn = t.layers.DynamicRNN()
    with rnn.block():
        rnn.output(t.layers.fc(rnn.step_input(x), 2, act="tanh"))
    return t.backward(rnn())


def case_dynamic_rnn_reads_its_step_number(t):
    L, x = t.layers, t.input("x", t.rand(6, 2), [[2, 0, 3, 1]], grad=True)
    rnn = L.DynamicRNN()
    with rnn.block():
        step, old = rnn.step_input(x), rnn.memory(shape=[2], value=1.0)
        weight = L.cast(rnn.step_idx, "float32") + 1
        weight.stop_gradient = True
        new = L.tanh(L.fc(old, 2) + step * weight)
        rnn.update_memory(old, new)
        rnn.output(new)
    return t.backward(rnn())


def case_dynamic_rnn_with_static_rows_and_ids(t):
    L, ids = t.layers, t.input("ids", t.ints(5, 7, 1), [[2, 4, 1]])
    style = t.input("style", t.rand(3, 2), grad=True)
    rnn = L.DynamicRNN()
    with rnn.block():
        word = L.embedding(rnn.step_input(ids), [5, 2])
        rnn.output(word * rnn.static_input(style))
    return t.backward(rnn())


def case_dynamic_rnn_trains(t):
    out = recur(t, t.input("x", t.rand(6, 3), [[2, 3, 1]]))
    loss = t.layers.mean(t.layers.square(t.layers.sequence_last_step(out) - 0.5))
    t.fluid.optimizer.Adam(0.1).minimize(loss)
    t.start()
    losses = []
    for lengths in ([2, 3, 1], [5], [1, 1, 4, 2]):
        t.feed["x"] = t.fluid.create_lod_tensor(t.rand(sum(lengths), 3), [lengths], t.place)
        losses.append(np.array(t.fetch(loss=loss)["loss"]))
    return {"losses": losses}


def case_rank_table_ops(t):
    L, flow = t.layers, t.layers.control_flow
    x, other = t.input("x", t.rand(6, 2), [[1, 3, 2]]), t.input("o", t.rand(5, 1), [[2, 1, 2]])
    table = flow.lod_rank_table(x)
    steps, ordered = flow.lod_tensor_to_array(x, table), L.reorder_lod_tensor_by_rank(other, table)
    return t.forward(
        longest=flow.max_sequence_len(table),
        length=L.array_length(steps),
        second=L.array_read(steps, integer(t, 1)),
        back=flow.array_to_lod_tensor(steps, table),
        ordered=ordered,
        shrunk=flow.shrink_memory(ordered, integer(t, 1), table),
    )


def case_ops_of_dynamic_rnn(t):
    out = recur(t, t.input("x", t.rand(3, 3), [[2, 1]]))
    return dict(listing(t), declared=list(out.shape) + [out.lod_level], name=out.name)
