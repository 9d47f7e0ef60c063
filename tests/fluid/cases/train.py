"""Several optimisation steps: optimizers, regularizers, clipping, schedules and whole models."""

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


def fit(t, loss, optimizer, count=4):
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


def rates(t, schedule, count=8):
    t.exe.run(t.fluid.default_startup_program())
    return {"rates": steps(t, schedule, count)}


def classify(t, features, classes, rows):
    label = t.input("label", t.ints(classes, rows, 1))
    return t.layers.mean(
        t.layers.cross_entropy(t.layers.fc(features, classes, act="softmax"), label)
    )


def case_linear_regression_with_feeder(t):
    x, y = t.layers.data("x", [3]), t.layers.data("y", [1])
    loss = t.layers.mean(t.layers.square_error_cost(t.layers.fc(x, 1), y))
    t.feed = t.fluid.DataFeeder([x, y], t.place).feed([(t.rand(3), t.rand(1)) for _ in range(5)])
    return fit(t, loss, t.fluid.optimizer.SGDOptimizer(0.2))


def case_momentum_nesterov(t):
    return fit(t, regression(t), t.fluid.optimizer.Momentum(0.1, 0.8, use_nesterov=True))


def case_adam(t):
    return fit(t, regression(t), t.fluid.optimizer.Adam(0.05, epsilon=1e-3))


def case_adam_sparse(t):
    return fit_embedding(t, t.fluid.optimizer.Adam(late_rate(t, 0.05), 0.5, 0.6), 6)


def case_adam_sparse_lazy(t):
    return fit_embedding(t, t.fluid.optimizer.Adam(late_rate(t, 0.05), 0.5, 0.6, lazy_mode=True), 6)


def case_adagrad(t):
    return fit(t, regression(t), t.fluid.optimizer.Adagrad(0.1, initial_accumulator_value=0.1))


def case_adadelta_small_gradients(t):
    return fit(t, regression(t) * 0.05, t.fluid.optimizer.Adadelta(0.5, epsilon=1.0, rho=0.99))


def case_rmsprop(t):
    return fit(t, regression(t), t.fluid.optimizer.RMSProp(0.02, epsilon=1e-3, momentum=0.5))


def case_adamax(t):
    return fit(t, regression(t), t.fluid.optimizer.Adamax(0.05))


def case_decayed_adagrad(t):
    return fit(t, regression(t), t.fluid.optimizer.DecayedAdagrad(0.02))


def case_lamb(t):
    return fit(t, regression(t), t.fluid.optimizer.Lamb(0.05, lamb_weight_decay=0.1))


def case_parameter_regularizer_wins(t):
    F = t.fluid
    loss = regression(t, param_attr=F.ParamAttr(regularizer=F.regularizer.L1Decay(0.05)))
    return fit(t, loss, F.optimizer.Momentum(0.1, 0.9, regularization=F.regularizer.L2Decay(0.2)))


def case_parameter_rate_and_frozen_bias(t):
    F = t.fluid
    frozen = F.ParamAttr(trainable=False, initializer=F.initializer.Constant(0.3))
    return fit(
        t,
        regression(t, param_attr=F.ParamAttr(learning_rate=3.0), bias_attr=frozen),
        F.optimizer.SGD(0.1),
    )


def case_stop_gradient(t):
    x = t.input("x", t.rand(5, 3))
    blocked = t.layers.fc(x, 2, act="tanh")
    blocked.stop_gradient = True
    return fit(t, classify(t, [blocked, t.layers.fc(x, 2)], 3, 5), t.fluid.optimizer.SGD(0.5))


def case_clip_by_value(t):
    return fit(
        t,
        regression(t),
        t.fluid.optimizer.SGD(0.3, grad_clip=t.fluid.clip.GradientClipByValue(0.05)),
    )


def case_clip_by_norm(t):
    return fit(
        t, regression(t), t.fluid.optimizer.SGD(0.3, grad_clip=t.fluid.clip.GradientClipByNorm(0.1))
    )


def case_global_norm_clip_precedes_regularizer(t):
    F, loss = t.fluid, regression(t)
    F.clip.set_gradient_clip(F.clip.GradientClipByGlobalNorm(0.1))
    return fit(t, loss, F.optimizer.SGD(0.3, regularization=F.regularizer.L2Decay(0.3)))


def case_noam_schedule(t):
    return rates(t, t.layers.noam_decay(4, 3))


