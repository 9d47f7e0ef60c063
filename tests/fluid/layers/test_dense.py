"""Dense layers where Fluid cannot be the reference: its bugs, random results and bad input."""

import itertools
import math
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, fluid
from lodflow.fluid import initializer
from lodflow.fluid import layers as L
from lodflow.fluid.layers.loss._sampled import alias_tables

ROOT = Path(__file__).parents[1]
harness = SimpleNamespace(**runpy.run_path(str(ROOT / "harness.py")))
TABLE = SimpleNamespace(**runpy.run_path(str(ROOT / "cases" / "layer_table.py")))


@pytest.fixture(autouse=True)
def _traced_from_one_seed(monkeypatch):
    monkeypatch.setenv("LODFLOW_FLUID_INTERPRET", "never")
    lf.seed(0)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def built(build, *arrays, gradients=False):
    """A function that runs `build` on inputs like `arrays`, with any number of rows."""
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup):
        inputs = [
            fluid.data(f"x{at}", [-1, *x.shape[1:]], x.dtype.name) for at, x in enumerate(arrays)
        ]
        for x in inputs:
            x.stop_gradient = False
        out = build(*inputs)
        fetches = list(out) if isinstance(out, list | tuple) else [out]
        if gradients:
            total = L.reduce_sum(L.sin(out))
            fetches = [total, *fluid.gradients(total, inputs[0])]
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(startup, scope=scope)

    def call(*values):
        feed = {x.name: value for x, value in zip(inputs, values, strict=True)}
        found = executor.run(main, feed, fetches, scope=scope)
        return found if len(fetches) > 1 else found[0]

    return call


def run(build, *arrays):
    arrays = [np.asarray(x) for x in arrays]
    return built(build, *arrays)(*arrays)


def constant(value, dtype="int32"):
    return L.assign(np.array(value, dtype))


class EagerInputs(TABLE.Inputs):
    def given(self, value, dtype=None, lod=None, grad=False, fixed=False):
        return fluid.dygraph.to_variable(np.array(value, dtype))


def has_no_state(name):
    """Whether the case's results follow from its inputs alone, none of which has a LoD."""
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup):
        TABLE.WITH_GRADIENTS[name](L, TABLE.Inputs(harness.Trial(fluid, name, None)))
    return not startup.global_block().ops and not any(x.lod_level for x in main.list_vars())


def test_dygraph_gives_what_static_programs_give():
    recorded, names = (
        harness.recorded("layer_table"),
        list(filter(has_no_state, TABLE.WITH_GRADIENTS)),
    )
    assert len(names) > 60
    for name in names:
        with fluid.dygraph.guard():
            inputs = EagerInputs(harness.Trial(fluid, f"layer_table/{name}", None))
            found = TABLE.WITH_GRADIENTS[name](L, inputs)
            listed = found if isinstance(found, list | tuple) else [found]
            got = {f"{name} {at}": each.numpy() for at, each in enumerate(listed)}
        harness.compare(got, {key: recorded[name][f"out{at}"] for at, key in enumerate(got)})


