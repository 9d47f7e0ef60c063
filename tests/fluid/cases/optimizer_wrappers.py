"""Parameter averages, and optimizers that wrap another."""

import numpy as np


def stored(t, name):
    return np.array(t.fluid.global_scope().find_var(name).get_tensor())


def weights(t):
    return {
        p.name: stored(t, p.name)
        for p in t.fluid.default_main_program().global_block().all_parameters()
    }


def regression(t, dtype="float32", **first_layer):
    x = t.input("x", t.rand(6, 4, dtype=dtype))
    y = t.input("y", t.rand(6, 2, low=-2.0, high=2.0, dtype=dtype))
    hidden = t.layers.fc(x, 3, act="tanh", **first_layer)
    return t.layers.mean(t.layers.square(t.layers.fc(hidden, 2) - y))


def steps(t, loss, count, program=None):
    return np.array([np.array(t.fetch(program, loss=loss)["loss"]) for _ in range(count)])


def state(t):
    """Every persistable variable, so that the accumulators' names and values are compared too."""
    names = [v.name for v in t.fluid.default_main_program().list_vars() if v.persistable]
    return {name: stored(t, name) for name in names if name not in ("feed", "fetch")}


def run(t, loss, count=4, report=state):
    t.start()
    losses = steps(t, loss, count)
    return dict(report(t), losses=losses)


def fit(t, optimizer, count=4, **options):
    loss = regression(t, **options)
    optimizer.minimize(loss)
    return run(t, loss, count)


def averaged(t, loss, average, counts):
    t.start()
    results = {}
    for at, count in enumerate(counts):
        steps(t, loss, count)
        results.update({f"{at}_{name}": x for name, x in state(t).items()})
        with average.apply(t.exe):
            results.update({f"{at}_mean_{name}": x for name, x in weights(t).items()})
    return dict(results, **weights(t))


def case_exponential_moving_average(t):
    loss = regression(t)
    t.fluid.optimizer.SGD(0.3).minimize(loss)
    average = t.fluid.optimizer.ExponentialMovingAverage(0.7)
    average.update()
    t.start()
    losses = steps(t, loss, 4)
    with average.apply(t.exe):
        averaged = stored(t, "fc_0.w_0")
    return dict(weights(t), losses=losses, averaged=averaged)


def case_decoupled_weight_decay(t):
    AdamW = t.fluid.contrib.extend_with_decoupled_weight_decay(t.fluid.optimizer.Adam)
    return fit(t, AdamW(0.1, lambda name: ".w_" in name, learning_rate=0.05, epsilon=1e-3))


def case_lookahead(t):
    loss = regression(t)
    t.fluid.optimizer.LookaheadOptimizer(t.fluid.optimizer.SGD(0.3), 0.4, 3).minimize(loss)
    t.start()
    for name, value in weights(t).items():
        t.fluid.global_scope().find_var(name + "@SLOW").get_tensor().set(value * 0.5, t.place)
    losses = steps(t, loss, 7)
    return dict(state(t), losses=losses)


def case_recompute(t):
    hidden = t.layers.fc(t.input("x", t.rand(5, 3)), 3, act="tanh")
    loss = t.layers.mean(t.layers.square(t.layers.fc(t.layers.fc(hidden, 3), 2)))
    optimizer = t.fluid.optimizer.RecomputeOptimizer(t.fluid.optimizer.Momentum(0.2, 0.5))
    optimizer._set_checkpoints([hidden])
    optimizer.minimize(loss)
    return run(t, loss)


def case_model_average_windows(t):
    loss = regression(t, bias_attr=t.fluid.ParamAttr(do_model_average=False))
    t.fluid.optimizer.Momentum(0.1, 0.9).minimize(loss)
    return averaged(t, loss, t.fluid.optimizer.ModelAverage(0.45, 2, 4), [1, 2, 4, 7])


def case_model_average_restored_later(t):
    loss = regression(t)
    t.fluid.optimizer.SGD(0.3).minimize(loss)
    average = t.fluid.optimizer.ModelAverage(0.15, name="avg")
    results = run(t, loss)
    with average.apply(t.exe, need_restore=False):
        pass
    kept = stored(t, "fc_1.w_0")
    average.restore(t.exe)
    return dict(results, kept=kept, restored=stored(t, "fc_1.w_0"))


def case_moving_average_with_a_ramp(t):
    loss = regression(t)
    t.fluid.optimizer.SGD(0.3).minimize(loss)
    step = t.layers.learning_rate_scheduler._decay_step_counter()
    average = t.fluid.optimizer.ExponentialMovingAverage(0.3, thres_steps=step, name="e")
    average.update()
    return averaged(t, loss, average, [5])


def case_loss_scaling_grows(t):
    M, x = t.fluid.contrib.mixed_precision, t.input("x", t.rand(4, 3))
    loss = t.layers.mean(t.layers.square(x * t.layers.create_parameter([3], "float32") - 1.0))
    optimizer = M.decorate(t.fluid.optimizer.SGD(0.3), M.AutoMixedPrecisionLists(), 8.0, 2)
    optimizer.minimize(loss)
    t.start()
    scales = steps(t, optimizer.get_loss_scaling(), 7)
    return dict(state(t), scales=scales)
