"""Dygraph, where there is no result of Fluid's to compare with."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, fluid
from lodflow.fluid import dygraph, layers, optimizer


@pytest.fixture(autouse=True)
def _eager(_fresh_programs):
    with dygraph.guard():
        yield


def leaf(*shape):
    x = dygraph.to_variable(np.random.default_rng(0).normal(size=shape).astype("float32"))
    x.stop_gradient = False
    return x


def step(model, trainer):
    loss = layers.mean(layers.square(model(leaf(4, 3))))
    loss.backward()
    trainer.minimize(loss)
    model.clear_gradients()
    return loss


def test_slices_pick_what_numpys_do():
    rng, x = np.random.default_rng(1), leaf(5, 6)
    for _ in range(60):
        bounds = [None if end == 7 else int(end) for end in rng.integers(-7, 8, 4)]
        steps = rng.choice([1, 2, 3, -1, -2, -4], 2).tolist()
        key = slice(*bounds[:2], steps[0]), slice(*bounds[2:], steps[1])
        np.testing.assert_array_equal(x[key].numpy(), x.numpy()[key], strict=True)


def test_a_loss_formats_as_a_number_and_pickles_as_an_array():
    loss = layers.mean(dygraph.to_variable([1.0, 2.0])).numpy()
    assert "%.2f %d" % (loss, (0 + loss + loss) / 3) == "1.50 1"  # noqa: UP031
    assert type(pickle.loads(pickle.dumps(loss))) is np.ndarray
    assert repr(loss) == "array([1.5], dtype=float32)"


def test_sequences_keep_their_lod():
    holder = fluid.create_lod_tensor(np.ones((3, 1), "float32"), [[2, 1]])
    for value in (holder, lf.tensor([[[1.0], [1.0]], [[1.0]]]), [[[1.0], [1.0]], [[1.0]]]):
        assert layers.sequence_pool(dygraph.to_variable(value), "sum").numpy().tolist() == [
            [2],
            [1],
        ]


@lf.use_backend("numpy")
def test_backward_releases_the_activations_of_a_kept_loss():
    hidden = layers.tanh(leaf(3))
    loss, array = layers.reduce_sum(hidden * hidden), weakref.ref(hidden._value.storage)
    del hidden
    gc.collect()
    assert array() is not None
    loss.backward()
    assert array() is None


def test_a_state_carried_over_without_detach_is_refused():
    state = layers.tanh(leaf(3))
    (state * 2).backward()
    with pytest.raises(errors.GradientError, match=r"released[\s\S]*layers.tanh[\s\S]*detach"):
        (state * 3).backward()


def test_a_gradient_through_a_changed_parameter_is_refused():
    model = dygraph.Linear(3, 1)
    loss = layers.mean(model(leaf(2, 3)))
    model.weight.set_value(np.ones((3, 1)))
    with pytest.raises(errors.GradientError, match="has changed"):
        loss.backward()


def test_results_do_not_follow_a_parameters_updates():
    model = dygraph.Linear(3, 2)
    weight, before = model.weight, model.weight.numpy()
    kept = [
        weight.detach(),
        weight * 1.0,
        layers.assign(weight),
        layers.reshape(weight, [3, 2]),
    ]
    step(model, optimizer.SGD(1.0, model.parameters()))
    assert not np.array_equal(weight.numpy(), before)
    for each in kept:
        np.testing.assert_array_equal(each.numpy(), before)


def test_calls_that_do_nothing_warn():
    model = dygraph.Linear(3, 1)
    loss = layers.mean(model(leaf(2, 3)))
    with pytest.warns(UserWarning, match=r"loss.backward\(\) before") as caught:
        optimizer.SGD(1.0, model.parameters()).minimize(loss)
    assert caught[0].filename == __file__
    loss.backward()
    with pytest.warns(UserWarning, match="already"):
        loss.backward()
    model.eval()
    with pytest.warns(UserWarning, match=r"train\(\) after eval"):
        layers.mean(model(leaf(2, 3))).backward()


def test_a_copy_of_a_model_trains_apart():
    model = dygraph.Sequential(dygraph.Linear(3, 2), dygraph.BatchNorm(2))
    twin, before = copy.deepcopy(model), model[0].weight.numpy()
    np.testing.assert_array_equal(twin[0].weight.numpy(), before)
    step(twin, optimizer.Adam(0.1, parameter_list=twin.parameters() + model.parameters()))
    np.testing.assert_array_equal(model[0].weight.numpy(), before)
    assert not np.array_equal(twin[0].weight.numpy(), before)
    assert twin[1]._mean.numpy().any() and not model[1]._mean.numpy().any()


def test_set_dict_sets_everything_or_nothing():
    model = dygraph.Linear(3, 2)
    before = model.weight.numpy()
    with pytest.raises(errors.CheckpointError, match=r"'bias' has the shape \[3\]"):
        model.set_dict({"weight": np.ones((3, 2)), "bias": np.ones(3)})
    np.testing.assert_array_equal(model.weight.numpy(), before)


def test_training_resumes_exactly_from_files(tmp_path):
    def trainer(model):
        rate = dygraph.LinearLrWarmup(dygraph.ExponentialDecay(0.1, 1, 0.5), 2, 0.0, 0.1)
        return optimizer.Adam(rate, parameter_list=model.parameters())

    model = dygraph.Linear(3, 2)
    first, second, third = trainer(model), trainer(model), trainer(model)
    step(model, first), step(model, first)
    for owner in (model, first):
        dygraph.save_dygraph(owner.state_dict(), tmp_path / "run")
    step(model, first)
    expected = model.weight.numpy()
    weights, state = dygraph.load_dygraph(tmp_path / "run")
    model.set_dict(weights), second.set_dict(state)
    third.set_dict(second.state_dict())  # before any step, and under other accumulator names
    step(model, third)
    np.testing.assert_array_equal(model.weight.numpy(), expected)


def test_is_test_is_ignored_as_in_fluid():
    x = dygraph.to_variable(np.full((2, 2), 2, "float32"))
    with pytest.warns(UserWarning, match="ignores is_test"):
        dropout, norm = dygraph.Dropout(0.25, is_test=True), dygraph.BatchNorm(2, is_test=True)
    assert set(dropout(x).numpy().ravel()) <= {0, 2}
    np.testing.assert_allclose(norm(x).numpy(), 0, atol=1e-3)


def test_nce_trains_its_table():
    layer = dygraph.NCE(5, 3, bias_attr=True, sampler="custom_dist", custom_dist=[0.2] * 5, seed=1)
    label = dygraph.to_variable(np.array([[1], [4], [0], [2]]))
    trainer, losses = optimizer.SGD(1.0, layer.parameters()), []
    for _ in range(5):
        losses.append(layers.mean(layer(leaf(4, 3), label)))
        losses[-1].backward()
        trainer.minimize(losses[-1])
    assert float(losses[-1]) < float(losses[0])


class Odd(dygraph.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = dygraph.Linear(3, 2), dygraph.BatchNorm(2)

    def forward(self, x):
        out = self.norm(self.linear(x))[:, ::-1] + dygraph.to_variable(np.float32([1, 2]))
        return out, out, x, self.linear.bias


def test_a_trace_follows_the_parameters_and_leaves_them_alone(tmp_path):
    model, x = Odd(), leaf(5, 3)
    _, traced = dygraph.TracedLayer.trace(model, [leaf(2, 3)])
    model.linear.weight.set_value(np.arange(6.0).reshape(3, 2))
    mean = model.norm._mean.numpy()
    found = traced([x])
    np.testing.assert_array_equal(model.norm._mean.numpy(), mean)
    for actual, expected in zip(found, model(x), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-5)
    traced.save_inference_model(tmp_path, fetch=[1])
    model.eval()
    expected = model(x)[0].numpy()
    with fluid.framework._dygraph_guard(None):
        exe = fluid.Executor(fluid.CPUPlace())
        program, feeds, fetches = fluid.io.load_inference_model(tmp_path, exe)
        np.testing.assert_allclose(
            exe.run(program, {feeds[0]: x.numpy()}, fetches)[0], expected, atol=1e-5
        )


def test_declarative_functions_take_arrays():
    assert dygraph.declarative(lambda x, n: x * n)(np.float32([2]), 3).numpy() == 6


def test_enabling_and_disabling():
    with fluid.framework._dygraph_guard(None):
        fluid.enable_dygraph()
        model = dygraph.Linear(1, 1)
        fluid.disable_dygraph()
        assert not fluid.in_dygraph_mode()
        with pytest.raises(errors.TraceError, match="called outside it"):
            model(fluid.data("x", [-1, 1]))
        with pytest.raises(errors.TraceError, match="to_variable works only in dygraph"):
            dygraph.to_variable(np.ones(1))


def test_several_trainers_are_refused(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "4")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "3")
    assert (dygraph.parallel.Env().nranks, dygraph.parallel.Env().local_rank) == (4, 3)
    with pytest.raises(errors.UnsupportedError, match="4 trainers"):
        dygraph.prepare_context()


class Forgetful(dygraph.Layer):
    def __init__(self):
        self.inner = dygraph.Linear(1, 1)


def foreign_state():
    model = dygraph.Linear(3, 1)
    trainer = optimizer.Adam(parameter_list=model.parameters())
    trainer.set_dict({"other.w_0_moment1_0": np.ones(1)})
    step(model, trainer)


def named_afresh(name):
    with fluid.unique_name.guard():
        return dygraph.Linear(1, 1, name).weight


def own_part():
    model = dygraph.Sequential(dygraph.Layer())
    model[0].outer = model


BAD = {
    "is a ndarray, not a Variable": lambda: dygraph.Linear(3, 1)(np.ones((1, 3))),
    "built for a last size of 4": lambda: dygraph.Linear(4, 1)(leaf(2, 3)),
    "float64": lambda: dygraph.Linear(3, 1)(dygraph.to_variable(np.ones((1, 3)))),
    "input_dim is 'fc'": lambda: dygraph.Linear("fc", 10),
    "did you mean 'sigmoid'": lambda: dygraph.Linear(1, 1, act="sigmoidd"),
    r"built for \[batch, 3, height": lambda: dygraph.Conv2D(3, 4, 1)(leaf(1, 2, 2, 2)),
    "2 groups": lambda: dygraph.Conv2D(3, 4, 1, groups=2),
    "pool_size is -1": lambda: dygraph.Pool2D(),
    r"ends in \[4\]": lambda: dygraph.LayerNorm(4)(leaf(2, 3)),
    "id 7 is outside": lambda: dygraph.Embedding([5, 2])(dygraph.to_variable([7])),
    "padding_idx is 5": lambda: dygraph.Embedding([5, 2], padding_idx=5),
    "before Layer.__init__": Forgetful,
    "a part of itself": own_part,
    "must be a Parameter": lambda: setattr(dygraph.Linear(1, 1), "weight", leaf(1, 1)),
    "is a list, not a Layer": lambda: dygraph.Sequential([dygraph.Linear(1, 1)]),
    "has no item 2": lambda: dygraph.LayerList([dygraph.Layer()])[2],
    "needs a dict, not a tuple": lambda: dygraph.Linear(1, 1).set_dict(({}, None)),
    "has no 'weight'": lambda: dygraph.Linear(1, 1).set_dict({}),
    "has no 'linear_0.w_0_moment1_0'": foreign_state,
    "parameter_list must list": lambda: optimizer.Adam(0.1),
    "named 'w' already": lambda: [dygraph.Linear(1, 1, "w") for _ in "ab"],
    "are named 'w'": lambda: optimizer.SGD(1, [named_afresh("w"), named_afresh("w")]),
    "cannot take a value": lambda: layers.assign(leaf(2), dygraph.Linear(1, 1).bias),
    "is int64, but the variable": lambda: leaf(1).set_value(np.ones(1, "int64")),
    "used as a condition": lambda: bool(leaf(2) > 0),
    "has no value": lambda: dygraph.Layer().create_variable().numpy(),
    "the value is None": lambda: dygraph.to_variable(None),
    "create_graph is not provided": lambda: dygraph.grad(x := leaf(1), x, create_graph=True),
    "no gradient reaches input 0": lambda: dygraph.grad(leaf(1) * 2, leaf(1)),
    "only on a static program": lambda: optimizer.ModelAverage(0.1),
    "grad_clip=": lambda: fluid.clip.set_gradient_clip(fluid.clip.GradientClipByNorm(1)),
    "traced with 1 inputs": lambda: dygraph.TracedLayer.trace(Odd(), [leaf(2, 3)])[1]([]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_names_the_cause_and_the_line(message):
    with pytest.raises(errors.LodflowError, match=message) as caught:
        BAD[message]()
    assert caught.value.site.filename == __file__
    assert caught.value.fix
