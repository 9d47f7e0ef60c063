"""Optimizers, averages, clipping and schedules, with further arguments and private hooks."""

import numpy as np


def stored(t, name):
    return np.array(t.fluid.global_scope().find_var(name).get_tensor())


def state(t):
    """Every persistable variable, so that the accumulators' names and values are compared too."""
    names = [v.name for v in t.fluid.default_main_program().list_vars() if v.persistable]
    return {name: stored(t, name) for name in names if name not in ("feed", "fetch")}


def weights(t):
    return {p.name: stored(t, p.name) for p in t.fluid.default_main_program().all_parameters()}


def regression(t, dtype="float32", **first_layer):
    x = t.input("x", t.rand(6, 4, dtype=dtype))
    y = t.input("y", t.rand(6, 2, low=-2.0, high=2.0, dtype=dtype))
    hidden = t.layers.fc(x, 3, act="tanh", **first_layer)
    return t.layers.mean(t.layers.square(t.layers.fc(hidden, 2) - y))


def steps(t, loss, count):
    return np.array([np.array(t.fetch(loss=loss)["loss"]) for _ in range(count)])


def run(t, loss, count=4, report=state):
    t.start()
    losses = steps(t, loss, count)
    return dict(report(t), losses=losses)


def fit(t, optimizer, count=4, **options):
    loss = regression(t, **options)
    optimizer.minimize(loss)
    return run(t, loss, count)


def fit_table(t, optimizer, is_sparse=True, **options):
    """The ids repeat and are sorted, and each batch has other rows."""
    ids = t.input("ids", t.ints(7, 4, 1))
    vectors = t.layers.embedding(ids, [7, 3], is_sparse=is_sparse, **options)
    loss = t.layers.mean(t.layers.square(t.layers.fc(vectors, 2) - 1.0))
    optimizer.minimize(loss)
    t.start()
    for rows in [[0, 1, 1, 6], [2, 2, 3, 6], [4, 4, 4, 6], [1, 3, 3, 6]]:
        t.feed["ids"] = np.array(rows, "int64").reshape(4, 1)
        steps(t, loss, 1)
    return state(t)


def rates(t, schedule, count=9):
    t.exe.run(t.fluid.default_startup_program())
    return {"rates": steps(t, schedule, count), "names": sorted(state(t))}


def case_momentum_state(t):
    return fit(t, t.fluid.optimizer.MomentumOptimizer(0.1, 0.7))


def case_adam_state_under_a_name(t):
    return fit(t, t.fluid.optimizer.AdamOptimizer(0.05, 0.8, 0.9, 1e-4, name="own"))


def case_adam_default_epsilon_many_steps(t):
    return fit(t, t.fluid.optimizer.Adam(0.01), 30)


def case_adam_float64(t):
    return fit(t, t.fluid.optimizer.Adam(0.05, 0.5, 0.75, 1e-3), dtype="float64")


def case_adam_with_betas_in_variables(t):
    betas = [t.layers.create_global_var([1], x, "float32", True, name=str(x)) for x in (0.5, 0.8)]
    return fit(t, t.fluid.optimizer.Adam(0.01, betas[0], betas[1], 1e-4))


def case_adam_lazy_mode_leaves_a_dense_table_eager(t):
    return fit_table(t, t.fluid.optimizer.Adam(0.05, epsilon=1e-3, lazy_mode=True), False)


def case_adamax_state(t):
    return fit(t, t.fluid.optimizer.AdamaxOptimizer(0.05, 0.6, 0.7, 1e-2))


def case_lamb_with_exclusions(t):
    def is_bias(param):
        return ".b_" in param.name

    return fit(
        t, t.fluid.optimizer.LambOptimizer(0.05, 0.3, 0.8, 0.9, 1e-3, None, None, None, is_bias)
    )


def case_lars_momentum(t):
    return fit(t, t.fluid.optimizer.LarsMomentum(0.5, 0.8, 0.1, 0.05))


def case_rmsprop_centered(t):
    return fit(t, t.fluid.optimizer.RMSPropOptimizer(0.02, 0.8, 1e-3, 0.3, centered=True))


def case_rmsprop_sparse(t):
    return fit_table(t, t.fluid.optimizer.RMSProp(0.02, epsilon=1e-3, momentum=0.5))


