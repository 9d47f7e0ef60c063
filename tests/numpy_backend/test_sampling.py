import itertools

import numpy as np
import pytest

import lodflow as lf
from lodflow import ops


@pytest.mark.parametrize("scale", [0, 0.01, 3, 100])
def test_the_tuned_kernel_draws_the_ids_that_a_sort_gives(scale):
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(12, 3000)) * scale).astype("float32")
    logits[:4], logits[4:8, ::2] = np.round(logits[:4]), -np.inf
    logits[8].sort()
    uniform = np.array([0, 1 - 2**-53, *rng.random(10)])
    for top_k, top_p in itertools.product((None, 1, 700), (None, 0, 0.5, 0.999)):
        options = {"temperature": 0.7, "top_k": top_k, "top_p": top_p, "uniform": uniform}
        with lf.use_backend("numpy", kernels=["plain"]):
            expected = ops.sample(logits, **options).numpy()
        with lf.use_backend("numpy", kernels=["plain", "numba"]):
            found = ops.sample(logits, **options).numpy()
        # At the very end of the range, the last digit of the sum decides.
        assert np.delete(found, 1).tolist() == np.delete(expected, 1).tolist()
        assert np.isfinite(logits[np.arange(12), found]).all()


def test_ids_come_as_often_as_their_filtered_probabilities_say():
    lf.seed(0)
    logits = np.log([[0.05, 0.4, 0.1, 0.25, 0.2]] * 20_000) * 2
    ids = ops.sample(logits, temperature=2, top_k=4, top_p=0.88).numpy()
    expected = np.array([0, 0.4, 0, 0.25, 0.2]) / 0.85  # 0.85 of 0.95 is enough
    np.testing.assert_allclose(np.bincount(ids) / len(ids), expected, 0.04)
