"""Clipping of dense and sparse gradients."""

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


def state(t):
    """Every persistable variable, so that the accumulators' names and values are compared too."""
    names = [v.name for v in t.fluid.default_main_program().list_vars() if v.persistable]
    return {name: stored(t, name) for name in names if name not in ("feed", "fetch")}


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


def run(t, loss, count=4, report=state):
    t.start()
    losses = steps(t, loss, count)
    return dict(report(t), losses=losses)


def fit(t, optimizer, count=4, **options):
    loss = regression(t, **options)
    optimizer.minimize(loss)
    return run(t, loss, count)


def case_clip_by_value(t):
    return fit_loss(
        t,
        regression(t),
        t.fluid.optimizer.SGD(0.3, grad_clip=t.fluid.clip.GradientClipByValue(0.05)),
    )


def case_clip_by_norm(t):
    return fit_loss(
        t, regression(t), t.fluid.optimizer.SGD(0.3, grad_clip=t.fluid.clip.GradientClipByNorm(0.1))
    )


def case_global_norm_clip_precedes_regularizer(t):
    F, loss = t.fluid, regression(t)
    F.clip.set_gradient_clip(F.clip.GradientClipByGlobalNorm(0.1))
    return fit_loss(t, loss, F.optimizer.SGD(0.3, regularization=F.regularizer.L2Decay(0.3)))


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