def case_decayed_adagrad_state(t):
    return fit(t, t.fluid.optimizer.DecayedAdagradOptimizer(0.02, 0.7, 1e-2))


def case_adagrad_sparse(t):
    return fit_table(t, t.fluid.optimizer.Adagrad(0.1, 1e-3, initial_accumulator_value=0.05))


def case_adagrad_dense_table_with_padding(t):
    return fit_table(t, t.fluid.optimizer.Adagrad(0.1, 1e-3), False, padding_idx=3)


def case_momentum_sparse(t):
    return fit_table(t, t.fluid.optimizer.Momentum(0.1, 0.9))


def case_ftrl(t):
    """The penalties are equal, because Fluid takes l1 for both."""
    return fit(t, t.fluid.optimizer.Ftrl(0.1, l1=0.05, l2=0.05))


def case_ftrl_with_another_power(t):
    return fit(t, t.fluid.optimizer.FtrlOptimizer(0.1, lr_power=-0.3))


def case_dpsgd_clips(t):
    return fit(t, t.fluid.optimizer.Dpsgd(0.2, clip=0.1, batch_size=16.0, sigma=1e-8))


def case_sparse_gradient_with_l2(t):
    return fit_table(t, t.fluid.optimizer.SGD(0.3, regularization=t.fluid.regularizer.L2Decay(0.2)))


def case_sparse_gradient_with_l1(t):
    decay = t.fluid.regularizer.L1DecayRegularizer(0.02)
    return fit_table(
        t, t.fluid.optimizer.Adam(0.05, epsilon=1e-3, regularization=decay, lazy_mode=True)
    )


def case_sparse_gradient_clipped_by_global_norm(t):
    clip = t.fluid.clip.GradientClipByGlobalNorm(0.2)
    return fit_table(t, t.fluid.optimizer.SGD(0.5, grad_clip=clip))


def case_sparse_gradient_clipped_by_norm(t):
    return fit_table(t, t.fluid.optimizer.SGD(0.5, grad_clip=t.fluid.clip.GradientClipByNorm(0.1)))


def case_sparse_gradient_clipped_to_a_range_without_zero(t):
    clip = t.fluid.clip.GradientClipByValue(0.2, 0.05)
    return fit_table(t, t.fluid.optimizer.SGD(0.5, grad_clip=clip))


def case_dense_table_clipped_to_a_range_without_zero(t):
    clip = t.fluid.clip.GradientClipByValue(0.2, 0.05)
    return fit_table(t, t.fluid.optimizer.SGD(0.5, grad_clip=clip), False)


def case_need_clip(t):
    clip = t.fluid.clip.GradientClipByGlobalNorm(0.05, need_clip=lambda p: ".w_" in p.name)
    return fit(t, t.fluid.optimizer.SGD(0.3, grad_clip=clip))


def case_clips_set_by_parameter(t):
    C, loss = t.fluid.clip, regression(t)
    C.set_gradient_clip(C.GradientClipByGlobalNorm(0.1, "a"), ["fc_0.w_0", "fc_0.b_0"])
    C.set_gradient_clip(C.GradientClipByGlobalNorm(0.1, "a"), ["fc_1.w_0", "fc_1.b_0"])
    t.fluid.optimizer.SGD(0.3).minimize(loss)
    return run(t, loss)


def case_error_clip(t):
    hidden = t.layers.fc(t.input("x", t.rand(5, 3)), 3)
    hidden._set_error_clip(t.fluid.clip.ErrorClipByValue(0.01))
    loss = t.layers.mean(t.layers.square(t.layers.fc(hidden, 2) - 1.0))
    marked = t.fluid.clip.error_clip_callback
    optimizer = t.fluid.optimizer.SGD(0.5)
    optimizer.apply_gradients(optimizer.backward(loss, callbacks=[marked]))
    return run(t, loss)


def case_parameter_list_and_no_grad_set(t):
    loss = regression(t)
    _, pairs = t.fluid.optimizer.Momentum(0.2, 0.5).minimize(
        loss, parameter_list=["fc_0.w_0", "fc_0.b_0", "fc_1.w_0"], no_grad_set={"fc_0.b_0"}
    )
    return dict(run(t, loss), pairs=sorted([p.name, g.name] for p, g in pairs))


