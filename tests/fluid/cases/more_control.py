"""Loops, branches and step-by-step RNNs: nesting, changing shapes, state, and their gradients."""

import numpy as np


def integer(t, value, dtype="int64"):
    return t.layers.fill_constant([1], dtype, value)


def scalar(t, name, value, dtype="int64"):
    return t.input(name, np.array([value], dtype), shape=[1])


def repeat(t, limit, body):
    i = integer(t, 0)
    going = t.layers.less_than(i, limit)
    loop = t.layers.While(going)
    with loop.block():
        body(i)
        t.layers.increment(i)
        t.layers.less_than(i, limit, cond=going)


def for_each(t, name, values, **outputs):
    t.start()
    results = {}
    for at, value in enumerate(values):
        t.feed[name] = np.array([value], t.feed[name].dtype)
        results.update({"%s%d" % (k, at): v for k, v in t.fetch(**outputs).items()})
    return results


def listing(t):
    blocks = t.fluid.default_main_program().blocks
    return {"block%d" % block.idx: [op.type for op in block.ops] for block in blocks}


def case_while_grows_a_tensor(t):
    L, x = t.layers, t.input("x", t.rand(2, 3))
    grown = L.assign(x)
    repeat(
        t,
        scalar(t, "n", 3),
        lambda i: L.assign(L.concat([grown, L.reduce_sum(grown, 1, True)], 1), grown),
    )
    return for_each(t, "n", [3, 0, 1], grown=grown)


def case_while_changes_the_rank_op_by_op(t):
    L = t.layers
    x = L.assign(t.input("x", t.rand(2, 3)))
    repeat(t, integer(t, 2), lambda i: L.assign(L.unsqueeze(x, [0]), x))
    return t.forward(x=x)


def case_while_changes_the_lod_depth(t):
    L, like = t.layers, t.input("like", t.rand(4, 1), [[1, 2], [2, 1, 1]])
    x = L.assign(t.input("x", t.rand(4, 2)))
    repeat(t, scalar(t, "n", 2), lambda i: L.assign(L.lod_reset(x * 2, like), x))
    return for_each(t, "n", [2, 0], x=x)


def case_while_first_writes_a_variable(t):
    L, x = t.layers, t.input("x", t.rand(2, 3))
    last = L.create_tensor("float32")
    repeat(t, scalar(t, "n", 3), lambda i: L.assign(x * L.cast(i, "float32"), last))
    return t.forward(last=last)


def case_nested_while(t):
    L, x = t.layers, t.input("x", t.rand(2, 2))
    total = L.zeros([2, 2], "float32")

    def outer(i):
        repeat(t, i + 1, lambda j: L.assign(total * 0.9 + x * L.cast(j, "float32"), total))

    repeat(t, scalar(t, "n", 4), outer)
    return t.forward(total=total)


def case_while_counter_comes_from_data(t):
    L, links = t.layers, t.input("links", np.array([2, 4, 3, 1, 9], "int64"))
    at, hops = integer(t, 0), integer(t, 0)
    going = at < 5
    loop = L.While(going)
    with loop.block():
        L.assign(L.gather(links, at), at)
        L.increment(hops)
        L.assign(at < 5, going)
    return t.forward(at=at, hops=hops)


def case_while_updates_state(t):
    L = t.layers
    total = L.create_global_var([2], 1.0, "float32", persistable=True)
    repeat(t, scalar(t, "n", 2), lambda i: L.assign(total * 2 + 1, total))
    return for_each(t, "n", [2, 0, 3], total=total)


def case_while_slices_by_the_counter(t):
    L, x = t.layers, t.input("x", t.rand(4, 3), shape=[4, 3])
    rows = L.create_array("float32")

    def add_row(i):
        at = L.cast(i, "int32")
        L.array_write(L.slice(x, [0], [at], [at + 1]) * 2, i, rows)

    repeat(t, integer(t, 4), add_row)
    joined, sizes = L.tensor_array_to_tensor(rows, axis=0)
    return t.forward(joined=joined, sizes=sizes, length=L.array_length(rows))


def case_array_from_a_loop_joined_along_columns(t):
    L, x = t.layers, t.input("x", t.rand(2, 3))
    items = L.create_array("float32")
    repeat(t, scalar(t, "n", 3), lambda i: L.array_write(x + L.cast(i, "float32"), i, items))
    wide, sizes = L.tensor_array_to_tensor(items, axis=1)
    deep, _ = L.tensor_array_to_tensor(items, axis=1, use_stack=True)
    return t.forward(wide=wide, sizes=sizes, deep=deep)


def case_array_of_different_ranks_op_by_op(t):
    L = t.layers
    items = L.array_write(t.input("x", t.rand(2, 3)), integer(t, 0))
    L.array_write(t.input("y", t.rand(4)), integer(t, 1), items)
    return t.forward(x=L.array_read(items, integer(t, 0)), y=L.array_read(items, integer(t, 1)))


def case_array_is_fetched(t):
    L = t.layers
    items = L.array_write(t.input("x", t.rand(3, 2), [[1, 2]]), integer(t, 0))
    L.array_write(t.input("y", t.rand(1, 2)), integer(t, 1), items)
    first, second = t.forward(items=items)["items"]
    return {"first": first, "second": second}


def case_while_loop_with_nested_variables(t):
    L, x = t.layers, t.input("x", t.rand(2))

    def body(i, pair, named):
        return [i + 1, [pair[0] + x, pair[1] * 2], {"total": named["total"] + pair[0]}]

    start = [integer(t, 0), [L.ones([2], "float32"), L.ones([2], "float32")]]
    _, pair, named = L.while_loop(lambda i, *_: i < 3, body, start + [{"total": x * 1.0}])
    return t.forward(a=pair[0], b=pair[1], total=named["total"])


