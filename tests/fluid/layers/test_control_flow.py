"""Control flow where Fluid gives no reference: its errors, and gradients that Fluid gets wrong."""

import numpy as np
import pytest

from lodflow import errors, fluid
from lodflow.fluid import layers
from lodflow_fluid.lowering import scans


def run(feed, *fetches, **options):
    exe = fluid.Executor(fluid.CPUPlace())
    return exe.run(feed=feed, fetch_list=fetches, **options)


def integer(value):
    return layers.fill_constant([1], "int64", value)


def source(name, shape, lod_level=0):
    x = fluid.data(name, shape, "float64", lod_level)
    x.stop_gradient = False
    return x


def through_while_loop(x):
    def body(i, y):
        return i + 1, layers.cond(i % 2 == 0, lambda: layers.tanh(y) * x, lambda: y + y * y)

    return layers.while_loop(lambda i, y: i < 3, body, [integer(0), x * 0.5])[1]


def through_the_loop_variable_itself(x):
    return layers.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * y), [integer(0), x])[1]


def through_an_array_joined_along_columns(x):
    def body(i, items):
        layers.array_write(layers.sin(x) * layers.cast(i + 1, "float64"), i, items)
        return i + 1, items

    _, items = layers.while_loop(lambda i, a: i < 2, body, [integer(0), layers.create_array("f8")])
    return layers.tensor_array_to_tensor(items, axis=1)[0]


def through_a_switch(x):
    out = layers.create_tensor("float64")
    with layers.Switch() as switch:
        with switch.case(layers.reduce_sum(x) < 0):
            layers.assign(x * 3, out)
        with switch.default():
            layers.assign(layers.exp(x), out)
    return out


def through_a_static_rnn_of_any_length(x):
    rnn, first = layers.StaticRNN(), x[0]
    with rnn.step():
        old = rnn.memory(first)
        new = layers.tanh(old * rnn.step_input(x) + first)
        rnn.update_memory(old, new)
        rnn.output(new)
    return rnn()


@pytest.mark.parametrize(
    "model",
    [
        through_while_loop,
        through_the_loop_variable_itself,
        through_an_array_joined_along_columns,
        through_a_switch,
        through_a_static_rnn_of_any_length,
    ],
)
def test_gradients_agree_with_finite_differences(model, either_way):
    x = source("x", [None, 2])
    loss = layers.reduce_sum(layers.sin(model(x)))
    (gradient,) = fluid.gradients(loss, x)
    at, direction = np.random.default_rng(0).random((2, 3, 2))
    above, below = (run({"x": at + step * direction}, loss)[0].item() for step in (1e-6, -1e-6))
    slope = (run({"x": at}, gradient)[0] * direction).sum()
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-5)


def test_a_gradient_stops_inside_a_loop(either_way):
    x = source("x", [1])

    def body(i, y):
        factor = y * 1.0
        factor.stop_gradient = True
        return i + 1, y * factor

    _, y = layers.while_loop(lambda i, y: i < 2, body, [integer(0), x * 1.0])
    assert run({"x": [3]}, *fluid.gradients(y, x))[0].item() == 3 * 9


def test_each_gradient_keeps_its_own_no_grad_set(either_way):
    x = source("x", [1])
    a, b = x * 2, x * 5
    total = a + b
    found = [fluid.gradients(total, x, no_grad_set=cut)[0] for cut in ({a}, {b}, None)]
    assert [each.item() for each in run({"x": [1]}, *found)] == [5, 2, 7]


def test_gradients_of_gradients_are_refused():
    x = source("x", [2])
    (gradient,) = fluid.gradients(layers.square(x), x)
    with pytest.raises(errors.UnsupportedError, match="gradients of gradients"):
        fluid.gradients(layers.reduce_sum(gradient), x)


@pytest.mark.parametrize("seed", range(4))
def test_dynamic_rnn_is_a_scan_that_agrees_with_the_loop(seed, monkeypatch):
    x, boot, keys = source("x", [None, 2], 1), source("boot", [None, 2]), source("k", [None, 2], 1)
    rnn = layers.DynamicRNN()
    with rnn.block():
        step, old = rnn.step_input(x), rnn.memory(boot, need_reorder=bool(seed % 2))
        new = layers.tanh(old * step + layers.sequence_pool(rnn.static_input(keys), "sum"))
        rnn.update_memory(old, new)
        rnn.output(new)
    fetches = [rnn(), *fluid.gradients(layers.sin(rnn()), [x, boot, keys])]
    rng = np.random.default_rng(seed)
    feed = {
        name: [rng.random((length, 2)) for length in rng.permutation([0, 1, 3, 3, 5])]
        for name in ("x", "k")
    }
    feed["boot"], results, recognised = rng.random((5, 2)), [], []
    original = scans.lowered_as_scan
    monkeypatch.setenv("LODFLOW_FLUID_INTERPRET", "never")
    for lower in (lambda *both: recognised.append(original(*both)) or True, lambda *both: False):
        monkeypatch.setattr(scans, "lowered_as_scan", lower)
        program = fluid.default_main_program().clone()
        results.append(run(feed, *fetches, program=program, return_numpy=False))
    assert recognised == [True]
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)
        assert ours.lod() == theirs.lod()


def test_while_loop_assigns_all_at_once(either_way):
    start_values = [integer(0), integer(1), integer(2)]
    _, a, b = layers.while_loop(lambda i, a, b: i < 3, lambda i, a, b: (i + 1, b, a), start_values)
    assert [each.item() for each in run({}, a, b)] == [2, 1]


