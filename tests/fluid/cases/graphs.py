"""Building programs: operators on variables, gradients, names, copies and pruning."""

import numpy as np


def stored(t, name):
    return np.array(t.fluid.global_scope().find_var(name).get_tensor())


def weights(t):
    return {
        p.name: stored(t, p.name)
        for p in t.fluid.default_main_program().global_block().all_parameters()
    }


def steps(t, loss, count, program=None):
    return np.array([np.array(t.fetch(program, loss=loss)["loss"]) for _ in range(count)])


def fit_loss(t, loss, optimizer, count=4):
    optimizer.minimize(loss)
    t.start()
    losses = steps(t, loss, count)
    return dict(weights(t), losses=losses)


def classify(t, features, classes, rows):
    label = t.input("label", t.ints(classes, rows, 1))
    return t.layers.mean(
        t.layers.cross_entropy(t.layers.fc(features, classes, act="softmax"), label)
    )


def run(t, *fetches, **options):
    return t.exe.run(feed=t.feed, fetch_list=list(fetches), **options)


def op_types(program):
    return [op.type for op in program.global_block().ops]


def linear_model(t, rows=6):
    x, y = t.input("x", t.rand(rows, 3)), t.input("y", t.rand(rows, 1))
    prediction = t.layers.fc(x, 1)
    return prediction, t.layers.mean(t.layers.square_error_cost(prediction, y))


def case_clone_for_test(t):
    hidden = t.layers.batch_norm(
        t.layers.fc(t.input("x", t.rand(6, 4)), 3, bias_attr=False), act="relu"
    )
    loss = classify(t, hidden, 2, 6)
    test = t.fluid.default_main_program().clone(for_test=True)
    results = fit_loss(t, loss, t.fluid.optimizer.SGD(0.3))
    return dict(results, test_losses=steps(t, loss, 2, test))


def case_gradients(t):
    x, seed = t.input("x", t.rand(3, 4), grad=True), t.input("seed", t.rand(3, 2))
    hidden = t.layers.fc(x, 3, act="tanh")
    dx, dhidden = t.fluid.gradients([t.layers.fc(hidden, 2)], [x, hidden], [seed])
    return t.forward(dx=dx, dhidden=dhidden)


def case_memory_usage(t):
    t.layers.fc(t.layers.embedding(t.input("ids", t.ints(9, 3, 1)), [9, 50]), 20, act="relu")
    program = t.fluid.default_main_program()
    found = [t.fluid.contrib.memory_usage(program, size) for size in (1, 64, 10**5)]
    return dict(bounds=[each[:2] for each in found], units=[each[2] for each in found])


def case_operators_line_a_batch_up_with_axis_zero(t):
    x, rows = t.input("x", t.rand(3, 3), grad=True), t.input("rows", t.rand(3, low=0.5), grad=True)
    fixed = t.input("fixed", t.rand(3), shape=[3])
    return t.backward(x * rows + x / rows + x * fixed)


def case_operators_with_numbers(t):
    x, n = t.input("x", t.rand(2, 3, low=0.5)), t.input("n", t.ints(20, 2, 3, low=-20))
    return t.forward(
        a=2 / x, b=2**x, c=1 - x, d=-n, e=n / 3, f=7 - n, g=n * 2.0, h=n + x, i=x + n, j=n >= 2
    )


def case_subscripts(t):
    x, i = t.input("x", t.rand(4, 3, 5)), t.input("i", np.array([1], "int32"), shape=[1])
    results = dict(a=x[-1], b=x[1:, -2], c=x[:, i], d=x[i:, :], e=x[:, ::-1], f=x[1, 2, 3])
    declared = {"declared_" + key: list(value.shape) for key, value in results.items()}
    return dict(t.forward(**results), **declared)


def case_subscripts_with_steps(t):
    x = t.input("x", t.rand(6, 5), grad=True, shape=[6, 5])
    return t.backward(x[1:5:2], back=x[4:1:-1], both=x[0:6:3, 1:4])


