"""Optimizers and regularizers over several steps, on dense and sparse gradients."""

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


def fit_loss(t, loss, optimizer, count=4):
    optimizer.minimize(loss)
    t.start()
    losses = steps(t, loss, count)
    return dict(weights(t), losses=losses)


def fit_embedding(t, optimizer, epochs=1):
    """Each batch touches other rows, so that lazy and eager updates differ.

    Every batch includes the last row: without it, Paddle's sparse Adam is not repeatable.
    """
    ids = t.input("ids", t.ints(6, 4, 1))
    vectors = t.layers.embedding(ids, [6, 3], is_sparse=True)
    loss = t.layers.mean(t.layers.square(t.layers.fc(vectors, 2) - 1.0))
    optimizer.minimize(loss)
    t.start()
    losses = []
    for rows in [[0, 1, 1, 5], [2, 5, 3, 0], [5, 4, 4, 2], [1, 3, 5, 3]] * epochs:
        t.feed["ids"] = np.array(rows, "int64").reshape(4, 1)
        losses.append(steps(t, loss, 1))
    return dict(weights(t), losses=losses)


def late_rate(t, rate):
    """Zero for 20 steps, after which Adam's bias correction is negligible for small betas."""
    return t.layers.piecewise_decay([20], [0.0, rate])


def classify(t, features, classes, rows):
    label = t.input("label", t.ints(classes, rows, 1))
    return t.layers.mean(
        t.layers.cross_entropy(t.layers.fc(features, classes, act="softmax"), label)
    )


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


def case_momentum_nesterov(t):
    return fit_loss(t, regression(t), t.fluid.optimizer.Momentum(0.1, 0.8, use_nesterov=True))


def case_adam(t):
    return fit_loss(t, regression(t), t.fluid.optimizer.Adam(0.05, epsilon=1e-3))


def case_adam_sparse(t):
    return fit_embedding(t, t.fluid.optimizer.Adam(late_rate(t, 0.05), 0.5, 0.6), 6)


def case_adam_sparse_lazy(t):
    return fit_embedding(t, t.fluid.optimizer.Adam(late_rate(t, 0.05), 0.5, 0.6, lazy_mode=True), 6)


def case_adagrad(t):
    return fit_loss(t, regression(t), t.fluid.optimizer.Adagrad(0.1, initial_accumulator_value=0.1))


def case_adadelta_small_gradients(t):
    return fit_loss(t, regression(t) * 0.05, t.fluid.optimizer.Adadelta(0.5, epsilon=1.0, rho=0.99))


def case_rmsprop(t):
    return fit_loss(t, regression(t), t.fluid.optimizer.RMSProp(0.02, epsilon=1e-3, momentum=0.5))


def case_adamax(t):
    return fit_loss(t, regression(t), t.fluid.optimizer.Adamax(0.05))


def case_decayed_adagrad(t):
    return fit_loss(t, regression(t), t.fluid.optimizer.DecayedAdagrad(0.02))


def case_lamb(t):
    return fit_loss(t, regression(t), t.fluid.optimizer.Lamb(0.05, lamb_weight_decay=0.1))


def case_parameter_regularizer_wins(t):
    F = t.fluid
    loss = regression(t, param_attr=F.ParamAttr(regularizer=F.regularizer.L1Decay(0.05)))
    return fit_loss(
        t, loss, F.optimizer.Momentum(0.1, 0.9, regularization=F.regularizer.L2Decay(0.2))
    )


def case_parameter_rate_and_frozen_bias(t):
    F = t.fluid
    frozen = F.ParamAttr(trainable=False, initializer=F.initializer.Constant(0.3))
    return fit_loss(
        t,
        regression(t, param_attr=F.ParamAttr(learning_rate=3.0), bias_attr=frozen),
        F.optimizer.SGD(0.1),
    )


def case_stop_gradient(t):
    x = t.input("x", t.rand(5, 3))
    blocked = t.layers.fc(x, 2, act="tanh")
    blocked.stop_gradient = True
    return fit_loss(t, classify(t, [blocked, t.layers.fc(x, 2)], 3, 5), t.fluid.optimizer.SGD(0.5))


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
