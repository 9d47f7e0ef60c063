"""A user's own op is defined, differentiated, saved and run as lodflow's are."""

import subprocess
import sys

import numpy as np
import pytest

import lodflow as lf
from lodflow import errors, extend, ops

X = np.array([[0.5, -1.0], [2.0, 0.25], [1.5, -0.5]])


def define(maker=extend.compound):
    @maker("tests.cube")
    def cube(x, *, scale):
        extend.require(x.shape[0] > 1, lambda: errors.ShapeError(f"cube: {x.shape[0]} row."))
        return lf.Tensor.spec(x.dtype, x.shape, x.lod)

    cube.decomposition(lambda x, *, scale: scale * x * x * x)
    return cube


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize("parts", ["decomposition", "gradient", "kernel", "fused"])
def test_it_runs_and_has_a_gradient(run, backend, parts):
    cube, calls = define(extend.fused_compound if parts == "fused" else extend.compound), []
    if parts == "gradient":
        cube.gradient(lambda g, y, x, scale: lambda: calls.append(1) or 3 * g * y / x)
    if parts == "kernel":
        extend.kernel(cube, "numpy")(lambda x, scale: calls.append(1) or scale * x**3)
    if parts == "fused":

        def gradient(saved, inputs, outputs, cotangents, needs, scale):
            return [calls.append(1) or 3 * scale * saved * cotangents[0]]

        extend.kernel(cube, "numpy", gradient=gradient)(lambda x, scale, save: (scale * x**3, x**2))

    def both(x):
        y = cube(x, scale=2.0)
        return y, lf.grad(y.sum(), x)

    with lf.use_backend(backend):
        y, slope = run(both)(x := lf.tensor(X, lengths=[2, 1], requires_grad=True))
    np.testing.assert_allclose([y.numpy(), slope.numpy()], [2 * X**3, 6 * X**2])
    assert y.lod == x.lod
    assert bool(calls) == (parts == "gradient" or (parts != "decomposition" and backend == "numpy"))


def test_it_is_saved_by_name_with_its_checks(tmp_path):
    cube, path = define(), tmp_path / "cube"
    lf.io.save_program(path, lambda x: ops.tanh(cube(x, scale=2.0)), X)
    program = lf.io.load_program(path)
    np.testing.assert_allclose(program(X), np.tanh(2 * X**3))
    with pytest.raises(errors.ShapeError, match="cube: 1 row"):
        program(X[:1])
    code = f"import lodflow; lodflow.io.load_program({str(path)!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "'tests.cube'" in done.stderr and "import the package that defines" in done.stderr


@pytest.mark.parametrize("name", ["relu", "cube"])
def test_a_name_without_a_package_is_refused(name):
    with pytest.raises(errors.ArgumentError, match=f"my_package.{name}"):
        extend.compound(name)(lambda x: x)


def test_a_missing_decomposition_is_named(run):
    bare = extend.compound("tests.bare")(lambda x: lf.Tensor.spec(x.dtype, x.shape))
    with pytest.raises(errors.BackendError, match="no decomposition"):
        run(lambda x: bare(x))(lf.tensor(X))