LABELS = np.array([[2], [0], [1], [0]])
DIFFERENTIABLE = {
    "ignored labels": (
        (4, 3),
        lambda x: L.softmax_with_cross_entropy(x, constant(LABELS, "int64"), ignore_index=0),
    ),
    "sum that keeps all axes": ((2, 3), lambda x: L.reduce_sum(x, keep_dim=True)),
    "min that keeps all axes": ((2, 3), lambda x: L.reduce_min(x, keep_dim=True)),
    "mean of every listed axis": ((2, 3, 2), lambda x: L.reduce_mean(x, [0, 1, 2])),
    "product of rows": ((5, 2), lambda x: L.reduce_prod(x, 0)),
    "repeated indices": ((3, 2), lambda x: L.gather(x, constant([1, 1, 2, 1]))),
    "scatter": ((3, 2), lambda x: L.scatter(x * 2, constant([1, 1, 0]), x)),
    "scatter that adds": ((3, 2), lambda x: L.scatter(x * 2, constant([1, 1, 0]), x, None, False)),
    "shuffled channels": ((2, 6, 1, 2), lambda x: L.shuffle_channel(x, 2) * L.cumsum(x, 1)),
    "group norm": ((2, 2, 2, 4), lambda x: L.group_norm(x, 2, data_layout="NHWC")),
    "soft_relu": ((3, 4), lambda x: L.soft_relu(x, 0.5)),
    "hard_swish": ((3, 4), lambda x: L.hard_swish(x, 1.0, 3.0, 0.5)),
    "mish": ((3, 4), lambda x: L.mish(x * 3, 2.0)),
    "swish": ((3, 4), lambda x: L.swish(x * 3)),
    "atan": ((3, 4), lambda x: L.atan(x * 4)),
    "negative stride": ((6, 2), lambda x: L.strided_slice(x, [0], [4], [0], [-2])),
    "nce": ((4, 3), lambda x: L.nce(x, constant(LABELS, "int64"), 7, seed=3)),
    "sampled softmax": (
        (4, 9),
        lambda x: L.sampled_softmax_with_cross_entropy(x, constant(LABELS, "int64"), 4, seed=3),
    ),
    "dropout": ((4, 5), lambda x: L.dropout(x, 0.4, seed=3)),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(name):
    shape, build = DIFFERENTIABLE[name]
    x = floats(*shape)
    call = built(build, x, gradients=True)
    steps = 1e-6 * np.eye(x.size).reshape(-1, *shape)
    expected = [(call(x + step)[0][0] - call(x - step)[0][0]) / 2e-6 for step in steps]
    np.testing.assert_allclose(call(x)[1].reshape(-1), expected, atol=1e-6)


X = floats(5, 4)
WIDE = np.array([-np.inf, -1e30, -1.0, -1e-30, 0.0, 0.3, 1.0, 1.0001, 7e9, np.inf])
HALVES = np.array([-2.5, -0.5, 0.49999999999999994, 0.5, 1.5, 2.5, 2.0**52 + 1, np.inf])
LIKE_NUMPY = {
    "atan": (L.atan, WIDE, np.arctan(WIDE)),
    "asin": (L.asin, np.linspace(-1, 1, 9), np.arcsin(np.linspace(-1, 1, 9))),
    "round": (L.round, HALVES, np.round(HALVES)),
    "swish": (lambda x: L.swish(x), X, X / (1 + np.exp(-X))),
    "one bound": (lambda x: L.clamp(x, max=0.2), X, np.minimum(X, 0.2)),
    "infinity": (lambda x: x + L.fill_constant([1], "float64", -math.inf), X, X - np.inf),
    "mean": (lambda x: L.reduce_mean(x, [0, 1]), X, [X.mean()]),
    "product with a zero": (lambda x: L.reduce_prod(x, 0), X * (X < 0.8), (X * (X < 0.8)).prod(0)),
    "integer product": (
        L.reduce_prod,
        np.array([2**31 + 1, -(2**30) - 1]),
        [-(2**61) - 3 * 2**30 - 1],
    ),
    "test dropout of a vector": (lambda x: L.dropout(x, 0.25, True), X[0], X[0] * 0.75),
    "rank": (L.rank, X, [2]),
    "argmax of a vector": (L.argmax, X[0], [X[0].argmax()]),
    "nothing is true": (L.where, np.zeros((2, 3), bool), np.zeros((0, 2))),
    "flat ids": (lambda x: L.one_hot(x, 3), np.array([2, 0]), np.eye(3)[[2, 0]]),
    "columns of nonzero": (lambda x: L.concat(L.nonzero(x, True), 1), np.eye(2), [[0, 0], [1, 1]]),
    "float range": (lambda x: L.range(0, 0.3, 0.1, "float32") * 0, X, [0, 0, 0]),
    "far soft labels": (
        lambda x: L.softmax_with_cross_entropy(x, constant([[0, 1]], "float64"), True),
        np.array([[-np.inf, 3.0]]),
        [[0]],
    ),
}


@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_results(name):
    build, x, expected = LIKE_NUMPY[name]
    found = run(build, x)
    assert found.shape == np.shape(expected)
    if found.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-15)
    else:
        assert found.tolist() == np.asarray(expected).tolist()


def test_elementwise_lines_up_any_run_of_axes():
    rng = np.random.default_rng(0)
    for trial in range(30):
        shape = rng.integers(1, 4, rng.integers(1, 5))
        start = int(rng.integers(len(shape)))
        part = [
            size if rng.random() < 0.7 else 1
            for size in shape[start : rng.integers(start, len(shape)) + 1]
        ]
        x, y = floats(*shape, seed=trial), floats(*part, seed=trial + 1)
        spread = y.reshape(part + [1] * (len(shape) - start - len(part)))
        both = run(
            lambda a, b, at=start: [L.elementwise_sub(a, b, at), L.elementwise_sub(b, a, at)], x, y
        )
        np.testing.assert_array_equal(both, [x - spread, spread - x])


