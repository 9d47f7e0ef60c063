"""LODFLOW_CHECK_NAN names the first op that makes a NaN or an infinity, and its line."""

import contextlib
import linecache
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import lodflow as lf
from lodflow import fluid, nn, ops
from lodflow.errors import NonFiniteError
from lodflow.fluid import layers
from lodflow_conformance import suite
from lodflow_core.debug import nan_check
from lodflow_core.plugins import discovery as plugins

BACKENDS = {"plain": ("numpy", ["plain"]), "numba": ("numpy", None), "jax": ("jax", None)}


@pytest.fixture(autouse=True)
def _check_is_on(monkeypatch):
    nan_check.switch(True)
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.scope_guard(fluid.Scope()), fluid.unique_name.guard():
        yield


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "jax":
        pytest.importorskip("jax")
    with lf.use_backend(plugins.open_backend(*BACKENDS[request.param])):
        yield


@pytest.fixture(params=["eager", "compiled"])
def mode(request):
    return lf.compile if request.param == "compiled" else lambda function: function


@contextlib.contextmanager
def blamed(message, source):
    with pytest.raises(NonFiniteError, match=message) as caught:
        yield
    assert source in linecache.getline(*caught.value.site)
    assert caught.value.fix and len(str(caught.value).splitlines()) <= 5


def test_the_first_op_is_named_with_the_place_and_the_input(backend, mode):
    def model(x):
        shifted = x - 3
        logs = ops.log(shifted)
        return ops.sqrt(logs - 100).sum()

    place = r"(?s)^log made a NaN.*\[2\] \(sequence 1, position 1\), of 1 in 3 .*from -2\."
    with blamed(place, "logs = ops.log(shifted)"):
        mode(model)(lf.tensor([[4.0], [5.0, 1.0]]))


def test_an_overflow_is_found_beside_a_deliberate_infinity(mode):
    def model(x):
        masked = ops.where(x > 0, x, -math.inf)
        return ops.exp(masked)

    assert mode(model)(lf.tensor([-1.0, 0.0])).tolist() == [0, 0]
    with blamed(r"(?s)exp made an infinity.*from 200\.", "ops.exp(masked)"):
        mode(model)(lf.tensor([-1.0, 200.0]))


def test_a_gradient_blames_its_forward_line_and_changes_no_state(backend, mode):
    weight = nn.Parameter(np.ones(2, "float32"))
    optimizer = lf.optim.SGD([weight], lr=1.0)

    @mode
    def step(x):
        root = ops.sqrt(weight * x)
        optimizer.minimize(root.sum())

    with blamed("^The gradient of sqrt made an infinity", "root = ops.sqrt"):
        step(lf.tensor([4.0, 0.0]))
    assert weight.tolist() == [1, 1]
    step(lf.tensor([4.0, 1.0]))
    assert weight.tolist() == [0, 0.5]


def test_an_update_that_overflows_is_not_written(backend, mode):
    weight = nn.Parameter(np.ones(2, "float32"))
    optimizer = lf.optim.SGD([weight], lr=1e30)
    with blamed("^sgd made an infinity", "optimizer.minimize"):
        mode(lambda x: optimizer.minimize((weight * x).sum()))(lf.tensor([1.0, 1e30]))
    assert weight.tolist() == [1, 1]


def test_a_compound_is_named_whether_or_not_it_is_decomposed(backend, mode):
    with blamed("^softmax made a NaN", "ops.softmax"):
        mode(lambda x: ops.softmax(x))(lf.tensor([-math.inf, -math.inf]))


@pytest.mark.parametrize("kernels", [["plain"], None], ids=["decomposed", "kernel"])
def test_a_fused_gradient_is_named_whether_or_not_it_is_decomposed(kernels, mode):
    def slope(x):
        normal = ops.layer_norm(x, epsilon=1e-30)
        return lf.grad((normal * lf.tensor([3e38, -3e38, 0.0])).sum(), x)

    x = lf.tensor(np.zeros((1, 3), "float32"), requires_grad=True)
    with lf.use_backend("numpy", kernels=kernels), blamed("gradient of layer_norm", "normal ="):
        mode(slope)(x)


def test_ops_in_a_loop_are_checked_forward_and_backward(backend):
    @lf.compile
    def slope(x):
        def step(state, row):
            root = ops.sqrt(row)
            return state + root, root

        return lf.grad(ops.scan(step, x, ops.zeros((2, 1)))[1].sum(), x)

    for last, message in ((-1.0, "^sqrt made a NaN"), (0.0, "^The gradient of sqrt")):
        with blamed(message, "root = ops.sqrt(row)"):
            slope(lf.tensor([[[1.0], [last]], [[4.0]]], requires_grad=True))


def test_a_branch_or_loop_is_checked_only_where_it_runs(backend, mode):
    @mode
    def model(x):
        y = ops.cond(x > 0, lambda: ops.log(x), lambda: x * 0 + 3)
        return ops.while_loop(lambda y: y < 1e30, lambda y: ops.exp(y) * ops.sqrt(y), y)

    with blamed("^sqrt made a NaN", "ops.while_loop"):
        model(lf.tensor(0.5))
    with blamed("^exp made an infinity", "ops.while_loop"):
        model(lf.tensor(-1.0))


def test_the_gradient_of_a_compiled_function_is_checked():
    x = lf.tensor([0.0], requires_grad=True)
    roots = lf.compile(lambda x: ops.sqrt(x))(x)
    with blamed("^The gradient of sqrt", "ops.sqrt"):
        lf.grad(roots.sum(), x)


