import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, ops
from lodflow_core.hookspecs import hookimpl
from lodflow_core.plugins.discovery import Plugins
from lodflow_core.plugins.kernels import BackendInfo, Device, Kernels, KernelSet, primitives
from lodflow_numpy import plain
from lodflow_numpy import plugin as numpy_plugin


def plugins_with(**loaders):
    loaders = {"numpy": lambda: numpy_plugin, **loaders}
    return Plugins(SimpleNamespace(name=name, load=load) for name, load in loaders.items())


def adding(kernels):
    """NumPy's plain kernels, and a stranger's over them."""

    class Stranger:
        @hookimpl
        def lodflow_kernel_sets(self, backend_name):
            return [KernelSet("stranger", lambda: kernels, priority=50)]

    return plugins_with(stranger=Stranger).open("numpy", ["plain", "stranger"])


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_a_backend_of_primitives_alone_runs_every_layer():
    kernels = Kernels()
    kernels.by_op = {name: plain.KERNELS.by_op[name] for name in primitives()}

    class Small:
        @hookimpl
        def lodflow_backend(self):
            return BackendInfo("small", "", lambda which: Device())

        @hookimpl
        def lodflow_kernel_sets(self, backend_name):
            return [KernelSet("all", lambda: kernels)]

    layer, x = lf.nn.LSTM(2, 3), lf.tensor(np.ones((3, 2), "float32"), lengths=[2, 1])
    with lf.use_backend(plugins_with(small=Small).open("small", ["all"])):
        found = layer(x)
    np.testing.assert_allclose(found, layer(x), atol=1e-6)
    assert len(primitives()) <= 60


def test_a_stranger_s_kernel_wins_where_it_accepts():
    kernels = Kernels()
    kernels.add("exp", accepts=lambda x: x.dtype == "float64")(lambda x: x + 100)
    with lf.use_backend(adding(kernels)):
        assert (ops.exp(np.zeros(1)).item(), ops.exp(0.0).item()) == (100, 1)


def test_an_offered_fusion_is_used_unless_the_value_between_is_needed():
    kernels, calls = Kernels(), []
    kernels.fuse("exp", "add")(lambda x, y: calls.append(x) or np.exp(x) + y)
    with lf.use_backend(adding(kernels)):
        assert lf.compile(lambda x: ops.exp(x) + 1)([0.0]).item() == 2
        assert lf.compile(lambda x: ((y := ops.exp(x)) + 1, y))([0.0])[0].item() == 2
    assert len(calls) == 1


def test_constants_are_folded_and_unused_ops_dropped():
    kernels, calls = Kernels(), []
    kernels.add("exp")(lambda x: calls.append(x.shape) or np.exp(x))
    with lf.use_backend(adding(kernels)):
        function = lf.compile(lambda x: (ops.exp(x), x + ops.exp(ops.zeros(3)).sum())[1])
        assert [function([1.0]).item() for _ in range(3)] == [4] * 3
    assert calls == [(3,)]


class Misspelt:
    @hookimpl
    def lodflow_bakend(self):
        return None


class Unavailable:
    @hookimpl
    def lodflow_backend(self):
        return BackendInfo("odd", "", lambda which: __import__("no_such_driver"), "pip install odd")


class Incomplete:
    @hookimpl
    def lodflow_backend(self):
        return BackendInfo("odd", "", lambda which: Device())


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (sys.exit, "SystemExit"),
        (Misspelt, "lodflow_bakend"),
        (Unavailable, "no_such_driver"),
        (Incomplete, "lack abs"),
    ],
)
def test_a_broken_plugin_gives_its_reason_and_leaves_the_others_working(load, reason):
    plugins = plugins_with(odd=load)
    statuses = {status.name: status for status in plugins.statuses()}
    assert reason in statuses["odd"].problem
    assert statuses["numpy"].problem == ""
    with pytest.raises(errors.BackendError, match=reason):
        plugins.open("odd")


def test_a_kernel_for_no_op_or_without_its_gradient_is_refused():
    for name, message in (("expp", "no op named"), ("gru", "needs a gradient")):
        with pytest.raises(errors.BackendError, match=message):
            Kernels().add(name)(lambda x: x)


def test_a_wrong_choice_is_an_error_and_leaves_the_backend_as_it_was():
    before = lf.get_backend()
    for choose, message in (
        (lambda: lf.set_backend("numppy"), "did you mean 'numpy'"),
        (lambda: lf.use_backend("numpy:1"), "no device '1'"),
        (lambda: lf.Executor(backend="nothing"), "Installed: .*numpy"),
        (lambda: lf.set_backend("numpy", kernels=["fast"]), "no kernel set named 'fast'"),
    ):
        with pytest.raises(errors.BackendError, match=message):
            choose()
    assert lf.get_backend() is before


def test_the_environment_chooses_the_backend_and_switches_sets_off():
    code = "import lodflow as lf; b = lf.get_backend(); print(b.name, *b.kernel_sets)"
    done = python(code, LODFLOW_BACKEND="numpy", LODFLOW_DISABLE_KERNELS="numba")
    assert done.stdout == "numpy plain\n"
    assert "LODFLOW_BACKEND" in python(code, LODFLOW_BACKEND="nothing").stderr


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['jax'] = None; import lodflow as lf; lf.set_backend('jax')"
    assert 'pip install ".[jax]"' in python(code).stderr


def test_importing_lodflow_loads_nothing_heavy():
    loaded = set(python("import sys, lodflow; print(*sys.modules)").stdout.split())
    assert "lodflow.nn" in loaded
    assert not loaded & {"numba", "jax", "cupy", "pyarrow", "rich", "safetensors", "pytest"}
