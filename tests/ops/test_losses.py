import numpy as np

from lodflow import ops


def test_binary_targets_may_mark_gaps_that_are_masked_later():
    losses = ops.binary_cross_entropy_with_logits([0.0, 0.0], [255.0, -1.0], reduction="none")
    np.testing.assert_allclose(losses.numpy(), np.log([2, 2]), rtol=1e-6)
