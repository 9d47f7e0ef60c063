"""Loops, branches, step-by-step RNN builders and tensor arrays."""

import numpy as np


def integer(t, value):
    return t.layers.fill_constant([1], "int64", value)


def array_of(t, items):
    array = t.layers.create_array("float32")
    for position, item in enumerate(items):
        t.layers.array_write(item, integer(t, position), array)
    return array


def case_comparisons(t):
    x, y = t.input("x", t.ints(3, 4, 2)), t.input("y", t.ints(3, 4, 2))
    names = ("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal")
    return t.forward(below=x < y, **{n: getattr(t.layers, n)(x, y) for n in names})


def case_increment(t):
    counter = integer(t, 3)
    copy = t.layers.increment(counter, 10, in_place=False)
    t.layers.increment(counter)
    return t.forward(counter=counter, copy=copy)


def case_is_empty(t):
    full, empty = t.input("full", t.rand(2, 3)), t.input("empty", t.rand(0, 3))
    return t.forward(full=t.layers.is_empty(full), empty=t.layers.is_empty(empty))


def case_array_write_and_read(t):
    x = t.input("x", t.rand(5, 2), [[2, 3]])
    array = array_of(t, [x * 2, t.input("y", t.rand(1, 2)), x])
    t.layers.array_write(x + 1, integer(t, 0), array)
    items = {"item%d" % i: t.layers.array_read(array, integer(t, i)) for i in range(3)}
    return t.forward(length=t.layers.array_length(array), **items)


def case_array_concat(t):
    items = [t.input("x%d" % i, t.rand(2, width), grad=True) for i, width in enumerate((1, 3, 2))]
    out, sizes = t.layers.tensor_array_to_tensor(array_of(t, items), axis=1)
    return t.backward(out, sizes=sizes)


def case_array_stack(t):
    items = [t.input("x%d" % i, t.rand(2, 4)) for i in range(3)]
    out, _ = t.layers.tensor_array_to_tensor(array_of(t, items), axis=1, use_stack=True)
    return t.forward(out=out)


def case_while_until_threshold(t):
    value = t.layers.assign(t.input("x", t.rand(2, 2, low=0.5)))
    count, limit = integer(t, 0), t.layers.fill_constant([1], "float32", 40)
    going = t.layers.less_than(t.layers.reduce_sum(value), limit)
    loop = t.layers.While(going)
    with loop.block():
        t.layers.assign(value * 1.5 + 0.1, value)
        t.layers.increment(count)
        t.layers.less_than(t.layers.reduce_sum(value), limit, cond=going)
    return t.forward(value=value, count=count)


def case_while_gradient_through_array(t):
    states = array_of(t, [t.input("x", t.rand(2, 3), grad=True)])
    i, limit = integer(t, 0), integer(t, 3)
    going = t.layers.less_than(i, limit)
    loop = t.layers.While(going)
    with loop.block():
        new = t.layers.fc(t.layers.array_read(states, i), 3, act="tanh")
        t.layers.increment(i)
        t.layers.array_write(new, i, states)
        t.layers.less_than(i, limit, cond=going)
    return t.backward(t.layers.array_read(states, limit))


def case_while_loop(t):
    x, limit = t.input("x", t.rand(2, 3)), t.input("limit", np.array([4], "int64"), shape=[1])
    start = [integer(t, 0), t.layers.zeros([2, 3], "float32")]
    count, total = t.layers.while_loop(
        lambda i, s: i < limit, lambda i, s: [i + 1, s * 0.5 + x], start
    )
    results = t.forward(count=count, total=total)
    t.feed["limit"] = np.array([0], "int64")
    return dict(results, **t.fetch(count_unentered=count, total_unentered=total))


def case_cond_both_ways(t):
    x = t.input("x", t.rand(2, 3, low=0.1))
    a, b = t.layers.cond(t.layers.mean(x) > 0, lambda: (x * 2, x + 1), lambda: (x * x, x - 1))
    results = t.forward(a_true=a, b_true=b)
    t.feed["x"] = -t.feed["x"]
    return dict(results, **t.fetch(a_false=a, b_false=b))


def case_cond_gradient(t):
    x = t.input("x", t.rand(2, 3), grad=True)
    hidden = t.layers.fc(x, 2)
    out = t.layers.cond(
        integer(t, 2) < integer(t, 1), lambda: hidden * 3, lambda: t.layers.exp(hidden)
    )
    return t.backward(out)


def case_switch(t):
    step = t.input("step", np.array([0], "int64"), shape=[1])
    rate = t.layers.create_global_var([1], 0.0, "float32", persistable=True)
    with t.layers.Switch() as switch:
        for bound, value in ((2, 1.0), (4, 0.5)):
            with switch.case(step < integer(t, bound)):
                t.layers.assign(t.layers.fill_constant([1], "float32", value), rate)
        with switch.default():
            t.layers.assign(t.layers.fill_constant([1], "float32", 0.125), rate)
    t.start()
    rates = []
    for value in range(6):
        t.feed["step"] = np.array([value], "int64")
        rates.append(np.array(t.fetch(rate=rate)["rate"]))
    return {"rates": rates}


def case_if_else(t):
    x = t.input("x", t.rand(5, 2), grad=True)
    branch = t.layers.IfElse(t.input("mask", np.array([[1], [0], [0], [1], [0]], "bool")))
    with branch.true_block():
        branch.output(t.layers.fc(branch.input(x), 3))
    with branch.false_block():
        branch.output(t.layers.fc(branch.input(x), 3, act="tanh"))
    return t.backward(branch()[0])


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


def case_dynamic_rnn(t):
    return simple_rnn(t, [2, 4, 1])


def case_dynamic_rnn_empty_sequence(t):
    return simple_rnn(t, [1, 0, 3])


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
