"""Running programs: feeds, scopes, pruning and replicas."""

import numpy as np


def stored(t, name):
    return np.array(t.fluid.global_scope().find_var(name).get_tensor())


def weights(t):
    return {
        p.name: stored(t, p.name)
        for p in t.fluid.default_main_program().global_block().all_parameters()
    }


def regression(t, **first_layer):
    x, y = t.input("x", t.rand(6, 4)), t.input("y", t.rand(6, 2, low=-2.0, high=2.0))
    hidden = t.layers.fc(x, 3, act="tanh", **first_layer)
    return t.layers.mean(t.layers.square_error_cost(t.layers.fc(hidden, 2), y))


def steps(t, loss, count, program=None):
    return np.array([np.array(t.fetch(program, loss=loss)["loss"]) for _ in range(count)])


def run(t, *fetches, **options):
    return t.exe.run(feed=t.feed, fetch_list=list(fetches), **options)


def linear_model(t, rows=6):
    x, y = t.input("x", t.rand(rows, 3)), t.input("y", t.rand(rows, 1))
    prediction = t.layers.fc(x, 1)
    return prediction, t.layers.mean(t.layers.square_error_cost(prediction, y))


def replicated(t, loss, count, **strategy):
    F, build = t.fluid, t.fluid.BuildStrategy()
    for name, value in strategy.items():
        setattr(build, name, value)
    F.optimizer.SGD(0.2).minimize(loss)
    t.start()
    program = F.CompiledProgram(F.default_main_program())
    return program.with_data_parallel(loss.name, build, places=F.cpu_places(count))


def case_compiled_program(t):
    F, loss = t.fluid, regression(t)
    F.optimizer.Momentum(0.1, 0.9).minimize(loss)
    compiled = F.CompiledProgram(F.default_main_program()).with_data_parallel(
        loss.name, places=[t.place]
    )
    t.start()
    losses = steps(t, loss, 4, compiled)
    return dict(weights(t), losses=losses)


def case_use_prune_chooses_the_optimizer(t):
    F, L, x = t.fluid, t.layers, t.input("x", t.rand(4, 3))
    first, second = L.mean(L.square(L.fc(x, 2))), L.mean(L.square(L.fc(x, 2)))
    update = F.optimizer.SGD(0.3).minimize(first)
    F.optimizer.SGD(0.3).minimize(second)
    t.start()
    run(t, first, update, use_prune=True)
    return {"first": stored(t, "fc_0.w_0"), "second": stored(t, "fc_1.w_0")}


def case_layers_data_takes_another_width_and_type(t):
    x, n = t.layers.data("x", [3]), t.layers.data("n", [1], dtype="int32")
    t.feed.update(x=t.rand(2, 5, 2), n=t.ints(9, 4))
    return t.forward(x=t.layers.tanh(x), n=t.layers.reduce_sum(n))


def case_deeper_lod_than_declared(t):
    x = t.layers.data("x", [2], lod_level=1)
    t.feed["x"] = t.fluid.create_lod_tensor(t.rand(5, 2), [[1, 2], [2, 2, 1]], t.place)
    return t.forward(out=t.layers.sequence_pool(t.layers.tanh(x), "sum"))


def case_fed_state_stays_in_the_scope(t):
    rate = t.layers.create_global_var([1], 1.0, "float32", persistable=True, name="rate")
    out = t.input("x", t.rand(2, 2)) * rate
    t.start()
    fed = t.exe.run(feed=dict(t.feed, rate=np.array([3], "float32")), fetch_list=[out])
    return {"fed": fed, "later": run(t, out), "rate": stored(t, "rate")}


def case_state_changes_its_shape(t):
    L = t.layers
    seen = L.create_global_var([1, 2], 0.0, "float32", persistable=True, name="seen")
    L.assign(L.concat([seen, t.input("x", t.rand(2, 2))]), seen)
    t.start()
    run(t)
    run(t)
    return {"seen": stored(t, "seen")}


def case_child_scope_updates_its_parent(t):
    _, loss = linear_model(t)
    t.fluid.optimizer.SGD(0.2).minimize(loss)
    t.start()
    losses = [run(t, loss, scope=t.fluid.global_scope().new_scope()) for _ in range(3)]
    return {"losses": losses, "weight": stored(t, "fc_0.w_0")}


def case_replicas_share_a_batch(t):
    prediction, loss = linear_model(t, 7)
    program = replicated(t, loss, 3)
    steps = [t.exe.run(program, t.feed, [loss, prediction]) for _ in range(2)]
    return {"losses": [s[0] for s in steps], "rows": steps[1][1], "weight": stored(t, "fc_0.w_0")}


def case_replicas_fed_one_dict_each(t):
    _, loss = linear_model(t)
    scale = t.fluid.BuildStrategy.GradientScaleStrategy.One
    program = replicated(t, loss, 2, gradient_scale_strategy=scale)
    feeds = [{"x": t.rand(rows, 3), "y": t.rand(rows, 1)} for rows in (2, 5)]
    (losses,) = t.exe.run(program, feeds, [loss], return_merged=False)
    return {"losses": losses, "weight": stored(t, "fc_0.w_0")}


def case_replicas_share_sequences(t):
    L, ids = t.layers, t.input("ids", t.ints(6, 9, 1), [[2, 1, 4, 2]])
    vectors = L.embedding(ids, [6, 2], is_sparse=True)
    loss = L.mean(L.square(L.sequence_pool(vectors, "sum")))
    results = t.fetch(replicated(t, loss, 2), loss=loss, vectors=vectors)
    return dict(results, table=stored(t, "embedding_0.w_0"))
