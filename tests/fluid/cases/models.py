"""A few training steps of small classic models."""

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


def case_linear_regression_with_feeder(t):
    x, y = t.layers.data("x", [3]), t.layers.data("y", [1])
    loss = t.layers.mean(t.layers.square_error_cost(t.layers.fc(x, 1), y))
    t.feed = t.fluid.DataFeeder([x, y], t.place).feed([(t.rand(3), t.rand(1)) for _ in range(5)])
    return fit_loss(t, loss, t.fluid.optimizer.SGDOptimizer(0.2))


def case_word2vec(t):
    L = t.layers
    context = [t.input("word%d" % i, t.ints(9, 5, 1)) for i in range(4)]
    vectors = [L.embedding(w, [9, 3], is_sparse=True, param_attr="vectors") for w in context]
    return fit_loss(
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
    return fit_loss(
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
    return fit_loss(t, loss, t.fluid.optimizer.Momentum(0.2, 0.9))


def case_bigru_crf_tagger(t):
    F, L, lengths = t.fluid, t.layers, [[4, 1, 3]]
    words = L.embedding(t.input("words", t.ints(10, 8, 1), lengths), [10, 4])
    states = [L.dynamic_gru(L.fc(words, 9), 3, is_reverse=flip) for flip in (False, True)]
    emission = L.fc(L.concat(states, 1), 4)
    tags = t.input("tags", t.ints(4, 8, 1), lengths)
    loss = L.mean(L.linear_chain_crf(emission, tags, F.ParamAttr(name="crf", learning_rate=0.5)))
    path = L.crf_decoding(emission, F.ParamAttr(name="crf"))
    test = F.default_main_program().clone(for_test=True)
    results = fit_loss(t, loss, F.optimizer.SGD(0.2))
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
    return fit_loss(t, loss, t.fluid.optimizer.Momentum(0.1, 0.9))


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
    return fit_loss(t, classify(t, x[:, 0], 3, 2), optimizer)