def test_cond_takes_numbers(either_way):
    flag = fluid.data("flag", [1], "bool")
    out = layers.cond(flag, lambda: 2, lambda: layers.ones([1], "float32"))
    assert [run({"flag": [each]}, out)[0].tolist() for each in (True, False)] == [[2.0], [1.0]]


def test_a_variable_that_no_branch_wrote_is_an_error(either_way):
    flag, out = fluid.data("flag", [1], "bool"), layers.create_tensor("float32", name="result")
    with layers.Switch() as switch, switch.case(flag):
        layers.assign(layers.ones([2], "float32"), out)
    assert run({"flag": [True]}, out)[0].tolist() == [1, 1]
    with pytest.raises(errors.TraceError, match="'result' is used, but no op that has run"):
        run({"flag": [False]}, out)


def test_state_that_only_a_branch_writes_survives_the_other(either_way):
    flag, x = fluid.data("flag", [1], "bool"), fluid.data("x", [1])
    best = layers.create_global_var([1], 0, "float32", persistable=True)
    with layers.Switch() as switch, switch.case(flag):
        layers.assign(x, best)
    run({}, program=fluid.default_startup_program())
    run({"flag": [True], "x": [4]})
    run({"flag": [False], "x": [9]})
    assert run({}, best, program=fluid.Program())[0].tolist() == [4]


def test_reading_beyond_an_array_blames_the_read(either_way):
    items = layers.array_write(layers.ones([2], "float32"), integer(0))
    item = layers.array_read(items, fluid.data("at", [1], "int64"))
    for index in (1, -1):
        with pytest.raises(errors.IndexRangeError, match=rf"(?s)index is {index},.*item = layers"):
            run({"at": [index]}, item)


def test_a_loop_that_cannot_end_is_refused():
    loop = layers.While(integer(0) < 1)
    with pytest.raises(errors.ArgumentError, match="never end"), loop.block():
        integer(2)
    assert fluid.default_main_program().current_block_idx == 0


def test_layers_can_be_added_outside_the_loop_being_built(either_way):
    program, total, i = fluid.default_main_program(), integer(0), integer(0)
    going = i < 3
    with layers.While(going).block():
        inside = program.current_block()
        program.current_block_idx = inside.parent_idx
        hoisted = layers.increment(integer(10))
        program.current_block_idx = inside.idx
        layers.assign(total + hoisted, total)
        layers.assign(layers.increment(i) < 3, going)
    assert run({}, total)[0].item() == 33


def memory_without_update(x):
    rnn = layers.DynamicRNN()
    with rnn.block():
        rnn.output(rnn.step_input(x) + rnn.memory(shape=[2]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: layers.While(x), "not bool"),
        (lambda x: layers.cond(x > 0, lambda: x, lambda: x), "one truth value"),
        (lambda x: layers.cond(integer(0) > 0, lambda: (x, x), lambda: x), "same nesting"),
        (lambda x: layers.cond(integer(0) > 0, x, x), "not a function"),
        (lambda x: layers.switch_case(integer(0), [(1, list), (1, list)]), "distinct"),
        (lambda x: layers.while_loop(lambda i: i < 1, lambda i: (i, i), [integer(0)]), "one value"),
        (lambda x: layers.array_read(x, integer(0)), "not a tensor array"),
        (lambda x: layers.array_write(x, 0), "not a variable"),
        (lambda x: layers.DynamicRNN().step_input(x), "outside its block"),
        (lambda x: layers.StaticRNN()(), "no outputs yet"),
        (memory_without_update, "never given its next value"),
    ],
)
def test_mistakes_surface_when_the_layer_is_built(build, message):
    with pytest.raises(errors.LodflowError, match=message) as caught:
        build(fluid.data("x", [None, 2], lod_level=1))
    assert caught.value.site.filename == __file__


def test_print_shows_each_step_once_and_then_the_gradients(either_way, capsys):
    x = source("x", [2])
    quiet = {"print_tensor_name": False, "print_tensor_type": False, "print_tensor_lod": False}

    def body(i, y):
        return i + 1, layers.Print(y, message="y", summarize=1, **quiet) * 2

    _, y = layers.while_loop(lambda i, y: i < 2, body, [integer(0), x * 1.0])
    run({"x": [3, 4]}, *fluid.gradients(y, x))
    expected = "".join(f"y\n\tshape: [2]\n\tdata: {value}\n" for value in (3, 6, 2, 4))
    assert capsys.readouterr().out == expected


def test_print_runs_unfetched_and_counts_across_runs(either_way, capsys):
    layers.Print(fluid.data("x", [None], "int64", 1), first_n=2)
    for _ in range(3):
        run({"x": [[7], [8, 9]]})
    printed = "Tensor[x]\n\tshape: [3]\n\tdtype: int64\n\tLoD: [[0, 1, 3]]\n\tdata: 7,8,9\n"
    assert capsys.readouterr().out == printed * 2


def test_control_flow_in_dygraph_is_python():
    with fluid.dygraph.guard():
        x = fluid.dygraph.to_variable(np.array([3.0], "float32"))
        items = layers.array_write(x, integer(0))
        _, y = layers.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * 2), [integer(0), x])
        chosen = layers.cond(y > 10, lambda: y + layers.array_read(items, integer(0)), lambda: x)
        assert chosen.numpy().tolist() == [15]