def test_a_step_is_still_checked_after_many_good_ones(backend):
    step = lf.compile(lambda x: ops.log(x * x).sum())
    for _ in range(50):
        step(lf.tensor([1.0, 2.0]))
    with blamed("^log made an infinity", "ops.log"):
        step(lf.tensor([1.0, 0.0]))


def test_no_op_of_the_conformance_sample_is_reported_or_changed():
    plain = suite.Configuration("plain", plugins.open_backend("numpy", ["plain"]))
    for check in suite.checks():
        if check.in_sample and not check.name.startswith(
            ("scenario/", "special_values/", "precision/cast")
        ):
            plain.run(check)


def test_a_nan_in_the_data_is_told_apart_and_may_be_masked(mode):
    x = lf.tensor([1.0, math.nan])
    assert mode(lambda x: ops.where(ops.isfinite(x), x, 0) * 2)(x).tolist() == [2, 0]
    with blamed("^multiply was given a NaN, which no op has made", "x * 2"):
        mode(lambda x: x * 2)(x)


@pytest.mark.parametrize("kernels", [["plain"], None], ids=["decomposed", "kernel"])
def test_deliberate_infinities_are_not_reported(kernels, mode, monkeypatch):
    def losses(x, labels, tags):
        forbidden = lf.tensor(np.where(np.eye(4), -math.inf, 0), "float32")
        seen = ops.attention(x, x, x, heads=2, causal=True)
        loss = ops.ctc_loss(seen, labels, too_short="zero") + ops.crf_loss(seen, tags, forbidden)
        return loss, lf.grad(loss, x)

    rows = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
    x = lf.tensor(rows, lengths=[3, 0, 1], requires_grad=True)
    inputs = x, lf.tensor([[1, 2], [], [1, 2, 3]]), lf.tensor([[0, 1, 2], [], [3]])
    with lf.use_backend("numpy", kernels=kernels):
        checked = mode(losses)(*inputs)
        nan_check.switch(False)
        for ours, theirs in zip(checked, mode(losses)(*inputs), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("interpret", ["never", "always"])
def test_fluid_blames_the_layer(backend, interpret, monkeypatch):
    monkeypatch.setenv("LODFLOW_FLUID_INTERPRET", interpret)
    x = fluid.data("x", [None, 1])
    one = fluid.initializer.Constant(1.0)
    weight = layers.create_parameter([1], "float32", "weight", default_initializer=one)
    root = layers.sqrt(x * weight)
    loss = layers.mean(root)
    fluid.optimizer.SGD(0.1).minimize(loss)
    executor = fluid.Executor(fluid.CPUPlace())
    executor.run(fluid.default_startup_program())
    for value, message in ((-1, "^sqrt made a NaN"), (0, "^The gradient of sqrt")):
        with blamed(message, "root = layers.sqrt"):
            executor.run(feed={"x": np.array([[4], [value]], "float32")}, fetch_list=[loss])
    assert np.array(fluid.global_scope().find_var("weight").get_tensor()).tolist() == [1]


def test_dygraph_blames_the_forward_line():
    with fluid.dygraph.guard():
        x = fluid.dygraph.to_variable(np.zeros(2, "float32"))
        x.stop_gradient = False
        root = layers.sqrt(x)
        with blamed("^The gradient of sqrt", "root = layers.sqrt"):
            layers.mean(root).backward()


def test_fluids_flag_switches_it_for_a_program_that_has_run():
    logs, executor = layers.log(fluid.data("x", [1])), fluid.Executor(fluid.CPUPlace())
    feed = {"x": np.zeros(1, "float32")}
    fluid.set_flags({"FLAGS_check_nan_inf": False})
    assert executor.run(feed=feed, fetch_list=[logs])[0].tolist() == [-math.inf]
    fluid.set_flags({"FLAGS_check_nan_inf": True})
    with blamed("^log made an infinity", "layers.log"):
        executor.run(feed=feed, fetch_list=[logs])
    fluid.set_flags({"FLAGS_check_nan_inf": False})


def test_a_saved_program_holds_no_checks_but_gets_them_when_loaded(tmp_path, monkeypatch):
    lf.io.save_program(tmp_path / "model", lambda x: ops.log(x), lf.tensor([1.0]))
    with pytest.raises(NonFiniteError, match=r"^log made a NaN"):
        lf.io.load_program(tmp_path / "model")(lf.tensor([-1.0]))
    nan_check.switch(False)
    assert math.isnan(lf.io.load_program(tmp_path / "model")(lf.tensor([-1.0])).item())


def test_checks_do_not_cut_a_compiled_region_at_every_op():
    pytest.importorskip("jax")
    with lf.use_backend("jax"):
        before = len(lf.compilations())
        lf.compile(lambda x: ops.tanh(ops.exp(x) * x + x).sum())(lf.tensor([1.0, 2.0]))
        assert len(lf.compilations()) - before == 1


def test_it_adds_nothing_to_a_program_when_off(monkeypatch):
    nan_check.switch(False)
    with lf.Program() as program:
        ops.log(program.input("x", [2]))
    assert "check_nan" not in str(program)


@pytest.mark.parametrize(("value", "status"), [("1", 1), ("0", 0)])
def test_the_environment_variable_switches_it(value, status, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import lodflow as lf\nratio = lf.tensor([1.0]) / 0\n")
    environment = {**os.environ, "LODFLOW_CHECK_NAN": value, "LODFLOW_DISABLE_KERNELS": "numba"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == status
    assert ("NonFiniteError: divide made an infinity" in done.stderr) == bool(status)
    assert "lodflow_core" not in done.stderr