def test_slices_follow_python():
    x, bounds = np.arange(5), np.array([0], "int32")
    call = built(
        lambda x, *each: L.strided_slice(x, [0], *([one] for one in each)),
        x,
        bounds,
        bounds,
        bounds,
    )
    for start, end, step in itertools.product((-7, -2, 0, 3, 5), (-7, -1, 0, 4, 9), (-3, -1, 1, 2)):
        found = call(x, *(np.array([each], "int32") for each in (start, end, step)))
        assert found.tolist() == x[start:end:step].tolist()


def test_a_fed_shape_may_hold_zero_and_minus_one():
    x = floats(2, 3, 4)
    call = built(lambda x, sizes: L.reshape(x, L.reshape(sizes, [2])), x, np.zeros(2, "int32"))
    for asked, expected in (([0, -1], (2, 12)), ([-1, 0], (8, 3)), ([4, 6], (4, 6))):
        assert call(x, np.array(asked, "int32")).shape == expected
    with pytest.raises(errors.LodflowError, match=r"^reshape: "):
        call(x, np.array([5, -1], "int32"))


def test_an_empty_batch_passes_through_a_network():
    def build(ids):
        hidden = L.layer_norm(L.dropout(L.fc(L.embedding(ids, [5, 4]), 3, act="gelu"), 0.1))
        chances = L.softmax(L.reshape(L.concat([hidden, hidden], 1), [-1, 6]))
        return chances, L.mean(L.cross_entropy(chances, ids)), L.accuracy(chances, ids, 2)

    chances, loss, accuracy = run(build, np.zeros((0, 1), "int64"))
    assert (chances.shape, loss.tolist(), accuracy.tolist()) == ((0, 6), [0], [0])


def test_batch_norm_ignores_a_momentum_in_a_variable_as_fluid_does():
    def build(x):
        out = L.batch_norm(x, momentum=constant([0.25], "float32"), moving_mean_name="mean")
        return out, out.block.var("mean")

    with pytest.warns(UserWarning, match="ignores a momentum"):
        np.testing.assert_allclose(run(build, X)[1], 0.1 * X.mean(0), 1e-6)


def test_spectral_norm_finds_the_greatest_singular_value():
    found = run(lambda: L.spectral_norm(constant(X, "float64"), power_iters=60))
    np.testing.assert_allclose(found, X / np.linalg.norm(X, 2), rtol=1e-6)


def test_auc_slides_over_the_last_batches():
    def area(chances, labels):
        above = chances[labels == 1][:, None] - chances[labels == 0]
        return np.mean((above > 0) + 0.5 * (above == 0))

    rng = np.random.default_rng(0)
    chances, labels = rng.integers(0, 9, (5, 20)) / 8, rng.integers(0, 2, (5, 20))
    call = built(
        lambda x, y: L.auc(x, y, num_thresholds=8, slide_steps=2)[:2],
        chances[0][:, None],
        labels[0][:, None],
    )
    for at in range(5):
        overall, recent = call(chances[at][:, None], labels[at][:, None])
        seen, window = slice(at + 1), slice(max(at - 1, 0), at + 1)
        assert overall[0] == pytest.approx(area(chances[seen], labels[seen]))
        assert recent[0] == pytest.approx(area(chances[window], labels[window]))


def started(start, shape=(300, 200)):
    return run(lambda: L.create_parameter(shape, "float32", default_initializer=start))


@pytest.mark.parametrize(
    ("start", "mean", "deviation", "reach"),
    [
        (initializer.Uniform(1, 3), 2, 1 / math.sqrt(3), 1),
        (initializer.Normal(1, 2), 1, 2, None),
        (initializer.TruncatedNormal(1, 2), 1, 2 * 0.87963, 4),
        (initializer.Xavier(), 0, math.sqrt(2 / 500), math.sqrt(6 / 500)),
        (initializer.MSRA(False), 0, math.sqrt(2 / 300), None),
    ],
    ids=["uniform", "normal", "truncated", "xavier", "msra"],
)
def test_initializers_have_their_moments(start, mean, deviation, reach):
    values = started(start)
    assert values.mean() == pytest.approx(mean, abs=deviation / 50)
    assert values.std() == pytest.approx(deviation, rel=0.01)
    furthest = np.abs(values - mean).max()
    assert (
        furthest > 3.5 * deviation if reach is None else 0.99 * reach < furthest <= reach * 1.00001
    )


def test_uniform_can_set_a_diagonal():
    values = started(initializer.Uniform(0, 0, diag_num=2, diag_step=3, diag_val=5), (3, 3))
    assert values.tolist() == np.diag([5, 5, 0]).tolist()


def test_bilinear_filters_are_tents():
    tent = np.array([1, 3, 3, 1]) / 4
    np.testing.assert_allclose(
        started(initializer.Bilinear(), (2, 1, 4, 4))[1, 0], np.outer(tent, tent)
    )