def case_backward_then_edited_gradients(t):
    loss, optimizer = regression(t), t.fluid.optimizer.SGD(0.2)
    ops = optimizer.apply_gradients([(p, g * 0.5 + 0.01) for p, g in optimizer.backward(loss)])
    return dict(run(t, loss), ops=[op.type for op in ops])


def case_two_optimizers_on_one_loss(t):
    optimizer, loss = t.fluid.optimizer, regression(t)
    pairs = optimizer.SGD(0.1).backward(loss)
    optimizer.Adam(0.05, epsilon=1e-3).apply_gradients(pairs[:2])
    optimizer.Adagrad(0.1, 1e-3).apply_gradients(pairs[2:])
    return run(t, loss)


def case_fed_learning_rate(t):
    rate = t.input("rate", np.array([0.25], "float32"), shape=[1])
    return fit(t, t.fluid.optimizer.SGD(rate), param_attr=t.fluid.ParamAttr(learning_rate=0.5))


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


def case_optimizer_of_ones_own(t):
    class Halving(t.fluid.optimizer.Optimizer):
        def _create_accumulators(self, block, parameters):
            for param in parameters:
                self._add_accumulator("trace", param, fill_value=0.1)

        def _append_optimize_op(self, block, pair):
            trace = self._get_accumulator("trace", pair[0])
            t.layers.assign(trace * 0.5 + pair[1], trace)
            t.layers.assign(pair[0] - trace * self._create_param_lr(pair), pair[0])

    return fit(t, Halving(0.1))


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


def averaged(t, loss, average, counts):
    t.start()
    results = {}
    for at, count in enumerate(counts):
        steps(t, loss, count)
        results.update({f"{at}_{name}": x for name, x in state(t).items()})
        with average.apply(t.exe):
            results.update({f"{at}_mean_{name}": x for name, x in weights(t).items()})
    return dict(results, **weights(t))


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


def case_polynomial_cycles(t):
    return rates(t, t.layers.polynomial_decay(1.0, 3, 0.1, power=2.0, cycle=True))


def case_polynomial_root(t):
    return rates(t, t.layers.polynomial_decay(0.5, 5, power=0.5))


def case_smooth_and_stepped_decays(t):
    L = t.layers
    smooth = [L.exponential_decay(0.5, 3, 0.8), L.natural_exp_decay(0.5, 2, 0.3)]
    return rates(t, L.concat(smooth + [L.inverse_time_decay(2.0, 3, 0.5, staircase=True)]))


def case_noam_with_a_rate(t):
    return rates(t, t.layers.noam_decay(16, 4, learning_rate=3.0))


def case_piecewise_with_equal_boundaries(t):
    return rates(t, t.layers.piecewise_decay([0, 3, 3, 6], [5.0, 4.0, 3.0, 2.0, 1.0]))


def case_warm_up_to_a_number(t):
    return rates(t, t.layers.linear_lr_warmup(0.3, 4, 0.1, 0.5))


def case_warm_up_around_pieces(t):
    pieces = t.layers.piecewise_decay([2, 6], [1.0, 0.5, 0.25])
    return rates(t, t.layers.linear_lr_warmup(pieces, 3, 0.2, 1.0))


def case_warm_up_around_noam_counts_from_one(t):
    return rates(t, t.layers.linear_lr_warmup(t.layers.noam_decay(4, 5), 3, 0.0, 0.2))


def case_step_counters(t):
    count = t.layers.autoincreased_step_counter
    return rates(t, t.layers.concat([count(), count("other", 5, 3), count()]))


def case_memory_usage(t):
    t.layers.fc(t.layers.embedding(t.input("ids", t.ints(9, 3, 1)), [9, 50]), 20, act="relu")
    program = t.fluid.default_main_program()
    found = [t.fluid.contrib.memory_usage(program, size) for size in (1, 64, 10**5)]
    return dict(bounds=[each[:2] for each in found], units=[each[2] for each in found])


def case_loss_scaling_grows(t):
    M, x = t.fluid.contrib.mixed_precision, t.input("x", t.rand(4, 3))
    loss = t.layers.mean(t.layers.square(x * t.layers.create_parameter([3], "float32") - 1.0))
    optimizer = M.decorate(t.fluid.optimizer.SGD(0.3), M.AutoMixedPrecisionLists(), 8.0, 2)
    optimizer.minimize(loss)
    t.start()
    scales = steps(t, optimizer.get_loss_scaling(), 7)
    return dict(state(t), scales=scales)
