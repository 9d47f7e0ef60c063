"""Dense layers, losses, metrics, initializers and automatic parameter names."""

import numpy as np


def real(t, name, *shape, **bounds):
    return t.input(name, t.rand(*shape, **bounds), grad=True)


def stored(t, name):
    return np.array(t.fluid.global_scope().find_var(name).get_tensor())


def parameters(t):
    return t.fluid.default_main_program().global_block().all_parameters()


def case_fc(t):
    return t.backward(t.layers.fc(real(t, "x", 3, 2, 2), 5, act="tanh"))


def case_fc_several_inputs(t):
    return t.backward(t.layers.fc([real(t, "x", 3, 4), real(t, "y", 3, 2)], 3, act="softmax"))


def case_fc_flatten_dims_without_bias(t):
    return t.backward(t.layers.fc(real(t, "x", 2, 3, 4), 2, num_flatten_dims=2, bias_attr=False))


def case_fc_shared_weights(t):
    hidden = real(t, "x", 3, 4)
    for _ in range(2):
        hidden = t.layers.fc(hidden, 4, param_attr=t.fluid.ParamAttr(name="shared"), act="sigmoid")
    return t.backward(hidden)


def case_layers_embedding_padding(t):
    ids = t.input("ids", np.array([[1], [0], [4], [1], [0]], "int64"), [[2, 3]])
    return t.backward(t.layers.embedding(ids, [6, 3], padding_idx=0))


def case_fluid_embedding_keeps_last_axis(t):
    grid, column = t.input("grid", t.ints(5, 2, 4)), t.input("column", t.ints(5, 3, 1))
    out = t.fluid.embedding(grid, [5, 3], padding_idx=-1, param_attr="table")
    return t.backward(out, kept=t.fluid.embedding(column, [5, 3], param_attr="table"))


def case_conv2d(t):
    return t.backward(t.layers.conv2d(real(t, "x", 2, 2, 5, 6), 3, 3, padding=1, act="relu"))


def case_conv2d_groups_stride_dilation(t):
    x = real(t, "x", 1, 4, 7, 8)
    return t.backward(
        t.layers.conv2d(x, 6, [2, 3], stride=[2, 1], padding=[0, 2], dilation=2, groups=2)
    )


def case_pool2d_max_ceil_mode(t):
    x = real(t, "x", 2, 2, 5, 7)
    return t.backward(
        t.layers.pool2d(x, 2, "max", 2, ceil_mode=True), overlapping=t.layers.pool2d(x, 2)
    )


def case_pool2d_average(t):
    L, x = t.layers, real(t, "x", 1, 2, 5, 5)
    return t.backward(
        L.pool2d(x, 3, "avg", 2, 1),
        counts_padding=L.pool2d(x, 3, "avg", 2, 1, exclusive=False),
        whole=L.pool2d(x, pool_type="avg", global_pooling=True),
    )


def case_batch_norm_training(t):
    x = real(t, "x", 3, 2, 2, 3, low=0.0, high=3.0)
    results = t.backward(t.layers.batch_norm(x))
    return dict(results, mean=stored(t, "batch_norm_0.w_1"), variance=stored(t, "batch_norm_0.w_2"))


def case_batch_norm_test_uses_moving_statistics(t):
    x = t.input("x", t.rand(5, 3, low=0.0, high=4.0))
    names = dict(
        param_attr="gain",
        bias_attr="shift",
        moving_mean_name="mean",
        moving_variance_name="variance",
    )
    trained = t.layers.batch_norm(x, momentum=0.5, **names)
    test = t.fluid.Program()
    with t.fluid.program_guard(test, t.fluid.Program()):
        tested = t.layers.batch_norm(t.fluid.data("x", [-1, 3]), is_test=True, **names)
    t.forward(out=trained)
    return dict(t.fetch(test, out=tested), mean=stored(t, "mean"), variance=stored(t, "variance"))


def case_layer_norm(t):
    x = real(t, "x", 2, 3, 4)
    return t.backward(
        t.layers.layer_norm(x) + t.layers.layer_norm(x, begin_norm_axis=2, epsilon=1e-3)
    )


def case_dropout_without_randomness(t):
    L, x = t.layers, real(t, "x", 3, 4)
    return t.backward(
        L.dropout(x, 0.0),
        scaled=L.dropout(x, 0.3, is_test=True),
        unchanged=L.dropout(x, 0.3, is_test=True, dropout_implementation="upscale_in_train"),
    )


def case_softmax_and_log_softmax(t):
    L, x = t.layers, real(t, "x", 2, 3, 4, low=-3.0, high=3.0)
    return t.backward(L.softmax(x, axis=1) + L.log_softmax(x), large=L.softmax(x * 4.0 + 100.0))


def case_cross_entropy(t):
    L, probs = t.layers, t.layers.softmax(real(t, "x", 4, 5))
    label = t.input("label", np.array([[1], [4], [2], [0]], "int64"))
    soft = L.softmax(t.input("soft", t.rand(4, 5)))
    return t.backward(
        L.cross_entropy(probs, label, ignore_index=2),
        blended=L.cross_entropy(probs, soft, soft_label=True),
    )