def case_while_loop_holds_a_cond(t):
    L, n = t.layers, t.layers.assign(scalar(t, "n", 6))

    def body(n, steps):
        return [L.cond(n % 2 == 0, lambda: n // 2, lambda: n * 3 + 1), steps + 1]

    _, steps = L.while_loop(lambda n, steps: n > 1, body, [n, integer(t, 0)])
    return for_each(t, "n", [6, 1, 7], steps=steps)


def case_cond_branches_differ_in_shape_and_lod(t):
    x, y = t.input("x", t.rand(3, 2), [[1, 2]]), t.input("y", t.rand(4, 5))
    out = t.layers.cond(scalar(t, "n", 1) > 0, lambda: x * 2, lambda: y - 1)
    return for_each(t, "n", [1, 0], out=out)


def case_cond_with_one_branch_writes_state(t):
    L = t.layers
    count = L.create_global_var([1], 0, "int64", persistable=True)

    def bump():
        L.increment(count, 5)

    L.cond(scalar(t, "n", 1) > 0, bump)
    return for_each(t, "n", [1, 0, 1], count=count)


def case_cond_skips_a_branch_that_would_fail(t):
    L, x, at = t.layers, t.input("x", t.rand(3, 2)), scalar(t, "n", 1)
    out = L.cond(at < 3, lambda: L.gather(x, at), lambda: L.zeros([1, 2], "float32"))
    return for_each(t, "n", [1, 7], out=out)


def case_nested_cond_gradient(t):
    L, x, n = t.layers, t.input("x", t.rand(2, 3), grad=True), scalar(t, "n", 1)
    h = L.fc(x, 3)
    out = L.cond(n > 0, lambda: L.cond(n > 1, lambda: h * h, lambda: L.tanh(h) * x), lambda: h + x)
    return t.backward(out)


def case_case_takes_the_first_that_holds(t):
    L, x, n = t.layers, t.input("x", t.rand(2)), scalar(t, "n", 0)
    pairs = [(n > 4, lambda: x + 1), (n > 2, lambda: x * 3)]
    outputs = dict(a=L.case(pairs, lambda: x - 5), b=L.case(pairs))
    return for_each(t, "n", [5, 3, 0], **outputs)


def case_switch_case_forms(t):
    L, x, n = t.layers, t.input("x", t.rand(2)), scalar(t, "n", 0, "int32")
    branches = [lambda: x + 1, lambda: x * 3, lambda: x * x]
    return for_each(
        t,
        "n",
        [0, 1, 2, 9],
        listed=L.switch_case(n, branches),
        keyed=L.switch_case(n, {2: branches[0], 0: branches[1]}, branches[2]),
        paired=L.switch_case(n, [(7, branches[0]), (1, branches[1])]),
    )


def case_switch_first_writes_a_variable(t):
    L, x, n = t.layers, t.input("x", t.rand(2, 2)), scalar(t, "n", 0)
    out = L.create_tensor("float32")
    with L.Switch() as switch:
        with switch.case(n == 0):
            L.assign(x * 2, out)
        with switch.default():
            L.assign(L.concat([x, x]), out)
    return for_each(t, "n", [0, 1], out=out)


def case_optimizer_inside_a_branch(t):
    F, L, n = t.fluid, t.layers, scalar(t, "n", 0)
    loss = L.mean(L.square(L.fc(t.input("x", t.rand(4, 3)), 2)))

    def update(optimizer):
        optimizer.minimize(loss)

    fast, slow = F.optimizer.SGD(0.5), F.optimizer.Momentum(0.05, 0.9)
    L.cond(n > 0, lambda: update(fast), lambda: update(slow))
    return for_each(t, "n", [0, 1, 0, 0, 1], loss=loss)


def if_else(t, mask):
    L, x = t.layers, t.input("x", t.rand(len(mask), 2))
    branch = L.IfElse(t.input("mask", np.array(mask, "bool").reshape(-1, 1)))
    with branch.true_block():
        rows = branch.input(x)
        branch.output(rows * 2, L.exp(rows))
    with branch.false_block():
        rows = branch.input(x)
        branch.output(rows - 3, rows)
    first, second = branch()
    return t.forward(first=first, second=second)


def case_if_else_two_outputs(t):
    return if_else(t, [0, 1, 1, 0])


def case_if_else_all_true(t):
    return if_else(t, [1, 1, 1])


def case_split_and_merge_sequences(t):
    flow, x = t.layers.control_flow, t.input("x", t.rand(7, 2), [[2, 1, 4]], grad=True)
    mask = t.input("mask", np.array([[1], [0], [1]], "bool"))
    true, false = flow.split_lod_tensor(x, mask)
    return t.backward(flow.merge_lod_tensor(true * 2, false, x, mask), true=true, false=false)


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


def recur(t, x, level=0, reduce=None):
    rnn = t.layers.DynamicRNN()
    with rnn.block():
        step = rnn.step_input(x, level)
        old = rnn.memory(shape=[2], value=0.2)
        new = t.layers.fc([reduce(step) if reduce else step, old], 2, act="tanh")
        rnn.update_memory(old, new)
        rnn.output(new)
    return rnn()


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


def case_ops_of_branches(t):
    L, x, n = t.layers, t.input("x", t.rand(2)), scalar(t, "n", 0)
    L.cond(n > 0, lambda: x + 1, lambda: x)
    with L.Switch() as switch:
        with switch.case(n > 1):
            L.assign(x, x)
        with switch.default():
            L.assign(-x, x)
    L.while_loop(lambda i: i < 3, lambda i: i + 1, [integer(t, 0)])
    return listing(t)
