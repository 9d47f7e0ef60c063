"""Static training: against plain NumPy where Fluid's results are wrong, and with bad input."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, fluid
from lodflow.fluid import clip, layers, optimizer

ROWS, WIDTH = 9, 3


def stored(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor())


def started():
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    return exe


def table_loss(**options):
    """A loss whose gradient is the feed `slopes`, added at the feed `ids`."""
    ids, slopes = fluid.data("ids", [-1], "int64"), fluid.data("slopes", [-1, WIDTH])
    vectors = fluid.embedding(ids, [ROWS, WIDTH], param_attr="table", **options)
    return layers.reduce_sum(vectors * slopes)


def adam(lazy):
    def step(p, g, used, s, t):
        rows = used if lazy else slice(None)
        s[0][rows] = 0.8 * s[0][rows] + 0.2 * g[rows]
        s[1][rows] = 0.9 * s[1][rows] + 0.1 * g[rows] ** 2
        rate = 0.1 * np.sqrt(1 - 0.9**t) / (1 - 0.8**t)
        p[rows] -= rate * s[0][rows] / (np.sqrt(s[1][rows]) + 1e-3)

    return step


def momentum(p, g, used, s, t):
    s[0] = 0.7 * s[0] + g
    p -= 0.1 * s[0]


def adagrad(p, g, used, s, t):
    s[0] += g * g
    p -= 0.1 * g / (np.sqrt(s[0]) + 1e-3)


def adadelta(p, g, used, s, t):
    s[0] = 0.8 * s[0] + 0.2 * g * g
    move = np.sqrt((s[1] + 1e-2) / (s[0] + 1e-2)) * g
    s[1] = 0.8 * s[1] + 0.2 * move * move
    p -= move


def ftrl(p, g, used, s, t):
    s[1] += g - (np.sqrt(s[0] + g * g) - np.sqrt(s[0])) / 0.1 * p
    s[0] += g * g
    shrunk = np.sign(s[1]) * np.maximum(abs(s[1]) - 0.2, 0)
    p[:] = -shrunk / (np.sqrt(s[0]) / 0.1 + 2 * 0.7)


METHODS = {
    "adam": (lambda **kw: optimizer.Adam(0.1, 0.8, 0.9, 1e-3, **kw), adam(False)),
    "lazy": (lambda **kw: optimizer.Adam(0.1, 0.8, 0.9, 1e-3, lazy_mode=True, **kw), adam(True)),
    "momentum": (lambda **kw: optimizer.Momentum(0.1, 0.7, **kw), momentum),
    "adagrad": (lambda **kw: optimizer.Adagrad(0.1, 1e-3, **kw), adagrad),
    "adadelta": (lambda **kw: optimizer.Adadelta(0.1, 1e-2, 0.8, **kw), adadelta),
    "ftrl": (lambda **kw: optimizer.Ftrl(0.1, 0.2, 0.7, **kw), ftrl),
}


def follows_the_reference(reference, read, take_step):
    """Ids are unsorted, repeat, include the padding id 0, and are sometimes none at all."""
    rng, expected = np.random.default_rng(0), read().astype("float64")
    moments = [np.zeros_like(expected), np.zeros_like(expected)]
    for step, count in enumerate([5, 1, 0, 12, 3], 1):
        ids, slopes = rng.integers(0, ROWS, count), rng.normal(size=(count, WIDTH))
        take_step(ids, slopes.astype("float32"))
        gradient = np.zeros_like(expected)
        np.add.at(gradient, ids[ids > 0], slopes[ids > 0])
        reference(expected, gradient, np.unique(ids[ids > 0]), moments, step)
        np.testing.assert_allclose(read(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_sparse_updates_in_a_program(method):
    make, reference = METHODS[method]
    make().minimize(table_loss(is_sparse=True, padding_idx=0))
    exe = started()

    def take_step(ids, slopes):
        exe.run(feed={"ids": ids, "slopes": slopes})

    follows_the_reference(reference, lambda: stored("table"), take_step)


@pytest.mark.parametrize("method", METHODS)
def test_sparse_updates_in_dygraph(method):
    make, reference = METHODS[method]
    with fluid.dygraph.guard():
        table = fluid.dygraph.Embedding([ROWS, WIDTH], is_sparse=True, padding_idx=0)
        trainer, variable = make(parameter_list=table.parameters()), fluid.dygraph.to_variable

        def take_step(ids, slopes):
            loss = layers.reduce_sum(table(variable(ids)) * variable(slopes))
            loss.backward()
            trainer.minimize(loss)

        follows_the_reference(reference, table.weight.numpy, take_step)


@pytest.mark.parametrize("method", ["adam", "lazy", "adagrad"])
@lf.use_backend("numpy")
def test_a_clipped_table_is_updated_in_place(method):
    limit = clip.GradientClipByGlobalNorm(0.1)
    METHODS[method][0](grad_clip=limit).minimize(table_loss(is_sparse=True))
    exe, feed = started(), {"ids": np.array([1, 1]), "slopes": np.ones((2, WIDTH), "float32")}
    held = [x for x in fluid.default_main_program().list_vars() if x.shape == (ROWS, WIDTH)]
    holders = [fluid.global_scope().find_var(x.name).get_tensor() for x in held if x.persistable]
    exe.run(feed=feed)
    before = [holder._data for holder in holders]
    exe.run(feed=feed)
    assert len(before) > 1
    assert all(np.shares_memory(x._data, old) for x, old in zip(holders, before, strict=True))


def test_a_failed_step_changes_no_state():
    optimizer.Adam(layers.noam_decay(4, 2)).minimize(table_loss(is_sparse=True))
    exe, slopes = started(), np.ones((1, WIDTH), "float32")
    exe.run(feed={"ids": np.array([1]), "slopes": slopes})
    names = [x.name for x in fluid.default_main_program().list_vars() if x.persistable]
    before = list(map(stored, names))
    with pytest.raises(errors.IndexRangeError):
        exe.run(feed={"ids": np.array([ROWS]), "slopes": slopes})
    np.testing.assert_equal(list(map(stored, names)), before)


def linear_loss(count=1):
    """Parameters p0, p1... that start at 0, and whose gradients are the feed `slopes`."""
    slopes = fluid.data("slopes", [2])
    made = [layers.create_parameter([2], "float32", f"p{n}", is_bias=True) for n in range(count)]
    return layers.reduce_sum(layers.sums(made) * slopes)


def step(exe, *slopes, fetch=()):
    return exe.run(feed={"slopes": np.array(slopes, "float32")}, fetch_list=list(fetch))


def test_each_parameter_gets_its_own_clip():
    loss = linear_loss(5)
    clip.set_gradient_clip(clip.GradientClipByValue(1.0), ["p0"])
    clip.set_gradient_clip(clip.GradientClipByNorm(1.0), ["p1"])
    clip.set_gradient_clip(clip.GradientClipByGlobalNorm(2**0.5 / 2), ["p2", "p3"])
    optimizer.SGD(-1).minimize(loss)
    step(started(), 3, 4)
    expected = [[1, 1], [0.6, 0.8], [0.3, 0.4], [0.3, 0.4], [3, 4]]
    np.testing.assert_allclose([stored(f"p{n}") for n in range(5)], expected, rtol=1e-6)


def test_a_parameters_error_clip():
    loss = linear_loss()
    fluid.default_main_program().global_block().var("p0")._set_error_clip(clip.ErrorClipByValue(2))
    optimizer.SGD(-1).minimize(loss)
    step(started(), 1, -4)
    assert stored("p0").tolist() == [1, -2]


@pytest.mark.parametrize(
    "make", [lambda: optimizer.ModelAverage(0.5), lambda: optimizer.ExponentialMovingAverage(0.5)]
)
def test_applying_an_average_loses_nothing(make):
    optimizer.SGD(-1).minimize(linear_loss())
    average = make()
    getattr(average, "update", lambda: None)()
    exe = started()
    with pytest.raises(errors.ArgumentError, match="nothing to restore"):
        average.restore(exe)
    fluid.global_scope().find_var("p0").get_tensor().set(np.ones(2, "float32"))
    with average.apply(exe):
        assert stored("p0").tolist() == [1, 1]
    step(exe, 3, 3), step(exe, 3, 3)
    mean = 5.5 if isinstance(average, optimizer.ModelAverage) else (0.25 * 4 + 0.5 * 7) / 0.75
    for _ in range(2):
        with pytest.raises(KeyError), average.apply(exe):
            np.testing.assert_allclose(stored("p0"), mean)
            raise KeyError
        assert stored("p0").tolist() == [7, 7]


def test_model_average_carries_a_long_sum_over():
    optimizer.SGD(-1).minimize(linear_loss())
    average, exe = optimizer.ModelAverage(0.5), started()
    fluid.global_scope().find_var("p0_num_updates_0").get_tensor().set(np.array([16382]))
    for _ in range(3):
        step(exe, 1, 2)
    assert [stored("p0_sum_1_0").tolist(), stored("p0_sum_2_0").tolist()] == [[3, 6], [3, 6]]
    with average.apply(exe):
        assert stored("p0").tolist() == [2, 4]


def test_loss_scaling_skips_steps_that_overflow_and_then_shrinks():
    scaled = fluid.contrib.mixed_precision.decorate(optimizer.SGD(-1), None, 16, 100, 1, 2, 0.5)
    scaled.minimize(linear_loss())
    exe, scale = started(), [scaled.get_loss_scaling()]
    scales = [step(exe, x, 1, fetch=scale)[0].item() for x in (1, 1e38, np.nan, 2)]
    assert scales == [16, 16, 8, 8]
    assert stored("p0").tolist() == [3, 2]


def test_dpsgd_adds_noise_to_each_element():
    weight = layers.create_parameter([4000], "float32", "p", is_bias=True)
    optimizer.Dpsgd(1.0, 1.0, 2.0, 3.0).minimize(layers.reduce_sum(weight * 0.0))
    started().run()
    assert stored("p").std() == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_stairs_drop_at_the_exact_step(backend):
    """41 * (1 / 41) is below 1 in float32."""
    pytest.importorskip(backend)
    stairs = layers.exponential_decay(1.0, 41, 0.5, staircase=True)
    cycles = layers.polynomial_decay(1.0, 41, 0.0, 0.5, cycle=True)
    with lf.use_backend(backend):
        exe = started()
        fluid.global_scope().find_var("@LR_DECAY_COUNTER@").get_tensor().set(np.array([39]))
        rates = [np.concatenate(exe.run(fetch_list=[stairs, cycles])) for _ in range(3)]
    expected = [[1, 41**-0.5], [0.5, 0], [0.5, (40 / 82) ** 0.5]]
    np.testing.assert_allclose(rates, expected, rtol=1e-5)


def test_two_schedules_of_one_kind_keep_apart():
    rates = [layers.piecewise_decay([1], [x, 2 * x]) for x in (1, 5)]
    exe = started()
    assert [np.concatenate(exe.run(fetch_list=rates)).tolist() for _ in "ab"] == [[1, 5], [2, 10]]


def test_one_optimizer_serves_two_programs():
    trainer, programs = optimizer.Momentum(-1, 0.5), [fluid.Program(), fluid.Program()]
    for program in programs:
        with fluid.program_guard(program):
            trainer.minimize(linear_loss())
    exe = started()
    for program in programs:
        exe.run(program, {"slopes": np.ones(2, "float32")})
    assert stored("p0").tolist() == [2.5, 2.5]


def unequal_norms():
    loss = linear_loss(2)
    for norm, name in enumerate(["p0", "p1"], 1):
        clip.set_gradient_clip(clip.GradientClipByGlobalNorm(norm), [name])
    optimizer.SGD(1).minimize(loss)


def wide_rate():
    optimizer.SGD(layers.fill_constant([2], "float32", 1)).minimize(linear_loss())
    step(started(), 1, 1)


BAD = {
    "the learning rate is '0.1'": lambda: optimizer.SGD("0.1"),
    "the learning rate is nan": lambda: optimizer.Adam(float("nan")),
    "beta2 is 1": lambda: optimizer.Adam(beta2=1),
    "missing 1 required": lambda: optimizer.Momentum(0.1),
    "regularization is 0.01": lambda: optimizer.SGD(1, regularization=0.01),
    "grad_clip is 5": lambda: optimizer.SGD(1, grad_clip=5),
    "loss is a ndarray": lambda: optimizer.SGD(1).minimize(np.ones(1)),
    "pairs": lambda: optimizer.SGD(1).apply_gradients([linear_loss()]),
    "only in dygraph": lambda: optimizer.SGD(1).state_dict(),
    "NoamDecay works only": lambda: optimizer.SGD(fluid.dygraph.NoamDecay(4, 4)),
    "above max": lambda: clip.GradientClipByValue(-1, 1),
    "clip_norm is 0": lambda: clip.GradientClipByNorm(0),
    "the norms 1 and 2": unequal_norms,
    "one number is needed": wide_rate,
    "2 values come with 2 boundaries": lambda: layers.piecewise_decay([1, 2], [1, 2]),
    "decay_steps is 0": lambda: layers.exponential_decay(1, 0, 0.5),
    "max_average_window is 5": lambda: optimizer.ModelAverage(0.1, 10, 5),
    "not an optimizer": lambda: optimizer.LookaheadOptimizer(optimizer.SGD),
    "does not provide": lambda: optimizer.PipelineOptimizer(optimizer.SGD(1)),
    "batch_size is 0": lambda: fluid.contrib.memory_usage(fluid.Program(), 0),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause_and_the_line(message):
    with pytest.raises(errors.LodflowError, match=message) as caught:
        BAD[message]()
    assert caught.value.site.filename == __file__
    assert caught.value.fix