def case_softmax_with_cross_entropy_ignore_index(t):
    label = t.input("label", np.array([[3], [0], [1], [0]], "int64"))
    x = real(t, "x", 4, 5)
    ignoring, probs = t.layers.softmax_with_cross_entropy(
        x, label, ignore_index=0, return_softmax=True
    )
    return t.backward(t.layers.softmax_with_cross_entropy(x, label), ignoring=ignoring, probs=probs)


def case_label_smoothing_loss(t):
    L = t.layers
    target = L.label_smooth(L.one_hot(t.input("label", t.ints(5, 4, 1)), 5), epsilon=0.2)
    target.stop_gradient = True
    return t.backward(
        L.softmax_with_cross_entropy(real(t, "x", 4, 5), target, soft_label=True), target=target
    )


def case_sigmoid_cross_entropy(t):
    x, label = real(t, "x", 3, 4, low=-4.0, high=4.0), t.input("label", t.rand(3, 4, low=0.0))
    return t.backward(t.layers.sigmoid_cross_entropy_with_logits(x, label))


def case_square_error_cost(t):
    x, y = real(t, "x", 4, 2), real(t, "y", 4, 2)
    return t.backward(t.layers.square_error_cost(x, y), mean=t.layers.mse_loss(x, y))


def case_cos_sim_and_l2_normalize(t):
    x, y = real(t, "x", 4, 3), real(t, "y", 4, 3)
    return t.backward(
        t.layers.cos_sim(x, y) + t.layers.l2_normalize(x, axis=1), cosine=t.layers.cos_sim(x, y)
    )


def case_accuracy(t):
    scores, label = t.input("scores", t.rand(20, 4)), t.input("label", t.ints(4, 20, 1))
    correct, total = t.layers.create_tensor("int32"), t.layers.create_tensor("int32")
    top2 = t.layers.accuracy(scores, label, k=2, correct=correct, total=total)
    return t.forward(top1=t.layers.accuracy(scores, label), top2=top2, correct=correct, total=total)


def case_auc_accumulates(t):
    probs = t.layers.softmax(t.input("x", t.rand(12, 2, low=-2.0, high=2.0)))
    overall, batch, _ = t.layers.auc(probs, t.input("label", t.ints(2, 12, 1)))
    first = t.forward(first=overall)
    t.feed.update(x=t.rand(10, 2, low=-2.0, high=2.0), label=t.ints(2, 10, 1))
    return dict(t.fetch(overall=overall, batch=batch), **first)


def case_add_position_encoding(t):
    return t.backward(t.layers.add_position_encoding(real(t, "x", 2, 4, 6), alpha=0.5, beta=2.0))


def case_simple_img_conv_pool(t):
    return t.backward(
        t.fluid.nets.simple_img_conv_pool(real(t, "x", 2, 1, 6, 6), 2, 3, 2, 2, act="tanh")
    )


def case_img_conv_group(t):
    x = real(t, "x", 2, 1, 4, 4)
    out = t.fluid.nets.img_conv_group(
        x, [2, 3], 2, conv_act="tanh", conv_with_batchnorm=True, pool_stride=2
    )
    return dict(t.forward(out=out), names=sorted(p.name for p in parameters(t)))


def case_scaled_dot_product_attention(t):
    q, k, v = real(t, "q", 2, 3, 4), real(t, "k", 2, 5, 4), real(t, "v", 2, 5, 4)
    return t.backward(t.fluid.nets.scaled_dot_product_attention(q, k, v, num_heads=2))


def case_create_parameter(t):
    w = t.layers.create_parameter([4, 2], "float32", name="proj")
    b = t.layers.create_parameter([2], "float32", is_bias=True)
    return t.backward(t.layers.matmul(real(t, "x", 3, 4), w) + b)


def case_deterministic_initializers(t):
    F, L, x = t.fluid, t.layers, t.input("x", t.rand(2, 3))
    weights = F.ParamAttr(
        name="given", initializer=F.initializer.NumpyArrayInitializer(t.rand(3, 4))
    )
    L.layer_norm(L.batch_norm(L.fc(x, 4, param_attr=weights)))
    L.create_parameter(
        [2, 2], "float32", name="constant", default_initializer=F.initializer.Constant(0.75)
    )
    L.create_global_var([2], 3, "int64", persistable=True, name="counter")
    t.exe.run(F.default_startup_program())
    return dict({p.name: stored(t, p.name) for p in parameters(t)}, counter=stored(t, "counter"))


def case_automatic_parameter_names(t):
    L = t.layers
    words = L.embedding(t.input("ids", t.ints(7, 2, 1)), [7, 4])
    image = L.batch_norm(L.conv2d(t.input("image", t.rand(2, 1, 3, 3)), 2, 2))
    hidden = L.fc(L.layer_norm(L.fc([words, image], 5)), 3, name="head")
    with t.fluid.name_scope("output"):
        L.fc(hidden, 2, bias_attr=False)
    with t.fluid.unique_name.guard("extra_"):
        L.fc(hidden, 1)
    return {p.name: list(p.shape) for p in parameters(t)}