def test_a_seed_repeats_the_numbers_and_none_does_not():
    def build():
        return [L.gaussian_random([9], seed=seed) for seed in (0, 1, 2)]

    call = built(build)
    first, second = call(), call()
    assert [np.array_equal(a, b) for a, b in zip(first, second, strict=True)] == [False, True, True]
    assert not np.array_equal(first[1], first[2])


def test_the_programs_seed_decides_the_first_weights():
    def weights(seed):
        def build():
            fluid.default_startup_program().random_seed = seed
            return L.create_parameter([9], "float32")

        return run(build).tolist()

    assert weights(5) == weights(5) != weights(6)
    assert weights(0) != weights(0)


@pytest.mark.parametrize(("style", "kept"), [("downgrade_in_infer", 1), ("upscale_in_train", 1.25)])
def test_dropout_keeps_its_share(style, kept):
    found = run(lambda x: L.dropout(x, 0.2, dropout_implementation=style), np.ones((200, 100)))
    assert np.unique(found).tolist() == pytest.approx([0, kept])
    assert np.mean(found == 0) == pytest.approx(0.2, abs=0.01)


def test_integers_are_drawn_by_their_chances():
    chances = [0.5, 0, 0.125, 0.375]
    ids, even, order = run(
        lambda x: (L.sampling_id(x), L.randint(2, 6, [8000]), L.randperm(50)),
        np.tile(chances, (8000, 1)),
    )
    assert np.bincount(ids) / 8000 == pytest.approx(chances, abs=0.02) and 1 not in ids
    assert np.bincount(even) / 8000 == pytest.approx([0, 0, *[0.25] * 4], abs=0.02)
    assert sorted(order) == list(range(50)) != order.tolist()


NOISE = {
    "uniform": np.full(5, 0.2),
    "log_uniform": np.diff(np.log(np.arange(1, 7))) / np.log(5),
    "custom_dist": np.array([0.1, 0.0, 0.5, 0.15, 0.25]),
}


@pytest.mark.parametrize("sampler", NOISE)
def test_nce_contrasts_labels_with_its_noise(sampler):
    def build(x, label):
        options = {"sampler": sampler, "custom_dist": NOISE[sampler], "num_neg_samples": 4}
        cost = L.nce(x, label, 5, param_attr="w", bias_attr=initializer.Constant(0.5), **options)
        nce = next(op for op in cost.block.ops if op.type == "nce")
        return cost, nce.output_var("SampleLabels"), cost.block.var("w")

    x = floats(2000, 3)
    cost, samples, weight = run(build, x, np.full((2000, 1), 3))
    odds = 1 / (1 + np.exp(-np.einsum("rw,rsw->rs", x, weight[samples]) - 0.5))
    expected = 4 * NOISE[sampler][samples]
    terms = np.where(np.arange(5) == 0, odds, expected) / (odds + expected)
    np.testing.assert_allclose(cost[:, 0], -np.log(terms).mean(1), rtol=1e-6)
    # Fluid's log-uniform law spends all its chance before the last class.
    shares = NOISE[sampler] * (np.arange(5) < 4 if sampler == "log_uniform" else 1)
    assert np.bincount(samples[:, 1:].ravel(), minlength=5) / 8000 == pytest.approx(
        shares, abs=0.02
    )


def test_alias_tables_keep_the_distribution():
    chances = np.random.default_rng(0).dirichlet(np.full(30, 0.3))
    _, aliases, stays = alias_tables(chances, 30).values()
    given = np.bincount(aliases[aliases >= 0], 1 - stays[aliases >= 0], 30)
    np.testing.assert_allclose((stays + given) / 30, chances, atol=1e-7)


def test_sampled_softmax_estimates_the_whole():
    def build(logits, labels):
        loss = L.sampled_softmax_with_cross_entropy(logits, labels, 12, num_true=2)
        op = next(op for op in loss.block.ops if op.type == "sample_logits")
        return op.output_var("Samples"), op.output_var("Probabilities")

    logits, labels = floats(1, 40), np.array([[3, 20]])
    call, estimates = built(build, logits, labels), []
    for _ in range(200):
        samples, chances = call(logits, labels)
        assert samples[0, :2].tolist() == [3, 20] and len(set(samples[0, 2:])) == 12
        estimates.append((1 / chances[0, 2:]).sum())
    assert np.mean(estimates) == pytest.approx(40, rel=0.12)


