"""Learning-rate schedules and step counters in static programs."""

import numpy as np


def steps(t, loss, count, program=None):
    return np.array([np.array(t.fetch(program, loss=loss)["loss"]) for _ in range(count)])


def rates(t, schedule, count=8):
    t.exe.run(t.fluid.default_startup_program())
    return {"rates": steps(t, schedule, count)}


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


def fit_loss(t, loss, optimizer, count=4):
    optimizer.minimize(loss)
    t.start()
    losses = steps(t, loss, count)
    return dict(weights(t), losses=losses)


def state(t):
    """Every persistable variable, so that the accumulators' names and values are compared too."""
    names = [v.name for v in t.fluid.default_main_program().list_vars() if v.persistable]
    return {name: stored(t, name) for name in names if name not in ("feed", "fetch")}


def run(t, loss, count=4, report=state):
    t.start()
    losses = steps(t, loss, count)
    return dict(report(t), losses=losses)


def rates_and_names(t, schedule, count=9):
    t.exe.run(t.fluid.default_startup_program())
    return {"rates": steps(t, schedule, count), "names": sorted(state(t))}


def case_noam_schedule(t):
    return rates(t, t.layers.noam_decay(4, 3))


def case_piecewise_schedule_drives_optimizer(t):
    return fit_loss(
        t,
        regression(t),
        t.fluid.optimizer.SGD(t.layers.piecewise_decay([2, 4], [0.3, 0.1, 0.01])),
        6,
    )


def case_exponential_and_cosine_schedules(t):
    L = t.layers
    return rates(
        t, L.concat([L.exponential_decay(1.0, 3, 0.5, staircase=True), L.cosine_decay(1.0, 2, 5)])
    )


def case_natural_exp_and_inverse_time_schedules(t):
    L = t.layers
    return rates(
        t,
        L.concat(
            [L.natural_exp_decay(1.0, 3, 0.5, staircase=True), L.inverse_time_decay(1.0, 4, 0.3)]
        ),
    )


def case_polynomial_schedule_with_warm_up(t):
    return rates(t, t.layers.linear_lr_warmup(t.layers.polynomial_decay(1.0, 6, 0.1), 3, 0.0, 1.0))


def case_ernie_weight_decay_and_schedule(t):
    F, L, loss = t.fluid, t.layers, regression(t)
    program = F.default_main_program()
    with program._lr_schedule_guard():
        rate = L.create_global_var([1], 0.0, "float32", persistable=True, name="scheduled")
        step = L.learning_rate_scheduler._decay_step_counter()
        with L.control_flow.Switch() as switch:
            with switch.case(step < 2):
                L.tensor.assign(0.1 * (step / 2), rate)
            with switch.default():
                L.tensor.assign(L.learning_rate_scheduler.polynomial_decay(0.1, 8, 0.0), rate)
    optimizer = F.optimizer.Adam(rate, epsilon=1e-3)
    optimizer._learning_rate_map[program] = rate
    F.clip.set_gradient_clip(F.clip.GradientClipByGlobalNorm(0.5))
    before = {p.name: p * 1.0 for p in program.global_block().all_parameters()}
    for copy in before.values():
        copy.stop_gradient = True
    for param, grad in optimizer.minimize(loss)[1]:
        with param.block.program._optimized_guard([param, grad]), F.framework.name_scope("decay"):
            L.assign(output=param, input=param - before[param.name] * 0.3 * rate)
    return run(t, loss, 6)


def case_polynomial_cycles(t):
    return rates_and_names(t, t.layers.polynomial_decay(1.0, 3, 0.1, power=2.0, cycle=True))


def case_polynomial_root(t):
    return rates_and_names(t, t.layers.polynomial_decay(0.5, 5, power=0.5))


def case_smooth_and_stepped_decays(t):
    L = t.layers
    smooth = [L.exponential_decay(0.5, 3, 0.8), L.natural_exp_decay(0.5, 2, 0.3)]
    return rates_and_names(
        t, L.concat(smooth + [L.inverse_time_decay(2.0, 3, 0.5, staircase=True)])
    )


def case_noam_with_a_rate(t):
    return rates_and_names(t, t.layers.noam_decay(16, 4, learning_rate=3.0))


def case_piecewise_with_equal_boundaries(t):
    return rates_and_names(t, t.layers.piecewise_decay([0, 3, 3, 6], [5.0, 4.0, 3.0, 2.0, 1.0]))


def case_warm_up_to_a_number(t):
    return rates_and_names(t, t.layers.linear_lr_warmup(0.3, 4, 0.1, 0.5))


def case_warm_up_around_pieces(t):
    pieces = t.layers.piecewise_decay([2, 6], [1.0, 0.5, 0.25])
    return rates_and_names(t, t.layers.linear_lr_warmup(pieces, 3, 0.2, 1.0))


def case_warm_up_around_noam_counts_from_one(t):
    return rates_and_names(t, t.layers.linear_lr_warmup(t.layers.noam_decay(4, 5), 3, 0.0, 0.2))


def case_step_counters(t):
    count = t.layers.autoincreased_step_counter
    return rates_and_names(t, t.layers.concat([count(), count("other", 5, 3), count()]))