def case_piecewise_schedule_drives_optimizer(t):
    return fit(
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


def case_clone_for_test(t):
    hidden = t.layers.batch_norm(
        t.layers.fc(t.input("x", t.rand(6, 4)), 3, bias_attr=False), act="relu"
    )
    loss = classify(t, hidden, 2, 6)
    test = t.fluid.default_main_program().clone(for_test=True)
    results = fit(t, loss, t.fluid.optimizer.SGD(0.3))
    return dict(results, test_losses=steps(t, loss, 2, test))


def case_gradients(t):
    x, seed = t.input("x", t.rand(3, 4), grad=True), t.input("seed", t.rand(3, 2))
    hidden = t.layers.fc(x, 3, act="tanh")
    dx, dhidden = t.fluid.gradients([t.layers.fc(hidden, 2)], [x, hidden], [seed])
    return t.forward(dx=dx, dhidden=dhidden)


def case_compiled_program(t):
    F, loss = t.fluid, regression(t)
    F.optimizer.Momentum(0.1, 0.9).minimize(loss)
    compiled = F.CompiledProgram(F.default_main_program()).with_data_parallel(
        loss.name, places=[t.place]
    )
    t.start()
    losses = steps(t, loss, 4, compiled)
    return dict(weights(t), losses=losses)


def case_word2vec(t):
    L = t.layers
    context = [t.input("word%d" % i, t.ints(9, 5, 1)) for i in range(4)]
    vectors = [L.embedding(w, [9, 3], is_sparse=True, param_attr="vectors") for w in context]
    return fit(
        t,
        classify(t, L.fc(L.concat(vectors, 1), 6, act="sigmoid"), 9, 5),
        t.fluid.optimizer.SGD(0.5),
    )


def case_sentiment_conv(t):
    words = t.layers.embedding(t.input("words", t.ints(12, 11, 1), [[4, 2, 5]]), [12, 4])
    pooled = [
        t.fluid.nets.sequence_conv_pool(words, 3, width, act="tanh", pool_type="sqrt")
        for width in (3, 4)
    ]
    return fit(
        t,
        classify(t, pooled, 2, 3),
        t.fluid.optimizer.Adagrad(0.05, initial_accumulator_value=0.01),
    )


def case_sentiment_stacked_lstm(t):
    L = t.layers
    inputs = [L.embedding(t.input("words", t.ints(12, 10, 1), [[3, 6, 1]]), [12, 4])]
    for depth in range(3):
        gates = L.fc(inputs, 8)
        inputs = [gates, L.dynamic_lstm(gates, 8, is_reverse=depth == 1)[0]]
    loss = classify(t, [L.sequence_pool(v, "max") for v in inputs], 2, 3)
    return fit(t, loss, t.fluid.optimizer.Momentum(0.2, 0.9))


def case_bigru_crf_tagger(t):
    F, L, lengths = t.fluid, t.layers, [[4, 1, 3]]
    words = L.embedding(t.input("words", t.ints(10, 8, 1), lengths), [10, 4])
    states = [L.dynamic_gru(L.fc(words, 9), 3, is_reverse=flip) for flip in (False, True)]
    emission = L.fc(L.concat(states, 1), 4)
    tags = t.input("tags", t.ints(4, 8, 1), lengths)
    loss = L.mean(L.linear_chain_crf(emission, tags, F.ParamAttr(name="crf", learning_rate=0.5)))
    path = L.crf_decoding(emission, F.ParamAttr(name="crf"))
    test = F.default_main_program().clone(for_test=True)
    results = fit(t, loss, F.optimizer.SGD(0.2))
    return dict(results, **t.fetch(test, path=path))


def case_ctc_ocr(t):
    L = t.layers
    maps = L.pool2d(
        L.conv2d(t.input("image", t.rand(2, 1, 4, 12)), 2, 3, padding=1, act="tanh"), 2, "max", 2
    )
    columns = L.im2sequence(maps, filter_size=[2, 1], stride=[1, 1])
    logits = L.fc(
        [L.dynamic_gru(L.fc(columns, 9), 3, is_reverse=flip) for flip in (False, True)], 5
    )
    text = t.input("text", np.array([[0], [2], [2], [3], [1]], "int32"), [[3, 2]])
    loss = L.reduce_sum(L.warpctc(logits, text, blank=4, norm_by_times=True))
    return fit(t, loss, t.fluid.optimizer.Momentum(0.1, 0.9))


def case_transformer_encoder_layer(t):
    L = t.layers
    x = L.add_position_encoding(
        t.fluid.embedding(t.input("ids", t.ints(10, 2, 4)), [10, 8]), 1.0, 1.0
    )
    mask = L.sequence_mask(t.input("lengths", np.array([4, 2], "int64")), maxlen=4, dtype="float32")
    bias = L.expand(L.unsqueeze((mask - 1.0) * 1e4, [1, 2]), [1, 2, 4, 1])
    bias.stop_gradient = True
    q, k, v = [
        L.transpose(L.reshape(L.fc(x, 8, 2, bias_attr=False), [0, 0, 2, 4]), [0, 2, 1, 3])
        for _ in range(3)
    ]
    attended = L.matmul(L.softmax(L.matmul(q, k, transpose_y=True, alpha=0.5) + bias), v)
    x = L.layer_norm(
        x + L.fc(L.reshape(L.transpose(attended, [0, 2, 1, 3]), [0, 0, 8]), 8, 2), begin_norm_axis=2
    )
    x = L.layer_norm(x + L.fc(L.fc(x, 12, 2, act="relu"), 8, 2), begin_norm_axis=2)
    optimizer = t.fluid.optimizer.Adam(L.noam_decay(400, 4), beta2=0.98, epsilon=1e-4)
    return fit(t, classify(t, x[:, 0], 3, 2), optimizer)
