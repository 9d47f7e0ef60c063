"""Corners of Fluid's behaviour. The expected numbers are those of the real Fluid 1.8.5."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

from lodflow import fluid
from lodflow.errors import CheckpointError, GradientError, MissingFileError
from lodflow.fluid import dygraph, layers


def started():
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    return executor


def weight(name, value=1.0, size=1):
    start = fluid.initializer.Constant(value)
    return layers.create_parameter([size], "float32", name, default_initializer=start)


def value_of(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor())


def on_two_places(loss=None):
    compiled = fluid.CompiledProgram(fluid.default_main_program())
    return compiled.with_data_parallel(loss and loss.name, places=fluid.cpu_places(2))


def test_data_can_be_a_scripts_first_call():
    code = "from lodflow import fluid; fluid.data('x', [1])"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_fetched_update_ops_choose_the_step():
    steps = [fluid.optimizer.SGD(0.1).minimize(layers.mean(weight(name)))[0] for name in "ab"]
    started().run(fetch_list=[steps[0]])
    np.testing.assert_allclose([value_of("a"), value_of("b")], [[0.9], [1]])


def test_replicas_share_the_gradient_of_the_loss():
    x = fluid.data("x", [None, 1])
    x.stop_gradient = False
    loss = layers.mean(x * weight("w", 3.0))
    fluid.optimizer.SGD(0.1).minimize(loss)
    found = started().run(on_two_places(loss), {"x": [[1], [2]]}, ["x@GRAD", "w@GRAD"])
    assert [each.ravel().tolist() for each in found] == [[1.5, 1.5], [1.5, 1.5]]


def test_an_array_of_mixed_types_is_joined_over_places():
    at = layers.zeros([1], "int64")
    kept = layers.array_write(fluid.data("scores", [None, 1]), at)
    layers.array_write(fluid.data("ids", [None, 1], "int64"), layers.increment(at), kept)
    feed = {"scores": [[0.5], [1.5]], "ids": [[7], [8]]}
    (items,) = started().run(on_two_places(), feed, [kept])
    assert [each.ravel().tolist() for each in items] == [[0.5, 1.5], [7, 8]]


def test_an_evaluation_with_a_loss_name_keeps_its_last_batch():
    x = fluid.data("x", [None, 1])
    loader = fluid.io.DataLoader.from_generator([x], 8, iterable=False, drop_last=False)
    loader.set_batch_generator(lambda: ([np.float32([[i]])] for i in range(3)))
    loss = layers.mean(x)
    executor, program = started(), on_two_places(loss)
    loader.start()
    assert [executor.run(program, None, [loss])[0].tolist() for _ in range(2)] == [[0, 1], [2]]
    loader.reset()


def test_topk_passes_a_gradient_when_asked(either_way):
    best, _ = layers.topk(fluid.data("x", [None, 3]) * weight("w", size=3), 2)
    best.stop_gradient = False
    fluid.optimizer.SGD(0.1).minimize(layers.reduce_sum(best))
    started().run(feed={"x": [[1, 3, 2]]})
    np.testing.assert_allclose(value_of("w"), [1, 0.7, 0.8], 1e-6)


def test_a_size_in_a_variable_may_be_minus_one_or_zero(either_way):
    y = layers.reshape(fluid.data("x", [None, 6]), [fluid.data("rows", [1], "int32"), 3, 2])
    for rows in (-1, 0, 4):
        assert started().run(None, {"x": np.zeros((4, 6)), "rows": rows}, [y])[0].shape == (4, 3, 2)


def test_rank_loss_takes_flat_labels():
    left, right = fluid.data("a", [None, 1]), fluid.data("b", [None, 1])
    loss = layers.rank_loss(fluid.data("label", [None]), left, right)
    (found,) = started().run(None, {"label": [1, 0], "a": [[2], [1]], "b": [[0], [0]]}, [loss])
    np.testing.assert_allclose(found, [0.127, 1.313], atol=1e-3)


def test_bicubic_and_uint8_resizing(either_way):
    x, pixels = fluid.data("x", [None, 1, 3, 4]), fluid.data("u", [None, 1, 3, 4], "uint8")
    cubic = layers.interpolate(x, [5, 2], resample="BICUBIC", align_corners=False)
    image = (np.arange(12) ** 2 % 17).reshape(1, 1, 3, 4)
    feed = {"x": image, "u": np.uint8(image * 13)}
    smooth, whole = started().run(None, feed, [cubic, layers.resize_bilinear(pixels, [4, 5])])
    wanted = [-0.966, 6.67, 4.99, 7.176, 12.562, 7.938, 13.604, 8.48, 12.837, 8.76]
    np.testing.assert_allclose(smooth.ravel(), wanted, atol=1e-3)
    assert whole.ravel()[:10].tolist() == [0, 9, 32, 68, 117, 138, 89, 54, 68, 169]


def test_an_ignored_argument_warns_once():
    with dygraph.guard(), warnings.catch_warnings(record=True, action="default") as caught:
        x = dygraph.to_variable(np.float32([[0.5, -1, 2]]))
        results = [layers.swish(x, beta=3.0).numpy() for _ in range(2)]
        assert len(caught) == 1
        cell = dygraph.GRUUnit(3, fluid.initializer.Constant(0.5), origin_mode=True)
        hidden = cell(x, dygraph.to_variable(np.float32([[-0.7]])))[0].numpy()
    np.testing.assert_allclose(results[1], [[0.311, -0.269, 1.762]], atol=1e-3)
    np.testing.assert_allclose(hidden, [[0.191]], atol=1e-3)


def test_data_describes_a_readers_columns_in_dygraph():
    with dygraph.guard():
        reader = fluid.io.PyReader([layers.data("ids", [2], dtype="int64")], 2)
        reader.decorate_sample_list_generator(lambda: iter([[([1, 2],)]]), fluid.CPUPlace())
        ((batch,),) = reader()
        assert batch.numpy().tolist() == [[1, 2]]


def test_an_array_grows_in_a_dygraph_loop():
    def step(at, kept):
        return at + 1, layers.array_write(at * at, at, kept)

    with dygraph.guard():
        _, kept = layers.while_loop(lambda at, _: at < 3, step, [layers.zeros([1], "int64"), []])
        assert list(map(int, kept)) == [0, 1, 4]


def test_a_saved_model_trains_as_a_layer(tmp_path):
    hidden = layers.fc(fluid.data("x", [None, 2]), 2, param_attr=fluid.initializer.Constant(0.5))
    y = layers.batch_norm(hidden)
    fluid.io.save_inference_model(str(tmp_path), ["x"], [y], started())
    with dygraph.guard():
        net, x = dygraph.StaticModelRunner(str(tmp_path)), np.float32([[1, 3], [2, 0], [5, 5]])
        sgd = fluid.optimizer.SGD(0.1, parameter_list=net.parameters())
        for wanted in (1.6657, 1.4219):
            loss = layers.mean(layers.exp(net(x)))
            loss.backward()
            sgd.minimize(loss)
            assert float(loss) == pytest.approx(wanted, abs=1e-3)
        net.eval()
        np.testing.assert_allclose(net(x).numpy()[:, 0], [0.9578, 0.1921, 3.1447], atol=1e-3)
        assert "fc_0.w_0@LOADED" in net.state_dict()


def test_a_layer_added_to_a_loaded_model_has_its_own_weights(tmp_path):
    y = layers.fc(fluid.data("x", [None, 1]), 1, param_attr=fluid.initializer.Constant(2.0))
    fluid.io.save_inference_model(str(tmp_path), ["x"], [y], started())
    program, _, (y,) = fluid.io.load_inference_model(str(tmp_path), started())
    with fluid.program_guard(program, fluid.Program()), fluid.unique_name.guard():
        z = layers.fc(y, 1, param_attr=fluid.initializer.Constant(5.0))
        assert started().run(program, {"x": [[1]]}, [z])[0].item() == 10


def test_a_load_names_the_optimizers_missing_state(tmp_path):
    fluid.optimizer.Adam().minimize(layers.mean(weight("w")))
    fluid.io.save_params(started(), str(tmp_path))
    with pytest.raises(MissingFileError, match=r"(?s)optimizer's state.*load_params"):
        fluid.io.load_persistables(started(), str(tmp_path))


def test_a_listed_layer_that_a_checkpoint_lacks_is_refused_when_used():
    with dygraph.guard():
        borrowed, net = dygraph.Linear(1, 1), dygraph.Layer()
        net.heads = [dygraph.Linear(1, 1), borrowed]
        assert list(net.state_dict()) == ["heads.0.weight", "heads.0.bias"]
        net.set_dict({})
        x = dygraph.to_variable(np.float32([[1]]))
        with pytest.raises(CheckpointError, match="first values"):
            net.heads[0](x)
        net.heads[0].set_dict(borrowed.state_dict())
        assert float(net.heads[0](x)) == float(borrowed(x))


def test_a_checkpoint_may_lack_listed_values_that_are_fixed_or_set_by_hand():
    def frozen(initializer):
        return fluid.ParamAttr(trainable=False, initializer=initializer)

    with dygraph.guard():
        net, two = dygraph.Layer(), fluid.initializer.Constant(2)
        net.scales = [net.create_parameter([1], frozen(two))]
        net.heads = [
            dygraph.Linear(1, 1, frozen(two), bias_attr=False),
            dygraph.Linear(1, 1, frozen(fluid.initializer.Normal()), bias_attr=False),
        ]
        net.set_dict({})
        x = dygraph.to_variable(np.float32([[1]]))
        assert float(net.heads[0](x) * net.scales[0]) == 4
        with pytest.raises(CheckpointError, match="first values"):
            net.heads[1](x)
        net.heads[1].weight.set_value(np.float32([[3]]))
        assert float(net.heads[1](x)) == 3


def test_a_loop_without_backward_stops_at_its_second_step():
    with dygraph.guard():
        net, x = dygraph.Linear(1, 1), dygraph.to_variable(np.float32([[1]]))
        sgd = fluid.optimizer.SGD(0.1, parameter_list=net.parameters())
        with pytest.warns(UserWarning, match="no gradients"):
            sgd.minimize(net(x))
        with pytest.raises(GradientError, match="backward"):
            sgd.minimize(net(x))