IDS, IMAGES = np.array([[0], [7], [1], [1], [2]]), floats(1, 3, 4, 4)
MISTAKES = {
    "logits": (
        lambda x, y: L.cross_entropy(x, y % 4),
        (-abs(X), IDS),
        "row 0 .* negative.*softmax",
    ),
    "label range": (
        L.softmax_with_cross_entropy,
        (X, IDS),
        "label 7 is outside the 4 classes.*'x1'",
    ),
    "label count": (L.softmax_with_cross_entropy, (X, IDS[:3]), r"\(3, 1\).*need \(5, 1\)"),
    "float labels": (L.cross_entropy, (X, IDS * 1.0), "'x1' must hold integers"),
    "id range": (
        lambda x: L.embedding(x, [5, 2]),
        (IDS,),
        "id 7 .* 5 rows.*row 1 of the input 'x0'",
    ),
    "id grid": (lambda x: L.embedding(x, [9, 2]), (IDS.T,), "last size must be 1.*fluid.embedding"),
    "negative index": (L.gather, (X, -IDS), "index -7 is outside an axis of size 5"),
    "coordinate": (L.gather_nd, (X, np.array([[0, 4]])), "index 4 is outside an axis of size 4"),
    "division by zero": (lambda x: L.elementwise_div(x, x), (IDS,), "row 0 of y holds 0"),
    "broadcast": (lambda x, y: L.elementwise_add(x, y), (X, X[:2]), r"\(5, 4\).*\(2, 4\).*axis"),
    "types": (L.elementwise_add, (X, IDS), "float64.*int64.*layers.cast"),
    "product": (L.matmul, (X, X), r"\(5, 4\), cannot be multiplied.*transpose_y"),
    "array": (lambda x: L.elementwise_add(x, X), (X,), "ndarray, not a Variable.*layers.assign"),
    "none": (lambda: L.relu(None), (), "relu: the input is None"),
    "empty list": (lambda: L.concat([]), (), "empty list"),
    "text for a number": (lambda x: L.scale(x, "2"), (X,), "scale is '2'.*give a number"),
    "variable for a number": (lambda x: L.elu(x, x), (X,), "alpha is the variable 'x0'"),
    "unknown argument": (lambda x: L.fc(x, 2, activation="relu"), (X,), "activation.*call fc"),
    "unknown activation": (lambda x: L.fc(x, 2, act="relux"), (X,), "did you mean 'relu'"),
    "unknown width": (lambda x: L.fc(L.transpose(x, [1, 0]), 2), (X,), "known width"),
    "vector into fc": (lambda x: L.fc(x, 2), (X[0],), "makes a vector a column"),
    "unknown size": (lambda x: L.zeros(x.shape, "float32"), (X,), "unknown size.*layers.shape"),
    "reshape": (lambda x: L.reshape(x, [-1, 3]), (X,), r"\(5, 4\) cannot become \(-1, 3\)"),
    "axis": (lambda x: L.reduce_sum(x, 2), (X,), "no axis 2 among 2"),
    "split": (lambda x: L.split(x, 3), (X,), "cannot be cut into 3"),
    "k": (lambda x: L.topk(x, 9), (X,), "k is 9"),
    "range": (lambda: L.range(0, 5, -1, "int32"), (), "steps of -1 do not lead from 0 to 5"),
    "bounds": (lambda x: L.clip(x, 2, 1), (X,), "min is 2, above max"),
    "rate": (lambda x: L.dropout(x, 1.5), (X,), "rate is 1.5"),
    "condition in third place": (lambda x: L.less_than(x, x, x), (X,), "cond=variable"),
    "not images": (lambda x: L.conv2d(x, 2, 3), (X,), "four axes"),
    "groups": (lambda x: L.conv2d(x, 4, 3, groups=2), (IMAGES,), "3 channels .* 2 equal groups"),
    "pool size": (L.pool2d, (IMAGES,), "pool_size is -1"),
    "scores for auc": (lambda x, y: L.auc(x[:, :2], y)[0], (X, IDS), "outside 0 to 1.*softmax"),
    "transposed array": (
        lambda x: L.fc(x, 5, param_attr=initializer.NumpyArrayInitializer(X)),
        (X,),
        r"array has the shape \(5, 4\).*has \(4, 5\)",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gives_one_short_error(name, monkeypatch):
    monkeypatch.delenv("LODFLOW_FLUID_INTERPRET")
    build, arrays, words = MISTAKES[name]
    with pytest.raises(errors.LodflowError) as caught:
        run(build, *arrays)
    # Without the quoted line of this file, which holds the words too.
    assert re.search(words, " ".join([caught.value.cause, *caught.value.details, caught.value.fix]))
    assert Path(caught.value.site.filename).name == Path(__file__).name
    assert len(str(caught.value).splitlines()) <= 5
