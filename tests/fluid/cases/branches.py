"""`cond`, `case`, `switch_case`, Switch and IfElse, with their gradients."""

import numpy as np


def integer(t, value, dtype="int64"):
    return t.layers.fill_constant([1], dtype, value)


def scalar(t, name, value, dtype="int64"):
    return t.input(name, np.array([value], dtype), shape=[1])


def for_each(t, name, values, **outputs):
    t.start()
    results = {}
    for at, value in enumerate(values):
        t.feed[name] = np.array([value], t.feed[name].dtype)
        results.update({"%s%d" % (k, at): v for k, v in t.fetch(**outputs).items()})
    return results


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


def listing(t):
    blocks = t.fluid.default_main_program().blocks
    return {"block%d" % block.idx: [op.type for op in block.ops] for block in blocks}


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


def case_if_else_two_outputs(t):
    return if_else(t, [0, 1, 1, 0])


def case_if_else_all_true(t):
    return if_else(t, [1, 1, 1])


def case_split_and_merge_sequences(t):
    flow, x = t.layers.control_flow, t.input("x", t.rand(7, 2), [[2, 1, 4]], grad=True)
    mask = t.input("mask", np.array([[1], [0], [1]], "bool"))
    true, false = flow.split_lod_tensor(x, mask)
    return t.backward(flow.merge_lod_tensor(true * 2, false, x, mask), true=true, false=false)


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
