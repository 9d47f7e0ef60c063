"""Updates of narrow parameters. The conformance suite has the other ops."""

import numpy as np
import pytest

import lodflow as lf
from lodflow_ops import updates


@pytest.mark.parametrize("wrap", [lambda f: f, lf.compile])
@pytest.mark.parametrize("size", [1e-4, 1000])
def test_adam_squares_a_float16_gradient_in_float32(wrap, size):
    def first_step(parameter, moment, gradient):
        settings = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8, "weight_decay": 0.0}
        inputs = parameter, moment, moment, gradient, lf.tensor(0.25), lf.tensor(1)
        return updates.adam(*inputs, **settings)

    given = np.float16([1, 1]), np.float32([0, 0]), np.float16([size, 0])
    parameter, _, square = wrap(first_step)(*map(lf.tensor, given))
    assert (parameter.dtype, parameter.tolist()) == ("float16", [0.75, 1])
    np.testing.assert_allclose(square.numpy(), [1e-3 * size**2, 0], rtol=1e-3)