def case_sizes_computed_from_shapes(t):
    L, x = t.layers, t.input("x", t.rand(4, 6), shape=[-1, -1])
    rows, width = L.shape(x)[0], L.shape(x)[1]
    return t.forward(
        folded=L.reshape(x, [rows * 2, width // 2]),
        filled=L.fill_constant([width - rows, 2], "float32", 1.5),
        negative=L.elementwise_div(rows - width * 2 + 1, L.fill_constant([1], "int32", 2)),
        tests=L.cast(L.logical_or(rows > width, L.logical_not(rows == 3)), "int64") + 1,
    )


def case_gradients_of_intermediates_and_copies(t):
    L, x = t.layers, t.input("x", t.rand(2, 3), grad=True)
    hidden = L.tanh(x)
    copy = L.assign(hidden)
    t.fluid.backward.append_backward(L.reduce_sum(copy * 3 + hidden * hidden))
    return t.forward(x="x@GRAD", hidden=hidden.name + "@GRAD", copy=copy.name + "@GRAD")


def case_no_grad_set_and_parameter_list(t):
    L, x = t.layers, t.input("x", t.rand(2, 3))
    cut, kept = L.fc(x, 2), L.fc(x, 2)
    loss = L.mean(L.square(L.fc([cut, kept], 1)))
    names = ["fc_1.w_0", "fc_0.w_0", "fc_2.w_0"]
    pairs = t.fluid.backward.append_backward(loss, names, no_grad_set={cut.name})
    return dict(t.forward(**{p.name: g for p, g in pairs}), names=[g.name for _, g in pairs])


def case_gradients_of_two_targets(t):
    x, y = t.input("x", t.rand(2, 3), grad=True), t.input("y", t.rand(2, 3), grad=True)
    unused, seed = t.input("unused", t.rand(1), grad=True), t.input("seed", t.rand(2, 3))
    dx, dy, none = t.fluid.gradients([x * y, t.layers.exp(x)], [x, y, unused], [None, seed])
    return dict(t.forward(dx=dx, dy=dy), is_none=none is None)


def case_two_optimizers_in_one_program(t):
    F, L, x = t.fluid, t.layers, t.input("x", t.rand(4, 3))
    first, second = L.mean(L.square(L.fc(x, 2))), L.mean(L.square(L.fc(x, 2) - 1))
    F.optimizer.SGD(0.3).minimize(first)
    F.optimizer.Momentum(0.1, 0.9).minimize(second)
    t.start()
    return {"losses": [run(t, first, second) for _ in range(3)]}


def case_error_clip(t):
    x = t.input("x", t.rand(3, 2), grad=True)
    hidden = x * 2
    hidden._set_error_clip(t.fluid.clip.ErrorClipByValue(0.4))
    loss = t.layers.reduce_sum(t.layers.square(hidden))
    t.fluid.backward.append_backward(loss, callbacks=[t.fluid.clip.error_clip_callback])
    return t.forward(dx="x@GRAD")


def case_weight_norm(t):
    F, x = t.fluid, t.input("x", t.rand(4, 3))
    hidden = t.layers.fc(x, 2, param_attr=F.WeightNormParamAttr(dim=1))
    out = t.layers.fc(hidden, 2, param_attr=F.WeightNormParamAttr(name="whole"))
    t.exe.run(F.default_startup_program())
    ratio = stored(t, "fc_0.w_0_g") / np.linalg.norm(stored(t, "fc_0.w_0_v"), axis=0)
    return dict(t.backward(out), starts_at_norm=ratio)


def case_shared_parameter(t):
    x = t.input("x", t.rand(2, 3))
    once = t.layers.fc(x, 3, param_attr="shared", bias_attr=False)
    out = t.layers.fc(t.layers.tanh(once), 3, param_attr="shared", bias_attr=False)
    return dict(t.backward(out), startup=op_types(t.fluid.default_startup_program()))


def case_generated_names(t):
    F, L, x = t.fluid, t.layers, t.input("x", t.rand(2, 3))
    names = [L.fc(x, 2).name, L.fc([x, x], 2, act="relu", name="head").name, (x + 1).name]
    with F.unique_name.guard("p_"):
        names.append(L.fc(x, 2).name)
    with F.name_scope("outer"), F.name_scope("inner"):
        names += [L.fc(x, 2, name="head").name, x[0].name, F.unique_name.generate("fc")]
    program = F.default_main_program()
    return {
        "names": names,
        "parameters": [p.name for p in program.all_parameters()],
        "scope": program.global_block().ops[-1].attr("op_namescope").split("/")[2:],
    }


def case_clone_for_test_after_minimize(t):
    F, L = t.fluid, t.layers
    hidden = L.dropout(L.batch_norm(L.fc(t.input("x", t.rand(5, 3)), 4)), 0.25)
    loss = L.mean(hidden * hidden)
    F.optimizer.Adam(L.exponential_decay(0.1, 2, 0.5)).minimize(loss)
    test = F.default_main_program().clone(for_test=True)
    t.start()
    return {"ops": op_types(test), "losses": [t.fetch(test, loss=loss)["loss"] for _ in "ab"]}


def case_prune(t):
    prediction, loss = linear_model(t)
    t.fluid.optimizer.SGD(0.1).minimize(loss)
    pruned = t.fluid.default_main_program()._prune([prediction])
    t.start()
    del t.feed["y"]
    return dict(t.fetch(pruned, out=prediction), ops=op_types(pruned))


def case_append_op_by_hand(t):
    block, x = t.fluid.default_main_program().global_block(), t.input("x", t.rand(2, 3))
    out = block.create_var(name="out", dtype="float32")
    op = block.append_op(type="scale", inputs={"X": x}, outputs={"Out": out}, attrs={"scale": 2.0})
    results = t.forward(before=out)
    op._set_attr("bias", 1.0)
    block._insert_op(0, type="exp", inputs={"X": x}, outputs={"Out": x})
    return dict(results, after=run(t, out)[0], declared=list(out.shape))
