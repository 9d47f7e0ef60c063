"""When Numba fails to compile a loop, its op runs on the plain kernels."""

import os
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest

import lodflow as lf
from lodflow import nn, ops, optim
from lodflow_conformance import suite
from lodflow_numpy.tuned import fallback, table
from lodflow_numpy.tuned.jit import compiler


@pytest.fixture
def break_loops(monkeypatch):
    """Call it with a test of a loop's module and name."""

    def break_those(is_broken):
        def look_up(self, dtype):
            if is_broken(f"{self._function.__module__}.{self._function.__name__}"):
                raise compiler.CompileError("It is broken.")
            return dict.__getitem__(self, dtype)

        monkeypatch.setattr(compiler._Compiled, "__getitem__", look_up, raising=False)

    monkeypatch.setattr(fallback, "_reported", [])
    return break_those


def tuned_checks():
    """The sample of the tuned ops' checks runs by default."""
    for check in suite.checks():
        name = check.name.partition("-")[0].partition("/")[0]
        is_default = check.in_sample and any(op in name for op in table.KERNELS.by_op)
        if "-" in check.name:
            yield pytest.param(check, id=check.name, marks=[pytest.mark.full] * (not is_default))


@pytest.mark.filterwarnings("ignore:lodflow runs without")
@pytest.mark.parametrize("check", list(tuned_checks()))
def test_ops_conform_when_no_loop_compiles(check, break_loops):
    break_loops(lambda name: True)
    with lf.use_backend("numpy"):
        check.run()


def trained(mode, make_optimizer, **backend):
    lf.seed(0)
    embed, gru, lstm, wide = nn.Embedding(9, 4), nn.GRU(4, 4), nn.LSTM(4, 4), nn.Linear(4, 9000)
    parameters = [x for layer in (embed, gru, lstm, wide) for x in layer.parameters()]
    optimizer = make_optimizer(parameters)

    def step(words):
        bag = ops.sequence_pool(embed(words), "sum")
        x = ops.relu(wide(lstm(gru(embed(words)))))
        optimizer.minimize(ops.gelu(ops.tanh(x * 2) + x).mean() + (bag * bag).mean())

    with lf.use_backend("numpy", **backend):
        run = mode(step)
        for _ in range(2):
            run(lf.tensor([[1, 2, 3], [], [8, 1]]))
    return np.concatenate([x.numpy().ravel() for x in parameters])


BROKEN = {
    "all": lambda name: True,
    "gradients": lambda name: "back" in name or "gradient" in name,
    "half": lambda name: zlib.crc32(name.encode()) % 2,
    "the_other_half": lambda name: not zlib.crc32(name.encode()) % 2,
}


@pytest.mark.parametrize("mode", [lambda f: f, lf.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("broken", BROKEN)
def test_training_gives_the_plain_results_and_one_warning(mode, broken, break_loops):
    def adam(parameters):
        return optim.Adam(parameters, 0.01, epsilon=1e-3)

    wanted = trained(mode, adam, kernels=["plain"])
    break_loops(BROKEN[broken])
    with pytest.warns(RuntimeWarning, match="LODFLOW_DISABLE_KERNELS") as caught:
        np.testing.assert_allclose(trained(mode, adam), wanted, atol=1e-5)
    assert len(caught) == 1


@pytest.mark.parametrize("broken", ["updates._sgd", "updates._sgd_rows"])
def test_a_step_is_written_whole_even_if_warnings_are_errors(broken, break_loops):
    def sgd(parameters):
        return optim.SGD(parameters, 0.1)

    wanted = trained(lf.compile, sgd, kernels=["plain"])
    break_loops(lambda name: name.endswith(broken))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(trained(lf.compile, sgd), wanted, atol=1e-5)
    assert fallback._reported


def test_a_release_of_numba_that_lacks_a_helper(tmp_path):
    script = (
        "import lodflow as lf; lf.get_backend()\n"
        "from numba.core import cgutils; del cgutils.alloca_once\n"
        "print(lf.ops.softmax([[1.0, 1.0]]).tolist())"
    )
    settings = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=settings, capture_output=True)
    assert done.stdout.strip() == b"[[0.5, 0.5]]", done.stderr
    assert b"alloca_once" in done.stderr and b"Traceback" not in done.stderr
